// The view of one job: its tabs, its approvals, and the buttons that act on its tasks.

import { cancel, commit, failIfAllDid, push, retry, sendReply } from "./actions.js";
import { answerGrid } from "./answers.js";
import { request } from "./api.js";
import { approvalList } from "./approvals.js";
import { comparableSets } from "./compare.js";
import { composer } from "./composer.js";
import { arrange, button, fill, h, oncePerFrame, setText } from "./dom.js";
import {
  STATUSES, compact, count, formatTime, groupBy, isLive, jobAddress, listNames, statusOf, subject,
} from "./format.js";
import { showPrompts } from "./reading.js";
import { reviewPane } from "./review.js";
import { canCancel, canCommit, canPush, canReply, canSteer, withoutLosers } from "./task.js";
import { faultNotice, faultNotices, filterBar, prose } from "./widgets.js";

const TABS = { "": "Answers", changes: "Changes", compare: "Compare", pulls: "Pull requests" };

/**
 * Each has a label, a shortcut, the tasks that it takes of those shown, and its dialog.
 * @type {[string, string, (turns: Turn[]) => Turn[], (job: OpenJob, turns: Turn[]) => void][]}
 */
const ACTIONS = [
  ["Retry", "", (turns) => withoutLosers(turns).filter((turn) => turn.retry), retry],
  ["Commit", "c", (turns) => withoutLosers(turns).filter(canCommit), commit],
  ["Push", "p", (turns) => withoutLosers(turns).filter(canPush), push],
  ["Cancel", "", (turns) => turns.filter(canCancel), cancel],
];

/**
 * @param {string} id
 * @returns {PageView}
 */
