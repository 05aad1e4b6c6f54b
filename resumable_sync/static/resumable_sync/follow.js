// Follows a resumable stream to its end, through cuts, deploys and silent connections.

/**
 * @typedef {object} Options
 * @property {(text: string) => void} [onText] Each chunk, in the formats "events" and "json".
 * @property {(event: {event: string, data: string}) => void} [onEvent] Each event of a "framed" source.
 * @property {() => void} [onReset] The text was replaced: clear what you show.
 * @property {(status: "live" | "reconnecting") => void} [onStatus] Called when the status changes.
 * @property {string} [after] A snapshot's cursor.
 * @property {HeadersInit | (() => HeadersInit | Promise<HeadersInit>)} [headers]
 * @property {RequestCredentials} [credentials]
 * @property {AbortSignal} [signal]
 * @typedef {{state: "done" | "failed" | "cancelled" | "lost", message?: string, saved?: false}} End
 */

const MOST_HELD = 4; // of a browser's six connections to an origin over HTTP/1.1; the rest must stay free
const FIRST_WAIT = 500, LONGEST_WAIT = 8_000, LONGEST_RETRY_AFTER = 3_600_000;
const page = globalThis.document;
const held = new Set();

/**
 * Resolves with the data of the `end` event. Rejects if `signal` aborts or a callback throws, and with an
 * error that has a `status` if the server refuses or sends no event stream.
 * @param {string | URL} url
 * @param {Options} [options]
 * @returns {Promise<End>}
 */
export async function follow(url, options = {}) {
  const address = new URL(url, page?.baseURI ?? globalThis.location?.href);
  const stream = { cursor: options.after ?? "", silence: 30_000, status: undefined };
  for (let failures = 0; ; ) {
    const before = stream.cursor;
    const result = await withPlace(address.origin, (poll) => ask(address, poll, stream, options));
    if (result.end) return result.end;
    options.signal?.throwIfAborted();
    failures = result.gaveWay ? 0 : stream.cursor === before ? failures + 1 : 1;
    if (failures) report(stream, options, "reconnecting");
    const backoff = Math.min(FIRST_WAIT * 2 ** (failures - 1), LONGEST_WAIT) * (0.5 + Math.random() / 2);
    await pause(result.gaveWay ? result.wait : Math.max(result.wait ?? 0, backoff), options.signal);
  }
}

/** Calls `request(poll)`, with `poll` false if one of the origin's few places for a held response is free. */
async function withPlace(origin, request) {
  const locks = globalThis.navigator?.locks; // which all tabs share, though only on HTTPS and localhost
  for (let n = 0; n < MOST_HELD && !page?.hidden; n++) {
    const name = `resumable-sync ${origin} ${n}`;
    if (held.has(name)) continue;
    held.add(name);
    let asked = false;
    const ifFree = (lock) => lock && ((asked = true), request(false));
    try {
      const result = await (locks ? locks.request(name, { ifAvailable: true }, ifFree) : ifFree(true));
      if (result) return result;
    } catch (error) {
      if (asked) throw error; // else the page may not use locks, as in a sandboxed frame
    } finally {
      held.delete(name);
    }
  }
  return request(true);
}

