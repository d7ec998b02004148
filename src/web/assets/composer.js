// A box for a prompt. Its draft survives a reload, and sending one draft twice starts one job.

import { fill, h, labeled, setText } from "./dom.js";
import { faultNotice } from "./widgets.js";

/**
 * @param {object} options
 * @param {string} options.name The name under which the draft is saved.
 * @param {string} options.label
 * @param {string} options.key The shortcut that focuses the box.
 * @param {import("./dom.js").Child[]} [options.extras]
 * @param {(prompt: string, requestId: string) => Promise<void>} options.send
 */
export function composer({ name, label, key, extras = [], send }) {
  const text = h("textarea", { ...labeled(label), "data-key": key, rows: "1" });
  const submit = h("button", { class: "primary", title: "Ctrl+Enter" });
  const errors = h("div", { role: "alert" });
  const root = h("form", "composer", text, h("div", "actions", ...extras, submit), errors);
  // The page may be left while the draft is being sent, so the request id is saved with it.
  const draftKey = `draft ${name}`;
  const saved = JSON.parse(sessionStorage.getItem(draftKey) ?? "{}");
  let requestId = saved.requestId ?? crypto.randomUUID();
  let isPossible = false;
  let isSending = false;

  function updateControls() {
    text.readOnly = isSending;
    submit.disabled = !isPossible || isSending || !text.value.trim();
  }

  text.value = saved.text ?? "";
  root.addEventListener("input", () => {
    requestId = crypto.randomUUID();
    updateControls();
    sessionStorage.setItem(draftKey, JSON.stringify({ text: text.value, requestId }));
  });
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit.click();
  });
  root.addEventListener("submit", async (event) => {
    event.preventDefault();
    isSending = true;
    updateControls();
    fill(errors);
    try {
      await send(text.value, requestId);
      text.value = "";
      sessionStorage.removeItem(draftKey);
    } catch (fault) {
      fill(errors, faultNotice(/** @type {Error} */ (fault)));
    }
    isSending = false;
    updateControls();
  });

  return {
    root,
    /**
     * @param {string} action
     * @param {boolean} possible
     */
    setAction(action, possible) {
      setText(submit, action);
      isPossible = possible;
      updateControls();
    },
  };
}
