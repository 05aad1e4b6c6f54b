// Follows a resumable stream to its end, through cuts, deploys and silent connections.

/**
 * @typedef {object} RequestOptions
 * @property {HeadersInit | (() => HeadersInit | Promise<HeadersInit>)} [headers]
 * @property {RequestCredentials} [credentials]
 * @property {AbortSignal} [signal]
 */
/**
 * @typedef {object} FollowOptions
 * @property {(text: string) => void} [onText] Each chunk, in the formats "events" and "json".
 * @property {(event: {event: string, data: string}) => void} [onEvent] Each event of a "framed" source.
 * @property {() => void} [onReset] The text was replaced: clear what you show.
 * @property {(status: "live" | "reconnecting") => void} [onStatus] Called when the status changes.
 * @property {(cursor: string) => void} [onCursor] Where the text that has been passed on ends, for `after`.
 * @property {string} [after] A snapshot's cursor.
 */
/** @typedef {RequestOptions & FollowOptions} Options */
/** @typedef {{state: "done" | "failed" | "cancelled" | "lost", message?: string, saved?: false}} End */
/** @typedef {{id: number | string, state: string, url: string}} Listed */

const page = globalThis.document;
const locks = globalThis.navigator?.locks; // which all tabs share, though only on HTTPS and localhost
// A browser has six connections to an origin over HTTP/1.1, and Stop needs one. Without locks, each page counts alone.
const MOST_HELD = locks || !page ? 4 : 1;
const FIRST_WAIT = 500, LONGEST_WAIT = 8_000, LONGEST_RETRY_AFTER = 3_600_000;
const QUIET_POLL = 1_000, HIDDEN_POLL = 5_000, WATCH_POLL = 3_000;
const ANSWER_TIME = 4_000; // for a request's first bytes. It doubles after each miss, for a slow line.
const TIME_AFTER_WAKING = 1_000;
const OPENING = ": resumable ", MARK = ": resumable-at ";
const held = new Set();

/**
 * Resolves with the data of the `end` event. Rejects if `signal` aborts or a callback throws, and with an
 * error that has a `status` if the server refuses or sends no event stream.
 * @param {string | URL} url
 * @param {Options} [options]
 * @returns {Promise<End>}
 */
export async function follow(url, options = {}) {
  return readToEnd(absolute(url), options, (format, response, stream, result) => {
    if (!["events", "json", "framed"].includes(format)) throw refusal(response, `Cannot follow "${format}".`);
    // An event counts only at its blank line, so one that a cut has left unfinished is asked for again.
    let fields = { data: [] };
    return (line) => {
      const [, name, value] = /^([^:]*):? ?(.*)$/s.exec(line);
      if (name === "data") fields.data.push(value);
      else if (name === "event" || name === "id" || name === "retry") fields[name] = value;
      else if (!line) {
        const { event, id, retry } = fields, data = fields.data.join("\n");
        if (event === "end") result.end = JSON.parse(data);
        else if (event === "reset") options.onReset?.();
        else if (!fields.data.length) Object.assign(result, retry && { gaveWay: true, wait: Number(retry) });
        else if (format === "framed") options.onEvent?.({ event: event || "message", data });
        else options.onText?.(format === "json" ? JSON.parse(data) : data);
        if (id && event !== "end") {
          stream.cursor = id;
          options.onCursor?.(id);
        }
        fields = { data: [] };
      }
    };
  });
}

/**
 * Polls a model's list route while the page is visible. `onChange` is called at first, when the list changes,
 * and when the page is shown again or the server is back. Resolves when `signal` aborts, and rejects with an
 * error that has a `status` if the server refuses.
 * @param {string | URL} url
 * @param {RequestOptions & {onChange: (streams: Listed[]) => unknown}} options
 * @returns {Promise<void>}
 */
