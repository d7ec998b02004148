// The Fleet view: whether each host is ready, what it is working on, and what its account has left.

import { accountList, limitCell } from "./accounts.js";
import { request } from "./api.js";
import { editDraft } from "./composer.js";
import { arrange, button, fill, h, oncePerFrame, setText } from "./dom.js";
import { count, formatTime, groupBy, jobAddress } from "./format.js";
import { badge, faultNotice, filterBar, placeholder, showFaults, tag } from "./widgets.js";

/**
 * @typedef {object} Row
 * @property {Host} host
 * @property {HTMLInputElement} box
 * @property {HTMLElement} root
 * @property {Record<"status" | "work" | "limit" | "codex" | "toybox" | "findings", HTMLElement>} cells
 * @property {Preflight} [shown]
 * @property {string} [shownWork]
 */

const HEADINGS = ["Host", "Groups", "Status", "Working on", "Limit left", "Codex", "Toybox"];
const READINESS = {
  failed: "Not ready",
  unreachable: "Unreachable",
  warning: "Warning",
  running: "Checking",
  busy: "Busy",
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
  /** @type {Map<string, JobLoad[]>} By host. */
  let busy = new Map();
  /** @type {Map<string, JobOverview>} */
  let jobs = new Map();

  const redraw = oncePerFrame(draw);
  const filter = filterBar("Filter by name or group", redraw);
  const accounts = accountList(() => rows.forEach(({ host, cells }) => fill(cells.limit, ...limitCell(host.name))));
  const start = h("a", { class: "button", href: "#/new" });
  const all = h("input", { type: "checkbox", "aria-label": "Choose all hosts shown" });
  const checked = h("span", "dim");
  const errors = h("div", { role: "alert" });
  const body = h("tbody");
  const nothing = h("div", {}, placeholder("Loading…"));
  const headings = [h("th", {}, all), ...HEADINGS.map((name) => h("th", { scope: "col" }, name))];
  const table = h("table", "hosts", h("thead", {}, h("tr", {}, ...headings)), body);

  const targets = () => [...rows.keys()].filter((name) => chosen.has(name));

  /** @param {string[]} [hosts] */
  const check = (hosts) => showFaults(errors, () => request("preflight", { hosts }).then(() => []));

  /**
   * @param {Row[]} some
   * @param {boolean} isChosen
   */
  function choose(some, isChosen) {
    for (const { host } of some) chosen[isChosen ? "add" : "delete"](host.name);
    sessionStorage.setItem("chosen", JSON.stringify([...chosen]));
    editDraft("new", { hosts: targets().length === rows.size ? "all" : targets().join(", ") });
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
    const cells = {
      status: h("td"),
      work: h("td", "work"),
      limit: h("td", "progress", ...limitCell(host.name)),
      codex: h("td", "dim"),
      toybox: h("td", "dim"),
      findings: h("td", "findings"),
    };
    const root = h("tr", { "data-host": host.name }, h("td", {}, box), name, groups, ...Object.values(cells));
    const row = { host, box, root, cells };
    box.addEventListener("change", () => choose([row], box.checked));
    return row;
  }

  function draw() {
    const kind = (/** @type {Row} */ row) => readiness(preflight.get(row.host.name));
    shown = [...rows.values()].filter((row) =>
      filter.matches([kind(row), busy.has(row.host.name) ? "busy" : ""], [row.host.name, ...row.host.groups]),
    );
    for (const row of shown) {
      row.box.checked = chosen.has(row.host.name);
      const latest = preflight.get(row.host.name);
      if (latest && latest !== row.shown) describe(row, latest);
      describeWork(row, busy.get(row.host.name) ?? [], jobs);
    }
    arrange(body, shown.map((row) => row.root));
    const groups = groupBy(rows.values(), kind);
    const working = [...rows.values()].filter((row) => busy.has(row.host.name));
    filter.showCounts(READINESS, working.length ? groups.set("busy", working) : groups);
    // Only a login with a plan has the check `limit`.
    const hasPlan = (/** @type {string} */ name) =>
      preflight.get(name)?.result?.checks.some((found) => found.name === "limit");
    accounts.setHosts([...rows.keys()].filter(hasPlan));
    all.checked = shown.length > 0 && shown.every((row) => row.box.checked);
    all.indeterminate = !all.checked && shown.some((row) => row.box.checked);
    const none = rows.size
      ? placeholder("No host matches")
      : placeholder("No hosts", "Every host that this server started with has been revoked.");
    fill(nothing, !shown.length && none);
    const oldest = [...rows.keys()].map((name) => preflight.get(name)?.checkedAt).sort()[0];
    setText(checked, oldest ? `Checked ${formatTime(oldest)}` : "");
    const { length } = targets();
    start.hidden = !length;
    setText(start, `New job on ${count(length, "host")}`);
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
  start.hidden = true;
  start.addEventListener("click", () => choose([], true));

  const again = button("Check again", () => check().then(accounts.refresh));
  const header = h("header", {}, h("h1", {}, "Fleet"), checked, again);
  const toolbar = h("div", "toolbar", filter.chips, h("div", "actions", start, filter.input));
  const list = h("div", { class: "scroll", tabindex: "-1" }, accounts.root, table, nothing);
  return {
    root: h("section", "fleet", header, toolbar, errors, list),
    close: accounts.close,
    update(update) {
      for (const entry of update.preflight ?? []) preflight.set(entry.host, entry);
      if (update.busy) busy = new Map(Object.entries(update.busy));
      if (update.jobs) jobs = new Map(update.jobs.map((job) => [job.id, job]));
      if (update.hosts) {
        const rowOf = (/** @type {Host} */ host) => rows.get(host.name) ?? newRow(host);
        rows = new Map(update.hosts.map((host) => [host.name, rowOf(host)]));
        const unchecked = [...rows.keys()].filter((name) => !preflight.has(name));
        if (unchecked.length) check(unchecked);
      }
      if (update.hosts || update.preflight || update.busy) redraw();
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
  const codex = checks.find(({ name, status }) => name === "codex" && status === "ok");
  setText(row.cells.codex, /\d[\w.-]*(?= at )/.exec(codex?.detail ?? "")?.[0] ?? "");
  setText(row.cells.toybox, entry.result?.toybox ?? "");
  const kind = readiness(entry);
  fill(row.cells.status, badge(kind, READINESS[kind]));
  row.cells.status.title = checks.map(({ name, detail }) => `${name}: ${detail}`).join("\n");
  const problems = checks.filter((check) => check.status !== "ok");
  const findings = problems.map(({ name, detail, hint }) => faultNotice({ message: detail, hint }, name));
  fill(row.cells.findings, ...findings, !findings.length && entry.error && faultNotice(entry.error));
}

/**
 * @param {Row} row
 * @param {JobLoad[]} loads
 * @param {Map<string, JobOverview>} jobs
 */
function describeWork(row, loads, jobs) {
  const stamp = JSON.stringify(loads);
  if (stamp === row.shownWork) return;
  row.shownWork = stamp;
  const active = loads.reduce((sum, load) => sum + load.active, 0);
  const queued = loads.reduce((sum, load) => sum + load.queued, 0);
  const until = loads.find((load) => load.waitingUntil)?.waitingUntil;
  const links = loads.map(({ job }) => h("a", { class: "title", href: jobAddress(job) }, jobs.get(job)?.title ?? job));
  fill(
    row.cells.work,
    loads.length ? badge("running", `${active}/${row.host.slots}`) : h("span", "dim", "Idle"),
    ...links.slice(0, 2),
    links.length > 2 && h("span", "dim", `+${links.length - 2}`),
    queued > 0 && tag("", `${queued} queued`),
    until && tag("warn", `Limit, until ${formatTime(until)}`),
  );
  row.cells.work.title = loads.length ? `${active} of ${count(row.host.slots, "slot")} in use` : "";
}
