// The hosts' schedules. Hosts that have the same one share a row.

import { request } from "./api.js";
import { intentBadge, runOutcome, targetTitle } from "./deferred.js";
import { button, h } from "./dom.js";
import { formatTime, groupBy, listNames, period } from "./format.js";
import { collapsible, incompleteNotice, loader, paged, placeholder, showFaults } from "./widgets.js";

/**
 * @typedef {object} Schedule
 * @property {string} name
 * @property {{cron?: string, everySeconds?: number, timeZone: string}} times
 * @property {import("./deferred.js").RunTarget} target
 * @property {string[]} next
 * @property {{id: string, status: string}} [lastRun]
 * @typedef {Schedule & {host: string}} HostSchedule
 */

/** Rows are put on the page this many at a time. */
const PAGE = 100;

/** The status of a row is the first of these that a host's last run has. */
const NOTABLE = ["failed", "running", "pending", "canceled", "completed"];

/** @returns {PageView} */
export function schedulesView() {
  const body = h("div", "scroll");
  const load = loader(body, "Reading the schedules…", async () => {
    /** @type {FleetReport<{schedules: Schedule[]}>} */
    const { results } = await request("schedules");
    // Only the built-in toybox has schedules, so other hosts do not make the list incomplete.
    const asked = results.filter((entry) => entry.error?.code !== "unsupported");
    const all = asked.flatMap(({ host, result }) => (result?.schedules ?? []).map((one) => ({ ...one, host })));
    all.sort((a, b) => a.name.localeCompare(b.name));
    const groups = [...groupBy(all, ({ name, times, target }) => JSON.stringify([name, times, target])).values()];
    const advice = '`codex-fleet schedule add NAME PROMPT --cron "0 2 * * *"` runs a prompt every night.';
    const headings = ["", "Name", "Last run", "Prompt", "When", "Hosts", "Next"].map((name) => h("span", {}, name));
    const table = h("div", "panel schedules", h("header", {}, ...headings), ...paged(groups, PAGE, row));
    return [incompleteNotice(asked), groups.length ? table : placeholder("No schedules", advice)];
  });
  load();
  return { root: h("section", {}, h("header", {}, h("h1", {}, "Schedules"), button("Refresh", load)), body) };
}

/** @param {HostSchedule[]} same */
function row(same) {
  const { name, times, target, next } = same[0];
  const status = NOTABLE.find((wanted) => same.some(({ lastRun }) => lastRun?.status === wanted));
  const when = times.cron ?? `every ${period(times.everySeconds ?? 0).replace(/^1 /, "")}`;
  const summary = [
    h("b", {}, name),
    status ? intentBadge(status) : h("span", "dim", "None yet"),
    h("span", {}, targetTitle(target).slice(0, 300)),
    h(times.cron ? "code" : "span", { title: times.timeZone }, when),
    h("span", "dim", listNames(same.map(({ host }) => host))),
    h("time", "dim", formatTime(next[0])),
  ];
  return collapsible(summary, () => {
    const errors = h("div", { role: "alert" });
    // The journal has a run's job only once its hosts have been asked for it.
    const findJobs = async () => {
      await request("adopt", { hosts: same.map(({ host }) => host) });
      location.hash = `#/jobs?${new URLSearchParams({ search: `${name}@` })}`;
    };
    const jobs = button("Its jobs", () => showFaults(errors, findJobs), "link");
    const zone = times.cron ? `The rule is in ${times.timeZone}. ` : "";
    const upcoming = h("p", "dim", `Next: ${next.map(formatTime).join(", ") || "never"}. ${zone}`, jobs);
    const runs = same.flatMap(({ host, lastRun }) => (lastRun ? [{ host, ...lastRun }] : []));
    const lastRuns = paged(runs, PAGE, (run) =>
      collapsible([h("b", {}, run.host), intentBadge(run.status)], () => runOutcome(run.host, run.id)),
    );
    return h("div", "outcome", h("p", "said", targetTitle(target)), upcoming, h("div", {}, errors, ...lastRuns));
  });
}