export async function watch(url, options) {
  const session = {};
  for (let last; !options.signal?.aborted; ) {
    const deadline = new Deadline(options.signal), away = page?.hidden;
    try {
      const { response } = away ? {} : await get(absolute(url), "application/json", session, options, deadline);
      if (response && !response.headers.get("Content-Type")?.includes("json"))
        throw refusal(response, `The reply from ${response.url.split("?")[0]} is not JSON.`);
      const text = response && (await deadline.race(response.text(), 2 * answerTime(session)));
      if (text && text !== last) options.onChange(JSON.parse(text).streams);
      last = text;
    } finally {
      if (deadline.passed) session.misses = (session.misses ?? 0) + 1;
      deadline.close();
    }
    if (await pause(page?.hidden ? LONGEST_RETRY_AFTER : WATCH_POLL, options.signal)) last = undefined;
  }
}

/**
 * A `fetch` for other people's clients. A stream of ours reaches them as one unbroken body, whatever happens to
 * the connection. If its text is replaced, that body fails with an error named `StreamRestarted`.
 * @param {RequestInfo | URL} input
 * @param {RequestInit} [init]
 * @returns {Promise<Response>}
 */
export async function resumableFetch(input, init) {
  const given = new Request(input instanceof Request ? input : absolute(input), init), marked = new URL(given.url);
  marked.search += `${marked.search && "&"}resumable=start`;
  const { method, headers, credentials, cache, mode, redirect, referrerPolicy } = given;
  const signal = init?.signal ?? input.signal ?? given.signal; // in Node, a copy's signal dies with the copy
  const body = given.body === undefined || given.body ? await given.blob() : null; // Firefox has no `body`
  const settings = { method, headers, credentials, signal, cache, mode, redirect, referrerPolicy };
  const response = await fetch(marked, { ...init, ...settings, body: body?.size ? body : null });
  if (response.status !== 200 || !isEventStream(response)) return response;

  const cancelled = new AbortController(), reader = response.body.getReader();
  const unbroken = new ReadableStream({
    async pull(out) {
      if (!this.begun) {
        this.begun = true;
        const { bytes, line } = await readOpening(reader, response, method);
        if (line !== undefined) return relay(line, given, AbortSignal.any([signal, cancelled.signal]), out);
        if (bytes.length) return out.enqueue(bytes);
      }
      const { value, done } = await reader.read();
      done ? out.close() : out.enqueue(value);
    },
    cancel: (reason) => (cancelled.abort(reason), reader.cancel(reason).catch(() => {})),
  });
  const whole = new Response(unbroken, response);
  whole.headers.delete("Content-Length");
  return Object.defineProperty(whole, "url", { value: response.url });
}

/** Our answer to a marked request is one line, which says where to read. Gives that, or any other's first bytes. */
async function readOpening(reader, response, method) {
  const location = response.headers.get("Content-Location");
  let bytes = new Uint8Array(), text = "";
  while (OPENING.startsWith(text) || (text.startsWith(OPENING) && !text.includes("\n"))) {
    const { value } = await reader.read().catch((error) => {
      if (!location && (method !== "GET" || !text)) throw error;
      return {};
    });
    if (!value) return location || (method === "GET" && text) ? { line: ` ${location ?? ""}` } : { bytes };
    bytes = new Uint8Array(await new Blob([bytes, value]).arrayBuffer());
    text = new TextDecoder().decode(bytes);
  }
  return text.startsWith(OPENING) ? { line: text.slice(OPENING.length, text.indexOf("\n")) } : { bytes };
}

/** Passes text on only up to a mark, which names its position, so that the client never sees half an event. */
async function relay(opening, request, signal, out) {
  const [cursor, location] = opening.split(" "), address = new URL(location || request.url, request.url);
  if (address.origin !== new URL(request.url).origin) throw new TypeError("Content-Location is on another origin.");
  address.searchParams.set("resumable", "1");
  const headers = new Headers(request.headers), encoder = new TextEncoder();
  const options = { headers, credentials: request.credentials, signal, after: cursor || headers.get("Last-Event-ID") };
  for (const name of ["Content-Type", "Content-Length", "Last-Event-ID"]) headers.delete(name);
  try {
    await readToEnd(address, options, (format, response, stream, result) => {
      let lines = "";
      return (line) => {
        if (line.startsWith("retry: ")) Object.assign(result, { gaveWay: true, wait: Number(line.slice(7)) });
        if (!line.startsWith(MARK)) return void (lines += line.startsWith(":") ? "" : `${line}\n`);
        if (lines) out.enqueue(encoder.encode(lines));
        lines = "";
        result.gaveWay = false;
        if (line === `${MARK}end`) result.end = true;
        else stream.cursor = line.slice(MARK.length);
      };
    });
  } catch (error) {
    if (error.status !== 409) throw error;
    throw Object.assign(new Error("The answer was replaced by another."), { name: "StreamRestarted" });
  }
  out.close();
}

