// The browser's notifications: one for each job that has come to need a person since the last inbox.

import { isWatcher } from "./api.js";
import { button, setText } from "./dom.js";
import { count, escapeInvisible, jobAddress, liveCount, subject } from "./format.js";

/** @type {Set<string> | undefined} What the last inbox held. The first inbox is not news. */
let known;

const isSupported = "Notification" in window;

const isOn = () => isSupported && Notification.permission === "granted" && localStorage.getItem("notify") !== "off";

/** @param {InboxEntry[]} inbox */
export function notifyOf(inbox) {
  const before = known;
  known = new Set(inbox.flatMap(news).map(([key]) => key));
  if (!before || !isWatcher || !isOn() || document.hasFocus()) return;
  for (const job of inbox) {
    const [, body] = news(job).find(([key]) => !before.has(key)) ?? [];
    if (!body) continue;
    const notification = new Notification(job.title, { body, tag: job.id, renotify: true });
    notification.addEventListener("click", () => {
      window.focus();
      location.hash = jobAddress(job.id);
      notification.close();
    });
  }
}

/**
 * A key and a text for each thing to tell, the most urgent first. A job's failures are told once, and
 * its other results when it ends.
 * @param {InboxEntry} job
 */
function news(job) {
  const start = (/** @type {string} */ text) => escapeInvisible(text.slice(0, 200));
  const failures = job.results.filter(({ kind }) => kind === "unverified" || kind === "failed");
  const unseen = job.results.reduce((sum, { positions }) => sum + positions.length, 0);
  return [
    ...job.approvals.map((waiting) => [
      `${waiting.turn} ${waiting.request.id}`,
      `${subject(waiting)} waits for you: ${start(waiting.request.subject)}`,
    ]),
    ...job.questions.map((asked) => [`${asked.turn} ${asked.text}`, `${subject(asked)} asks: ${start(asked.text)}`]),
    ...failures.map(({ kind, tasks, detail }) => [`${job.id} ${kind}`, `${tasks} failed: ${start(detail)}`]),
    ...(unseen && !liveCount(job) ? [[`${job.id} ended`, `Ended, with ${count(unseen, "result")} to review`]] : []),
  ];
}

export function notificationSwitch() {
  const toggle = button("", async () => {
    localStorage.setItem("notify", isOn() ? "off" : "on");
    await Notification.requestPermission();
    draw();
  });

  function draw() {
    toggle.hidden = !isSupported;
    toggle.disabled = isSupported && Notification.permission === "denied";
    toggle.title = toggle.disabled ? "Allow notifications for this address in the browser's settings" : "";
    toggle.setAttribute("aria-pressed", String(isOn()));
    setText(toggle, toggle.disabled ? "Notifications are blocked" : isOn() ? "Notifications are on" : "Notify me");
  }

  draw();
  return toggle;
}
