// What is left of each account's plan. Hosts with the same login share a card, and one of them is asked again.

import { request } from "./api.js";
import { fill, h } from "./dom.js";
import { formatTime, groupBy, listNames, period } from "./format.js";
import { incompleteNotice, meter, paged, tag } from "./widgets.js";

/**
 * @typedef {{percentLeft: number, minutes: number | null, resetsAt: string | null}} AllowanceWindow
 * @typedef {{email: string | null, plan: string | null, windows: AllowanceWindow[], usedUp: boolean,
 *   hasCredits: boolean}} Allowance
 */

/** An account's limit is read again once it is this old. */
const FRESH_MS = 5 * 60000;

/** Cards are put on the page this many at a time. */
const PAGE = 8;

/** @type {Map<string, ReportEntry<Allowance> & {readAt: number}>} By host. It outlasts the view. */
const readings = new Map();

/** @param {string} host */
function accountOf(host) {
  const { email, plan } = readings.get(host)?.result ?? {};
  return email ? `${email} ${plan}` : host;
}

/** @param {Allowance} allowance */
const leastLeft = ({ windows, usedUp }) => (usedUp ? 0 : Math.min(100, ...windows.map((one) => one.percentLeft)));

/** @param {number} percent */
function leftMeter(percent) {
  const tone = percent <= 10 ? "failed" : percent <= 30 ? "needs_input" : "ok";
  return meter(`${Math.round(percent)}% left`, [[tone, percent / 100]]);
}

/**
 * The tightest limit of the host's account, for its row.
 * @param {string} host
 */
export function limitCell(host) {
  const allowance = readings.get(host)?.result;
  if (!allowance?.windows.length) return [];
  return [leftMeter(leastLeft(allowance)), `${Math.round(leastLeft(allowance))}%`];
}

/** @param {() => void} onRead */
export function accountList(onRead) {
  const root = h("div");
  /** @type {string[]} The hosts whose login has a plan. */
  let hosts = [];
  let isReading = false;
  let isClosed = false;

  /** @param {number} maxAge */
  async function read(maxAge) {
    const isOld = (/** @type {string} */ host) => Date.now() - (readings.get(host)?.readAt ?? 0) >= maxAge;
    const stale = new Map([...groupBy(hosts, accountOf).values()].filter((same) => same.some(isOld)).map(byAskedHost));
    if (isReading || isClosed || !stale.size) return;
    isReading = true;
    const asked = [...stale.keys()];
    /** @type {FleetReport<Allowance>} */
    const { results } = await request("limits", { hosts: asked }).catch((error) => ({
      results: asked.map((host) => ({ host, status: "failed", error })),
    }));
    for (const [host, same] of stale) {
      const entry = results.find((found) => found.host === host) ?? { host, status: "skipped" };
      const account = accountOf(host);
      readings.set(host, { ...entry, readAt: Date.now() });
      // If this host has failed or has another login by now, the next of the account's hosts is asked.
      if (accountOf(host) !== account) continue;
      for (const other of same) readings.set(other, { ...entry, host: other, readAt: Date.now() });
    }
    isReading = false;
    draw();
    onRead();
    read(FRESH_MS);
  }

  function draw() {
    const entries = hosts.flatMap((host) => readings.get(host) ?? []);
    const groups = [...groupBy(entries.filter(({ result }) => result?.windows.length), ({ host }) => accountOf(host))];
    const cards = groups.map(([, same]) => ({ same, allowance: /** @type {Allowance} */ (same[0].result) }));
    cards.sort((a, b) => leastLeft(a.allowance) - leastLeft(b.allowance));
    const drawn = paged(cards, PAGE, ({ same, allowance }) => card(allowance, same.map(({ host }) => host)));
    fill(root, incompleteNotice(entries), drawn.length > 0 && h("div", "accounts", ...drawn));
  }

  const timer = setInterval(() => document.hidden || read(FRESH_MS), FRESH_MS / 10);
  return {
    root,
    refresh: () => read(0),
    close() {
      isClosed = true;
      clearInterval(timer);
    },
    /** @param {string[]} names */
    setHosts(names) {
      if (names.join() === hosts.join()) return;
      hosts = names;
      draw();
      read(FRESH_MS);
    },
  };
}

/**
 * @param {string[]} same The hosts of one account.
 * @returns {[string, string[]]}
 */
const byAskedHost = (same) => [same[0], same];

/**
 * @param {Allowance} allowance
 * @param {string[]} hosts
 */
function card({ email, plan, windows, usedUp, hasCredits }, hosts) {
  const state = usedUp && (hasCredits ? tag("warn", "On credits") : tag("bad", "Used up"));
  const name = h("h2", { title: email ?? undefined }, email ?? hosts[0]);
  const lines = windows.map(({ percentLeft, minutes, resetsAt }) => {
    const length = minutes ? ` of ${period(60 * minutes)}` : "";
    const left = h("span", {}, h("b", {}, `${Math.round(percentLeft)}%`), ` left${length}`);
    const reset = h("span", "dim", resetsAt && `resets ${formatTime(resetsAt)}`);
    return h("div", "window", left, reset, leftMeter(percentLeft));
  });
  const users = h("p", { class: "title dim", title: hosts.join(", ") }, listNames(hosts));
  return h("div", "panel account", h("div", "heading", name, plan && tag("", plan), state), ...lines, users);
}
