// The view of one job: its answers or its changes, with approvals, Reply and Cancel.

import { request } from "./api.js";
import { approvalList } from "./approvals.js";
import { TaskCard } from "./card.js";
import { changes } from "./changes.js";
import { composer } from "./composer.js";
import { arrange, button, fill, h, oncePerFrame, setText } from "./dom.js";
import { STATUSES, compact, count, formatTime, groupBy, isLive, subject } from "./format.js";
import { faultNotice, faultNotices, filterBar, loader, placeholder } from "./widgets.js";

/** Cards are put on the page this many at a time. */
const PAGE = 1000;

/**
 * @param {string} id
 * @returns {PageView}
 */
export function jobView(id) {
  /** @type {Map<number, TaskCard>} By position. */
  const cards = new Map();
  /** @type {Map<string, {card: TaskCard, transcript: import("./transcript.js").Transcript}>} By turn id. */
  const streams = new Map();
  /** @type {Set<TaskCard>} Changed cards. Each is drawn when it comes near the screen. */
  const stale = new Set();
  /** @type {Set<Element>} */
  const visible = new Set();
  /** @type {TaskCard[]} */
  let shown = [];
  let limit = PAGE;
  let isRearranged = false;
  let isDiffStale = true;
  let started = "";

  const redraw = oncePerFrame(draw);
  const title = h("h1", {}, "Loading…");
  const prompt = h("details", { class: "prompt", hidden: true });
  const facts = h("span", "dim");
  const noRunners =
    "Some of these hosts have no runners, so their turns end with the program that started them.";
  const note = h("p", { class: "note", hidden: true }, noRunners);
  const errors = h("div", { role: "alert" });
  const cancel = button("Cancel", confirmCancel, "danger");
  const approvals = approvalList(id);
  const filter = filterBar("Filter by host", rearrange);
  const grid = h("div", "cards");
  const footer = h("div");
  const answers = h("div", "scroll answers", grid, footer);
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
      const body = { prompt: text, requestId, positions: positions(canReply) };
      /** @type {FleetReport<unknown>} */
      const { results } = await request(`jobs/${id}/reply`, body);
      // Show only refused replies here. A turn that started shows its error in its card.
      fill(errors, ...faultNotices(results.filter((entry) => entry.error?.code === "bad_request")));
    },
  });
  const header = h("header", {}, title, facts, cancel);
  const tabBar = h("nav", { class: "tabs", "aria-label": "Job" }, ...tabs);
  const toolbar = h("div", "toolbar", tabBar, filter.chips, filter.input, refresh);
  const notices = [note, errors, approvals.root];
  const root = h("section", "job", header, prompt, ...notices, toolbar, answers, diffs, reply.root);

  const onScroll = (/** @type {IntersectionObserverEntry[]} */ entries) => {
    for (const entry of entries) visible[entry.isIntersecting ? "add" : "delete"](entry.target);
    redraw();
  };
  const watcher = new IntersectionObserver(onScroll, { root: answers, rootMargin: "300px" });

  /**
   * The positions of the tasks that pass `test` and the filter. Reply and Cancel act on these.
   * @param {(turn: Turn) => boolean} test
   */
  const positions = (test) => shown.filter(({ turn }) => test(turn)).map(({ turn }) => turn.position);

  function rearrange() {
    isRearranged = true;
    redraw();
  }

  async function confirmCancel() {
    const chosen = positions(canCancel);
    if (!confirm(`Stop ${count(chosen.length, "task")}? Edits that are already made stay.`)) return;
    try {
      /** @type {FleetReport<unknown>} */
      const { results } = await request(`jobs/${id}/cancel`, { positions: chosen });
      fill(errors, ...faultNotices(results.filter((entry) => entry.status === "unknown")));
    } catch (fault) {
      fill(errors, faultNotice(/** @type {Error} */ (fault)));
    }
  }

  function draw() {
    if (isRearranged) drawFrame();
    isRearranged = false;
    for (const card of stale) {
      if (!visible.has(card.root)) continue;
      card.draw();
      stale.delete(card);
    }
  }

  function drawFrame() {
    const isDiff = location.hash.endsWith("/changes");
    const all = [...cards.values()];
    const turns = all.map((card) => card.turn);
    shown = all.filter(({ turn }) => isDiff || filter.matches(turn.status, [subject(turn)]));
    arrange(grid, shown.slice(0, limit).map((card) => card.root));
    const more = button(`Show more of ${count(shown.length, "task")}`, () => {
      limit += PAGE;
      rearrange();
    });
    const noMatch = all.length > 0 && !shown.length && placeholder("No task matches");
    fill(footer, shown.length > limit && h("div", "empty", more), noMatch);
    filter.showCounts(STATUSES, groupBy(turns, (turn) => turn.status));
    approvals.show(turns);

    const history = all.flatMap((card) => card.turns);
    const tokens = history.reduce((sum, { turn }) => sum + (turn.result?.usage?.totalTokens ?? 0), 0);
    const parts = [started, count(all.length, "task"), tokens && `${compact(tokens)} tokens`];
    setText(facts, parts.filter(Boolean).join(" · "));
    note.hidden = !turns.some((turn) => turn.supervised && isLive(turn.status));
    const open = positions(canCancel).length;
    const ready = positions(canReply).length;
    cancel.hidden = !open;
    setText(cancel, `Cancel ${open}`);
    reply.setAction(ready ? `Reply to ${ready}` : "Reply", ready > 0);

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
  function addTurn(turn) {
    const card = cards.get(turn.position) ?? new TaskCard(id);
    if (!cards.has(turn.position)) watcher.observe(card.root);
    cards.set(turn.position, card);
    streams.set(turn.id, { card, transcript: card.set(turn) });
    stale.add(card);
  }

  const missing = h("section");
  const page = h("div", "page", root);
  cancel.hidden = refresh.hidden = diffs.hidden = true;
  reply.setAction("Reply", false);
  return {
    root: page,
    close: () => watcher.disconnect(),
    update({ job, turns, progress, error }) {
      // Switch to the job's id, or Reply and Cancel could act on a newer job named `last`.
      if (job && job.id !== id) {
        location.replace(location.hash.replace(`/jobs/${id}`, `/jobs/${job.id}`));
        return;
      }
      if (error) fill(missing, h("div", "empty", faultNotice(error)));
      if (error || job) arrange(page, [error ? missing : root]);
      if (job) {
        setText(title, job.title);
        started = `${job.id} · ${formatTime(job.createdAt)}`;
        prompt.hidden = job.prompt.trim() === job.title || !job.prompt;
        fill(prompt, h("summary", {}, "The whole prompt"), h("pre", {}, job.prompt));
      }
      turns?.forEach(addTurn);
      for (const piece of progress ?? []) {
        const stream = streams.get(piece.turn);
        if (!stream) continue;
        stream.transcript.apply(piece);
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
