// The hosts' deferred queues. This view only reads them, so it moves no collect cursor.

import { request } from "./api.js";
import { arrange, button, fill, h } from "./dom.js";
import { escapeInvisible, formatTime, groupBy } from "./format.js";
import { badge, collapsible, faultNotice, filterBar, incompleteNotice, loader, placeholder, prose } from "./widgets.js";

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

/** The most rows that are shown at once. */
const ROW_LIMIT = 1000;

/** @returns {PageView} */
export function deferredView() {
  /** @type {Row[]} */
  let rows = [];
  const filter = filterBar("Filter by host or prompt", draw);
  const list = h("div", "panel intents");
  const footer = h("div");
  const body = h("div", "scroll");
  const load = loader(body, "Reading the queues…", async () => {
    /** @type {FleetReport<{intents: Intent[]}>} */
    const { results } = await request("deferred");
    // A host without a toybox has no queue, so its error does not make the list incomplete.
    const queues = results.filter((entry) => entry.error?.code !== "unsupported");
    rows = queues.flatMap(({ host, result }) =>
      (result?.intents ?? []).map((intent) => {
        const { prompt, automation, taskId } = intent.target;
        return { host, intent, title: automation ?? taskId ?? prompt ?? intent.id };
      }),
    );
    rows.sort((a, b) => b.intent.runAt.localeCompare(a.intent.runAt));
    draw();
    return [incompleteNotice(queues), list, footer];
  });

  function draw() {
    const shown = rows.filter(({ host, intent, title }) =>
      filter.matches(intent.status, [host, title, intent.id]),
    );
    arrange(list, shown.slice(0, ROW_LIMIT).map(element));
    list.hidden = !shown.length;
    filter.showCounts(STATES, groupBy(rows, (row) => row.intent.status));
    const advice =
      "`codex-fleet deferred create PROMPT --at 02:00` leaves work for the hosts to do while you are away.";
    fill(
      footer,
      !rows.length && placeholder("Nothing is deferred", advice),
      rows.length > 0 && !shown.length && placeholder("Nothing matches"),
      shown.length > ROW_LIMIT &&
        placeholder(`These are the latest ${ROW_LIMIT}`, "Use the filter to find older ones."),
    );
  }

  load();
  const header = h("header", {}, h("h1", {}, "Deferred"), button("Refresh", load));
  return { root: h("section", {}, header, h("div", "toolbar", filter.chips, filter.input), body) };
}

/** @param {Row} row */
function element(row) {
  const { host, intent, title } = row;
  const summary = [
    h("b", {}, host),
    badge(intent.status in STATES ? intent.status : "", STATES[intent.status] ?? intent.status),
    h("span", {}, title.slice(0, 300)),
    h("time", "dim", formatTime(intent.runAt)),
  ];
  row.root = row.root ?? collapsible(summary, () => outcome(row));
  return row.root;
}

/** @param {Row} row */
function outcome({ host, intent, title }) {
  const container = h("div", "outcome");
  loader(container, "Reading…", async () => {
    const path = `hosts/${encodeURIComponent(host)}/deferred/${encodeURIComponent(intent.id)}`;
    /** @type {{answer?: string, remarks: string[], output?: unknown, error?: Fault}} */
    const { answer, remarks, output, error } = await request(path);
    return [
      (title.length > 80 || title.includes("\n")) && h("p", "said", title),
      answer && h("div", "message", prose(answer)),
      ...remarks.map((remark) => h("p", "dim", escapeInvisible(remark))),
      !answer && !error && Boolean(output) && h("pre", {}, JSON.stringify(output, null, 2)),
      error && faultNotice(error),
      h("p", "dim", output || error ? "" : "No result. ", h("code", {}, intent.id)),
    ];
  })();
  return container;
}
