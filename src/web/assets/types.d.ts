// The JSON that the server sends, as global types for `make tsc`. This file is not served.

type Status =
  | "ok" | "failed" | "blocked" | "timed_out" | "canceled" | "unreachable" | "skipped"
  | "unknown" | "queued" | "running" | "needs_input";
type Fault = { code?: string; message: string; hint?: string };
type Subject = { host: string; task?: string };
type ReportEntry<T> = Subject & { status: Status; result?: T; error?: Fault; durationMs?: number };
type FleetReport<T> = { results: ReportEntry<T>[] };

type Host = { name: string; groups: string[]; cwd: string | null };
type Check = { name: string; status: "ok" | "warning" | "failed"; detail: string; hint?: string };
type Preflight = ReportEntry<{ toybox: string | null; checks: Check[] }> & { checkedAt: string };

type ApprovalKind = "command" | "edit" | "permissions" | "tool" | "question";
type Approval = { id: number; kind: ApprovalKind; subject: string; reason?: string };
type ApprovalAnswer = "approve" | "deny" | { text: string };
type Usage = Record<"inputTokens" | "cachedInputTokens" | "outputTokens" | "totalTokens", number>;

type Job = { id: string; title: string; createdAt: string };
/** `hosts` is a pattern that names the job's hosts. */
type JobOverview = Job & { hosts: string; statuses: Partial<Record<Status, number>> };

interface TurnResult {
  threadId?: string;
  finalMessage?: string;
  messages?: { kind: string; text: string }[];
  warnings?: string[];
  sandbox?: string;
  cwd?: string;
  usage?: Usage;
  request?: Approval;
  declined?: Approval[];
  changes?: { files: { added: number | null; removed: number | null }[]; moreFiles?: number };
}

interface Turn extends ReportEntry<TurnResult> {
  id: string; // Empty until the turn is sent.
  position: number; // The index of its task in the job.
  number: number; // Its index among its task's turns.
  prompt: string | null; // Null if it is the job's prompt.
  supervised: boolean; // The turn ends with the program that started it.
  clipped?: boolean; // The final message was cut short.
}

type TurnEvent =
  | { type: "phase"; phase: string }
  | { type: "delta"; text: string }
  | { type: "command"; command: string }
  | { type: "edit"; paths: string[] }
  | { type: "tool"; name: string }
  | { type: "retrying"; message: string }
  | { type: "asked"; request: Approval }
  | { type: "message_end" | "answered" };
type TranscriptUpdate = { turn: string; restart: boolean; cut: boolean; events: TurnEvent[] };

/** What has changed since the last update. The first update has everything. */
interface StreamUpdate {
  hosts?: Host[];
  preflight?: Preflight[];
  jobs?: JobOverview[];
  job?: Job & { prompt: string };
  turns?: Turn[];
  progress?: TranscriptUpdate[];
  error?: Fault | null;
}

type PageView = { root: HTMLElement; update?(update: StreamUpdate): void; close?(): void };
