// The attempts at one prompt side by side: a column for each distinct change, and a row for each file.

import { OPEN_LINES, changeSize, changeTitle, distinctChanges, tooLarge } from "./changes.js";
import { h } from "./dom.js";
import { groupBy, statusOf, subject } from "./format.js";
import { hunks, leftOut, splitPatch } from "./patch.js";
import { costs, failure, verdict } from "./task.js";
import { collapsible, faultNotices, paged, prose } from "./widgets.js";

/** The most columns of one table. Further attempts get further tables. */
const COLUMNS = 4;

/**
 * The sets of tasks that can be compared, by name: the attempts at each prompt, or else the hosts that
 * got one prompt for one repository.
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
export function comparableSets(job, turns) {
  const isOneSet = job.prompt && turns.every((turn) => turn.source === turns[0].source);
  const sets = groupBy(turns, (turn) => String(turn.contest?.number ?? (isOneSet ? 0 : turn.position)));
  const named = [...sets.values()].filter((set) => set.length > 1);
  return new Map(named.map((set) => [set[0].task?.replace(/\.\d+$/, "") ?? subject(set[0]), set]));
}

/**
 * @param {FleetReport<Diff>} report
 * @param {import("./changes.js").Review} review
 */
export function comparison(report, review) {
  const all = distinctChanges(report, review.turns);
  const tables = [];
  for (let n = 0; n < all.length; n += COLUMNS) tables.push(all.slice(n, n + COLUMNS));
  return [...paged(tables, 1, (columns) => table(columns, review)), ...faultNotices(report.results)];
}

/**
 * @param {import("./changes.js").Change[]} columns
 * @param {import("./changes.js").Review} review
 */
function table(columns, { job, actions }) {
  const heads = columns.map((change) => {
    const { diff, turns: [first] } = change;
    const title = h("div", "heading", changeTitle(change), ...verdict(first));
    const facts = h("div", "heading", changeSize(diff), h("span", "title dim", costs(first).join(" · ")));
    const buttons = h("div", "actions", ...(diff.files.length ? actions(change.turns) : []));
    return h("header", { "data-status": statusOf(first) }, title, facts, buttons);
  });
  const answers = columns.map(({ diff, turns: [first] }) => {
    const answer = h("div", "message", prose(first.result?.finalMessage ?? ""));
    const notes = leftOut(diff).map((line) => h("p", "dim", line));
    return h("div", "outcome", answer, failure(first), ...notes, diff.patch === null && tooLarge(job, first));
  });
  const patches = columns.map(({ diff }) => splitPatch(diff.patch ?? ""));
  let linesLeft = OPEN_LINES;
  const files = [...new Set(patches.flatMap((patch) => [...patch.keys()]))].sort().map((path) => {
    const parts = patches.map((patch) => patch.get(path));
    const isSame = columns.length > 1 && parts.every((lines) => lines?.join("\n") === parts[0]?.join("\n"));
    if (!isSame) linesLeft -= parts.reduce((sum, lines) => sum + (lines?.length ?? 0), 0);
    const absent = (/** @type {number} */ n) => (columns[n].diff.patch === null ? "Not shown" : "Not changed");
    const cells = () => parts.map((lines, n) => (lines ? hunks(lines) : h("p", "absent", absent(n))));
    const summary = [h("code", {}, path), isSame && h("span", "dim", "the same in each")];
    return collapsible(summary, () => h("div", "columns", ...cells()), !isSame && linesLeft > 0);
  });
  const root = h("article", "panel compare", h("div", "columns heads", ...heads), h("div", "columns", ...answers));
  root.append(...files);
  root.style.setProperty("--columns", String(columns.length));
  return root;
}
