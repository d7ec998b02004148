// The view of all jobs: pages through the whole journal, and finds jobs by the words in them.

import { request } from "./api.js";
import { button, fill, h, labeled } from "./dom.js";
import { jobRow } from "./inbox.js";
import { faultNotice, faultNotices, jobBadge, placeholder, showFaults } from "./widgets.js";

/** How long after the last key a search begins. */
const TYPING_PAUSE_MS = 200;

/** @returns {PageView} */
export function searchView() {
  const input = h("input", { type: "search", ...labeled("Search titles, prompts and answers"), "data-key": "/" });
  const list = h("div", { class: "panel rows", hidden: true });
  const footer = h("div", { role: "status" }, placeholder("Loading…"));
  let latest = 0;
  let timer = 0;

  /**
   * Loads pages until one has a job or none is left. A later call ends an earlier one.
   * @param {string} [before]
   * @param {boolean} [isFirst] Whether the page replaces the list.
   */
  async function load(before, isFirst = !before) {
    const call = ++latest;
    const search = input.value.trim();
    try {
      /** @type {{jobs: JobOverview[], next: string | null}} */
      const { jobs, next } = await request(`jobs?${new URLSearchParams({ search, ...(before && { before }) })}`);
      if (call !== latest) return;
      if (isFirst) fill(list);
      list.append(...jobs.map((job) => jobRow(job, jobBadge(job))));
      list.hidden = !list.hasChildNodes();
      if (next && !jobs.length) {
        fill(footer, placeholder("Searching older jobs…"));
        load(next);
      } else if (next) fill(footer, button("Older jobs", () => load(next), "more"));
      else fill(footer, list.hidden && placeholder(search ? "No job has these words" : "No jobs yet"));
    } catch (fault) {
      const again = button("Try again", () => load(before));
      if (call === latest) fill(footer, h("div", "empty", faultNotice(/** @type {Error} */ (fault)), again));
    }
  }

  const searchInAddress = () => new URLSearchParams(location.hash.split("?")[1]).get("search") ?? "";
  input.addEventListener("input", () => {
    // The address has the words, so that Back returns to the same search.
    history.replaceState(null, "", input.value ? `#/jobs?${new URLSearchParams({ search: input.value })}` : "#/jobs");
    clearTimeout(timer);
    timer = setTimeout(load, TYPING_PAUSE_MS);
  });
  const errors = h("div", { role: "alert" });
  const find = button("Ask the hosts", async () => {
    find.disabled = true;
    await showFaults(errors, async () => faultNotices((await request("adopt", {})).results));
    find.disabled = false;
    load();
  });
  find.title = "Find the jobs that schedules and other machines have started";
  input.value = searchInAddress();
  load();
  const header = h("header", {}, h("h1", {}, "All jobs"), input, find);
  return {
    root: h("section", "search", header, errors, h("div", "scroll", list, footer)),
    update() {
      if (input.value === searchInAddress()) return;
      input.value = searchInAddress();
      load();
    },
    close() {
      latest += 1;
      clearTimeout(timer);
    },
  };
}