/** One request. Returns `{end}`, or `{gaveWay, wait}`; `gaveWay` is false after trouble. */
async function ask(address, poll, stream, options) {
  const url = new URL(address), abort = new AbortController(), result = {};
  url.searchParams.set("describe", "1");
  if (poll) url.searchParams.set("poll", "1");
  if (stream.cursor) url.searchParams.set("lastEventId", stream.cursor); // CORS would have to allow a header
  const headers = new Headers(typeof options.headers === "function" ? await options.headers() : options.headers);
  headers.set("Accept", "text/event-stream");
  const request = new Request(url, { headers, credentials: options.credentials, cache: "no-store" });
  options.signal?.throwIfAborted();

  const stop = () => abort.abort();
  const stopIfHidden = () => page.hidden && !poll && (Object.assign(result, { gaveWay: true, wait: 0 }), stop());
  async function inTime(promise) { // gives undefined if the connection fails or stays silent
    const timer = stream.silence && setTimeout(stop, stream.silence);
    return promise.catch(() => undefined).finally(() => clearTimeout(timer));
  }
  options.signal?.addEventListener("abort", stop);
  page?.addEventListener("visibilitychange", stopIfHidden);
  try {
    const response = await inTime(fetch(request, { signal: abort.signal }));
    if (!response) return result;
    if (response.status >= 500 || response.status === 429) return { wait: retryAfter(response) };
    if (!response.ok) throw refusal(response, `The server answered ${response.status}.`);
    if (!response.headers.get("Content-Type")?.startsWith("text/event-stream"))
      throw refusal(response, `The reply from ${response.url.split("?")[0]} is not an event stream.`);

    const reader = response.body.getReader(), decoder = new TextDecoder();
    const takeLine = lineParser(response, stream, options, result);
    for (let rest = "", next; (next = await inTime(reader.read()))?.value; ) {
      const lines = decoder.decode(next.value, { stream: true }).split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) {
        options.signal?.throwIfAborted();
        takeLine(line);
        if (result.end) return result;
      }
    }
    return result;
  } finally {
    stop();
    options.signal?.removeEventListener("abort", stop);
    page?.removeEventListener("visibilitychange", stopIfHidden);
  }
}

/** An event counts only at its blank line, so one that a cut has left unfinished is asked for again. */
function lineParser(response, stream, options, result) {
  let format, fields = { data: [] };
  return (line) => {
    const [, name, value] = /^([^:]*):? ?(.*)$/s.exec(line);
    if (!format) { // the first line names the format and the heartbeat, unless Redis is away
      const [, named, heartbeat] = /^: format=(\S+) heartbeat=(\S+)$/.exec(line) ?? [];
      if (name === "data") throw refusal(response, "The query string did not reach the view; is there a redirect?");
      if (!(format = named)) return;
      if (!["events", "json", "framed"].includes(format)) throw refusal(response, `Cannot follow "${format}".`);
      stream.silence = Number(heartbeat) && Math.max(2000 * heartbeat, 1000);
      report(stream, options, "live");
    } else if (name === "data") fields.data.push(value);
    else if (name === "event" || name === "id" || name === "retry") fields[name] = value;
    else if (!line) {
      const { event, id, retry } = fields, data = fields.data.join("\n");
      if (event === "end") result.end = JSON.parse(data);
      else if (event === "reset") options.onReset?.();
      else if (!fields.data.length) Object.assign(result, retry && { gaveWay: true, wait: Number(retry) });
      else if (format === "framed") options.onEvent?.({ event: event || "message", data });
      else options.onText?.(format === "json" ? JSON.parse(data) : data);
      stream.cursor = id ?? stream.cursor;
      fields = { data: [] };
    }
  };
}

function report(stream, options, status) {
  if (stream.status !== status) options.onStatus?.((stream.status = status));
}

function refusal(response, message) {
  return Object.assign(new Error(message), { status: response.status });
}

function retryAfter(response) {
  const value = response.headers.get("Retry-After");
  return Math.min(Number(value) * 1000 || Date.parse(value) - Date.now(), LONGEST_RETRY_AFTER) || 0;
}

/** Ends early when the page is shown again, the network is back, or `signal` aborts. */
function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const timer = setTimeout(end, milliseconds), endIfShown = () => page.hidden || end();
    function end() {
      clearTimeout(timer);
      signal?.removeEventListener("abort", end);
      page?.removeEventListener("visibilitychange", endIfShown);
      globalThis.removeEventListener?.("online", end);
      resolve();
    }
    signal?.addEventListener("abort", end);
    page?.addEventListener("visibilitychange", endIfShown);
    globalThis.addEventListener?.("online", end);
  });
}
