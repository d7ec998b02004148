// Long texts of a job that are fetched on demand: its whole prompts, and the log of a task's thread.

import { request } from "./api.js";
import { button, h } from "./dom.js";
import { escapeInvisible, listNames, subject } from "./format.js";
import { showModal } from "./modal.js";
import { withoutShell } from "./transcript.js";
import { collapsible, faultNotice, loader, paged, prose, tag } from "./widgets.js";

/**
 * @typedef {{type: "prompt" | "message", text: string} | {type: "edit", paths: string[], status: string}
 *   | {type: "command", command: string, exitCode: number | null, output: string}
 *   | {type: "tool", name: string} | {type: "error", message: string}} LogEntry
 */

/** A log's entries are put on the page this many at a time. */
const PAGE = 300;

/**
 * @param {string} title
 * @param {() => Promise<import("./dom.js").Child[]>} read
 */
function showText(title, read) {
  const body = h("div", { class: "reading", tabindex: "0" });
  showModal(title, body, "wide");
  loader(body, "Reading…", read)();
}

/** @param {string} job */
export const showPrompts = (job) => showText("The whole prompt", () => promptsFrom(job, 0));

/**
 * @param {string} job
 * @param {number} from
 * @returns {Promise<HTMLElement[]>}
 */
async function promptsFrom(job, from) {
  /** @type {{prompts: {prompt: string, tasks: Subject[]}[], next: number | null}} */
  const { prompts, next } = await request(`jobs/${job}/prompts?from=${from}`);
  const parts = prompts.flatMap(({ prompt, tasks }) => [
    h("h2", {}, listNames(tasks.map(subject))),
    h("p", "said", prompt),
  ]);
  const rest = h("div", "reading");
  if (next) rest.append(button("More prompts", loader(rest, "Reading…", () => promptsFrom(job, next)), "more"));
  return next ? [...parts, rest] : parts;
}

/**
 * @param {string} job
 * @param {Turn} turn
 */
export function showLog(job, turn) {
  showText(`Log of ${subject(turn)}`, async () => {
    /** @type {FleetReport<{entries: LogEntry[], verify?: {exitCode: number, output: string}}>} */
    const { results } = await request(`jobs/${job}/log?positions=${turn.position}`);
    const { result, error } = results[0];
    if (!result) throw error;
    const verified = result.verify && command("verify", turn.verifyCommand ?? "", result.verify);
    return [...paged(result.entries, PAGE, logEntry), verified];
  });
}

/** @param {LogEntry} entry */
function logEntry(entry) {
  const step = (/** @type {string} */ verb, /** @type {string} */ object) =>
    h("div", "step", h("span", {}, verb), h("code", {}, escapeInvisible(object)));
  if (entry.type === "command") return command("run", withoutShell(entry.command), entry);
  if (entry.type === "edit") return step("edit", `${entry.paths.join(", ")} (${entry.status})`);
  if (entry.type === "tool") return step("tool", entry.name);
  if (entry.type === "error") return faultNotice(entry);
  return entry.type === "prompt" ? h("p", "said", entry.text) : h("div", "message", prose(entry.text));
}

/**
 * @param {string} verb
 * @param {string} text
 * @param {{exitCode: number | null, output: string}} ending
 */
function command(verb, text, { exitCode, output }) {
  const shown = escapeInvisible(text);
  const summary = [
    h("span", "dim", verb),
    h("code", { title: shown }, shown),
    exitCode ? tag("bad", `exit ${exitCode}`) : undefined,
  ];
  return collapsible(summary, () => h("pre", {}, escapeInvisible(output.trimEnd()) || "No output."), Boolean(exitCode));
}
