// Tokens by day, host and model, from Codex's own records on each host.

import { request } from "./api.js";
import { button, h } from "./dom.js";
import { compact, count, day, groupBy, jobAddress } from "./format.js";
import { badge, collapsible, incompleteNotice, loader, paged, placeholder } from "./widgets.js";

/** @typedef {Usage & {day: string, model: string}} DayUsage */
/** @typedef {DayUsage & {host: string}} HostDayUsage */
/** @typedef {{id: string, title: string, tokens: number}} UncountedJob */

/** @type {[string, string, (usage: Usage) => number][]} Class, label and value, bottom first. */
const SERIES = [
  ["cached", "Cached input", (usage) => usage.cachedInputTokens],
  ["input", "Other input", (usage) => usage.inputTokens - usage.cachedInputTokens],
  ["output", "Output", (usage) => usage.outputTokens],
];

/** @returns {PageView} */
export function tokensView() {
  const options = [14, 30, 90].map((n) => h("option", { value: `${n}` }, `${n} days`));
  const period = h("select", { "aria-label": "Period" }, ...options);
  const body = h("div", "scroll");
  const load = loader(body, "Reading the hosts' records…", async () => {
    const dates = lastDays(Number(period.value));
    /** @type {FleetReport<{days: DayUsage[]}> & {uncounted: UncountedJob[]}} */
    const { results, uncounted } = await request(`usage?since=${isoDay(dates[0])}`);
    const spent = results.flatMap(({ host, result }) =>
      (result?.days ?? []).map((usage) => ({ ...usage, host })),
    );
    const notices = [incompleteNotice(results), uncounted.length > 0 && uncountedNotice(uncounted)];
    const advice = "Every Codex session in the workspaces counts, whoever started it.";
    if (!spent.length) return [...notices, placeholder("No tokens in this period", advice)];
    const breakdown = h("div", "shares", shares("host", spent), shares("model", spent));
    return [...notices, totals(spent), chart(dates, spent), breakdown];
  });
  period.addEventListener("change", load);
  load();
  const header = h("header", {}, h("h1", {}, "Tokens"), period, button("Refresh", load));
  return { root: h("section", {}, header, body) };
}

/** @param {UncountedJob[]} jobs */
function uncountedNotice(jobs) {
  const tokens = compact(jobs.reduce((total, job) => total + job.tokens, 0));
  const why = `${tokens} tokens of ${count(jobs.length, "job")} that worked outside the workspaces, under --cwd`;
  const line = (/** @type {UncountedJob} */ job) =>
    h("p", {}, h("a", { href: jobAddress(job.id) }, job.title), h("span", "dim", ` ${compact(job.tokens)} tokens`));
  const summary = [badge("warning", "Not counted"), h("span", "dim", why)];
  return h("div", "panel gaps", collapsible(summary, () => h("div", "outcome", ...jobs.map(line))));
}

/** @param {number} length */
function lastDays(length) {
  const now = new Date();
  const first = now.getDate() - length + 1;
  return Array.from({ length }, (_, n) => new Date(now.getFullYear(), now.getMonth(), first + n));
}

/** @param {Date} date */
const isoDay = (date) =>
  new Date(date.getTime() - date.getTimezoneOffset() * 60000).toISOString().slice(0, 10);

/**
 * @param {Usage[]} spent
 * @param {(usage: Usage) => number} [part]
 */
const sum = (spent, part = (usage) => usage.totalTokens) =>
  spent.reduce((total, usage) => total + part(usage), 0);

/** @param {HostDayUsage[]} spent */
function totals(spent) {
  /**
   * @param {string} label
   * @param {number} total
   * @param {string} [series]
   */
  const figure = (label, total, series) => {
    const value = h("dd", { title: total.toLocaleString("en") }, compact(total));
    return h("div", {}, h("dt", { class: series }, label), value);
  };
  const parts = SERIES.map(([name, label, part]) => figure(label, sum(spent, part), `series-${name}`));
  return h("dl", "panel totals", figure("Total", sum(spent)), ...parts);
}

/**
 * @param {string} name
 * @param {Usage[]} spent
 * @param {number} full
 * @param {"height" | "width"} side
 */
function stack(name, spent, full, side) {
  const lines = SERIES.map(([, words, part]) => `${words}: ${sum(spent, part).toLocaleString("en")}`);
  const pieces = SERIES.map(([series, , part]) => {
    const piece = h("div", `series-${series}`);
    piece.style[side] = `${(100 * sum(spent, part)) / full}%`;
    return piece;
  });
  return h("div", { class: "stack", role: "img", title: [name, ...lines].join("\n") }, ...pieces);
}

/**
 * @param {Date[]} dates
 * @param {HostDayUsage[]} spent
 */
function chart(dates, spent) {
  const byDay = groupBy(spent, (usage) => usage.day);
  const quarter = Math.max(4, ...[...byDay.values()].map((usages) => sum(usages))) / 4;
  const unit = 10 ** Math.floor(Math.log10(quarter));
  const step = unit * ([1, 1.5, 2, 2.5, 3, 4, 5, 6, 8].find((multiple) => multiple * unit >= quarter) ?? 10);
  const labelled = Math.ceil(dates.length / 10);
  const bars = dates.map((date, n) => {
    const bar = stack(day(date), byDay.get(isoDay(date)) ?? [], 4 * step, "height");
    return h("div", "day", bar, h("time", {}, (dates.length - 1 - n) % labelled === 0 && day(date)));
  });
  const scale = h("div", "scale", ...[4, 3, 2, 1, 0].map((n) => h("span", {}, compact(n * step))));
  return h("div", "panel chart", scale, h("div", "days", ...bars));
}

/**
 * @param {"host" | "model"} key
 * @param {HostDayUsage[]} spent
 */
function shares(key, spent) {
  const groups = [...groupBy(spent, (usage) => usage[key])].sort((a, b) => sum(b[1]) - sum(a[1]));
  const most = sum(groups[0][1]);
  const rows = paged(groups, 50, ([name, usages]) => {
    const total = h("span", "dim", compact(sum(usages)));
    return h("div", "share", h("span", "title", name), stack(name, usages, most, "width"), total);
  });
  return h("div", "panel", h("h2", {}, `By ${key}`), ...rows);
}