export function jobView(id) {
  /** @type {OpenJob | undefined} */
  let job;
  /** @type {Turn[]} The latest turn of each task that passes the filter. Every action takes only these. */
  let shown = [];
  /** Whether the box's main button steers. It does not change under a draft while both are possible. */
  let isSteering = false;

  const redraw = oncePerFrame(draw);
  const title = h("h1", {}, "Loading…");
  const facts = h("span", "title");
  const notes = h("div", "notes");
  const errors = h("div", { role: "alert" });
  const approvals = approvalList(id);
  const filter = filterBar("Filter by host or task", redraw);
  const answers = answerGrid(id);
  const review = reviewPane();
  const tabs = Object.entries(TABS).map(([name, label]) => ({
    name,
    link: h("a", { href: jobAddress(id, name), hidden: name === "compare" || name === "pulls" }, label),
  }));
  const buttons = ACTIONS.map(([label, key, choose, open]) => {
    const act = () => job && open(job, choose(shown));
    const onClick = open === commit ? () => review.ifFresh(act) : act;
    const element = button(label, onClick, open === cancel ? "danger" : undefined);
    element.dataset.key = key;
    element.hidden = true;
    return element;
  });
  const toReply = () => withoutLosers(shown).filter(canReply);
  const toSteer = () => shown.filter(canSteer);
  const box = composer({
    name: id,
    label: "Reply in the same threads",
    key: "r",
    async send(prompt, requestId, isOther) {
      fill(errors);
      // A reply whose response was lost may be running by now. It is repeated, and never becomes steering.
      const earlier = JSON.parse(sessionStorage.getItem(`reply ${id}`) ?? "{}");
      if (earlier.requestId === requestId || isSteering === isOther) {
        /** @type {Pick<Turn, "position">[]} */
        const tasks = earlier.requestId === requestId ? earlier.tasks : toReply().map(({ position }) => ({ position }));
        sessionStorage.setItem(`reply ${id}`, JSON.stringify({ requestId, tasks }));
        fill(errors, ...faultNotices(await sendReply(id, tasks, prompt, requestId)));
        return;
      }
      const positions = toSteer().map((turn) => turn.position);
      /** @type {FleetReport<unknown>} */
      const { results } = await request(`jobs/${id}/steer`, { prompt, positions });
      const failed = faultNotices(failIfAllDid(results));
      const told = results.filter((entry) => !entry.error).map(subject);
      const sent = `Sent to ${listNames(told)}. Codex reads it before its next step.`;
      fill(errors, ...failed, told.length > 0 && h("p", "note", sent));
    },
  });
  const about = h("p", "about", facts, button("The whole prompt", () => showPrompts(id), "link"));
  const header = h("header", {}, h("div", "heading", title, about), h("div", "actions", ...buttons));
  const tabBar = h("nav", { class: "tabs", "aria-label": "Job" }, ...tabs.map((tab) => tab.link));
  const toolbar = h("div", "toolbar", tabBar, filter.chips, h("div", "actions", filter.input, ...review.controls));
  const root = h("section", "job", header, notes, approvals.root, toolbar, answers.root, review.root, errors, box.root);

  function draw() {
    if (!job) return;
    const asked = location.hash.split("/")[3] ?? "";
    const tab = Object.keys(TABS).includes(asked) ? asked : "";
    const cards = [...answers.cards.values()];
    const turns = cards.map((card) => card.turn);
    const passing = cards.filter(({ turn }) => tab || filter.matches([statusOf(turn)], [subject(turn)]));
    shown = passing.map((card) => card.lastStarted);
    answers.show(passing);
    answers.root.hidden = filter.chips.hidden = filter.input.hidden = Boolean(tab);
    review.show(job, cards.map((card) => card.lastStarted), tab);
    filter.showCounts(STATUSES, groupBy(turns, statusOf));
    approvals.show(turns.flatMap(waitingApproval), job.refusal ? [] : turns.flatMap(openQuestion));

    const history = cards.flatMap((card) => card.turns);
    const tokens = history.reduce((sum, { turn }) => sum + (turn.result?.usage?.totalTokens ?? 0), 0);
    const parts = [job.id, formatTime(job.createdAt), count(turns.length, "task"), `${compact(tokens)} tokens`];
    setText(facts, parts.slice(0, tokens ? 4 : 3).join(" · "));
    const warnings = h("div", {}, ...remarks(job, turns).map((text) => h("p", "note", prose(text))));
    if (!warnings.isEqualNode(notes.firstChild)) fill(notes, warnings);
    drawTabs(tab, comparableSets(job, turns).size > 0, turns.some((turn) => turn.pushed?.pullRequest));
    drawControls(job);
  }

  /**
   * @param {string} current
   * @param {boolean} canCompare
   * @param {boolean} hasPullRequests
   */
  function drawTabs(current, canCompare, hasPullRequests) {
    for (const { name, link } of tabs) {
      link.setAttribute("aria-current", name === current ? "page" : "false");
      link.hidden = name !== current && { compare: !canCompare, pulls: !hasPullRequests }[name] === true;
      link.dataset.key = { [current ? "" : "changes"]: "d", compare: "v" }[name] ?? "";
    }
  }

  /** @param {OpenJob} open */
  function drawControls({ refusal, narrowed }) {
    ACTIONS.forEach(([label, , choose, dialog], n) => {
      const { length } = choose(shown);
      buttons[n].hidden = !length || (Boolean(refusal) && dialog !== cancel);
      setText(buttons[n], `${label} ${length}`);
    });
    const ready = toReply().length;
    const steer = toSteer().length;
    if (!box.text.value || !ready || !steer) isSteering = steer > 0 && !ready;
    const labels = [ready ? `Reply to ${ready}` : "Reply", `Steer ${steer}`];
    const [main, other] = isSteering ? labels.reverse() : labels;
    box.root.hidden = Boolean(refusal);
    box.setAction(main, ready + steer > 0, ready > 0 && steer > 0 && other);
    if (!steer) errors.querySelector(".note")?.remove();
    const reply = narrowed ? "Reply in the same threads, with the hosts' own sandbox" : "Reply in the same threads";
    box.setLabel(steer ? (ready ? "Reply to the tasks that have ended, or steer the others" : "Steer Codex") : reply);
  }

  const missing = h("section");
  const page = h("div", "page", root);
  box.setAction("Reply", false);
  return {
    root: page,
    close: answers.close,
    update(update) {
      // Switch to the job's id, or an action could go to a newer job named `last`.
      if (update.job && update.job.id !== id) {
        location.replace(location.hash.replace(`/jobs/${id}`, `/jobs/${update.job.id}`));
        return;
      }
      if (update.error) fill(missing, h("div", "empty", faultNotice(update.error)));
      if (update.error !== undefined || update.job) arrange(page, [update.error ? missing : root]);
      if (update.job) {
        job = update.job;
        setText(title, job.title);
        title.title = job.title;
      }
      answers.update(update);
      if (update.turns || update.job || !update.progress) redraw();
    },
  };
}

/**
 * @param {Turn} turn
 * @returns {WaitingApproval[]}
 */
function waitingApproval({ host, task, id, status, result }) {
  return status === "needs_input" && result?.request ? [{ host, task, turn: id, request: result.request }] : [];
}

/**
 * @param {Turn} turn
 * @returns {OpenQuestion[]}
 */
function openQuestion({ host, task, id, position, status, result }) {
  const open = (result?.messages ?? []).filter((message) => message.kind === "question" && !message.answered);
  const text = open.map((message) => message.text).join("\n");
  return text && status !== "canceled" ? [{ host, task, turn: id, position, status, text }] : [];
}

/**
 * What a person should know of the job before acting on it.
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
function remarks({ id, refusal }, turns) {
  const readOnly = turns.filter((turn) => turn.source && turn.result?.sandbox === "read-only");
  const all = [
    refusal &&
      `This page can only watch, approve and cancel here: ${refusal.message}. ` +
        `\`codex-fleet job reply ${id}\` and the other commands still work.`,
    turns.some((turn) => turn.supervised && isLive(turn.status)) &&
      "Some of these hosts have no runners, so their turns end with the program that started them.",
    readOnly.length > 0 &&
      `Codex can only read this code on ${listNames([...new Set(readOnly.map((turn) => turn.host))])}. ` +
        'To let it edit, set `sandbox = "workspace-write"` in the inventory.',
  ];
  return /** @type {string[]} */ (all.filter(Boolean));
}
