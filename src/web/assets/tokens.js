// Tokens by day, host and model, from Codex's own records on each host.

import { request } from "./api.js";
import { button, h } from "./dom.js";
import { empty, gaps, loader } from "./parts.js";
import { compact, day, groupBy } from "./words.js";

/** @typedef {import("./types.js").Usage} Usage */
/** @typedef {Usage & {day: string, model: string}} DayUsage */
/** @typedef {DayUsage & {host: string}} Spent */

/**
 * From the bottom of a bar up.
 * @type {[string, string, (usage: Usage) => number][]}
 */
const SERIES = [
  ["cached", "Cached input", (it) => it.cachedInputTokens],
  ["input", "Other input", (it) => it.inputTokens - it.cachedInputTokens],
  ["output", "Output", (it) => it.outputTokens],
];

/** @returns {import("./types.js").View} */
export function tokensView() {
  const period = h(
    "select",
    { "aria-label": "Period" },
    ...[14, 30, 90].map((n) => h("option", { value: `${n}` }, `${n} days`)),
  );
  const body = h("div", "scroll");
  const load = loader(body, "Reading the hosts' records…", async () => {
    const dates = lastDays(Number(period.value));
    /** @type {import("./types.js").Report<{days: DayUsage[]}>} */
    const { results } = await request(`usage?since=${isoDay(dates[0])}`);
    const spent = results.flatMap(({ host, result }) =>
      (result?.days ?? []).map((it) => ({ ...it, host })),
    );
    const found = spent.length
      ? [
          totals(spent),
          chart(dates, spent),
          h("div", "shares", shares("host", spent), shares("model", spent)),
        ]
      : [
          empty(
            "No tokens in this period",
            "Every Codex session in the workspaces counts, whoever started it.",
          ),
        ];
    return [gaps(results), ...found];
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
const sum = (spent, part = (it) => it.totalTokens) =>
  spent.reduce((total, it) => total + part(it), 0);

/** @param {Spent[]} spent */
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
 * @param {Spent[]} spent
 */
function chart(dates, spent) {
  const byDay = groupBy(spent, (it) => it.day);
  const quarter = Math.max(4, ...[...byDay.values()].map((it) => sum(it))) / 4;
  const unit = 10 ** Math.floor(Math.log10(quarter));
  const step = unit * ([1, 1.5, 2, 2.5, 3, 4, 5, 6, 8].find((it) => it * unit >= quarter) ?? 10);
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
 * @param {Spent[]} spent
 */
function shares(key, spent) {
  const groups = [...groupBy(spent, (it) => it[key])].sort((a, b) => sum(b[1]) - sum(a[1]));
  const most = sum(groups[0][1]);
  return h(
    "div",
    "panel",
    h("h2", {}, `By ${key}`),
    ...groups.map(([name, its]) =>
      h(
        "div",
        "share",
        h("span", "title", name),
        stack(name, its, most, "width"),
        h("span", "dim", compact(sum(its))),
      ),
    ),
  );
}
