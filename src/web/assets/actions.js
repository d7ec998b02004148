// The dialogs that cancel, retry, reply to, commit and push a job's tasks. Each acts on the tasks that it names.

import { request } from "./api.js";
import { h } from "./dom.js";
import { count, groupBy, jobAddress, listNames, subject } from "./format.js";
import { askFirst } from "./modal.js";
import { leftOut } from "./patch.js";
import { pullRequestLink } from "./pulls.js";
import { faultNotices, loader, paged } from "./widgets.js";

/** A report's lines are put on the page this many at a time. */
const PAGE = 100;

/** The words of a title that a branch's name does without. */
const FILLER_WORDS = /\b(a|an|and|for|in|of|on|the|to|with)\b/g;

const NARROWED = "From this page, a turn gets its host's own sandbox, and not the one that the job was started with.";

/** @param {Pick<Turn, "position">[]} turns */
const positionsOf = (turns) => turns.map((turn) => turn.position);

/** @param {Turn[]} turns */
const namesOf = (turns) => h("p", "dim", listNames(turns.map(subject)));

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
const field = (label, control) => h("label", "field", h("span", {}, label), control);

/**
 * One line for each distinct text, with the tasks that it is true of.
 * @template {Subject} T
 * @param {T[]} entries
 * @param {(entry: T) => string[]} describe
 */
function foldedLines(entries, describe) {
  const lines = entries.flatMap((entry) => describe(entry).map((text) => ({ text, name: subject(entry) })));
  return paged([...groupBy(lines, ({ text }) => text)], PAGE, ([text, same]) =>
    h("p", {}, h("b", {}, listNames(same.map(({ name }) => name))), ` ${text}`),
  );
}

/**
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
export function cancel(job, turns) {
  askFirst({
    title: `Stop ${count(turns.length, "task")}?`,
    content: [namesOf(turns), h("p", {}, "Edits that are already made stay.")],
    action: "Stop",
    style: "danger",
    async act() {
      /** @type {FleetReport<unknown>} */
      const { results } = await request(`jobs/${job.id}/cancel`, { positions: positionsOf(turns) });
      return faultNotices(results.filter((entry) => entry.status === "unknown"));
    },
  });
}

/**
 * A prompt that may have reached the model is sent again only if the person chooses that.
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
export function retry(job, turns) {
  const unsent = turns.filter((turn) => turn.retry === "unsent");
  const sent = turns.filter((turn) => turn.retry === "rerun");
  const rerun = h("input", { type: "checkbox", required: !unsent.length });
  const again = `Send the prompt again to ${listNames(sent.map(subject))}, though Codex may have acted on it already`;
  askFirst({
    title: "Retry",
    content: [
      unsent.length > 0 && h("p", {}, `The prompt never reached ${listNames(unsent.map(subject))}. It is sent now.`),
      sent.length > 0 && h("label", "choice", rerun, again),
      job.narrowed && h("p", "dim", NARROWED),
    ],
    action: "Retry",
    async act() {
      await request(`jobs/${job.id}/retry`, { positions: positionsOf(turns), rerun: rerun.checked });
      return [];
    },
  });
}

/**
 * Sends a reply, and returns the entries of the tasks that refused it. A turn that has started shows its
 * error in its card.
 * @param {string} job
 * @param {Pick<Turn, "position">[]} turns
 * @param {string} prompt
 * @param {string} requestId
 */
export async function sendReply(job, turns, prompt, requestId) {
  /** @type {FleetReport<unknown>} */
  const { results } = await request(`jobs/${job}/reply`, { prompt, requestId, positions: positionsOf(turns) });
  return failIfAllDid(results, ({ code }) => code === "bad_request" || code === "budget_spent");
}

/**
 * Returns the entries that have failed. If all have, for one reason, it throws that, so that the form stays.
 * @param {ReportEntry<unknown>[]} results
 * @param {(fault: Fault) => boolean} [counts]
 */
export function failIfAllDid(results, counts = () => true) {
  const failed = results.filter(({ error }) => error && counts(error));
  const reasons = new Set(failed.map(({ error }) => error?.message));
  if (failed.length === results.length && reasons.size === 1) throw failed[0].error;
  return failed;
}

