// Tokens by day, host and model, from Codex's own records on each host.

import { request } from "./api.js";
import { button, h } from "./dom.js";
import { compact, day, groupBy } from "./format.js";
import { incompleteNotice, loader, placeholder } from "./widgets.js";

/** @typedef {Usage & {day: string, model: string}} DayUsage */
/** @typedef {DayUsage & {host: string}} HostDayUsage */

/** @type {[string, string, (usage: Usage) => number][]} Class, label and value, bottom first. */
const SERIES = [
  ["cached", "Cached input", (usage) => usage.cachedInputTokens],
  ["input", "Other input", (usage) => usage.inputTokens - usage.cachedInputTokens],
  ["output", "Output", (usage) => usage.outputTokens],
];

/** @returns {PageView} */
export function tokensView() {
  const period = h(
    "select",
    { "aria-label": "Period" },
    ...[14, 30, 90].map((n) => h("option", { value: `${n}` }, `${n} days`)),
  );
  const body = h("div", "scroll");
  const load = loader(body, "Reading the hosts' records…", async () => {
    const dates = lastDays(Number(period.value));
    /** @type {FleetReport<{days: DayUsage[]}>} */
    const { results } = await request(`usage?since=${isoDay(dates[0])}`);
    const spent = results.flatMap(({ host, result }) =>
      (result?.days ?? []).map((usage) => ({ ...usage, host })),
    );
    const found = spent.length
      ? [
          totals(spent),
          chart(dates, spent),
          h("div", "shares", shares("host", spent), shares("model", spent)),
        ]
      : [
          placeholder(
            "No tokens in this period",
            "Every Codex session in the workspaces counts, whoever started it.",
          ),
        ];
    return [incompleteNotice(results), ...found];
  });
  period.addEventListener("change", load);
  load();
  return {
    root: h(
      "section",
      {},
      h("header", {}, h("h1", {}, "Tokens"), period, button("Refresh", load)),
      body,
    ),
  };
}

/** @param {number} length */
function lastDays(length) {
  const now = new Date();
  return Array.from(
    { length },
    (_, n) => new Date(now.getFullYear(), now.getMonth(), now.getDate() - length + 1 + n),
  );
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
  const figure = (label, total, series) =>
    h(
      "div",
      {},
      h("dt", { class: series }, label),
      h("dd", { title: total.toLocaleString("en") }, compact(total)),
    );
  return h(
    "dl",
    "panel totals",
    figure("Total", sum(spent)),
    ...SERIES.map(([name, label, part]) => figure(label, sum(spent, part), `series-${name}`)),
  );
}

/**
 * @param {string} name
 * @param {Usage[]} spent
 * @param {number} full
 * @param {"height" | "width"} side
 */
function stack(name, spent, full, side) {
  const label = [
    name,
    ...SERIES.map(([, words, part]) => `${words}: ${sum(spent, part).toLocaleString("en")}`),
  ].join("\n");
  return h(
    "div",
    { class: "stack", role: "img", title: label },
    ...SERIES.map(([series, , part]) => {
      const piece = h("div", `series-${series}`);
      piece.style[side] = `${(100 * sum(spent, part)) / full}%`;
      return piece;
    }),
  );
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
  const bars = dates.map((date, n) =>
    h(
      "div",
      "day",
      stack(day(date), byDay.get(isoDay(date)) ?? [], 4 * step, "height"),
      h("time", {}, (dates.length - 1 - n) % labelled === 0 && day(date)),
    ),
  );
  return h(
    "div",
    "panel chart",
    h("div", "scale", ...[4, 3, 2, 1, 0].map((n) => h("span", {}, compact(n * step)))),
    h("div", "days", ...bars),
  );
}

/**
 * @param {"host" | "model"} key
 * @param {HostDayUsage[]} spent
 */
function shares(key, spent) {
  const groups = [...groupBy(spent, (usage) => usage[key])].sort((a, b) => sum(b[1]) - sum(a[1]));
  const most = sum(groups[0][1]);
  return h(
    "div",
    "panel",
    h("h2", {}, `By ${key}`),
    ...groups.map(([name, usages]) =>
      h(
        "div",
        "share",
        h("span", "title", name),
        stack(name, usages, most, "width"),
        h("span", "dim", compact(sum(usages))),
      ),
    ),
  );
}
