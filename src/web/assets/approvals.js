// The approvals and questions that wait for a person. Hosts that ask for exactly the same thing share a row.

import { request } from "./api.js";
import { arrange, button, h, keyed, labeled } from "./dom.js";
import { escapeInvisible, groupBy, isLive, listNames, subject } from "./format.js";
import { faultNotices, prose, showFaults } from "./widgets.js";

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
  const sameRequest = (/** @type {WaitingApproval} */ one) => JSON.stringify({ ...one.request, id: 0 });
  const approvalRows = keyed(
    (/** @type {WaitingApproval[]} */ same) => sameRequest(same[0]),
    (same) => approvalRow(same[0].request, answer),
  );
  const questionRows = keyed(
    (/** @type {OpenQuestion} */ question) => `${question.turn} ${question.text}`,
    (question) => questionRow(job, question, tell),
  );
  /** @type {OpenQuestion[]} */
  let open = [];
  let shownIds = "";

  /**
   * The server gives the answer only to the approvals that are named here.
   * @param {WaitingApproval[]} same
   * @param {ApprovalAnswer} given
   */
  function answer(same, given) {
    const requests = same.map((waiting) => ({ turn: waiting.turn, id: waiting.request.id }));
    return showFaults(errors, async () =>
      faultNotices((await request(`jobs/${job}/answer`, { requests, answer: given })).results),
    );
  }

  /**
   * Steers the turn that asked, or replies to it if it has ended by now. Returns whether that was taken.
   * @param {OpenQuestion} question
   * @param {string} prompt
   */
  async function tell(question, prompt) {
    const { status, position } = open.find(({ turn }) => turn === question.turn) ?? question;
    const path = `jobs/${job}/${isLive(status) ? "steer" : "reply"}`;
    await showFaults(errors, async () =>
      faultNotices((await request(path, { prompt, positions: [position] })).results),
    );
    return !errors.hasChildNodes();
  }

  return {
    root: h("div", { "aria-live": "polite" }, list, errors),
    /**
     * @param {WaitingApproval[]} approvals
     * @param {OpenQuestion[]} questions
     * @param {boolean} [hasMoved] Whether the list itself may have moved on the page.
     */
    show(approvals, questions, hasMoved = false) {
      open = questions;
      const ids = JSON.stringify([approvals.map((waiting) => [waiting.turn, waiting.request.id]), questions]);
      if (ids === shownIds && !hasMoved) return;
      shownIds = ids;
      const groups = [...groupBy(approvals, sameRequest).values()];
      const rows = approvalRows(groups);
      rows.forEach((row, n) => row.setWaiting(groups[n]));
      arrange(list, [...rows.map((row) => row.root), ...questionRows(questions)]);
    },
  };
}

/**
 * A question that the agent has asked without waiting for the answer.
 * @param {string} job
 * @param {OpenQuestion} question
 * @param {(question: OpenQuestion, text: string) => Promise<boolean>} tell
 */
function questionRow(job, question, tell) {
  const input = h("input", { type: "text", ...labeled("Your answer"), required: true });
  const controls = h("fieldset", "actions", input, h("button", "primary", "Answer"));
  const heading = h("p", {}, h("b", {}, subject(question)), " Codex asks ", h("span", "dim", "and did not wait"));
  const text = h("div", {}, heading, h("p", "wish", escapeInvisible(question.text)));
  const root = h("form", { class: "ask question", tabindex: "-1", "data-key": "a" }, text, controls);
  root.addEventListener("submit", async (event) => {
    event.preventDefault();
    controls.disabled = true;
    if (await tell(question, input.value)) controls.replaceWith(h("p", "dim", "Sent."));
    else controls.disabled = false;
  });
  // If this request fails, so does an answer, which then says why.
  const elsewhere = h("p", "dim", prose(`Answer it with \`codex-fleet job reply ${job}\`.`));
  request(`jobs/${job}/refusal`).then(({ refusal }) => refusal && controls.replaceWith(elsewhere), () => {});
  return root;
}

/**
 * @param {Approval} approval
 * @param {(same: WaitingApproval[], answer: ApprovalAnswer) => Promise<void>} send
 */
function approvalRow(approval, send) {
  /** @type {WaitingApproval[]} */
  let waiting = [];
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
    await send(waiting, given);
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
     * @param {WaitingApproval[]} same
     */
    setWaiting(same) {
      waiting = same;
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
