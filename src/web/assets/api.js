// Requests to the server, and its event stream.

/** How often a hidden tab that has no stream polls the inbox. */
const HIDDEN_POLL_MS = 10000;

/** One tab of the browser is the watcher until it closes. It keeps a stream while hidden, and notifies. */
export let isWatcher = false;
navigator.locks.request("watcher", () => {
  isWatcher = true;
  return new Promise(() => {});
});

/** A failed HTTP request. It has the `message` and `hint` of a `Fault`. */
export class ApiError extends Error {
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
 * Sends a POST if there is a body, and otherwise a GET.
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function request(path, body) {
  const headers = { "content-type": "application/json" };
  const post = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(`/api/${path}`, body && post).catch(() => {
    const hint = "Is `codex-fleet dashboard` still running?";
    throw new ApiError(0, "The server does not answer.", hint);
  });
  const reply = await response.json();
  if (!response.ok) throw new ApiError(response.status, reply.error, reply.hint);
  return reply;
}

/**
 * Subscribes to the fleet and at most one job, and reconnects when the stream is lost. Each new
 * stream begins with the whole state, so nothing is missed in between.
 * @param {string | undefined} job
 * @param {(update: StreamUpdate) => void} onUpdate
 * @param {(error?: ApiError) => void} onConnection
 * @returns {() => void} Unsubscribes.
 */
export function subscribe(job, onUpdate, onConnection) {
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

  // EventSource does not report why it failed, so a plain request finds out.
  async function pollInbox() {
    close();
    const polledGeneration = generation;
    const reply = await request("inbox").catch((error) => error);
    if (polledGeneration !== generation) return;
    if (reply instanceof Error) onConnection(/** @type {ApiError} */ (reply));
    else onUpdate(reply);
    timer = setTimeout(open, document.hidden ? HIDDEN_POLL_MS : pause);
    pause = Math.min(pause * 2, 3000);
  }

  function open() {
    close();
    // A browser allows six connections to a server across all tabs, so other hidden tabs hold none.
    if (document.hidden && !isWatcher) {
      pollInbox();
      return;
    }
    // The server takes a job's results as seen once it has sent them, so a hidden tab asks for none.
    const query = job && !document.hidden ? `?job=${encodeURIComponent(job)}` : "";
    source = new EventSource(`/api/events${query}`);
    source.onerror = pollInbox;
    source.onmessage = (event) => {
      pause = 250;
      onConnection();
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
