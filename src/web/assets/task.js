// What a task's latest turn allows, and the marks that say how it went wherever the task is shown.

import { h } from "./dom.js";
import { STATUSES, compact, count, duration, escapeInvisible, isLive, statusOf } from "./format.js";
import { badge, faultNotice, prose, tag } from "./widgets.js";

/** @param {Turn} turn */
export const changedFiles = ({ result }) => (result?.changes?.files.length ?? 0) + (result?.changes?.moreFiles ?? 0);

/** @param {Turn} turn */
export const canCancel = (turn) => isLive(turn.status) || turn.status === "unknown";

/** @param {Turn} turn */
export const canSteer = (turn) => turn.status === "running" || turn.status === "needs_input";

/** @param {Turn} turn */
export const canReply = (turn) => !canCancel(turn) && Boolean(turn.result?.threadId);

/** @param {Turn} turn */
export const canCommit = (turn) => turn.status === "ok" && changedFiles(turn) > 0;

/** @param {Turn} turn */
export const canPush = (turn) => turn.status === "ok" && Boolean(turn.committed);

/**
 * Leaves out the attempts that have lost to one of `turns`, as the server does.
 * @param {Turn[]} turns
 */
export function withoutLosers(turns) {
  const decided = new Set(turns.filter((turn) => turn.won).map((turn) => turn.contest?.number));
  return turns.filter((turn) => turn.won || !decided.has(turn.contest?.number));
}

/**
 * Whether the task has passed its verification, has won, and how far its changes have gone.
 * @param {Turn} turn
 */
export function marks({ status, result, verifyCommand, won, committed, pushed }) {
  const pullRequest = pushed?.pullRequest && tag("", `PR #${pushed.pullRequest}`, pushed.remote);
  return [
    won && tag("good", "Won"),
    status === "ok" && result?.verify && tag("good", "✓ Verified", verifyCommand),
    pullRequest || (pushed && tag("", "Pushed", pushed.name)) || (committed && tag("", "Committed", committed)),
  ];
}

/**
 * The marks of a task beside its patch, where a patch that was not checked must say so too.
 * @param {Turn} turn
 */
export function verdict(turn) {
  const status = statusOf(turn);
  if (status === "unverified") return [tag("bad", `✕ ${STATUSES[status]}`, turn.verifyCommand), ...marks(turn)];
  if (status !== "ok") return [badge(status, STATUSES[status]), ...marks(turn)];
  return [!turn.result?.verify && tag("", "Not verified", "The job has no verify command"), ...marks(turn)];
}

/** @param {Turn} turn */
export function costs({ status, result, durationMs, repairs }) {
  const parts = [
    durationMs !== undefined && !isLive(status) && duration(durationMs),
    result?.usage && `${compact(result.usage.totalTokens)} tokens`,
    repairs > 0 && count(repairs, "repair"),
  ];
  return /** @type {string[]} */ (parts.filter(Boolean));
}

/**
 * The turn's error. For a failed verification, that is the command and the end of its output.
 * @param {Turn} turn
 */
export function failure(turn) {
  const { error, result, verifyCommand = "" } = turn;
  if (statusOf(turn) !== "unverified" || !result?.verify) return error && faultNotice(error);
  const { exitCode, output } = result.verify;
  const summary = h("p", {}, h("code", {}, escapeInvisible(verifyCommand)), ` exited with status ${exitCode}`);
  const end = output.trim() && h("div", "tail", h("pre", {}, escapeInvisible(output.trim())));
  return h("div", "problem", summary, end, error?.hint && h("p", "dim", prose(error.hint)));
}