/** Asks again and again until a line parser, which `makeParser` gives for each response, has found the end. */
async function readToEnd(address, options, makeParser) {
  const cursor = (options.after ?? address.searchParams.get("lastEventId") ?? "").trim().toLowerCase();
  const stream = { cursor, silence: 30_000, status: undefined, onlyPolls: false };
  for (let failures = 0, quietPolls = 0; ; ) {
    const before = stream.cursor, request = (poll) => ask(address, poll, stream, options, makeParser);
    const result = await (stream.onlyPolls ? request(true) : withPlace(address.origin, request));
    if (result.end) return result.end;
    options.signal?.throwIfAborted();
    const moved = stream.cursor !== before;
    failures = result.gaveWay ? 0 : moved ? 1 : failures + 1;
    quietPolls = moved ? 0 : quietPolls + 1;
    if (failures) report(stream, options, "reconnecting");
    const wait = failures
      ? Math.min(FIRST_WAIT * 2 ** (failures - 1), LONGEST_WAIT) * (0.5 + Math.random() / 2)
      : page?.hidden ? HIDDEN_POLL : Math.min(result.wait * 1.3 ** quietPolls, QUIET_POLL);
    await pause(Math.max(wait, result.wait ?? 0), options.signal);
  }
}

/** Calls `request(poll)`, with `poll` false if one of the origin's few places for a held response is free. */
async function withPlace(origin, request) {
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
async function ask(address, poll, stream, options, makeParser) {
  options.signal?.throwIfAborted();
  const url = new URL(address), deadline = new Deadline(options.signal), result = {}, asked = stream.cursor;
  url.searchParams.set("describe", "1");
  if (poll) url.searchParams.set("poll", "1");
  if (asked) url.searchParams.set("lastEventId", asked); // CORS would have to allow a header
  deadline.on(page, "visibilitychange", () => {
    if (!page.hidden || poll) return;
    Object.assign(result, { gaveWay: true, wait: 0 });
    deadline.close();
  });

  let takeLine;
  try {
    const { response, wait } = await get(url, "text/event-stream", stream, options, deadline);
    if (!response) return { wait, ...result };
    if (!isEventStream(response))
      throw refusal(response, `The reply from ${response.url.split("?")[0]} is not an event stream.`);

    const reader = response.body.getReader(), decoder = new TextDecoder();
    const patience = () => (takeLine && !poll ? stream.silence : answerTime(stream));
    for (let rest = "", next; (next = await deadline.race(reader.read(), patience()))?.value; ) {
      const lines = decoder.decode(next.value, { stream: true }).split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) {
        options.signal?.throwIfAborted();
        if (line.startsWith(": after=") && line.slice(8) !== asked && stream.cursor === asked)
          throw refusal(response, "The reply is for another position; does a cache ignore the query string?");
        if (takeLine) takeLine(line);
        else if (line.startsWith("data"))
          throw refusal(response, "The query string did not reach the view; is there a redirect?");
        else { // the first line names the format and the heartbeat, unless Redis is away
          const [, format, heartbeat] = /^: format=(\S+) heartbeat=(\S+)$/.exec(line) ?? [];
          if (!format) continue;
          takeLine = makeParser(format, response, stream, result);
          stream.silence = Number(heartbeat) && Math.max(2000 * heartbeat, 1000);
          report(stream, options, "live");
        }
        if (result.end) return result;
      }
    }
    return result;
  } finally {
    // A proxy that buffers shows nothing of a response until it has ended.
    if (deadline.passed && !poll && !takeLine) stream.onlyPolls = true;
    if (deadline.passed && poll) stream.misses = (stream.misses ?? 0) + 1;
    deadline.close();
  }
}

