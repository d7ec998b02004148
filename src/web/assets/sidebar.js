// The list of recent jobs, the inbox's count, and the tab's title, which counts what waits for an answer.

import { arrange, byId, fill, h, keyed, setText } from "./dom.js";
import { formatTime, jobAddress } from "./format.js";
import { jobBadge } from "./widgets.js";

const rowsFor = keyed(
  (/** @type {JobOverview} */ job) => job.id,
  (job) => ({ link: h("a", { href: jobAddress(job.id), "data-job": job.id }), shown: "" }),
);

/** @type {Set<string | undefined>} The jobs that are in the inbox. */
let unseen = new Set();

/** @param {JobOverview[]} jobs */
export function showJobs(jobs) {
  const links = rowsFor(jobs).map((row, n) => {
    const job = jobs[n];
    const shown = JSON.stringify([job, formatTime(job.createdAt)]);
    if (shown !== row.shown) describe(row.link, job);
    row.shown = shown;
    return row.link;
  });
  const none = h("p", "dim", "None yet. Jobs from the command line show here too.");
  arrange(byId("jobs"), links.length ? links : [none]);
  markCurrentLink();
  markUnseen();
}

/** @param {InboxEntry[]} inbox */
export function showInbox(inbox) {
  unseen = new Set(inbox.map((job) => job.id));
  markUnseen();
  const waiting = inbox.reduce((sum, job) => sum + job.approvals.length + job.questions.length, 0);
  setText(byId("inbox-count"), inbox.length ? String(inbox.length) : "");
  byId("inbox-count").classList.toggle("urgent", waiting > 0);
  const lead = waiting ? `(${waiting}) ` : "";
  document.title = `${lead || (inbox.length ? "• " : "")}codex-fleet`;
}

/** Marks the link to the view that is open. */
export function markCurrentLink() {
  const address = (location.hash || "#/").split("?")[0].split("/").slice(0, 3).join("/");
  for (const link of document.querySelectorAll("aside nav a")) {
    link.setAttribute("aria-current", link.getAttribute("href") === address ? "page" : "false");
  }
}

function markUnseen() {
  for (const link of byId("jobs").querySelectorAll("a")) link.classList.toggle("unseen", unseen.has(link.dataset.job));
}

/**
 * @param {HTMLElement} link
 * @param {JobOverview} job
 */
function describe(link, job) {
  link.title = `${job.title}\n${job.hosts}`;
  const line = h("span", "line", jobBadge(job), h("span", "dim", job.hosts));
  fill(link, h("span", "title", job.title), h("time", "dim", formatTime(job.createdAt)), line);
}
