// Pieces that several views use.

import { arrange, button, fill, h, write } from "./dom.js";
import { groupBy, names, subject } from "./words.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {import("./types.js").Fault} Fault */

/**
 * Text with its code set apart. All other Markdown, links and images included, stays as typed.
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
export function problem({ message, hint }, who) {
  return h(
    "div",
    "problem",
    h("p", {}, who && h("b", {}, `${who}: `), message),
    hint && h("p", "dim", prose(hint)),
  );
}

/**
 * The errors among `entries`, each told once.
 * @param {import("./types.js").Entry<unknown>[]} entries
 */
export function problems(entries) {
  const groups = groupBy(
    entries.filter((it) => it.error),
    (it) => it.error?.message ?? "",
  );
  return [...groups.values()].map((same) =>
    problem(/** @type {Fault} */ (same[0].error), names(same.map(subject))),
  );
}

/**
 * Says that what follows lacks some hosts, and opens to say why.
 * @param {import("./types.js").Entry<unknown>[]} entries
 */
export function gaps(entries) {
  const failed = entries.filter((it) => it.error).map(subject);
  const summary = [badge("warning", "Incomplete"), h("span", "dim", `Trouble on ${names(failed)}`)];
  return (
    failed.length > 0 &&
    h(
      "div",
      "panel gaps",
      fold(summary, () => h("div", "outcome", ...problems(entries))),
    )
  );
}

/**
 * What stands in for content that is not there.
 * @param {string} title
 * @param {string} [advice]
 */
export function empty(title, advice) {
  return h("div", "empty", h("p", {}, title), advice && h("p", "dim", prose(advice)));
}

/**
 * @param {string} status
 * @param {string} label
 */
export const badge = (status, label) => h("span", `status ${status}`, label);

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
  const input = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    "data-key": "/",
  });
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
     * @param {string} kind
     * @param {string[]} words
     */
    passes(kind, words) {
      const text = input.value.trim().toLowerCase();
      return (!only || only === kind) && words.some((word) => word.toLowerCase().includes(text));
    },
    /**
     * @param {Record<string, string>} labels
     * @param {Map<string, unknown[]>} groups
     */
    tally(labels, groups) {
      const kinds = Object.keys(labels).filter((kind) => groups.has(kind) || kind === only);
      arrange(
        chips,
        kinds.map((kind) => {
          const chip = known.get(kind) ?? button("", () => toggle(kind), `chip status ${kind}`);
          known.set(kind, chip);
          write(chip, `${labels[kind]} ${groups.get(kind)?.length ?? 0}`);
          chip.setAttribute("aria-pressed", String(kind === only));
          return chip;
        }),
      );
    },
  };
}

/**
 * Fills `place` with what `load` brings, or says why it could not. A later call overtakes an
 * earlier one.
 * @param {HTMLElement} place
 * @param {string} meanwhile
 * @param {() => Promise<Child[]>} load
 */
export function loader(place, meanwhile, load) {
  let latest = 0;
  return async function reload() {
    const mine = ++latest;
    place.setAttribute("aria-busy", "true");
    if (!place.hasChildNodes()) fill(place, empty(meanwhile));
    const content = await load().catch((fault) => [
      h("div", "empty", problem(fault), button("Try again", reload)),
    ]);
    if (mine !== latest) return;
    place.removeAttribute("aria-busy");
    fill(place, ...content);
  };
}

/**
 * A row that opens, and makes its content when it first does.
 * @param {Child[]} summary
 * @param {() => HTMLElement} content
 * @param {boolean} [open]
 */
export function fold(summary, content, open = false) {
  const details = h(
    "details",
    { class: "fold", open },
    h("summary", {}, ...summary),
    open && content(),
  );
  details.addEventListener("toggle", () => {
    if (details.childElementCount === 1) details.append(content());
  });
  return details;
}
