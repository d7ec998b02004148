// The tabs of a job that are fetched and not streamed: its changes, its attempts and its pull requests.

import { commit, push, reply } from "./actions.js";
import { request } from "./api.js";
import { changes } from "./changes.js";
import { comparableSets, comparison } from "./compare.js";
import { button, fill, h, setText } from "./dom.js";
import { pullRequests } from "./pulls.js";
import { canCancel, canPush, canReply } from "./task.js";
import { loader } from "./widgets.js";

/** @param {Turn[]} turns Changes whenever a task's diff may have. */
const workStamp = (turns) => turns.map((turn) => `${turn.id} ${canCancel(turn) || turn.status}`).join();

/** @param {Turn[]} turns */
const branchStamp = (turns) => JSON.stringify(turns.map((turn) => [turn.committed, turn.pushed]));

export function reviewPane() {
  /** @type {{job: OpenJob, turns: Turn[], tab: string} | undefined} */
  let latest;
  /** @type {{tab: string, work: string, branches: string, report?: FleetReport<Diff>} | undefined} */
  let loaded;
  const root = h("div", { class: "scroll changes", hidden: true });
  const choice = h("select", { "aria-label": "Attempts at", hidden: true });
  const load = loader(root, "Reading…", async () => {
    if (!latest) return [];
    const { job, turns, tab } = latest;
    /** @type {NonNullable<typeof loaded>} */
    const mine = { tab, work: workStamp(turns), branches: branchStamp(turns) };
    loaded = mine;
    showFreshness();
    if (tab === "pulls") return pullRequests(job.id);
    const set = tab === "compare" && comparableSets(job, turns).get(choice.value);
    const isPart = set && set.length < turns.length;
    mine.report = await request(`jobs/${job.id}/diff${isPart ? `?positions=${set.map((turn) => turn.position)}` : ""}`);
    return draw(mine.report, turns);
  });
  const refresh = button("Refresh", load);
  refresh.hidden = true;
  choice.addEventListener("change", load);

  /**
   * @param {FleetReport<Diff> | undefined} report
   * @param {Turn[]} turns The tasks as they were when the report was read.
   */
  function draw(report, turns) {
    if (!latest || !report) return [];
    const { job, tab } = latest;
    /** @param {Turn[]} same */
    function actions(same) {
      if (job.refusal || same.some(canCancel)) return [];
      const label = same[0].status === "ok" ? "Commit…" : "Commit anyway…";
      return [
        same.some(canReply) && button("Reply…", () => reply(job, same.filter(canReply))),
        button(label, () => ifCurrent(same, () => commit(job, same))),
        same.some(canPush) && button("Push…", () => push(job, same.filter(canPush))),
      ];
    }
    return (tab === "compare" ? comparison : changes)(report, { job: job.id, turns, actions });
  }

  /**
   * What is committed must be what was read, so a diff that is out of date is read again instead.
   * @param {Turn[]} shown
   * @param {() => void} act
   */
  function ifCurrent(shown, act) {
    const ids = new Set(latest?.turns.map((turn) => turn.id));
    (shown.every((turn) => ids.has(turn.id)) ? act : load)();
  }

  const isStale = () => Boolean(loaded && loaded.tab !== "pulls" && loaded.work !== workStamp(latest?.turns ?? []));

  function showFreshness() {
    setText(refresh, isStale() ? "Show the new changes" : "Refresh");
    refresh.className = isStale() ? "primary" : "";
  }

  return {
    root,
    controls: [choice, refresh],
    /** @param {() => void} act As `ifCurrent`, for all the diffs on the page. */
    ifFresh: (act) => (isStale() ? load : act)(),
    /**
     * A diff is not replaced while a person may be reading it. The button offers the newer one.
     * @param {OpenJob} job
     * @param {Turn[]} turns
     * @param {string} tab Empty for the answers, which are not shown here.
     */
    show(job, turns, tab) {
      latest = { job, turns, tab };
      root.hidden = refresh.hidden = !tab;
      if (tab === "compare" && !choice.length)
        fill(choice, ...[...comparableSets(job, turns).keys()].map((name) => new Option(name, name)));
      choice.hidden = tab !== "compare" || choice.length < 2;
      if (!tab) {
        loaded = undefined;
      } else if (loaded?.tab !== tab) {
        fill(root);
        load();
      } else if (loaded.work !== workStamp(turns)) {
        if (root.querySelector("article") || turns.some(canCancel)) showFreshness();
        else load();
      } else if (loaded.branches !== branchStamp(turns)) {
        loaded.branches = branchStamp(turns);
        if (loaded.report) fill(root, ...draw(loaded.report, turns));
        else load();
      }
    },
  };
}
