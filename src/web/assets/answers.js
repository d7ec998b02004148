// The grid of a job's cards. A card is drawn only when it comes near the screen.

import { TaskCard } from "./card.js";
import { arrange, button, fill, h, oncePerFrame } from "./dom.js";
import { count } from "./format.js";
import { placeholder } from "./widgets.js";

/** Cards are put on the page this many at a time. */
const PAGE = 1000;

/** @param {string} job */
export function answerGrid(job) {
  /** @type {Map<number, TaskCard>} By position. */
  const cards = new Map();
  /** @type {Map<string, {card: TaskCard, transcript: import("./transcript.js").Transcript}>} By turn id. */
  const streams = new Map();
  /** @type {Set<TaskCard>} The cards that have changed since they were drawn. */
  const stale = new Set();
  /** @type {Set<Element>} */
  const visible = new Set();
  let limit = PAGE;
  const grid = h("div", "cards");
  const footer = h("div");
  const root = h("div", "scroll answers", grid, footer);

  const redraw = oncePerFrame(() => {
    for (const card of stale) {
      if (!visible.has(card.root)) continue;
      card.draw();
      stale.delete(card);
    }
  });
  const onScroll = (/** @type {IntersectionObserverEntry[]} */ entries) => {
    for (const entry of entries) visible[entry.isIntersecting ? "add" : "delete"](entry.target);
    redraw();
  };
  const watcher = new IntersectionObserver(onScroll, { root, rootMargin: "300px" });

  /** @param {TaskCard[]} shown */
  function show(shown) {
    arrange(grid, shown.slice(0, limit).map((card) => card.root));
    const more = button(`Show more of ${count(shown.length, "task")}`, () => {
      limit += PAGE;
      show(shown);
    }, "more");
    fill(footer, shown.length > limit && more, cards.size > 0 && !shown.length && placeholder("No task matches"));
  }

  return {
    root,
    cards,
    show,
    close: () => watcher.disconnect(),
    /** @param {StreamUpdate} update */
    update({ turns = [], progress = [] }) {
      for (const turn of turns) {
        const card = cards.get(turn.position) ?? new TaskCard(job);
        if (!cards.has(turn.position)) watcher.observe(card.root);
        cards.set(turn.position, card);
        streams.set(turn.id, { card, transcript: card.set(turn) });
        stale.add(card);
      }
      for (const piece of progress) {
        const stream = streams.get(piece.turn);
        stream?.transcript.apply(piece);
        if (stream) stale.add(stream.card);
      }
      redraw();
    },
  };
}
