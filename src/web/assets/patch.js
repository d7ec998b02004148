// Splits a patch into its files, and draws each one's hunks with line numbers.

import { h } from "./dom.js";
import { escapeInvisible } from "./format.js";

/**
 * The lines of each file's part of a patch, by the file's path.
 * @param {string} patch
 */
export function splitPatch(patch) {
  /** @type {Map<string, string[]>} */
  const files = new Map();
  for (const text of patch ? patch.split(/(?<=\n)(?=diff --git )/) : []) {
    const lines = text.replace(/\n$/, "").split("\n");
    const path = escapeInvisible(pathOf(lines));
    // A file that becomes a link has two parts.
    files.set(path, [...(files.get(path) ?? []), ...lines]);
  }
  return files;
}

/**
 * A line for each kind of work that the patch does not hold.
 * @param {Pick<Diff, "unwatched" | "nested" | "ignored">} diff
 */
export function leftOut({ unwatched, nested, ignored }) {
  const kinds = {
    "too large to watch": unwatched,
    "work inside a nested repository": nested,
    "ignored files written": ignored,
  };
  return Object.entries(kinds).flatMap(([kind, paths]) =>
    paths?.length ? [`left out, ${kind}: ${escapeInvisible(paths.join(", "))}`] : [],
  );
}

/** @param {string[]} lines One file's part of a patch. */
function pathOf(lines) {
  const paths = lines[0].slice("diff --git ".length);
  const unmoved = /^"?a\/(.+?)"? "?b\/\1"?$/.exec(paths);
  return unmoved?.[1] ?? paths.replace(/^a\/(.+) b\//, "$1 → ");
}

/** @param {string[]} lines */
export function hunks(lines) {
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
    if (line.startsWith("diff --git ")) isInHunk = false;
    const range = /^@@ -(\d+)(?:,\d+)? \+(\d+)/.exec(line);
    if (range) {
      before = Number(range[1]);
      after = Number(range[2]);
      isInHunk = true;
      row("range", line);
    } else if (!isInHunk) {
      if (line === "GIT binary patch")
        return h("div", "hunks", h("div", "range", h("span", {}, "Binary file")));
      if (!/^(diff|index|---|\+\+\+) /.test(line)) row("range", line);
    } else if (line[0] === "+") row("plus", line, undefined, after++);
    else if (line[0] === "-") row("minus", line, before++);
    else if (line[0] === "\\") row("range", line);
    else row("same", line, before++, after++);
  }
  return table;
}
