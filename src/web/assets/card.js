// The card of one task: its turns, oldest first, kept scrolled to the newest text.

import { arrange, fill, h } from "./dom.js";
import { STATUSES, compact, count, duration, escapeInvisible, isLive, subject } from "./format.js";
import { Transcript } from "./transcript.js";
import { badge, faultNotice, lineCounts, prose } from "./widgets.js";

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
    this.foot = h("footer");
    this.log = h("div");
    this.root = h("article", "card", this.head, h("div", "log", this.log), this.foot);
    this.heading = "";
  }

  /** The latest turn, whose status is the task's. */
  get turn() {
    return this.turns[this.turns.length - 1].turn;
  }

  /** @param {Turn} turn */
  set(turn) {
    const newPart = () => ({ transcript: new Transcript(), root: h("div", "turn") });
    const known = this.turns[turn.number] ?? newPart();
    this.turns[turn.number] = Object.assign(known, { turn });
    this.root.dataset.host = turn.host;
    this.root.dataset.status = this.turn.status;
    this.root.setAttribute("aria-label", subject(turn));
    known.transcript.setFolder(turn.result?.cwd);
    return known.transcript;
  }

  draw() {
    const { turn, transcript, shown } = this.turns[this.turns.length - 1];
    const label = (turn.status === "running" && PHASES[transcript.phase]) || STATUSES[turn.status];
    if (turn !== shown || label !== this.heading) {
      this.heading = label;
      fill(this.head, h("h2", { title: subject(turn) }, subject(turn)), badge(turn.status, label));
      fill(this.foot, ...facts(turn));
    }
    for (const part of this.turns.filter((known) => known.turn !== known.shown)) {
      part.shown = part.turn;
      const prompt = part.turn.prompt ? [h("p", "said", part.turn.prompt)] : [];
      arrange(part.root, [...prompt, part.transcript.root, ...this.ending(part.turn)]);
    }
    arrange(this.log, this.turns.map((part) => part.root));
  }

  /** @param {Turn} turn */
  ending({ status, result, error, clipped }) {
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
      error && faultNotice(error),
    ];
    return /** @type {HTMLElement[]} */ (parts.filter(Boolean));
  }
}

/** @param {Turn} turn */
function facts({ result, durationMs, status }) {
  const files = result?.changes?.files ?? [];
  const sum = (/** @type {"added" | "removed"} */ kind) =>
    files.reduce((total, file) => total + (file[kind] ?? 0), 0);
  const changed = files.length + (result?.changes?.moreFiles ?? 0);
  return [
    durationMs !== undefined && !isLive(status) && h("span", {}, duration(durationMs)),
    result?.usage && h("span", {}, `${compact(result.usage.totalTokens)} tokens`),
    changed > 0 &&
      h("span", "changed", count(changed, "file"), lineCounts(sum("added"), sum("removed"))),
    !changed && result?.sandbox && h("span", "changed", result.sandbox),
  ];
}
