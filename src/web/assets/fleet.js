// The Fleet view: each host's preflight, and a prompt box that starts a job on the chosen hosts.

import { request } from "./api.js";
import { composer } from "./composer.js";
import { arrange, button, fill, h, oncePerFrame, setText } from "./dom.js";
import { count, formatTime, groupBy } from "./format.js";
import { badge, faultNotice, filterBar, placeholder } from "./widgets.js";

/** @typedef {{host: Host, box: HTMLInputElement, root: HTMLElement, shown?: Preflight}} Row */

/** The checks that have a column. Any other check is shown only when it does not pass. */
const COLUMNS = ["ssh", "cwd", "codex", "toybox", "app-server", "login", "sandbox"];
const MARKS = { ok: "✓", warning: "!", failed: "✕" };
const READINESS = {
  failed: "Not ready",
  unreachable: "Unreachable",
  warning: "Warning",
  running: "Checking",
  ok: "Ready",
};

/** @returns {PageView} */
export function fleetView() {
  /** @type {Map<string, Row>} */
  let rows = new Map();
  /** @type {Map<string, Preflight>} */
  const preflight = new Map();
  /** @type {Set<string>} */
  const chosen = new Set(JSON.parse(sessionStorage.getItem("chosen") ?? "[]"));
  /** @type {Row[]} */
  let shown = [];

  const redraw = oncePerFrame(draw);
  const filter = filterBar("Filter by name or group", redraw);
  const worktree = h("input", { type: "checkbox", checked: true });
  const worktreeHelp = "In a repository, leave the checkout as it is";
  const prompt = composer({
    name: "new",
    label: "What should Codex do?",
    key: "n",
    extras: [h("label", { title: worktreeHelp }, worktree, "In a new worktree")],
    async send(text, requestId) {
      const body = { prompt: text, hosts: targets(), worktree: worktree.checked, requestId };
      location.hash = `#/jobs/${(await request("jobs", body)).job}`;
    },
  });
  const all = h("input", { type: "checkbox", "aria-label": "Choose all hosts shown" });
  const checked = h("span", "dim");
  const errors = h("div", { role: "alert" });
  const body = h("tbody");
  const nothing = h("div", {}, placeholder("Loading…"));
  const columns = ["Host", "Groups", "Status", ...COLUMNS];
  const headings = [h("th", {}, all), ...columns.map((name) => h("th", { scope: "col" }, name))];
  const table = h("table", "hosts", h("thead", {}, h("tr", {}, ...headings)), body);

  const targets = () => [...rows.keys()].filter((name) => chosen.has(name));

  /** @param {string[]} [hosts] */
  function check(hosts) {
    request("preflight", { hosts }).then(
      () => fill(errors),
      (fault) => fill(errors, faultNotice(fault)),
    );
  }

  /**
   * @param {Row[]} some
   * @param {boolean} isChosen
   */
  function choose(some, isChosen) {
    for (const { host } of some) chosen[isChosen ? "add" : "delete"](host.name);
    sessionStorage.setItem("chosen", JSON.stringify([...chosen]));
    draw();
  }

  /**
   * @param {Host} host
   * @returns {Row}
   */
  function newRow(host) {
    const box = h("input", { type: "checkbox", id: `host-${host.name}`, tabindex: "-1" });
    const name = h("th", { scope: "row", title: host.name }, h("label", { for: box.id }, host.name));
    const groups = h("td", { class: "dim", title: host.groups.join(", ") }, host.groups.join(", "));
    const root = h("tr", { "data-host": host.name }, h("td", {}, box), name, groups);
    const row = { host, box, root };
    box.addEventListener("change", () => choose([row], box.checked));
    return row;
  }

  function draw() {
    const kind = (/** @type {Row} */ row) => readiness(preflight.get(row.host.name));
    shown = [...rows.values()].filter((row) =>
      filter.matches(kind(row), [row.host.name, ...row.host.groups]),
    );
    for (const row of shown) {
      row.box.checked = chosen.has(row.host.name);
      const latest = preflight.get(row.host.name);
      if (latest && latest !== row.shown) describe(row, latest);
    }
    arrange(body, shown.map((row) => row.root));
    filter.showCounts(READINESS, groupBy(rows.values(), kind));
    all.checked = shown.length > 0 && shown.every((row) => row.box.checked);
    all.indeterminate = !all.checked && shown.some((row) => row.box.checked);
    const none = rows.size
      ? placeholder("No host matches")
      : placeholder("No hosts", "Every host that this server started with has been revoked.");
    fill(nothing, !shown.length && none);
    const oldest = [...rows.keys()].map((name) => preflight.get(name)?.checkedAt).sort()[0];
    setText(checked, oldest ? `Checked ${formatTime(oldest)}` : "");
    const { length } = targets();
    prompt.setAction(length ? `Run on ${count(length, "host")}` : "Choose hosts below", length > 0);
  }

  all.addEventListener("change", () => choose(shown, all.checked));
  // Arrow keys move between hosts, so that Tab passes the whole table in one step.
  table.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    const boxes = [all, ...shown.map((row) => row.box)];
    boxes[boxes.findIndex((box) => box === event.target) + step]?.focus();
    event.preventDefault();
  });
  prompt.setAction("Choose hosts below", false);

  const header = h("header", {}, h("h1", {}, "Fleet"), checked, button("Check again", () => check()));
  const toolbar = h("div", "toolbar", filter.chips, filter.input);
  const list = h("div", { class: "scroll", tabindex: "-1" }, table, nothing);
  return {
    root: h("section", "fleet", header, prompt.root, toolbar, errors, list),
    update(update) {
      for (const entry of update.preflight ?? []) preflight.set(entry.host, entry);
      if (update.hosts) {
        if (update.hosts.length === 1 && !rows.size) chosen.add(update.hosts[0].name);
        const rowOf = (/** @type {Host} */ host) => rows.get(host.name) ?? newRow(host);
        rows = new Map(update.hosts.map((host) => [host.name, rowOf(host)]));
        const unchecked = [...rows.keys()].filter((name) => !preflight.has(name));
        if (unchecked.length) check(unchecked);
      }
      if (update.hosts || update.preflight) redraw();
    },
  };
}

