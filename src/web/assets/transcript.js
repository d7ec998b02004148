// What one turn has said and done. It grows in place, so a selection in it survives.

import { fill, h } from "./dom.js";
import { prose } from "./parts.js";
import { spelledOut } from "./words.js";

/** @typedef {import("./types.js").TurnEvent} TurnEvent */

/** Past twice this many characters, all but the last of them are dropped. */
const KEPT = 32000;

export class Transcript {
  constructor() {
    this.root = h("div", "transcript");
    this.phase = "";
    this.folder = "";
    /**
     * The message that is being written.
     * @type {Text | undefined}
     */
    this.open = undefined;
    this.size = 0;
  }

  /** @param {import("./types.js").Progress} progress */
  take({ restart, cut, events }) {
    if (restart) {
      fill(this.root);
      this.root.classList.toggle("cut", cut);
      this.open = undefined;
      this.size = 0;
    }
    for (const event of events) this.add(event);
    if (this.size > 2 * KEPT) this.trim();
  }

  /** @param {TurnEvent} event */
  add(event) {
    if (event.type === "phase") {
      this.phase = event.phase;
    } else if (event.type === "delta") {
      this.open = this.open ?? this.root.appendChild(h("div", "message")).appendChild(new Text());
      this.open.appendData(event.text);
      this.size += event.text.length;
      this.phase = "working";
    } else {
      this.open?.replaceWith(prose(this.open.data));
      this.open = undefined;
      this.addStep(...step(event));
    }
  }

  /**
   * @param {string} verb
   * @param {string} object
   */
  addStep(verb, object) {
    if (!verb) return;
    const code = h("code", { title: spelledOut(object) });
    code.append(this.shorten(code.title));
    // Codex announces a command before it asks whether it may run it.
    const last = this.root.lastElementChild;
    if (verb === "ask" && code.isEqualNode(last?.lastChild ?? null)) last?.remove();
    this.root.append(h("div", "step", h("span", {}, verb), code));
    this.size += verb.length + object.length;
  }

  /**
   * The turn's folder can become known after its first steps.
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
   * Leaves out the folder, and the shell that Codex wraps each command in.
   * @param {string} text
   */
  shorten(text) {
    const bare = text.replace(/^\/\S*\/(?:ba|z)?sh -l?c (?:'([^']*)'|(\w+))$/, "$1$2");
    return this.folder.length > 1 ? bare.replaceAll(`${this.folder}/`, "") : bare;
  }

  trim() {
    this.root.classList.add("cut");
    while (this.size > KEPT && this.root.childElementCount > 1) {
      this.size -= this.root.firstChild?.textContent?.length ?? 0;
      this.root.firstChild?.remove();
    }
    this.open?.deleteData(0, Math.max(0, this.open.length - KEPT));
    this.size = this.root.textContent?.length ?? 0;
  }
}

/**
 * @param {TurnEvent} event
 * @returns {[string, string]}
 */
function step(event) {
  switch (event.type) {
    case "command":
      return ["run", event.command];
    case "edit":
      return ["edit", event.paths.join(", ")];
    case "tool":
      return ["tool", event.name];
    case "retrying":
      return ["retry", event.message];
    case "asked":
      return ["ask", event.request.subject];
    default:
      return ["", ""];
  }
}
