// A job's diffs. Tasks that made the same change share one.

import { h } from "./dom.js";
import { count, escapeInvisible, groupBy, listNames, subject } from "./format.js";
import { collapsible, faultNotices, lineCounts, placeholder } from "./widgets.js";

/** @typedef {{files: string[], added: number, removed: number, patch: string | null} & LeftOut} Diff */
/** @typedef {{unwatched?: string[], nested?: string[], ignored?: string[]}} LeftOut */

/** Files start out open until this many lines are on the page. */
const OPEN_LINES = 1500;

/**
 * @param {FleetReport<Diff>} report
 * @param {string} job
 */
export function changes({ results }, job) {
  const changed = results.filter((entry) => entry.result?.files.length);
  const unchanged = results
    .filter((entry) => entry.result && !entry.result.files.length && !leftOut(entry.result).length)
    .map(subject);
  const notes = results.flatMap((entry) =>
    leftOut(entry.result ?? {}).map((line) => h("p", "dim", `${subject(entry)}: left out, ${line}`)),
  );
  let linesLeft = OPEN_LINES;
  const groups = groupBy(changed, (entry) => entry.result?.patch ?? subject(entry));
  const sections = [...groups.values()].map((same) => {
    const { files, added, removed, patch } = /** @type {Diff} */ (same[0].result);
    const parts = patch?.split(/^(?=diff --git )/m).map((text) => {
      const lines = text.replace(/\n$/, "").split("\n");
      linesLeft -= lines.length;
      return collapsible([h("code", {}, escapeInvisible(pathOf(lines)))], () => hunks(lines), linesLeft > 0);
    });
    const subjects = same.map(subject);
    const title = h("h2", { title: subjects.join(", ") }, listNames(subjects));
    const fileCount = h("span", "dim", count(files.length, "file"));
    const header = h("header", {}, title, fileCount, lineCounts(added, removed));
    const advice = `\`codex-fleet job apply ${job} -H ${same[0].host}\` brings it into a checkout.`;
    const body = parts ?? [placeholder("Too large to show here", advice)];
    return h("article", "diff", header, ...body);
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

/** @param {LeftOut} diff */
function leftOut({ unwatched, nested, ignored }) {
  const kinds = {
    "too large to watch": unwatched,
    "work inside a nested repository": nested,
    "ignored files written": ignored,
  };
  return Object.entries(kinds).flatMap(([kind, paths]) =>
    paths ? [`${kind}: ${escapeInvisible(paths.join(", "))}`] : [],
  );
}

/** @param {string[]} lines One file's part of a patch. */
function pathOf(lines) {
  const paths = lines[0].slice("diff --git ".length);
  const unmoved = /^"?a\/(.+?)"? "?b\/\1"?$/.exec(paths);
  return unmoved?.[1] ?? paths.replace(/^a\/(.+) b\//, "$1 → ");
}

/** @param {string[]} lines */
function hunks(lines) {
  const table = h("div", "hunks");
  let before = 0;
  let after = 0;
  let isInHunk = false;
  /**
   * @param {string} kind
   * @param {string} text
   * @param {number} [old]
   * @param {number} [now]
   */
  const row = (kind, text, old, now) => {
    const attributes = { class: kind, "data-old": old?.toString(), "data-new": now?.toString() };
    table.append(h("div", attributes, h("span", {}, escapeInvisible(text))));
  };
  for (const line of lines.slice(1).map((raw) => raw.replace(/\r$/, ""))) {
    const range = /^@@ -(\d+)(?:,\d+)? \+(\d+)/.exec(line);
    if (range) {
      before = Number(range[1]);
      after = Number(range[2]);
      isInHunk = true;
      row("range", line);
    } else if (!isInHunk) {
      if (line === "GIT binary patch")
        return h("div", "hunks", h("div", "range", h("span", {}, "Binary file")));
      if (!/^(index|---|\+\+\+) /.test(line)) row("range", line);
    } else if (line[0] === "+") row("plus", line, undefined, after++);
    else if (line[0] === "-") row("minus", line, before++);
    else if (line[0] === "\\") row("range", line);
    else row("same", line, before++, after++);
  }
  return table;
}
