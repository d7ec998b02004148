// Formats numbers, times, names and statuses for display.

/**
 * Labels in display order, with the statuses that need a person first.
 * @type {Record<Status | "unverified", string>}
 */
export const STATUSES = {
  needs_input: "Needs input",
  running: "Running",
  queued: "Queued",
  unverified: "Failed verification",
  failed: "Failed",
  blocked: "Blocked",
  timed_out: "Timed out",
  unreachable: "Unreachable",
  unknown: "Unknown",
  canceled: "Canceled",
  skipped: "Skipped",
  ok: "Done",
};

/** @param {Status} status */
export const isLive = (status) => ["queued", "running", "needs_input"].includes(status);

/**
 * A turn's status, with a failed verification as a status of its own.
 * @param {ReportEntry<unknown>} turn
 */
export const statusOf = ({ status, error }) => (error?.code === "verify_failed" ? "unverified" : status);

/** @param {JobOverview} job */
export const liveCount = ({ statuses }) =>
  (statuses.queued ?? 0) + (statuses.running ?? 0) + (statuses.needs_input ?? 0);

/**
 * @param {string} id
 * @param {string} [tab]
 */
export const jobAddress = (id, tab) => `#/jobs/${encodeURIComponent(id)}${tab ? `/${tab}` : ""}`;

/**
 * @param {number} n
 * @param {string} noun
 */
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

export const compact = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
}).format;

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 60000) return `${(ms / 1000).toFixed(1)} s`;
  const minutes = Math.floor(ms / 60000);
  if (minutes < 60) return `${minutes} min ${Math.floor(ms / 1000) % 60} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/**
 * A length of time in its largest whole unit.
 * @param {number} seconds
 */
export function period(seconds) {
  const units = { week: 604800, day: 86400, hour: 3600, minute: 60 };
  const [name, length] = Object.entries(units).find(([, unit]) => seconds % unit === 0) ?? ["second", 1];
  return count(seconds / length, name);
}

const clock = new Intl.DateTimeFormat(undefined, {
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});
const calendar = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });

/** @param {Date} date */
export const day = (date) => calendar.format(date);

/**
 * The time, and the day unless it is today.
 * @param {string | undefined} timestamp
 */
export function formatTime(timestamp) {
  const date = new Date(timestamp ?? NaN);
  if (Number.isNaN(date.getTime())) return "";
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? clock.format(date) : `${day(date)} ${clock.format(date)}`;
}

/** @param {Subject} entry */
export const subject = ({ host, task }) => (task ? `${host}/${task}` : host);

/** @param {string[]} all */
export function listNames(all) {
  if (all.length <= 4) return all.join(", ");
  return `${all.slice(0, 3).join(", ")} and ${all.length - 3} more`;
}

/**
 * Escapes control and format characters, which could hide or reorder text that a person approves.
 * @param {string} text
 */
export function escapeInvisible(text) {
  const invisible = /(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
  return text.replace(invisible, (character) => `\\u{${character.codePointAt(0)?.toString(16)}}`);
}

/**
 * @template T
 * @param {Iterable<T>} items
 * @param {(item: T) => string} key
 */
export function groupBy(items, key) {
  /** @type {Map<string, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    const group = groups.get(name);
    if (group) group.push(item);
    else groups.set(name, [item]);
  }
  return groups;
}
