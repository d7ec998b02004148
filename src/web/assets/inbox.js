// The Inbox view: across jobs, what waits for an answer, the results that nobody has seen, and what runs.

import { request } from "./api.js";
import { approvalList } from "./approvals.js";
import { arrange, button, h, keyed, setText } from "./dom.js";
import { STATUSES, formatTime, jobAddress, liveCount } from "./format.js";
import { notificationSwitch } from "./notifications.js";
import { badge, jobBadge, meter, placeholder, prose, showFaults, tag } from "./widgets.js";

/** @typedef {{job: JobOverview, results: UnseenResults}} ResultRow */

/** @type {Record<ResultKind, [string, string]>} The class and the label of each kind's badge. */
const KINDS = {
  unverified: ["unverified", STATUSES.unverified],
  failed: ["failed", STATUSES.failed],
  changed: ["ok", "Changes"],
  answered: ["ok", "Answered"],
};

/**
 * A row of a list of jobs.
 * @param {JobOverview} job
 * @param {HTMLElement} status
 * @param {{tab?: string, detail?: import("./dom.js").Child, tasks?: string}} parts
 */
export function jobRow(job, status, { tab, detail, tasks = job.hosts } = {}) {
  const text = h("span", "text", h("span", "title", job.title), detail && h("span", "title dim", detail));
  const where = h("span", { class: "title dim where", title: tasks }, tasks);
  const time = h("time", "dim", formatTime(job.createdAt));
  return h("div", "row", h("a", { href: jobAddress(job.id, tab) }, status, text, where, time));
}

/** @returns {PageView} */
export function inboxView() {
  /** @type {InboxEntry[] | undefined} */
  let inbox;
  /** @type {JobOverview[]} */
  let jobs = [];
  /** @type {Map<string, string | undefined>} When each job that sleeps for a limit wakes. */
  let limitWaits = new Map();
  let waitingIds = "";
  const errors = h("div", { role: "alert" });
  const waiting = group("Waiting for you", "waiting");
  const failed = resultGroup("Failed", ["unverified", "failed"], errors);
  const toReview = resultGroup("To review", ["changed", "answered"], errors);
  const running = group("Running", "panel rows");
  const calm = h("div", {}, placeholder("Loading…"));
  const waitingJobs = keyed(
    (/** @type {InboxEntry} */ job) => job.id,
    (job) => {
      const list = approvalList(job.id);
      return { list, root: h("div", {}, h("a", { class: "title", href: jobAddress(job.id) }, job.title), list.root) };
    },
  );
  const runningRows = keyed(
    (/** @type {JobOverview} */ job) => JSON.stringify([job, limitWaits.get(job.id)]),
    (job) => jobRow(job, jobBadge(job), { detail: progress(job, limitWaits.get(job.id)) }),
  );

  /** @param {InboxEntry[]} entries */
  function draw(entries) {
    // The oldest come first, so that a new job's rows move no other.
    const asking = entries.filter((job) => job.approvals.length + job.questions.length > 0).reverse();
    const ids = JSON.stringify(asking.map((job) => [job.approvals, job.questions]));
    const blocks = waitingJobs(asking);
    blocks.forEach(({ list }, n) => list.show(asking[n].approvals, asking[n].questions, ids !== waitingIds));
    waitingIds = ids;
    waiting.show(blocks.map((block) => block.root));
    failed.show(entries);
    toReview.show(entries);
    running.show(runningRows(jobs.filter(liveCount)));
    const advice = jobs.length
      ? "Approvals, questions, failures and new results come here, whichever program started their job."
      : "Press `n` to start a job. Those of the command line and the MCP server show here too.";
    arrange(calm, entries.length ? [] : [placeholder(jobs.length ? "Nothing needs you" : "No jobs yet", advice)]);
  }

  const header = h("header", {}, h("h1", {}, "Inbox"), notificationSwitch());
  const body = h("div", "scroll", calm, waiting.root, failed.root, toReview.root, running.root);
  return {
    root: h("section", "inbox", header, errors, body),
    update(update) {
      jobs = update.jobs ?? jobs;
      inbox = update.inbox ?? inbox;
      if (update.busy) {
        const sleepers = Object.values(update.busy).flat().filter((load) => load.waitingUntil);
        limitWaits = new Map(sleepers.map((load) => [load.job, load.waitingUntil]));
      }
      if (inbox && (update.inbox || update.jobs || update.busy)) draw(inbox);
    },
  };
}

/**
 * A heading and its rows, which are hidden while there are none.
 * @param {string} title
 * @param {string} style
 * @param {HTMLElement} [action]
 */
function group(title, style, action) {
  const total = h("span", "dim");
  const list = h("div", style);
  const root = h("div", { class: "group", hidden: true }, h("header", {}, h("h2", {}, title), total, action), list);
  return {
    root,
    /** @param {HTMLElement[]} rows */
    show(rows) {
      const focused = [...list.children].findIndex((row) => row.matches(".row:focus-within"));
      root.hidden = !rows.length;
      setText(total, String(rows.length));
      arrange(list, rows);
      // When the row with the focus goes, the one in its place gets it.
      if (focused >= 0 && !list.matches(":focus-within"))
        rows[Math.min(focused, rows.length - 1)]?.querySelector("a")?.focus();
    },
  };
}

/**
 * @param {string} title
 * @param {ResultKind[]} kinds
 * @param {HTMLElement} errors
 */
function resultGroup(title, kinds, errors) {
  /** @type {ResultRow[]} */
  let shown = [];
  const markSeen = (/** @type {ResultRow[]} */ some) =>
    showFaults(errors, async () => {
      for (const { job, results } of some) await request(`jobs/${job.id}/seen`, { positions: results.positions });
    });
  const { root, show } = group(title, "panel rows", button("Mark all as seen", () => markSeen(shown), "quiet"));
  const rowsFor = keyed(
    (/** @type {ResultRow} */ { job, results }) => JSON.stringify([job.id, results]),
    ({ job, results }) => {
      const { kind, positions, tasks, detail } = results;
      const [style, label] = KINDS[kind];
      const status = badge(style, positions.length > 1 ? `${label} ${positions.length}` : label);
      const row = jobRow(job, status, { tab: kind === "changed" ? "changes" : "", detail: prose(detail), tasks });
      const seen = button("Seen", () => markSeen([{ job, results }]), "quiet");
      seen.dataset.key = "e";
      seen.title = "Mark as seen";
      row.append(seen);
      return row;
    },
  );
  return {
    root,
    /** @param {InboxEntry[]} inbox */
    show(inbox) {
      const all = inbox.flatMap((job) => job.results.map((results) => ({ job, results })));
      shown = all.filter(({ results }) => kinds.includes(results.kind));
      show(rowsFor(shown));
    },
  };
}

/**
 * @param {JobOverview} job
 * @param {string | undefined} waitingUntil
 */
function progress({ statuses }, waitingUntil) {
  const counts = /** @type {[Status, number][]} */ (Object.entries(statuses));
  const total = counts.reduce((sum, [, n]) => sum + n, 0);
  const label = counts.map(([status, n]) => `${n} ${STATUSES[status].toLowerCase()}`).join(", ");
  const bar = total > 1 && meter(label, counts.map(([status, n]) => [status, n / total]));
  const wait = waitingUntil && tag("warn", `Waits for the limit until ${formatTime(waitingUntil)}`);
  return (bar || wait) && h("span", "progress", bar, bar && h("span", "title", label), wait);
}
