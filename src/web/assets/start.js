// The New job view: a prompt, its hosts, its code and its checks, with a preview of what would start.

import { request } from "./api.js";
import { composer } from "./composer.js";
import { button, fill, h } from "./dom.js";
import { count, jobAddress } from "./format.js";
import { faultNotice, prose } from "./widgets.js";

/** @typedef {{problem: Fault} | {tasks: number, hosts: string, mayBeReadOnly: boolean}} Plan */

/** How long after the last key the preview is asked for. */
const TYPING_PAUSE_MS = 200;

/** The most groups that get a button. Any other can be typed. */
const GROUP_LIMIT = 12;

const READ_ONLY =
  "Codex can only read this code, unless the host's own `sandbox_mode` allows more. " +
  'To let it edit, set `sandbox = "workspace-write"` in the inventory.';

/**
 * @param {string} name
 * @param {string} label
 * @param {Record<string, string>} [more]
 */
const input = (name, label, more) =>
  h("input", { type: "text", name, "aria-label": label, spellcheck: "false", autocomplete: "off", ...more });

/**
 * @param {string} name
 * @param {string} label
 * @param {Record<string, string | boolean>} [more]
 */
const choice = (name, label, more) => h("label", "choice", h("input", { type: "checkbox", name, ...more }), label);

/**
 * @param {string} label
 * @param {import("./dom.js").Child[]} controls
 */
const line = (label, ...controls) =>
  h("div", { class: "setting", role: "group", "aria-label": label }, h("span", {}, label), h("div", {}, ...controls));

/** @returns {PageView} */
export function startView() {
  let timer = 0;
  let latest = 0;
  const hosts = input("hosts", "Hosts", { placeholder: "gpu, api[01-04], !api02", required: "required" });
  const groups = h("span", "chips");
  const kinds = { workspace: "Each host's workspace", repos: "Repositories", from: "A folder on this machine" };
  const radios = Object.entries(kinds).map(([value, label]) =>
    choice("code", label, { type: "radio", value, checked: value === "workspace" }),
  );
  const repos = h("textarea", {
    name: "repos",
    "aria-label": "Repositories",
    placeholder: "owner/name or URL#REF, one on each line. Each is one task.",
    spellcheck: "false",
  });
  const sources = {
    workspace: line(
      "",
      input("cwd", "Subfolder", { placeholder: "A subfolder, or none" }),
      choice("worktree", "In a new worktree", { checked: true }),
    ),
    repos: line("", repos),
    from: line("", input("from", "Folder", { placeholder: ". or a checkout below the folder where the server runs" })),
  };
  const number = { type: "number", inputmode: "numeric", min: "1" };
  const repair = input("repair", "Repair rounds", { ...number, min: "0", max: "20", placeholder: "0" });
  const efforts = h("datalist", { id: "efforts" }, ...["low", "medium", "high"].map((name) => new Option(name)));
  const settings = h(
    "div",
    "settings",
    line("Hosts", hosts, groups),
    line("Code", ...radios),
    ...Object.values(sources),
    line(
      "Verify",
      input("verify", "Verify command", { class: "code", placeholder: "A command that must pass, in the sandbox" }),
      h("label", "choice", "and repair up to", repair, "times"),
    ),
    line(
      "Attempts",
      input("attempts", "Attempts", { ...number, placeholder: "1" }),
      choice("spread", "In all, not on each host"),
      choice("first", "The first to succeed cancels the others"),
    ),
    line(
      "Model",
      input("model", "Model", { placeholder: "The host's own model" }),
      input("effort", "Effort", { placeholder: "The host's own effort", list: efforts.id }),
      efforts,
    ),
    line(
      "Limits",
      input("maxTokens", "Token budget", { ...number, class: "long", placeholder: "Tokens for each task" }),
      choice("waitForLimit", "Wait when the account's limit is used up"),
    ),
    line("Title", input("title", "Title", { placeholder: "The start of the prompt" })),
  );
  const summary = h("div", { class: "summary", role: "status" });
  const form = composer({
    name: "new",
    label: "What should Codex do?",
    key: "n",
    settings,
    summary,
    async send(prompt, requestId) {
      location.hash = jobAddress((await request("jobs", { ...readSettings(form.root), prompt, requestId })).job);
    },
  });

  async function preview() {
    const call = ++latest;
    const body = { ...readSettings(form.root), prompt: "A preview" };
    /** @type {Plan | undefined} */
    const plan = hosts.value.trim() ? await request("plan", body).catch((problem) => ({ problem })) : undefined;
    if (call !== latest) return;
    if (!plan || "problem" in plan) {
      fill(summary, plan ? faultNotice(plan.problem) : h("span", "dim", "Choose the hosts."));
      form.setAction("Start", true);
    } else {
      fill(summary, h("p", "title dim", `On ${plan.hosts}`), plan.mayBeReadOnly && h("p", "note", prose(READ_ONLY)));
      form.setAction(`Start ${count(plan.tasks, "task")}`, true);
    }
  }

  function onEdit() {
    const code = new FormData(form.root).get("code");
    for (const [kind, element] of Object.entries(sources)) element.hidden = kind !== code;
    repos.required = code === "repos";
    clearTimeout(timer);
    timer = setTimeout(preview, TYPING_PAUSE_MS);
  }

  /** @param {string} pattern */
  function setHosts(pattern) {
    hosts.value = pattern;
    hosts.dispatchEvent(new Event("input", { bubbles: true }));
  }

  settings.addEventListener("input", onEdit);
  form.setAction("Start", true);
  onEdit();
  return {
    root: h("section", "start", h("header", {}, h("h1", {}, "New job")), h("div", "scroll", form.root)),
    focus: () => form.text.focus(),
    close: () => clearTimeout(timer),
    update(update) {
      if (!update.hosts) return;
      const names = ["all", ...new Set(update.hosts.flatMap((host) => host.groups))].slice(0, GROUP_LIMIT + 1);
      const pick = h("a", { href: "#/fleet" }, "Choose in Fleet");
      fill(groups, ...names.map((name) => button(name, () => setHosts(name), "chip")), pick);
      if (update.hosts.length === 1 && !hosts.value) setHosts(update.hosts[0].name);
    },
  };
}

/**
 * The body of a start, without its prompt. Empty fields are left out.
 * @param {HTMLFormElement} form
 */
function readSettings(form) {
  const data = new FormData(form);
  const text = (/** @type {string} */ name) => String(data.get(name) ?? "").trim() || undefined;
  const number = (/** @type {string} */ name) => Number(text(name)) || undefined;
  const code = {
    workspace: { cwd: text("cwd"), worktree: data.has("worktree") },
    repos: { repos: text("repos")?.split(/\s*\n\s*/) },
    from: { from: text("from") ?? "." },
  }[String(data.get("code"))];
  return {
    ...code,
    hosts: [text("hosts")?.replace(/\s*,\s*/g, ",")],
    title: text("title"),
    model: text("model"),
    effort: text("effort"),
    verify: text("verify"),
    repair: number("repair"),
    attempts: number("attempts"),
    spread: data.has("spread"),
    first: data.has("first"),
    maxTokens: number("maxTokens"),
    waitForLimit: data.has("waitForLimit"),
  };
}
