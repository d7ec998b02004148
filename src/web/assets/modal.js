// Dialogs over the page: one that only shows something, and one that asks before it acts.

import { button, fill, h } from "./dom.js";
import { showFaults } from "./widgets.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * @param {string} title
 * @param {HTMLElement} body
 * @param {string} [style]
 */
export function showModal(title, body, style = "") {
  const dialog = h("dialog", { class: `modal ${style}`, "aria-label": title });
  const close = button("✕", () => dialog.close(), "quiet");
  close.setAttribute("aria-label", "Close");
  dialog.append(h("h1", {}, title), body, close);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function closeModals() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

/**
 * @param {object} options
 * @param {string} options.title
 * @param {Child[]} options.content
 * @param {string} options.action The label of the button that acts.
 * @param {string} [options.style] That button's class.
 * @param {Promise<void>} [options.ready] The button is disabled until the content has been loaded.
 * @param {() => Promise<Child[]>} options.act Returns its report. With an empty one, the dialog closes.
 */
export function askFirst({ title, content, action, style = "primary", ready, act }) {
  const errors = h("div", { role: "alert" });
  const submit = h("button", { class: style, disabled: Boolean(ready) }, action);
  ready?.then(() => (submit.disabled = false));
  // Unless there is a field to fill in, the focus is on the button that does nothing.
  const back = button("Back", () => dialog.close());
  const fields = h("fieldset", {}, ...content, errors, h("div", "actions", back, submit));
  const form = h("form", {}, fields);
  let dialog = showModal(title, form);
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit.click();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    fields.disabled = true;
    submit.textContent = "Working…";
    const done = button("Done", () => dialog.close());
    await showFaults(errors, async () => {
      const report = (await act()).filter(Boolean);
      fill(fields, h("div", "report", ...report), h("div", "actions", done));
      if (!report.length) fields.remove();
    });
    fields.disabled = false;
    submit.textContent = action;
    if (!fields.parentNode) dialog.close();
    // A person who has closed the dialog meanwhile must still learn how it went.
    else if (!dialog.open) dialog = showModal(title, form);
    (form.contains(done) ? done : submit).focus();
  });
}
