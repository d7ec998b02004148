// The hosts' deferred queues. This view only reads them, so it moves no collect cursor.

import { request } from "./api.js";
import { button, fill, h } from "./dom.js";
import { escapeInvisible, formatTime, groupBy } from "./format.js";
import {
  badge, collapsible, faultNotice, filterBar, incompleteNotice, loader, paged, placeholder, prose,
} from "./widgets.js";

/**
 * @typedef {{kind: string, prompt?: string, automation?: string, taskId?: string}} RunTarget
 * @typedef {{id: string, status: string, runAt: string, target: RunTarget}} Intent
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

/** Rows are put on the page this many at a time. */
const PAGE = 200;

/** @param {RunTarget} target */
export const targetTitle = ({ kind, prompt, automation, taskId }) => automation ?? taskId ?? prompt ?? kind;

/** @param {string} status An intent's. */
export const intentBadge = (status) => badge(status in STATES ? status : "", STATES[status] ?? status);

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
      (result?.intents ?? []).map((intent) => ({ host, intent, title: targetTitle(intent.target) })),
    );
    rows.sort((a, b) => b.intent.runAt.localeCompare(a.intent.runAt));
    draw();
    return [incompleteNotice(queues), list, footer];
  });

  function draw() {
    const shown = rows.filter(({ host, intent, title }) =>
      filter.matches([intent.status], [host, title, intent.id]),
    );
    fill(list, ...paged(shown, PAGE, element));
    list.hidden = !shown.length;
    filter.showCounts(STATES, groupBy(rows, (row) => row.intent.status));
    const advice =
      "`codex-fleet deferred create PROMPT --at 02:00` leaves work for the hosts to do while you are away.";
    fill(
      footer,
      !rows.length && placeholder("Nothing is deferred", advice),
      rows.length > 0 && !shown.length && placeholder("Nothing matches"),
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
    intentBadge(intent.status),
    h("span", {}, title.slice(0, 300)),
    h("time", "dim", formatTime(intent.runAt)),
  ];
  row.root = row.root ?? collapsible(summary, () => runOutcome(host, intent.id, title));
  return row.root;
}

/**
 * The result of one run, which is read from its host.
 * @param {string} host
 * @param {string} id
 * @param {string} [title] Shown if it is too long for the run's row.
 */
export function runOutcome(host, id, title = "") {
  const container = h("div", "outcome");
  loader(container, "Reading…", async () => {
    const path = `hosts/${encodeURIComponent(host)}/deferred/${encodeURIComponent(id)}`;
    /** @type {{answer?: string, remarks: string[], output?: unknown, error?: Fault}} */
    const { answer, remarks, output, error } = await request(path);
    return [
      (title.length > 80 || title.includes("\n")) && h("p", "said", title),
      answer && h("div", "message", prose(answer)),
      ...remarks.map((remark) => h("p", "dim", escapeInvisible(remark))),
      !answer && !error && Boolean(output) && h("pre", {}, JSON.stringify(output, null, 2)),
      error && faultNotice(error),
      h("p", "dim", output || error ? "" : "No result. ", h("code", {}, id)),
    ];
  })();
  return container;
}
