// How a job's pull requests stand on GitHub.

import { request } from "./api.js";
import { h } from "./dom.js";
import { subject } from "./format.js";
import { badge, faultNotices, paged, tag } from "./widgets.js";

/** @typedef {NonNullable<PublishedTask["pullRequest"]>} PullRequest */

/** Rows are put on the page this many at a time. */
const PAGE = 200;

const STATES = { open: "Open", draft: "Draft", merged: "Merged", closed: "Closed" };
const STYLES = { open: "running", draft: "queued", merged: "ok", closed: "canceled" };

/** @param {PullRequest} pullRequest */
export function pullRequestLink({ url }) {
  const href = url.startsWith("https://") && url;
  return h("a", { href, target: "_blank", rel: "noreferrer" }, url.replace("https://", ""));
}

/** @param {string} job */
export async function pullRequests(job) {
  /** @type {FleetReport<PublishedTask>} */
  const { results } = await request(`jobs/${job}/prs`);
  const found = results.flatMap((entry) => (entry.result?.pullRequest ? [{ entry, ...entry.result.pullRequest }] : []));
  const rows = paged(found, PAGE, (pullRequest) => {
    const { entry, state, checks, review } = pullRequest;
    const marks = [
      checks.failed > 0 && tag("bad", `${checks.failed} failed`),
      checks.pending > 0 && tag("warn", `${checks.pending} pending`),
      checks.passed > 0 && tag("good", `${checks.passed} passed`),
      review && tag({ approved: "good", changes_requested: "bad" }[review] ?? "", review.replace("_", " ")),
    ];
    const where = h("span", "title dim", `${subject(entry)} · ${entry.result?.branch}`);
    return h("div", "pull", badge(STYLES[state], STATES[state]), pullRequestLink(pullRequest), where, ...marks);
  });
  return [rows.length > 0 && h("div", "panel rows", ...rows), ...faultNotices(results)];
}
