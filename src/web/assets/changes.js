// A job's diffs. Tasks that made the same change, and that ended alike, share one.

import { h } from "./dom.js";
import { count, groupBy, listNames, statusOf, subject } from "./format.js";
import { hunks, leftOut, splitPatch } from "./patch.js";
import { failure, verdict } from "./task.js";
import { collapsible, faultNotices, lineCounts, paged, placeholder } from "./widgets.js";

/**
 * @typedef {{diff: Diff, turns: Turn[]}} Change
 * @typedef {object} Review What the views of diffs need from the job's view.
 * @property {string} job
 * @property {Turn[]} turns The latest turn of each task.
 * @property {(turns: Turn[]) => import("./dom.js").Child[]} actions The buttons that act on these tasks.
 */

/** Files start out open until this many lines are on the page. */
export const OPEN_LINES = 1500;

/** Diffs are put on the page this many at a time. */
const PAGE = 50;

/**
 * The distinct changes of a report: first the winner's, then the verified ones, and last those that failed.
 * @param {FleetReport<Diff>} report
 * @param {Turn[]} turns
 * @returns {Change[]}
 */
export function distinctChanges({ results }, turns) {
  const byName = new Map(turns.map((turn) => [subject(turn), turn]));
  const pairs = results.flatMap((entry) => {
    const turn = byName.get(subject(entry));
    if (!entry.result || !turn) return [];
    // The task may have gone on before its diff was read. Its earlier verdict is not that of this patch.
    const status = entry.result.turnStatus ?? turn.status;
    return [{ diff: entry.result, turn: status === turn.status ? turn : { ...turn, status, error: undefined } }];
  });
  const rank = (/** @type {Turn} */ { won, status, result }) =>
    status === "ok" ? 1 + Number(Boolean(result?.verify)) + 2 * Number(won) : 0;
  pairs.sort((a, b) => rank(b.turn) - rank(a.turn));
  const groups = groupBy(pairs, ({ diff, turn }) =>
    JSON.stringify([statusOf(turn), diff.verified, turn.won, diff.patch ?? subject(turn)]),
  );
  return [...groups.values()].map((same) => ({ diff: same[0].diff, turns: same.map(({ turn }) => turn) }));
}

/** @param {Change} change */
export function changeTitle({ turns }) {
  const names = turns.map(subject);
  return h("h2", { title: names.join(", ") }, listNames(names));
}

/** @param {Diff} diff */
export const changeSize = ({ files, added, removed }) =>
  h("span", "size", h("span", "dim", count(files.length, "file")), lineCounts(added, removed));

/**
 * @param {string} job
 * @param {Turn} turn
 */
export function tooLarge(job, { host, task }) {
  const command = `codex-fleet job apply ${job} -H ${host}${task ? ` --task ${task}` : ""}`;
  return placeholder("Too large to show here", `\`${command}\` brings it into a checkout.`);
}

/**
 * @param {FleetReport<Diff>} report
 * @param {Review} review
 */
export function changes(report, { job, turns, actions }) {
  const { results } = report;
  const changed = distinctChanges(report, turns).filter(({ diff }) => diff.files.length);
  const unchanged = results
    .filter((entry) => entry.result && !entry.result.files.length && !leftOut(entry.result).length)
    .map(subject);
  const notes = results.flatMap((entry) =>
    leftOut(entry.result ?? {}).map((line) => h("p", "dim", `${subject(entry)}: ${line}`)),
  );
  let linesLeft = OPEN_LINES;
  const sections = paged(changed, PAGE, (change) => {
    const { diff, turns: [first] } = change;
    const files = [...splitPatch(diff.patch ?? "")].map(([path, lines]) => {
      linesLeft -= lines.length;
      return collapsible([h("code", {}, path)], () => hunks(lines), linesLeft > 0);
    });
    const title = h("div", "heading", changeTitle(change), ...verdict(first));
    const header = h("header", {}, title, changeSize(diff), ...actions(change.turns));
    const body = diff.patch === null ? [tooLarge(job, first)] : files;
    return h("article", { class: "diff", "data-status": statusOf(first) }, header, failure(first), ...body);
  });
  return [
    ...sections,
    ...notes,
    unchanged.length > 0 &&
      (changed.length + notes.length
        ? h("p", "dim", `No changes on ${listNames(unchanged)}.`)
        : placeholder("No changes", "The tasks have left their folders as they were.")),
    ...faultNotices(results),
  ];
}
