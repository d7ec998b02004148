// What the server sends. docs/dashboard.md describes the routes.

/**
 * @typedef {"ok" | "failed" | "blocked" | "timed_out" | "canceled" | "unreachable" | "skipped"
 *   | "unknown" | "queued" | "running" | "needs_input"} Status
 * @typedef {{code?: string, message: string, hint?: string}} Fault
 * @typedef {{name: string, groups: string[], cwd: string | null}} Host
 * @typedef {{name: string, status: "ok" | "warning" | "failed", detail: string, hint?: string}} Check
 * @typedef {Entry<{toybox: string | null, checks: Check[]}> & {checkedAt: string}} Preflight
 * @typedef {{id: number, kind: "command" | "edit" | "permissions" | "tool" | "question",
 *   subject: string, reason?: string}} Request
 * @typedef {{inputTokens: number, cachedInputTokens: number, outputTokens: number,
 *   totalTokens: number}} Usage
 */

/**
 * @template T
 * @typedef {{host: string, task?: string, status: Status, result?: T, error?: Fault,
 *   durationMs?: number}} Entry
 */

/**
 * @template T
 * @typedef {{results: Entry<T>[]}} Report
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
 * @property {Request} [request]
 * @property {Request[]} [declined]
 * @property {{files: {added: number | null, removed: number | null}[], moreFiles?: number}} [changes]
 */

/**
 * @typedef {object} TurnPlace
 * @property {string} id Empty until the turn is sent.
 * @property {number} position Its task's place in the job.
 * @property {number} number Its place among its task's turns.
 * @property {string | null} prompt Unless it is the job's.
 * @property {boolean} supervised It ends with the program that started it.
 * @property {boolean} [clipped] The final message is only the start of one.
 *
 * @typedef {Entry<TurnResult> & TurnPlace} Turn
 */

/**
 * @typedef {{type: "phase", phase: string} | {type: "delta", text: string} | {type: "message_end"}
 *   | {type: "command", command: string} | {type: "edit", paths: string[]}
 *   | {type: "tool", name: string} | {type: "retrying", message: string}
 *   | {type: "asked", request: Request} | {type: "answered"}} TurnEvent
 * @typedef {{turn: string, restart: boolean, cut: boolean, events: TurnEvent[]}} Progress
 * @typedef {{id: string, title: string, createdAt: string, prompt: string}} Job
 */

/**
 * @typedef {object} Update What has changed since the last one. A stream begins with everything.
 * @property {Host[]} [hosts]
 * @property {Preflight[]} [preflight]
 * @property {JobSummary[]} [jobs]
 * @property {Job} [job]
 * @property {Turn[]} [turns]
 * @property {Progress[]} [progress]
 * @property {Fault | null} [error]
 */

/**
 * @typedef {object} View
 * @property {HTMLElement} root
 * @property {(update: Update) => void} [update]
 * @property {() => void} [close]
 */

export {};
