// Keyboard shortcuts. None of them approves, cancels or sends anything.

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
 * Focuses the view's first element whose `data-key` is `key`, or follows it if it is a link.
 * @param {string} key
 */
function goTo(key) {
  const target = document.querySelector(`#view [data-key="${CSS.escape(key)}"]`);
  if (target instanceof HTMLAnchorElement) target.click();
  else if (target instanceof HTMLElement) target.focus();
  return target !== null;
}

/** @param {(hash: string) => void} open Shows a view at once. */
export function listenForKeys(open) {
  /** @type {Record<string, () => void>} */
  const actions = {
    1: () => open("#/"),
    2: () => open("#/deferred"),
    3: () => open("#/tokens"),
    n() {
      open("#/");
      goTo("n");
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
    const fields = "textarea, select, input:not([type=checkbox])";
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
