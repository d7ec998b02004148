// The requests that wait for a person. Hosts that ask the very same thing share a row.

import { request } from "./api.js";
import { arrange, button, fill, h } from "./dom.js";
import { problem, problems } from "./parts.js";
import { groupBy, names, spelledOut, subject } from "./words.js";

/** @typedef {import("./types.js").Turn} Turn */
/** @typedef {import("./types.js").Request} Request */

/** How long a row that has just appeared or moved takes no approval, in milliseconds. */
const SETTLING = 500;

const WISHES = {
  command: "Run this command?",
  edit: "Edit these files?",
  permissions: "Grant these permissions?",
  tool: "Use this tool?",
  question: "Codex asks",
};

/** @param {string} job */
export function askList(job) {
  const list = h("div", "asks");
  const trouble = h("div", { role: "alert" });
  /** @type {Map<string, ReturnType<typeof askRow>>} */
  let rows = new Map();
  let before = "";

  /**
   * The server delivers it only to these very requests.
   * @param {Turn[]} turns
   * @param {"approve" | "deny" | {text: string}} answer
   */
  async function send(turns, answer) {
    const requests = turns.map((turn) => ({ turn: turn.id, id: turn.result?.request?.id }));
    try {
      fill(
        trouble,
        ...problems((await request(`jobs/${job}/answer`, { requests, answer })).results),
      );
    } catch (fault) {
      fill(trouble, problem(/** @type {Error} */ (fault)));
    }
  }

  return {
    root: h("div", { "aria-live": "polite" }, list, trouble),
    /** @param {Turn[]} turns */
    show(turns) {
      const waiting = turns.filter((turn) => turn.status === "needs_input" && turn.result?.request);
      const now = waiting.map((turn) => `${turn.id} ${turn.result?.request?.id}`).join();
      if (now === before) return;
      before = now;
      const groups = groupBy(waiting, (turn) => JSON.stringify({ ...turn.result?.request, id: 0 }));
      rows = new Map(
        [...groups].map(([key, same]) => {
          const row =
            rows.get(key) ?? askRow(/** @type {Request} */ (same[0].result?.request), send);
          row.offer(same);
          return [key, row];
        }),
      );
      arrange(
        list,
        [...rows.values()].map((row) => row.root),
      );
    },
  };
}

/**
 * @param {Request} asked
 * @param {(turns: Turn[], answer: "approve" | "deny" | {text: string}) => Promise<void>} send
 */
function askRow(asked, send) {
  /** @type {Turn[]} */
  let turns = [];
  let timer = 0;
  const who = h("b");
  const words = h("input", {
    type: "text",
    "aria-label": "Your answer",
    placeholder: "Your answer",
    required: true,
  });
  const isQuestion = asked.kind === "question";
  const accept = h("button", "primary", isQuestion ? "Answer" : "Approve");
  const controls = h(
    "fieldset",
    "actions",
    isQuestion && words,
    accept,
    button("Deny", () => answer("deny")),
  );
  const root = h(
    "form",
    { class: "ask", tabindex: "-1", "data-key": "a" },
    h(
      "div",
      {},
      h(
        "p",
        {},
        who,
        ` ${WISHES[asked.kind]} `,
        asked.reason && h("span", "dim", spelledOut(asked.reason)),
      ),
      h(isQuestion ? "p" : "pre", "wish", spelledOut(asked.subject)),
    ),
    controls,
  );

  /** @param {"approve" | "deny" | {text: string}} given */
  async function answer(given) {
    controls.disabled = true;
    await send(turns, given);
    controls.disabled = false;
  }

  root.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!accept.hasAttribute("aria-disabled"))
      answer(isQuestion ? { text: words.value } : "approve");
  });
  return {
    root,
    /**
     * A click that was meant for what stood here a moment ago must not approve this.
     * @param {Turn[]} same
     */
    offer(same) {
      turns = same;
      who.textContent = names(same.map(subject));
      who.title = same.map(subject).join(", ");
      if (isQuestion) return;
      accept.textContent = same.length > 1 ? `Approve on ${same.length}` : "Approve";
      accept.setAttribute("aria-disabled", "true");
      clearTimeout(timer);
      timer = setTimeout(() => accept.removeAttribute("aria-disabled"), SETTLING);
    },
  };
}
