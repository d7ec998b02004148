// The list of jobs, and the tab's title, which counts the waiting approvals.

import { arrange, byId, fill, h } from "./dom.js";
import { STATUSES, formatTime } from "./format.js";
import { badge } from "./widgets.js";

/** @type {Map<string, {link: HTMLAnchorElement, shown: string}>} */
let rows = new Map();

/** @param {JobOverview[]} jobs */
export function showJobs(jobs) {
  const previous = rows;
  rows = new Map();
  for (const job of jobs) {
    const link = previous.get(job.id)?.link ?? h("a", { href: `#/jobs/${encodeURIComponent(job.id)}` });
    const shown = JSON.stringify([job, formatTime(job.createdAt)]);
    if (shown !== previous.get(job.id)?.shown) describe(link, job);
    rows.set(job.id, { link, shown });
  }
  const links = [...rows.values()].map((row) => row.link);
  const none = h("p", "dim", "None yet. Jobs from the command line show here too.");
  arrange(byId("jobs"), links.length ? links : [none]);
  markCurrentLink();
  const waiting = jobs.reduce((sum, job) => sum + (job.statuses.needs_input ?? 0), 0);
  document.title = waiting ? `(${waiting}) codex-fleet` : "codex-fleet";
}

/** Marks the link to the view that is open. */
export function markCurrentLink() {
  const address = (location.hash || "#/").replace(/\/changes$/, "");
  for (const link of document.querySelectorAll("aside a")) {
    link.setAttribute("aria-current", link.getAttribute("href") === address ? "page" : "false");
  }
}

/**
 * @param {HTMLElement} link
 * @param {JobOverview} job
 */
function describe(link, job) {
  const statuses = /** @type {Status[]} */ (Object.keys(STATUSES));
  const total = Object.values(job.statuses).reduce((sum, n) => sum + n, 0);
  const first = statuses.find((status) => job.statuses[status]) ?? "ok";
  const share = job.statuses[first] === total ? "" : ` ${job.statuses[first]}/${total}`;
  link.title = `${job.title}\n${job.hosts}`;
  const line = h("span", "line", badge(first, STATUSES[first] + share), h("span", "dim", job.hosts));
  fill(link, h("span", "title", job.title), h("time", "dim", formatTime(job.createdAt)), line);
}
