// Requests to the server, and its event stream.

/** @typedef {import("./types.js").Update} Update */

/** How often a hidden tab asks for the list of jobs, in milliseconds. */
const HIDDEN_PAUSE = 10000;

/** A request that failed, in the shape of a `Fault`. */
export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} message
   * @param {string} [hint]
   */
  constructor(status, message, hint) {
    super(message);
    this.status = status;
    this.hint = hint;
  }
}

/**
 * A POST if there is a body.
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function request(path, body) {
  const post = {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`/api/${path}`, body && post).catch(() => {
    throw new Refusal(
      0,
      "The server does not answer.",
      "Is `codex-fleet proxy serve` still running?",
    );
  });
  const reply = await response.json();
  if (!response.ok) throw new Refusal(response.status, reply.error, reply.hint);
  return reply;
}

/**
 * Keeps a stream open, about the fleet and at most one job. Each new stream begins with the whole
 * state, so nothing is missed while there is none.
 * @param {string | undefined} job
 * @param {(update: Update) => void} onUpdate
 * @param {(trouble?: Refusal) => void} onLink
 * @returns {() => void} Ends it.
 */
export function subscribe(job, onUpdate, onLink) {
  /** @type {EventSource | undefined} */
  let source;
  let timer = 0;
  let pause = 250;
  let generation = 0;

  function close() {
    generation += 1;
    source?.close();
    clearTimeout(timer);
  }

  // A stream does not say why it failed, and a plain request does.
  async function ask() {
    close();
    const asked = generation;
    const reply = await request("jobs").catch((trouble) => trouble);
    if (asked !== generation) return;
    if (reply instanceof Error) onLink(/** @type {Refusal} */ (reply));
    else onUpdate(reply);
    timer = setTimeout(open, document.hidden ? HIDDEN_PAUSE : pause);
    pause = Math.min(pause * 2, 3000);
  }

  function open() {
    close();
    // A browser has six connections for all its tabs, so only those in sight hold one.
    if (document.hidden) {
      ask();
      return;
    }
    source = new EventSource(`/api/events${job ? `?job=${encodeURIComponent(job)}` : ""}`);
    source.onerror = ask;
    source.onmessage = (event) => {
      pause = 250;
      onLink();
      onUpdate(JSON.parse(event.data));
    };
  }

  open();
  document.addEventListener("visibilitychange", open);
  return () => {
    close();
    document.removeEventListener("visibilitychange", open);
  };
}
