// The messages and steps of one turn. Text is appended in place, so a selection in it survives.

import { fill, h } from "./dom.js";
import { escapeInvisible, formatTime } from "./format.js";
import { prose } from "./widgets.js";

/** When the transcript has twice this many characters, it is cut to the last this many. */
const KEPT_CHARACTERS = 32000;

/** @param {string} command A command, in the `sh -c` that Codex wraps each in. */
export const withoutShell = (command) => command.replace(/^\/\S*\/(?:ba|z)?sh -l?c (?:'([^']*)'|(\w+))$/, "$1$2");

export class Transcript {
  constructor() {
    this.root = h("div", "transcript");
    this.phase = "";
    this.folder = "";
    /** The number of the repair that is going on, or 0. */
    this.repair = 0;
    /** @type {Text | undefined} The message that is still streaming. */
    this.openMessage = undefined;
    this.size = 0;
  }

  /** @param {TranscriptUpdate} progress */
  apply({ restart, cut, events }) {
    if (restart) {
      fill(this.root);
      this.root.classList.toggle("cut", cut);
      this.openMessage = undefined;
      this.size = 0;
      this.repair = 0;
    }
    for (const event of events) this.add(event);
    if (this.size > 2 * KEPT_CHARACTERS) this.trim();
  }

  /** @param {TurnEvent} event */
  add(event) {
    if (event.type === "phase") {
      this.phase = event.phase;
    } else if (event.type === "delta") {
      this.openMessage = this.openMessage ?? this.root.appendChild(h("div", "message")).appendChild(new Text());
      this.openMessage.appendData(event.text);
      this.size += event.text.length;
      this.phase = "working";
    } else {
      this.openMessage?.replaceWith(prose(this.openMessage.data));
      this.openMessage = undefined;
      if (event.type === "command") this.addStep("run", event.command);
      else if (event.type === "edit") this.addStep("edit", event.paths.join(", "));
      else if (event.type === "tool") this.addStep("tool", event.name);
      else if (event.type === "retrying") this.addStep("retry", event.message);
      else if (event.type === "asked") this.addStep("ask", event.request.subject);
      else if (event.type === "waiting") this.addBreak(`Waits for the limit until ${formatTime(event.until)}`);
      else if (event.type === "repairing") {
        this.repair = event.number;
        this.phase = "working";
        this.addBreak(`Verification failed: repair ${event.number}`);
      }
    }
  }

  /** @param {string} text Why a new round begins. */
  addBreak(text) {
    this.root.append(h("div", "break", text));
    this.size += text.length;
  }

  /**
   * @param {string} verb
   * @param {string} object
   */
  addStep(verb, object) {
    const code = h("code", { title: escapeInvisible(object) });
    code.append(this.shorten(code.title));
    // Codex announces a command before it asks for approval, so drop that duplicate step.
    const last = this.root.lastElementChild;
    if (verb === "ask" && code.isEqualNode(last?.lastChild ?? null)) last?.remove();
    this.root.append(h("div", "step", h("span", {}, verb), code));
    this.size += verb.length + object.length;
  }

  /**
   * Shortens the paths again, since the turn's folder can arrive after its first steps.
   * @param {string | undefined} folder
   */
  setFolder(folder) {
    if (!folder || folder === this.folder) return;
    this.folder = folder;
    for (const code of this.root.querySelectorAll("code")) {
      if (code.title) code.textContent = this.shorten(code.title);
    }
  }

  /**
   * Removes the turn's folder from paths, and the shell from a command.
   * @param {string} text
   */
  shorten(text) {
    const bare = withoutShell(text);
    return this.folder.length > 1 ? bare.replaceAll(`${this.folder}/`, "") : bare;
  }

  trim() {
    this.root.classList.add("cut");
    while (this.size > KEPT_CHARACTERS && this.root.childElementCount > 1) {
      this.size -= this.root.firstChild?.textContent?.length ?? 0;
      this.root.firstChild?.remove();
    }
    this.openMessage?.deleteData(0, Math.max(0, this.openMessage.length - KEPT_CHARACTERS));
    this.size = this.root.textContent?.length ?? 0;
  }
}
