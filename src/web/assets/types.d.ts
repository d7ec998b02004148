// The JSON that the server sends, as global types for `make tsc`. This file is not served.

type Status =
  | "ok" | "failed" | "blocked" | "timed_out" | "canceled" | "unreachable" | "skipped"
  | "unknown" | "queued" | "running" | "needs_input";
type Fault = { code?: string; message: string; hint?: string };
type Subject = { host: string; task?: string };
type ReportEntry<T> = Subject & { status: Status; result?: T; error?: Fault; durationMs?: number };
type FleetReport<T> = { results: ReportEntry<T>[] };

type Host = { name: string; groups: string[]; cwd: string | null; slots: number };
/** The live turns of one job on one host. */
type JobLoad = { job: string; active: number; queued: number; waitingUntil?: string };
type Check = { name: string; status: "ok" | "warning" | "failed"; detail: string; hint?: string };
type Preflight = ReportEntry<{ toybox: string | null; checks: Check[] }> & { checkedAt: string };

type ApprovalKind = "command" | "edit" | "permissions" | "tool" | "question";
type Approval = { id: number; kind: ApprovalKind; subject: string; reason?: string };
type ApprovalAnswer = "approve" | "deny" | { text: string };
type Usage = Record<"inputTokens" | "cachedInputTokens" | "outputTokens" | "totalTokens", number>;

type Job = { id: string; title: string; createdAt: string };
/** `hosts` is a pattern that names the job's hosts. */
type JobOverview = Job & { hosts: string; statuses: Partial<Record<Status, number>> };

type WaitingApproval = Subject & { turn: string; request: Approval };
type OpenQuestion = Subject & { turn: string; position: number; status: Status; text: string };
type ResultKind = "unverified" | "failed" | "changed" | "answered";
type UnseenResults = { kind: ResultKind; positions: number[]; tasks: string; detail: string };
type InboxEntry = JobOverview & { approvals: WaitingApproval[]; questions: OpenQuestion[]; results: UnseenResults[] };

interface TurnResult {
  threadId?: string;
  finalMessage?: string;
  messages?: { kind: string; text: string; answered?: boolean }[];
  verify?: { exitCode: number; output: string };
  waitingUntil?: string;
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
  unsentReply?: boolean; // A reply that never started, and so has not changed its task.
  source?: string; // The code that the task began from, unless that is the workspace.
  verifyCommand?: string;
  repairs: number;
  roundLines?: string[];
  contest?: { number: number; firstWins: boolean };
  won: boolean;
  retry?: "unsent" | "rerun"; // The mildest kind of retry that takes the task.
  committed?: string; // The branch of the task's last commit.
  pushed?: { remote: string; name: string; pullRequest: number | null };
}

type TurnEvent =
  | { type: "phase"; phase: string }
  | { type: "delta"; text: string }
  | { type: "command"; command: string }
  | { type: "edit"; paths: string[] }
  | { type: "tool"; name: string }
  | { type: "retrying"; message: string }
  | { type: "repairing"; number: number }
  | { type: "waiting"; until: string }
  | { type: "asked"; request: Approval }
  | { type: "message_end" | "answered" };
type TranscriptUpdate = { turn: string; restart: boolean; cut: boolean; events: TurnEvent[] };

/** `prompt` is empty unless all tasks have the same. `refusal` says why the server cannot continue the job. */
type OpenJob = Job & { prompt: string; refusal?: Fault; narrowed: boolean };

interface Diff {
  files: string[];
  added: number;
  removed: number;
  patch: string | null;
  turnStatus?: Status;
  verified?: boolean;
  unwatched?: string[];
  nested?: string[];
  ignored?: string[];
}

interface PublishedTask {
  remote?: string;
  branch?: string;
  base?: string;
  commit?: string;
  pushed: boolean;
  sameAs?: Subject;
  unpublished?: string[];
  pullRequest?: {
    number: number;
    url: string;
    state: "open" | "draft" | "merged" | "closed";
    checks: Record<"passed" | "failed" | "pending", number>;
    review: string | null;
  };
}

/** What has changed since the last update. The first update has everything. */
interface StreamUpdate {
  hosts?: Host[];
  preflight?: Preflight[];
  jobs?: JobOverview[];
  inbox?: InboxEntry[];
  busy?: Record<string, JobLoad[]>;
  job?: OpenJob;
  turns?: Turn[];
  progress?: TranscriptUpdate[];
  error?: Fault | null;
}

type PageView = { root: HTMLElement; update?(update: StreamUpdate): void; focus?(): void; close?(): void };
