// What the server sends. docs/dashboard.md describes the routes.

/**
 * @typedef {"ok" | "failed" | "blocked" | "timed_out" | "canceled" | "unreachable" | "skipped"
 *   | "unknown" | "queued" | "running" | "needs_input"} Status
 * @typedef {{code?: string, message: string, hint?: string}} Fault
 * @typedef {{name: string, groups: string[], cwd: string | null}} Host
 * @typedef {{name: string, status: "ok" | "warning" | "failed", detail: string, hint?: string}} PreflightCheck
 * @typedef {ReportEntry<{toybox: string | null, checks: PreflightCheck[]}> & {checkedAt: string}} Preflight
 * @typedef {{id: number, kind: "command" | "edit" | "permissions" | "tool" | "question",
 *   subject: string, reason?: string}} Approval
 * @typedef {{inputTokens: number, cachedInputTokens: number, outputTokens: number,
 *   totalTokens: number}} Usage
 */

/**
 * @template T
 * @typedef {{host: string, task?: string, status: Status, result?: T, error?: Fault,
 *   durationMs?: number}} ReportEntry
 */

/**
 * @template T
 * @typedef {{results: ReportEntry<T>[]}} Report
 */

/**
 * @typedef {object} JobSummary
 * @property {string} id
 * @property {string} title
 * @property {string} createdAt
 * @property {string} hosts Their names, folded.
 * @property {Partial<Record<Status, number>>} statuses
 */

/**
 * @typedef {object} TurnResult
 * @property {string} [threadId]
 * @property {string} [finalMessage]
 * @property {{kind: string, text: string}[]} [messages]
 * @property {string[]} [warnings]
 * @property {string} [sandbox]
 * @property {string} [cwd]
 * @property {Usage} [usage]
 * @property {Approval} [request]
 * @property {Approval[]} [declined]
 * @property {{files: {added: number | null, removed: number | null}[], moreFiles?: number}} [changes]
 */

/**
 * @typedef {object} TurnIdentity
 * @property {string} id Empty until the turn is sent.
 * @property {number} position The index of its task in the job.
 * @property {number} number Its index among its task's turns.
 * @property {string | null} prompt Null if it is the job's prompt.
 * @property {boolean} supervised The turn ends with the program that started it.
 * @property {boolean} [clipped] The final message was cut short.
 *
 * @typedef {ReportEntry<TurnResult> & TurnIdentity} Turn
 */

/**
 * @typedef {{type: "phase", phase: string} | {type: "delta", text: string} | {type: "message_end"}
 *   | {type: "command", command: string} | {type: "edit", paths: string[]}
 *   | {type: "tool", name: string} | {type: "retrying", message: string}
 *   | {type: "asked", request: Approval} | {type: "answered"}} TurnEvent
 * @typedef {{turn: string, restart: boolean, cut: boolean, events: TurnEvent[]}} TranscriptUpdate
 * @typedef {{id: string, title: string, createdAt: string, prompt: string}} Job
 */

/**
 * @typedef {object} StreamUpdate What has changed since the last update. The first has everything.
 * @property {Host[]} [hosts]
 * @property {Preflight[]} [preflight]
 * @property {JobSummary[]} [jobs]
 * @property {Job} [job]
 * @property {Turn[]} [turns]
 * @property {TranscriptUpdate[]} [progress]
 * @property {Fault | null} [error]
 */

/**
 * @typedef {object} PageView
 * @property {HTMLElement} root
 * @property {(update: StreamUpdate) => void} [update]
 * @property {() => void} [close]
 */

export {};
