// The hosts' deferred queues. Looking here collects nothing, so no cursor moves.

import { request } from "./api.js";
import { arrange, button, fill, h } from "./dom.js";
import { badge, empty, filterBar, fold, gaps, loader, problem, prose } from "./parts.js";
import { groupBy, when } from "./words.js";

/**
 * @typedef {{id: string, status: string, runAt: string,
 *   target: {kind: string, prompt?: string, automation?: string, taskId?: string}}} Intent
 * @typedef {{host: string, intent: Intent, title: string, root?: HTMLElement}} Row
 */

/** @type {Record<string, string>} */
const STATES = {
  running: "Running",
  pending: "Pending",
  failed: "Failed",
  canceled: "Canceled",
  completed: "Done",
};

/** The most rows on the page. The filter reaches the others. */
const ROW_LIMIT = 1000;

/** @returns {import("./types.js").View} */
export function deferredView() {
  /** @type {Row[]} */
  let rows = [];
  const filter = filterBar("Filter by host or prompt", draw);
  const list = h("div", "panel intents");
  const rest = h("div");
  const body = h("div", "scroll");
  const load = loader(body, "Reading the queues…", async () => {
    /** @type {import("./types.js").Report<{intents: Intent[]}>} */
    const { results } = await request("deferred");
    // A host without a toybox has no queue to be missing from the list.
    const queues = results.filter((it) => it.error?.code !== "unsupported");
    rows = queues.flatMap(({ host, result }) =>
      (result?.intents ?? []).map((intent) => {
        const { prompt, automation, taskId } = intent.target;
        return { host, intent, title: automation ?? taskId ?? prompt ?? intent.id };
      }),
    );
    rows.sort((a, b) => b.intent.runAt.localeCompare(a.intent.runAt));
    draw();
    return [gaps(queues), list, rest];
  });

  function draw() {
    const shown = rows.filter(({ host, intent, title }) =>
      filter.passes(intent.status, [host, title, intent.id]),
    );
    arrange(list, shown.slice(0, ROW_LIMIT).map(element));
    list.hidden = !shown.length;
    filter.tally(
      STATES,
      groupBy(rows, (row) => row.intent.status),
    );
    fill(
      rest,
      !rows.length &&
        empty(
          "Nothing is deferred",
          "`codex-fleet deferred create PROMPT --at 02:00` leaves work for the hosts to do while you are away.",
        ),
      rows.length > 0 && !shown.length && empty("Nothing matches"),
      shown.length > ROW_LIMIT &&
        empty(`These are the latest ${ROW_LIMIT}`, "The filter reaches the others."),
    );
  }

  load();
  return {
    root: h(
      "section",
      {},
      h("header", {}, h("h1", {}, "Deferred"), button("Refresh", load)),
      h("div", "toolbar", filter.chips, filter.input),
      body,
    ),
  };
}

/** @param {Row} row */
function element(row) {
  const { host, intent, title } = row;
  const summary = [
    h("b", {}, host),
    badge(intent.status in STATES ? intent.status : "", STATES[intent.status] ?? intent.status),
    h("span", {}, title.slice(0, 300)),
    h("time", "dim", when(intent.runAt)),
  ];
  row.root = row.root ?? fold(summary, () => outcome(row));
  return row.root;
}

/** @param {Row} row */
function outcome({ host, intent, title }) {
  const place = h("div", "outcome");
  loader(place, "Reading…", async () => {
    /** @type {{answer?: string, output?: unknown, error?: import("./types.js").Fault}} */
    const { answer, output, error } = await request(
      `hosts/${encodeURIComponent(host)}/deferred/${encodeURIComponent(intent.id)}`,
    );
    return [
      (title.length > 80 || title.includes("\n")) && h("p", "said", title),
      answer && h("div", "message", prose(answer)),
      !answer && !error && Boolean(output) && h("pre", {}, JSON.stringify(output, null, 2)),
      error && problem(error),
      h("p", "dim", output || error ? "" : "No result. ", h("code", {}, intent.id)),
    ];
  })();
  return place;
}
