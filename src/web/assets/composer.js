// A box for a prompt. Its draft survives a reload, and sending it twice starts it once.

import { fill, h, write } from "./dom.js";
import { problem } from "./parts.js";

/**
 * @param {object} options
 * @param {string} options.name Tells its draft from the others.
 * @param {string} options.label
 * @param {string} options.key The key that leads to it.
 * @param {import("./dom.js").Child[]} [options.extras]
 * @param {(prompt: string, requestId: string) => Promise<void>} options.send
 */
export function composer({ name, label, key, extras = [], send }) {
  const text = h("textarea", {
    placeholder: label,
    "aria-label": label,
    "data-key": key,
    rows: "1",
  });
  const submit = h("button", { class: "primary", title: "Ctrl+Enter" });
  const trouble = h("div", { role: "alert" });
  const root = h("form", "composer", text, h("div", "actions", ...extras, submit), trouble);
  // The draft may be on its way when the page is left, so its request id is kept with it.
  const draft = `draft ${name}`;
  const kept = JSON.parse(sessionStorage.getItem(draft) ?? "{}");
  let requestId = kept.requestId ?? crypto.randomUUID();
  let isPossible = false;
  let isSending = false;

  function settle() {
    text.readOnly = isSending;
    submit.disabled = !isPossible || isSending || !text.value.trim();
  }

  text.value = kept.text ?? "";
  root.addEventListener("input", () => {
    requestId = crypto.randomUUID();
    settle();
    sessionStorage.setItem(draft, JSON.stringify({ text: text.value, requestId }));
  });
  text.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit.click();
  });
  root.addEventListener("submit", async (event) => {
    event.preventDefault();
    isSending = true;
    settle();
    fill(trouble);
    try {
      await send(text.value, requestId);
      text.value = "";
      sessionStorage.removeItem(draft);
    } catch (fault) {
      fill(trouble, problem(/** @type {Error} */ (fault)));
    }
    isSending = false;
    settle();
  });

  return {
    root,
    /**
     * @param {string} action
     * @param {boolean} possible
     */
    offer(action, possible) {
      write(submit, action);
      isPossible = possible;
      settle();
    },
  };
}
