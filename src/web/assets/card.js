// The card of one task: its turns, oldest first, kept scrolled to the newest text.

import { arrange, button, fill, h } from "./dom.js";
import { STATUSES, count, escapeInvisible, formatTime, isLive, statusOf, subject } from "./format.js";
import { showLog } from "./reading.js";
import { changedFiles, costs, failure, marks } from "./task.js";
import { Transcript } from "./transcript.js";
import { badge, lineCounts, prose } from "./widgets.js";

/** @type {Record<string, string>} Labels that replace "Running" during these phases. */
const PHASES = {
  connecting: "Connecting",
  reconnecting: "Reconnecting",
  starting: "Starting",
  setup: "Setting up",
  verifying: "Verifying",
  stopping: "Stopping",
};

export class TaskCard {
  /** @param {string} job */
  constructor(job) {
    this.job = job;
    /** @type {{turn: Turn, transcript: Transcript, root: HTMLElement, shown?: Turn}[]} */
    this.turns = [];
    this.head = h("header");
    this.facts = h("div");
    this.logButton = button("Log", () => showLog(job, this.turn), "quiet");
    this.logButton.hidden = true;
    this.log = h("div");
    this.root = h("article", "card", this.head, h("div", "log", this.log), h("footer", {}, this.facts, this.logButton));
    this.heading = "";
  }

  /** The latest turn, whose status is the task's. */
  get turn() {
    return this.turns[this.turns.length - 1].turn;
  }

  /** The turn that has left the task's work as it is. Only a retry goes by a reply that never started. */
  get lastStarted() {
    const started = this.turns.filter(({ turn }) => !turn.unsentReply).pop()?.turn ?? this.turn;
    return started === this.turn ? started : { ...started, retry: this.turn.retry };
  }

  /** @param {Turn} turn */
  set(turn) {
    const newPart = () => ({ transcript: new Transcript(), root: h("div", "turn") });
    const known = this.turns[turn.number] ?? newPart();
    this.turns[turn.number] = Object.assign(known, { turn });
    this.root.dataset.host = turn.host;
    this.root.dataset.status = statusOf(this.turn);
    this.root.setAttribute("aria-label", subject(turn));
    known.transcript.setFolder(turn.result?.cwd);
    return known.transcript;
  }

  draw() {
    const { turn, transcript, shown } = this.turns[this.turns.length - 1];
    const label = (turn.status === "running" && activity(turn, transcript)) || STATUSES[statusOf(turn)];
    if (turn !== shown || label !== this.heading) {
      this.heading = label;
      const name = h("h2", { title: [subject(turn), turn.source].join("\n").trim() }, subject(turn));
      fill(this.head, name, ...marks(turn), badge(turn.result?.waitingUntil ? "warning" : statusOf(turn), label));
      this.logButton.hidden = !turn.result?.threadId;
      fill(this.facts, ...facts(turn));
    }
    for (const part of this.turns.filter((known) => known.turn !== known.shown)) {
      part.shown = part.turn;
      const prompt = part.turn.prompt ? [h("div", "said message", prose(part.turn.prompt))] : [];
      arrange(part.root, [...prompt, part.transcript.root, ...this.ending(part.turn)]);
    }
    arrange(this.log, this.turns.map((part) => part.root));
  }

  /** @param {Turn} turn */
  ending(turn) {
    const { status, result, clipped, roundLines = [] } = turn;
    if (isLive(status)) return [];
    const whole = h("a", { href: `/api/jobs/${this.job}`, target: "_blank" }, "The whole answer");
    // The transcript has these messages too, but only if this server followed the turn.
    const messages = (result?.messages ?? []).filter((message) => message.kind !== "commentary");
    const parts = [
      ...messages.map((message) => h("div", "message", h("span", "dim", message.kind), prose(message.text))),
      result?.finalMessage && h("div", "message answer", prose(result.finalMessage)),
      clipped && h("p", "dim", "Cut short. ", whole),
      ...(result?.declined ?? []).map((approval) =>
        h("div", "step", h("span", {}, "denied"), h("code", {}, escapeInvisible(approval.subject))),
      ),
      ...(result?.warnings ?? []).map((warning) => h("p", "dim", `Warning: ${escapeInvisible(warning)}`)),
      roundLines.length > 0 && h("div", "rounds", ...roundLines.map((line) => h("p", {}, line))),
      failure(turn),
    ];
    return /** @type {HTMLElement[]} */ (parts.filter(Boolean));
  }
}

/**
 * What a running turn is doing, unless it is simply working.
 * @param {Turn} turn
 * @param {Transcript} transcript
 */
function activity({ result }, { phase, repair }) {
  if (result?.waitingUntil) return `Limit, until ${formatTime(result.waitingUntil)}`;
  return PHASES[phase] || (repair > 0 && `Repair ${repair}`);
}

/** @param {Turn} turn */
function facts(turn) {
  const files = turn.result?.changes?.files ?? [];
  const sum = (/** @type {"added" | "removed"} */ kind) =>
    files.reduce((total, file) => total + (file[kind] ?? 0), 0);
  const changed = changedFiles(turn);
  return [
    ...costs(turn).map((cost) => h("span", {}, cost)),
    changed > 0 && h("span", "changed", count(changed, "file"), lineCounts(sum("added"), sum("removed"))),
    !changed && turn.result?.sandbox && h("span", "changed", turn.result.sandbox),
  ];
}
