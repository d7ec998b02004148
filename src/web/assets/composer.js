// A form for a prompt. Its draft survives a reload, and sending one draft twice starts one job.

import { fill, h, labeled, setText } from "./dom.js";
import { showFaults } from "./widgets.js";

/**
 * Changes fields of a draft whose form is not on the page.
 * @param {string} name
 * @param {Record<string, string>} values
 */
export function editDraft(name, values) {
  const saved = readDraft(name).values;
  sessionStorage.setItem(`draft ${name}`, JSON.stringify({ values: { ...saved, ...values } }));
}

/**
 * @param {string} name
 * @returns {{values?: Record<string, string>, requestId?: string}}
 */
const readDraft = (name) => JSON.parse(sessionStorage.getItem(`draft ${name}`) ?? "{}");

/**
 * @param {object} options
 * @param {string} options.name The name under which the draft is saved.
 * @param {string} options.label
 * @param {string} options.key The shortcut that focuses the box.
 * @param {HTMLElement} [options.settings] More fields. Those with a name are saved, and outlast the prompt.
 * @param {HTMLElement} [options.summary] Shown beside the buttons.
 * @param {(prompt: string, requestId: string, isOther: boolean) => Promise<void>} options.send
 */
export function composer({ name, label, key, settings, summary, send }) {
  const text = h("textarea", { ...labeled(label), name: "prompt", "data-key": key, rows: "1" });
  const submit = h("button", { class: "primary", title: "Ctrl+Enter" });
  const other = h("button", { hidden: true });
  const errors = h("div", { role: "alert" });
  const root = h("form", "composer", text, settings, h("div", "actions", summary, other, submit), errors);
  const fields = /** @type {HTMLInputElement[]} */ ([...root.querySelectorAll("[name]")]);
  const valueKey = (/** @type {HTMLInputElement} */ field) =>
    field.type === "radio" ? `${field.name} ${field.value}` : field.name;
  const isToggle = (/** @type {HTMLInputElement} */ field) => field.type === "checkbox" || field.type === "radio";
  const saved = readDraft(name);
  let requestId = saved.requestId ?? crypto.randomUUID();
  let isPossible = false;
  let isSending = false;

  // The page may be left while the draft is being sent, so the request id is saved with it.
  function save() {
    const values = fields.map((field) => [valueKey(field), isToggle(field) ? String(field.checked) : field.value]);
    sessionStorage.setItem(`draft ${name}`, JSON.stringify({ values: Object.fromEntries(values), requestId }));
  }

  function onEdit() {
    requestId = crypto.randomUUID();
    updateControls();
    save();
  }

  function updateControls() {
    text.readOnly = isSending;
    submit.disabled = other.disabled = !isPossible || isSending || !text.value.trim();
  }

  for (const field of fields) {
    const value = saved.values?.[valueKey(field)];
    if (value !== undefined && isToggle(field)) field.checked = value === "true";
    else if (value !== undefined) field.value = value;
  }
  root.addEventListener("input", onEdit);
  root.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    // Enter alone would send the form from any of its one-line fields.
    if (event.target instanceof HTMLInputElement) event.preventDefault();
    if (event.ctrlKey || event.metaKey) submit.click();
  });
  root.addEventListener("submit", async (event) => {
    event.preventDefault();
    isSending = true;
    updateControls();
    save();
    fill(errors);
    await showFaults(errors, async () => {
      await send(text.value, requestId, event.submitter === other);
      text.value = "";
      onEdit();
    });
    isSending = false;
    updateControls();
  });

  return {
    root,
    text,
    /**
     * @param {string} action
     * @param {boolean} possible
     * @param {string | false} [otherAction] The label of a second button, for which `isOther` is true.
     */
    setAction(action, possible, otherAction = false) {
      setText(submit, action);
      setText(other, otherAction || "");
      other.hidden = !otherAction;
      isPossible = possible;
      updateControls();
    },
    /** @param {string} words */
    setLabel(words) {
      for (const [attribute, value] of Object.entries(labeled(words))) text.setAttribute(attribute, value);
    },
  };
}
