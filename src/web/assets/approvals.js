// The approvals that wait for a person. Hosts that ask for exactly the same thing share a row.

import { request } from "./api.js";
import { arrange, button, fill, h, labeled } from "./dom.js";
import { escapeInvisible, groupBy, listNames, subject } from "./format.js";
import { faultNotice, faultNotices } from "./widgets.js";

/** How long Approve stays disabled after a row appears or moves. */
const APPROVE_DELAY_MS = 500;

const QUESTIONS = {
  command: "Run this command?",
  edit: "Edit these files?",
  permissions: "Grant these permissions?",
  tool: "Use this tool?",
  question: "Codex asks",
};

/** @param {string} job */
export function approvalList(job) {
  const list = h("div", "asks");
  const errors = h("div", { role: "alert" });
  /** @type {Map<string, ReturnType<typeof approvalRow>>} */
  let rows = new Map();
  let shownIds = "";

  /**
   * The server gives the answer only to the approvals that are named here.
   * @param {Turn[]} turns
   * @param {ApprovalAnswer} answer
   */
  async function send(turns, answer) {
    const requests = turns.map((turn) => ({ turn: turn.id, id: turn.result?.request?.id }));
    try {
      const { results } = await request(`jobs/${job}/answer`, { requests, answer });
      fill(errors, ...faultNotices(results));
    } catch (fault) {
      fill(errors, faultNotice(/** @type {Error} */ (fault)));
    }
  }

  return {
    root: h("div", { "aria-live": "polite" }, list, errors),
    /** @param {Turn[]} turns */
    show(turns) {
      const waiting = turns.filter((turn) => turn.status === "needs_input" && turn.result?.request);
      const ids = waiting.map((turn) => `${turn.id} ${turn.result?.request?.id}`).join();
      if (ids === shownIds) return;
      shownIds = ids;
      const groups = groupBy(waiting, (turn) => JSON.stringify({ ...turn.result?.request, id: 0 }));
      const previous = rows;
      rows = new Map();
      for (const [key, same] of groups) {
        const approval = /** @type {Approval} */ (same[0].result?.request);
        const row = previous.get(key) ?? approvalRow(approval, send);
        row.setTurns(same);
        rows.set(key, row);
      }
      arrange(list, [...rows.values()].map((row) => row.root));
    },
  };
}

/**
 * @param {Approval} approval
 * @param {(turns: Turn[], answer: ApprovalAnswer) => Promise<void>} send
 */
function approvalRow(approval, send) {
  /** @type {Turn[]} */
  let turns = [];
  let timer = 0;
  const hostNames = h("b");
  const answerInput = h("input", { type: "text", ...labeled("Your answer"), required: true });
  const isQuestion = approval.kind === "question";
  const accept = h("button", "primary", isQuestion ? "Answer" : "Approve");
  const deny = button("Deny", () => answer("deny"));
  const controls = h("fieldset", "actions", isQuestion && answerInput, accept, deny);
  const reason = approval.reason && h("span", "dim", escapeInvisible(approval.reason));
  const heading = h("p", {}, hostNames, ` ${QUESTIONS[approval.kind]} `, reason);
  const asked = h(isQuestion ? "p" : "pre", "wish", escapeInvisible(approval.subject));
  const text = h("div", {}, heading, asked);
  const root = h("form", { class: "ask", tabindex: "-1", "data-key": "a" }, text, controls);

  /** @param {ApprovalAnswer} given */
  async function answer(given) {
    controls.disabled = true;
    await send(turns, given);
    controls.disabled = false;
  }

  root.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!accept.hasAttribute("aria-disabled"))
      answer(isQuestion ? { text: answerInput.value } : "approve");
  });
  return {
    root,
    /**
     * Disables Approve briefly, so that a click aimed at the previous row cannot approve this one.
     * @param {Turn[]} same
     */
    setTurns(same) {
      turns = same;
      hostNames.textContent = listNames(same.map(subject));
      hostNames.title = same.map(subject).join(", ");
      if (isQuestion) return;
      accept.textContent = same.length > 1 ? `Approve on ${same.length}` : "Approve";
      accept.setAttribute("aria-disabled", "true");
      clearTimeout(timer);
      timer = setTimeout(() => accept.removeAttribute("aria-disabled"), APPROVE_DELAY_MS);
    },
  };
}
