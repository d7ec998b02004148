// One task of a job: its turns, oldest first, kept scrolled to the newest words.

import { arrange, fill, h } from "./dom.js";
import { badge, lineCounts, problem, prose } from "./parts.js";
import { Transcript } from "./transcript.js";
import { STATUSES, compact, count, duration, isLive, spelledOut, subject } from "./words.js";

/** @typedef {import("./types.js").Turn} Turn */

/**
 * Phases that say more than the status does.
 * @type {Record<string, string>}
 */
const PHASES = {
  connecting: "Connecting",
  reconnecting: "Reconnecting",
  starting: "Starting",
  setup: "Setting up",
  verifying: "Verifying",
  stopping: "Stopping",
};

export class Card {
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

  /** The turn that says how the task stands. */
  get turn() {
    return this.turns[this.turns.length - 1].turn;
  }

  /** @param {Turn} turn */
  set(turn) {
    const known = this.turns[turn.number] ?? {
      transcript: new Transcript(),
      root: h("div", "turn"),
    };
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
    for (const part of this.turns.filter((it) => it.turn !== it.shown)) {
      part.shown = part.turn;
      const prompt = part.turn.prompt ? [h("p", "said", part.turn.prompt)] : [];
      arrange(part.root, [...prompt, part.transcript.root, ...this.ending(part.turn)]);
    }
    arrange(
      this.log,
      this.turns.map((part) => part.root),
    );
  }

  /** @param {Turn} turn */
  ending({ status, result, error, clipped }) {
    if (isLive(status)) return [];
    const whole = h("a", { href: `/api/jobs/${this.job}`, target: "_blank" }, "The whole answer");
    // The transcript has these too, but only for a turn that this server has followed.
    const messages = (result?.messages ?? []).filter((it) => it.kind !== "commentary");
    const parts = [
      ...messages.map((it) => h("div", "message", h("span", "dim", it.kind), prose(it.text))),
      result?.finalMessage && h("div", "message answer", prose(result.finalMessage)),
      clipped && h("p", "dim", "Cut short. ", whole),
      ...(result?.declined ?? []).map((it) =>
        h("div", "step", h("span", {}, "denied"), h("code", {}, spelledOut(it.subject))),
      ),
      ...(result?.warnings ?? []).map((it) => h("p", "dim", `Warning: ${spelledOut(it)}`)),
      error && problem(error),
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
