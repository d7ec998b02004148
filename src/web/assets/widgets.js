// Elements that several views use.

import { arrange, button, fill, h, labeled, setText } from "./dom.js";
import { STATUSES, groupBy, listNames, subject } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * Renders Markdown's code and bold. All else, links and images included, stays as typed.
 * @param {string} text
 */
export function prose(text) {
  const inline = (/** @type {string} */ part) =>
    part.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((piece, n) => {
      if (n % 2 === 0) return piece;
      return piece[0] === "`" ? h("code", {}, piece.slice(1, -1)) : h("b", {}, piece.slice(2, -2));
    });
  const nodes = document.createDocumentFragment();
  text.split(/(?:^|\n)```[\w+-]*(?:\n|$)/).forEach((part, n) => {
    for (const node of n % 2 ? [h("pre", {}, part)] : inline(part)) nodes.append(node);
  });
  return nodes;
}

/**
 * @param {Fault} fault
 * @param {string} [who]
 */
export function faultNotice({ message, hint }, who) {
  const summary = h("p", {}, who && h("b", {}, `${who}: `), message);
  return h("div", "problem", summary, hint && h("p", "dim", prose(hint)));
}

/**
 * One notice for each distinct error among `entries`.
 * @param {ReportEntry<unknown>[]} entries
 */
export function faultNotices(entries) {
  const failed = entries.filter((entry) => entry.error);
  const groups = groupBy(failed, (entry) => entry.error?.message ?? "");
  return [...groups.values()].map((same) =>
    faultNotice(/** @type {Fault} */ (same[0].error), listNames(same.map(subject))),
  );
}

/**
 * Runs `work`, and shows in `container` what it returns, or its error.
 * @param {HTMLElement} container
 * @param {() => Promise<Child[] | void>} work
 */
export async function showFaults(container, work) {
  fill(container, ...((await work().catch((fault) => [faultNotice(fault)])) ?? []));
}

/**
 * A notice that some hosts are missing from a view. It expands to show their errors.
 * @param {ReportEntry<unknown>[]} entries
 */
export function incompleteNotice(entries) {
  const failed = entries.filter((entry) => entry.error).map(subject);
  const summary = [badge("warning", "Incomplete"), h("span", "dim", `Trouble on ${listNames(failed)}`)];
  const details = () => h("div", "outcome", ...faultNotices(entries));
  return failed.length > 0 && h("div", "panel gaps", collapsible(summary, details));
}

/**
 * A message that is shown where there is no content.
 * @param {string} title
 * @param {string} [advice]
 */
export function placeholder(title, advice) {
  return h("div", "empty", h("p", {}, title), advice && h("p", "dim", prose(advice)));
}

/**
 * @param {string} status
 * @param {string} label
 */
export const badge = (status, label) => h("span", `status ${status}`, label);

/**
 * The status of a job that matters most, and how many of its tasks have it.
 * @param {JobOverview} job
 */
export function jobBadge({ statuses }) {
  const total = Object.values(statuses).reduce((sum, n) => sum + n, 0);
  const first = /** @type {Status[]} */ (Object.keys(STATUSES)).find((status) => statuses[status]) ?? "ok";
  return badge(first, STATUSES[first] + (statuses[first] === total ? "" : ` ${statuses[first]}/${total}`));
}

/**
 * @param {string} tone `good`, `bad`, `warn`, or empty.
 * @param {string} label
 * @param {string} [title]
 */
export const tag = (tone, label, title) => h("span", { class: `tag ${tone}`, title }, label);

/**
 * A bar with a part for each share.
 * @param {string} label
 * @param {[string, number][]} shares A class, and a fraction of the whole.
 */
export function meter(label, shares) {
  const parts = shares.map(([name, share]) => {
    const part = h("span", name);
    part.style.width = `${100 * share}%`;
    return part;
  });
  return h("span", { class: "meter", role: "img", title: label, "aria-label": label }, ...parts);
}

/**
 * Draws the first `size` items, and a button that draws as many more.
 * @template T
 * @param {T[]} items
 * @param {number} size
 * @param {(item: T) => HTMLElement} draw
 * @returns {HTMLElement[]}
 */
export function paged(items, size, draw) {
  const rest = items.slice(size);
  const more = button(`Show more (${rest.length} left)`, () => more.replaceWith(...paged(rest, size, draw)), "more");
  return [...items.slice(0, size).map(draw), ...(rest.length ? [more] : [])];
}

/**
 * @param {number} added
 * @param {number} removed
 */
export const lineCounts = (added, removed) =>
  h("span", "counts", h("span", "added", `+${added}`), h("span", "removed", `−${removed}`));

/**
 * A text filter, and a toggle for each kind of item.
 * @param {string} label
 * @param {() => void} onChange
 */
export function filterBar(label, onChange) {
  const input = h("input", { type: "search", ...labeled(label), "data-key": "/" });
  const chips = h("div", { class: "chips", role: "group", "aria-label": "Show only" });
  /** @type {Map<string, HTMLButtonElement>} */
  const known = new Map();
  let only = "";
  input.addEventListener("input", onChange);

  /** @param {string} kind */
  function toggle(kind) {
    only = only === kind ? "" : kind;
    onChange();
  }

  return {
    input,
    chips,
    /**
     * @param {string[]} kinds
     * @param {string[]} words
     */
    matches(kinds, words) {
      const text = input.value.trim().toLowerCase();
      return (!only || kinds.includes(only)) && words.some((word) => word.toLowerCase().includes(text));
    },
    /**
     * @param {Record<string, string>} labels
     * @param {Map<string, unknown[]>} groups
     */
    showCounts(labels, groups) {
      const kinds = Object.keys(labels).filter((kind) => groups.has(kind) || kind === only);
      const shown = kinds.map((kind) => {
        const chip = known.get(kind) ?? button("", () => toggle(kind), `chip status ${kind}`);
        known.set(kind, chip);
        setText(chip, `${labels[kind]} ${groups.get(kind)?.length ?? 0}`);
        chip.setAttribute("aria-pressed", String(kind === only));
        return chip;
      });
      arrange(chips, shown);
    },
  };
}

/**
 * Returns a function that fills `container` with the result of `load`, or with its error. When
 * calls overlap, the latest wins.
 * @param {HTMLElement} container
 * @param {string} loadingText
 * @param {() => Promise<Child[]>} load
 */
export function loader(container, loadingText, load) {
  let latest = 0;
  return async function reload() {
    const call = ++latest;
    container.setAttribute("aria-busy", "true");
    if (!container.hasChildNodes()) fill(container, placeholder(loadingText));
    const content = await load().catch((fault) => [
      h("div", "empty", faultNotice(fault), button("Try again", reload)),
    ]);
    if (call !== latest) return;
    container.removeAttribute("aria-busy");
    fill(container, ...content);
  };
}

/**
 * An expandable row. Its content is built when it is first opened.
 * @param {Child[]} summary
 * @param {() => HTMLElement} content
 * @param {boolean} [open]
 */
export function collapsible(summary, content, open = false) {
  const heading = h("summary", {}, ...summary);
  const details = h("details", { class: "fold", open }, heading, open && content());
  details.addEventListener("toggle", () => {
    if (details.childElementCount === 1) details.append(content());
  });
  return details;
}