/**
 * @param {Preflight | undefined} entry
 * @returns {keyof READINESS}
 */
function readiness(entry) {
  if (!entry || entry.status === "running") return "running";
  if (entry.status !== "ok") return entry.status === "unreachable" ? "unreachable" : "failed";
  return entry.result?.checks.some((check) => check.status === "warning") ? "warning" : "ok";
}

/**
 * @param {Row} row
 * @param {Preflight} entry
 */
function describe(row, entry) {
  row.shown = entry;
  const checks = entry.result?.checks ?? [];
  const cells = COLUMNS.map((name) => {
    const check = checks.find((found) => found.name === name);
    if (!check) return h("td");
    const codexVersion = name === "codex" && /\d[\w.-]*(?= at )/.exec(check.detail)?.[0];
    const label = name === "toybox" ? entry.result?.toybox : codexVersion;
    const attributes = { class: `mark ${check.status}`, role: "img", "aria-label": check.status };
    const mark = h("span", attributes, MARKS[check.status]);
    return h("td", { title: check.detail }, mark, check.status === "ok" && label);
  });
  const problems = checks.filter((check) => check.status !== "ok");
  const findings = problems.map(({ name, detail, hint }) => faultNotice({ message: detail, hint }, name));
  if (entry.error && !findings.length) findings.push(faultNotice(entry.error));
  const kind = readiness(entry);
  while (row.root.childElementCount > 3) row.root.lastChild?.remove();
  row.root.append(h("td", {}, badge(kind, READINESS[kind])), ...cells);
  if (findings.length) row.root.append(h("td", "findings", ...findings));
}
