// Opens the view that the URL names, and passes it the updates from the event stream.

import { subscribe } from "./api.js";
import { deferredView } from "./deferred.js";
import { byId, fill, setText } from "./dom.js";
import { fleetView } from "./fleet.js";
import { inboxView } from "./inbox.js";
import { jobView } from "./job.js";
import { listenForKeys } from "./keys.js";
import { closeModals } from "./modal.js";
import { notifyOf } from "./notifications.js";
import { schedulesView } from "./schedules.js";
import { searchView } from "./search.js";
import { markCurrentLink, showInbox, showJobs } from "./sidebar.js";
import { startView } from "./start.js";
import { tokensView } from "./tokens.js";
import { faultNotice } from "./widgets.js";

/** @type {Map<string, () => PageView>} */
const VIEWS = new Map([
  ["new", startView],
  ["fleet", fleetView],
  ["jobs", searchView],
  ["deferred", deferredView],
  ["schedules", schedulesView],
  ["tokens", tokensView],
]);

/** @type {{name: string, view: PageView, unsubscribe: () => void} | undefined} */
let current;

function route() {
  const [, page = "", job] = location.hash.split("?")[0].split("/");
  const name = `${page}/${job ?? ""}`;
  markCurrentLink();
  if (current?.name === name) {
    current.view.update?.({});
    return;
  }
  current?.unsubscribe();
  current?.view.close?.();
  closeModals();
  const id = page === "jobs" ? job : undefined;
  const view = id ? jobView(id) : (VIEWS.get(page) ?? inboxView)();
  fill(byId("view"), view.root);
  view.focus?.();
  const onUpdate = (/** @type {StreamUpdate} */ update) => {
    if (update.jobs) showJobs(update.jobs);
    if (update.inbox) showInbox(update.inbox);
    if (update.inbox) notifyOf(update.inbox);
    if (update.hosts) setText(byId("host-count"), String(update.hosts.length));
    view.update?.(update);
  };
  current = { name, view, unsubscribe: subscribe(id, onUpdate, showConnection) };
}

/** @param {import("./api.js").ApiError} [error] */
function showConnection(error) {
  byId("link").className = `status ${error ? "failed" : "ok"}`;
  setText(byId("link"), error ? "Offline" : "Live");
  byId("offline").hidden = !error;
  if (!error) return;
  const restarted = {
    message: "The server has restarted, with a new token.",
    hint: "Open the address that it printed, and this page carries on.",
  };
  const notice = faultNotice(error.status === 401 ? restarted : error);
  if (!notice.isEqualNode(byId("offline").firstChild)) fill(byId("offline"), notice);
}

/** @param {string} theme */
function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  setText(byId("theme"), `Theme: ${theme}`);
  localStorage.setItem("theme", theme);
}

const THEMES = ["auto", "dark", "light"];
setTheme(localStorage.getItem("theme") ?? "auto");
byId("theme").addEventListener("click", () => {
  const index = THEMES.indexOf(document.documentElement.dataset.theme ?? "");
  setTheme(THEMES[(index + 1) % THEMES.length]);
});
const keysDialog = /** @type {HTMLDialogElement} */ (byId("keys"));
byId("help").addEventListener("click", () => keysDialog.showModal());
listenForKeys((hash) => {
  location.hash = hash;
  route();
});
addEventListener("hashchange", route);
route();