/**
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
export function reply(job, turns) {
  const text = h("textarea", { rows: "3", required: true });
  let requestId = "";
  text.addEventListener("input", () => (requestId = crypto.randomUUID()));
  askFirst({
    title: `Reply to ${listNames(turns.map(subject))}`,
    content: [field("What should Codex do next?", text), job.narrowed && h("p", "dim", NARROWED)],
    action: "Reply",
    async act() {
      const refused = await sendReply(job.id, turns, text.value, requestId);
      if (!refused.length) location.hash = jobAddress(job.id);
      return faultNotices(refused);
    },
  });
}

/**
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
export function commit(job, turns) {
  const words = job.title.toLowerCase().replace(FILLER_WORDS, "").match(/[\p{L}\p{N}]+/gu) ?? [job.id];
  const suggested = turns.find((turn) => turn.committed)?.committed ?? words.slice(0, 4).join("-");
  const branch = h("input", { type: "text", value: suggested, required: true, spellcheck: "false" });
  const message = h("textarea", { rows: "3", required: true }, job.title);
  const force = turns.some((turn) => turn.status !== "ok");
  askFirst({
    title: `Commit ${count(turns.length, "task")}`,
    content: [
      namesOf(turns),
      force && h("p", "problem", "This work did not end well. It can be committed, but not pushed from here."),
      field("Branch", branch),
      field("Message", message),
      h("p", "dim", "Each task's changes, and nothing else, go to this branch on its host."),
    ],
    action: force ? "Commit anyway" : "Commit",
    async act() {
      const body = { positions: positionsOf(turns), branch: branch.value.trim(), message: message.value, force };
      /** @type {FleetReport<Diff & {branch: string | null}>} */
      const { results } = await request(`jobs/${job.id}/commit`, body);
      const failed = failIfAllDid(results);
      const lines = foldedLines(results, ({ result }) =>
        result ? [result.branch ? `committed to ${result.branch}` : "had nothing to commit", ...leftOut(result)] : [],
      );
      return [...lines, ...faultNotices(failed)];
    },
  });
}

/**
 * Shows where each branch would go, since a host may have named the remote.
 * @param {OpenJob} job
 * @param {Turn[]} turns
 */
export function push(job, turns) {
  const path = `jobs/${job.id}/push`;
  const positions = positionsOf(turns);
  const choices = { ready: "Open or update a pull request", draft: "Open a draft pull request", "": "Only push" };
  const options = Object.entries(choices).map(([value, label]) => new Option(label, value));
  const kind = h("select", {}, ...options);
  const plan = h("div", "report");
  /** @type {Promise<void>} It stays pending while the preview fails. */
  const planned = new Promise((resolve) => {
    loader(plan, "Planning…", async () => {
      /** @type {{planned: (Subject & {would: string})[]}} */
      const preview = await request(path, { positions, dryRun: true });
      resolve();
      return foldedLines(preview.planned, ({ would }) => [`would ${would}`]);
    })();
  });
  askFirst({
    title: `Push ${count(turns.length, "task")}`,
    content: [plan, field("For each branch", kind), h("p", "dim", "It uses your own git and gh, and never forces.")],
    action: "Push",
    ready: planned,
    async act() {
      /** @type {FleetReport<PublishedTask>} */
      const { results } = await request(path, { positions, pullRequests: kind.value || undefined });
      const links = results.flatMap(({ result }) => (result?.pullRequest ? [result.pullRequest] : []));
      return [
        ...foldedLines(results, ({ result }) => (result ? describePush(result) : [])),
        ...paged(links, PAGE, (pullRequest) => h("p", {}, pullRequestLink(pullRequest))),
        ...faultNotices(results),
      ];
    },
  });
}

/** @param {PublishedTask & Partial<Diff>} task */
function describePush(task) {
  const { sameAs, pushed, branch, remote, commit: tip, pullRequest, unpublished } = task;
  const isClosed = pullRequest?.state === "merged" || pullRequest?.state === "closed";
  const outcome =
    (sameAs && `has the same changes as ${subject(sameAs)}`) ||
    (pushed && `pushed ${branch} to ${remote}`) ||
    (isClosed && `pushed nothing, since its pull request is ${pullRequest.state}`) ||
    (tip ? `is up to date on ${remote}` : "had nothing to push");
  const beneath = unpublished ? [`left out commits that the task began on: ${unpublished.join("; ")}`] : [];
  return [outcome, ...leftOut(task), ...beneath];
}
