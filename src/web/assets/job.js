// One job: its answers side by side or its changes, and what a person can do about it.

import { request } from "./api.js";
import { askList } from "./asks.js";
import { Card } from "./card.js";
import { changes } from "./changes.js";
import { composer } from "./composer.js";
import { arrange, button, eachFrame, fill, h, write } from "./dom.js";
import { empty, filterBar, loader, problem, problems } from "./parts.js";
import { STATUSES, compact, count, groupBy, isLive, subject, when } from "./words.js";

/** @typedef {import("./types.js").Turn} Turn */

/** Cards are put on the page this many at a time. */
const PAGE = 1000;

/**
 * @param {string} id
 * @returns {import("./types.js").View}
 */
export function jobView(id) {
  /**
   * By position.
   * @type {Map<number, Card>}
   */
  const cards = new Map();
  /**
   * By turn.
   * @type {Map<string, {card: Card, transcript: import("./transcript.js").Transcript}>}
   */
  const streams = new Map();
  /**
   * Only cards near the screen are drawn; the others wait here.
   * @type {Set<Card>}
   */
  const stale = new Set();
  /** @type {Set<Element>} */
  const inSight = new Set();
  /** @type {Card[]} */
  let shown = [];
  let limit = PAGE;
  let isRearranged = false;
  let isDiffStale = true;
  let started = "";

  const redraw = eachFrame(draw);
  const title = h("h1", {}, "Loading…");
  const prompt = h("details", { class: "prompt", hidden: true });
  const facts = h("span", "dim");
  const note = h(
    "p",
    { class: "note", hidden: true },
    "Some of these hosts have no runners, so their turns end with the program that started them.",
  );
  const trouble = h("div", { role: "alert" });
  const cancel = button("Cancel", confirmCancel, "danger");
  const asks = askList(id);
  const filter = filterBar("Filter by host", rearrange);
  const grid = h("div", "cards");
  const rest = h("div");
  const answers = h("div", "scroll answers", grid, rest);
  const diffs = h("div", "scroll changes");
  const loadDiffs = loader(diffs, "Reading the changes…", async () =>
    changes(await request(`jobs/${id}/diff`), id),
  );
  const tabs = [
    h("a", { href: `#/jobs/${id}` }, "Answers"),
    h("a", { href: `#/jobs/${id}/changes` }, "Changes"),
  ];
  const refresh = button("Refresh", loadDiffs);
  const reply = composer({
    name: id,
    label: "Reply in the same threads",
    key: "r",
    async send(text, requestId) {
      /** @type {import("./types.js").Report<unknown>} */
      const { results } = await request(`jobs/${id}/reply`, {
        prompt: text,
        requestId,
        positions: positions(canReply),
      });
      // A turn that began has its own card to fail in.
      fill(trouble, ...problems(results.filter((it) => it.error?.code === "bad_request")));
    },
  });
  const root = h(
    "section",
    "job",
    h("header", {}, title, facts, cancel),
    prompt,
    note,
    trouble,
    asks.root,
    h(
      "div",
      "toolbar",
      h("nav", { class: "tabs", "aria-label": "Job" }, ...tabs),
      filter.chips,
      filter.input,
      refresh,
    ),
    answers,
    diffs,
    reply.root,
  );

  const watcher = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries)
        inSight[isIntersecting ? "add" : "delete"](target);
      redraw();
    },
    { root: answers, rootMargin: "300px" },
  );

  /**
   * Reply and Cancel are for the tasks that the filter shows.
   * @param {(turn: Turn) => boolean} test
   */
  const positions = (test) =>
    shown
      .map((card) => card.turn)
      .filter(test)
      .map((turn) => turn.position);

  function rearrange() {
    isRearranged = true;
    redraw();
  }

  async function confirmCancel() {
    const chosen = positions(canCancel);
    if (!confirm(`Stop ${count(chosen.length, "task")}? Edits that are already made stay.`)) return;
    try {
      const { results } = await request(`jobs/${id}/cancel`, { positions: chosen });
      fill(
        trouble,
        ...problems(results.filter((/** @type {Turn} */ it) => it.status === "unknown")),
      );
    } catch (fault) {
      fill(trouble, problem(/** @type {Error} */ (fault)));
    }
  }

  function draw() {
    if (isRearranged) drawFrame();
    isRearranged = false;
    for (const card of stale) {
      if (!inSight.has(card.root)) continue;
      card.draw();
      stale.delete(card);
    }
  }

  function drawFrame() {
    const isDiff = location.hash.endsWith("/changes");
    const all = [...cards.values()];
    const turns = all.map((card) => card.turn);
    shown = all.filter(({ turn }) => isDiff || filter.passes(turn.status, [subject(turn)]));
    arrange(
      grid,
      shown.slice(0, limit).map((card) => card.root),
    );
    const more = button(`Show more of ${count(shown.length, "task")}`, () => {
      limit += PAGE;
      rearrange();
    });
    fill(
      rest,
      shown.length > limit && h("div", "empty", more),
      all.length > 0 && !shown.length && empty("No task matches"),
    );
    filter.tally(
      STATUSES,
      groupBy(turns, (turn) => turn.status),
    );
    asks.show(turns);

    const tokens = all
      .flatMap((card) => card.turns)
      .reduce((sum, it) => sum + (it.turn.result?.usage?.totalTokens ?? 0), 0);
    write(
      facts,
      [started, count(all.length, "task"), tokens && `${compact(tokens)} tokens`]
        .filter(Boolean)
        .join(" · "),
    );
    note.hidden = !turns.some((turn) => turn.supervised && isLive(turn.status));
    const [open, ready] = [positions(canCancel).length, positions(canReply).length];
    cancel.hidden = !open;
    write(cancel, `Cancel ${open}`);
    reply.offer(ready ? `Reply to ${ready}` : "Reply", ready > 0);

    tabs.forEach((tab, n) => {
      const isCurrent = n === Number(isDiff);
      tab.setAttribute("aria-current", isCurrent ? "page" : "false");
      tab.dataset.key = isCurrent ? "" : "d";
    });
    answers.hidden = filter.chips.hidden = filter.input.hidden = isDiff;
    diffs.hidden = refresh.hidden = !isDiff;
    if (!isDiff) isDiffStale = true;
    else if (isDiffStale) {
      isDiffStale = false;
      loadDiffs();
    }
  }

  /** @param {Turn} turn */
  function take(turn) {
    const card = cards.get(turn.position) ?? new Card(id);
    if (!cards.has(turn.position)) watcher.observe(card.root);
    cards.set(turn.position, card);
    streams.set(turn.id, { card, transcript: card.set(turn) });
    stale.add(card);
  }

  const missing = h("section");
  const page = h("div", "page", root);
  cancel.hidden = refresh.hidden = diffs.hidden = true;
  reply.offer("Reply", false);
  return {
    root: page,
    close: () => watcher.disconnect(),
    update({ job, turns, progress, error }) {
      // A name such as `last` can come to mean another job, which Reply and Cancel would then reach.
      if (job && job.id !== id) {
        location.replace(location.hash.replace(`/jobs/${id}`, `/jobs/${job.id}`));
        return;
      }
      if (error) fill(missing, h("div", "empty", problem(error)));
      if (error || job) arrange(page, [error ? missing : root]);
      if (job) {
        write(title, job.title);
        started = `${job.id} · ${when(job.createdAt)}`;
        prompt.hidden = job.prompt.trim() === job.title || !job.prompt;
        fill(prompt, h("summary", {}, "The whole prompt"), h("pre", {}, job.prompt));
      }
      turns?.forEach(take);
      for (const piece of progress ?? []) {
        const stream = streams.get(piece.turn);
        if (!stream) continue;
        stream.transcript.take(piece);
        stale.add(stream.card);
      }
      if (turns || !progress) isRearranged = true;
      redraw();
    },
  };
}

/** @param {Turn} turn */
const canCancel = (turn) => isLive(turn.status) || turn.status === "unknown";

/** @param {Turn} turn */
const canReply = (turn) => !canCancel(turn) && Boolean(turn.result?.threadId);