function answerTime(session) {
  return Math.min(ANSWER_TIME * 2 ** (session.misses ?? 0), 60_000);
}

/** Gives `{response}` for a success, and else perhaps a `wait`. Throws if the server refuses for good. */
async function get(url, accept, session, options, deadline) {
  const renews = typeof options.headers === "function";
  const renewed = async () => ({ given: await (renews ? options.headers() : options.headers) });
  const found = await deadline.race(renewed(), 60_000); // a renewal that fails is only a cut
  if (!found) return {};
  const headers = new Headers(found.given);
  headers.set("Accept", accept);
  const request = new Request(url, { headers, credentials: options.credentials, cache: "no-store" });
  const response = await deadline.race(fetch(request, { signal: deadline.signal }), answerTime(session));
  if (!response) return {};
  if (response.status >= 500 || response.status === 429) return { wait: retryAfter(response) };
  // A token may have run out on its way, so one 401 is forgiven.
  if ((session.wasUnauthorized = response.status === 401 && renews && !session.wasUnauthorized)) return {};
  if (!response.ok) throw refusal(response, `The server answered ${response.status}.`);
  return { response };
}

/** Gives up on one request when it stays silent for too long, or for a second after the device has woken. */
class Deadline {
  passed = false;
  #abort = new AbortController();
  #ended = new Set();
  #at = Infinity;
  #timer;

  constructor(signal) {
    this.signal = this.#abort.signal;
    if (signal?.aborted) this.close();
    const hurry = () => (this.#at = Math.min(this.#at, Date.now() + TIME_AFTER_WAKING));
    this.on(signal, "abort", () => this.close());
    this.on(page, "visibilitychange", () => page.hidden || hurry());
    this.on(globalThis, "online", hurry);
    let last = Date.now();
    this.#timer = setInterval(() => {
      const now = Date.now(), slept = now - last > ANSWER_TIME;
      last = now;
      // After a sleep, or a long task, what has arrived meanwhile must first be read.
      if (slept) this.#at = now + TIME_AFTER_WAKING;
      else if (now > this.#at) (this.passed = true), this.close();
    }, 250);
  }

  on(target, type, listener) {
    target?.addEventListener?.(type, listener, { signal: this.signal });
  }

  /** Gives undefined if the promise rejects, or takes longer than `milliseconds` unless that is 0. */
  race(promise, milliseconds) {
    this.#at = Date.now() + (milliseconds || Infinity);
    return new Promise((resolve) => {
      const end = (value) => (this.#ended.delete(end), resolve(value));
      promise.then(end, () => end());
      this.signal.aborted ? end() : this.#ended.add(end);
    });
  }

  close() {
    clearInterval(this.#timer);
    this.#abort.abort();
    for (const end of this.#ended) end();
  }
}

function absolute(url) {
  return new URL(url, page?.baseURI ?? globalThis.location?.href);
}

function isEventStream(response) {
  return response.headers.get("Content-Type")?.startsWith("text/event-stream");
}

function report(stream, options, status) {
  if (stream.status === status) return;
  stream.status = status;
  options.onStatus?.(status);
}

function refusal(response, message) {
  return Object.assign(new Error(message), { status: response.status });
}

function retryAfter(response) {
  const value = response.headers.get("Retry-After");
  return Math.min(Number(value) * 1000 || Date.parse(value) - Date.now(), LONGEST_RETRY_AFTER) || 0;
}

/** Ends early, and then gives true, when the page is shown again, the network is back, or `signal` aborts. */
function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const listening = new AbortController(), timer = setTimeout(end, milliseconds, false);
    function end(early) {
      clearTimeout(timer);
      listening.abort();
      resolve(Boolean(early));
    }
    if (signal?.aborted) return end(true);
    signal?.addEventListener("abort", end, { signal: listening.signal });
    page?.addEventListener("visibilitychange", () => page.hidden || end(true), { signal: listening.signal });
    globalThis.addEventListener?.("online", end, { signal: listening.signal });
  });
}
