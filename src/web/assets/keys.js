// Keyboard shortcuts. None of them approves, cancels, commits or sends anything.

import { byId } from "./dom.js";

/** @param {number} step */
function stepThroughJobs(step) {
  const links = [...byId("jobs").querySelectorAll("a")];
  const next =
    links[links.findIndex((link) => link.getAttribute("aria-current") === "page") + step];
  next?.focus();
  next?.click();
}

/**
 * Moves the focus through the links of the view's lists. Returns whether the view has any.
 * @param {number} step
 */
function stepThroughRows(step) {
  const links = [...byId("view").querySelectorAll("a")].filter((link) => link.matches(".row > a"));
  const index = links.findIndex((link) => link.parentElement?.contains(document.activeElement));
  links[Math.max(index + step, 0)]?.focus();
  return links.length > 0;
}

/**
 * Clicks the link or the button whose `data-key` is `key`, or focuses any other such element. A key
 * of a list's row works only in the row that has the focus.
 * @param {string} key
 */
function goTo(key) {
  const selector = `[data-key="${CSS.escape(key)}"]:not([hidden], .row *)`;
  const inRow = document.activeElement?.closest(".row")?.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const target = inRow ?? byId("view").querySelector(selector);
  if (target instanceof HTMLAnchorElement || target instanceof HTMLButtonElement) target.click();
  else if (target instanceof HTMLElement) target.focus();
  return target !== null;
}

/** @param {(hash: string) => void} open Shows a view at once. */
export function listenForKeys(open) {
  /** @type {Record<string, () => void>} */
  const actions = {
    i: () => open("#/"),
    1: () => open("#/fleet"),
    2: () => open("#/deferred"),
    3: () => open("#/tokens"),
    4: () => open("#/schedules"),
    n() {
      open("#/new");
      goTo("n");
    },
    s() {
      open("#/jobs");
      goTo("/");
    },
    j: () => stepThroughJobs(1),
    k: () => stepThroughJobs(-1),
    t: () => byId("theme").click(),
    "?": () => byId("help").click(),
  };
  document.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]"))
      return;
    const step = { ArrowDown: 1, ArrowUp: -1 }[key];
    if (step && stepThroughRows(step)) event.preventDefault();
    const fields = "textarea, select, input:not([type=checkbox], [type=radio])";
    if (target instanceof HTMLElement && target.matches(fields)) {
      if (key !== "Escape" || event.isComposing) return;
      // By default Escape clears a filter, which would widen what Reply and Cancel act on.
      event.preventDefault();
      target.blur();
      return;
    }
    actions[key]?.();
    if (key in actions || goTo(key)) event.preventDefault();
  });
}
