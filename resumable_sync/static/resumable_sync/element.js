// <resumable-stream src state after>: shows an answer, and follows it while it is unfinished.

import { follow } from "./follow.js";

const TAG = "resumable-stream";
const WAITING_AFTER = 3_000;
const HIDDEN_FRAME = 250; // a hidden page has no animation frames
const REST_FACTOR = 3; // after an update, the page gets this many times as long to itself
const LONGEST_STOP_WAIT = 8_000;
const connected = new Set();
let render = null;

/** The element that the template tag renders. */
export class ResumableStream extends HTMLElement {
  static observedAttributes = ["src", "state", "after", "rendered", "aria-busy"];

  /**
   * Replaces the plain rendering of every element, as for Markdown. It gets the whole text.
   * @type {((text: string, element: ResumableStream) => void) | null}
   */
  static get render() {
    return render;
  }

  static set render(value) {
    render = value;
    for (const element of connected) element.#redraw();
  }

  #text = "";
  #cursor = "";
  #shown = 0; // how much of the text the page has, or -1 if the page has something else
  #news = ""; // for the next `stream-text` event
  #end = null;
  #shownEnd = null;
  #isRead = false; // the markup has been read, and only this object has changed it since
  #isWriting = false;
  #listening = null;
  #following = null;
  #connection = "live";
  #isQuiet = false;
  #stopping = null;
  #quietTimer = 0;
  #isUpdateDue = false;
  #restUntil = 0;

  /** The text so far. */
  get text() {
    return this.#isRead ? this.#text : this.textContent;
  }

  /**
   * Stops the answer, and tries again while the server is away. Resolves with whether this call has stopped it.
   * @returns {Promise<boolean>}
   */
  stop() {
    if (!this.#isUnfinished()) return Promise.resolve(false);
    this.#stopping ??= this.#postStop().catch((error) => {
      this.#stopping = null;
      this.#showStatus();
      this.#fail(error);
      throw error;
    });
    this.#showStatus();
    return this.#stopping;
  }

  /** @ignore */
  connectedCallback() {
    connected.add(this);
    const { signal } = (this.#listening = new AbortController()), resume = () => this.#resume();
    addEventListener("pagehide", () => this.#pause(), { signal }); // or the browser could not cache the page
    addEventListener("pageshow", resume, { signal });
    document.addEventListener("visibilitychange", () => document.hidden || resume(), { signal });
    // While a page is being parsed, the element comes before its text.
    if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", resume, { signal });
    else queueMicrotask(resume);
  }

  /** @ignore */
  disconnectedCallback() {
    connected.delete(this);
    this.#listening.abort();
    this.#pause();
  }

  /**
   * A page that morphs the element changes its attributes and its text together, so read them all again.
   * @ignore
   * @param {string} name
   * @param {string | null} before
   * @param {string | null} now
   */
  attributeChangedCallback(name, before, now) {
    if (name === "src" && before !== now) this.#stopping = null;
    if (this.#isWriting || !this.#isRead || before === now) return;
    // htmx sets the server's attributes once more after a swap, which takes away those of this object.
    if (name === "aria-busy") return queueMicrotask(() => this.#showStatus());
    this.#pause();
    this.#isRead = false;
    queueMicrotask(() => this.#resume());
  }

  #isUnfinished() {
    return this.hasAttribute("src") && !this.#end && ["pending", "running"].includes(this.getAttribute("state"));
  }

  #read() {
    const text = this.textContent, after = this.getAttribute("after") ?? "";
    const isRendered = this.hasAttribute("rendered"); // a copy of the markup, as in htmx's history
    const fits = !isRendered && Number(after.split(".")[1]) === [...text].length;
    this.#end = null;
    this.#news = "";
    // Text that does not end at the cursor stays on the page until the whole of it has come again.
    const keepsText = fits || !(isRendered || this.#isUnfinished());
    const had = this.#cursor;
    [this.#text, this.#cursor, this.#shown] = keepsText ? [text, after, text.length] : ["", "", -1];
    this.#isRead = true;
    if (had && had !== this.#cursor && this.#isUnfinished()) this.#tell("stream-reset"); // events may come again
    // A strict Content-Security-Policy ignores the attribute, but allows this.
    if (this.getAttribute("style") === "white-space: pre-wrap") this.style.whiteSpace = "pre-wrap";
    this.#redraw();
  }

  #resume() {
    if (!this.isConnected || this.#following || document.readyState === "loading") return;
    if (!this.#isRead) this.#read();
    if (this.#text && this.#shown !== this.#text.length) this.#updateSoon(); // a selection had put it off
    if (!this.#isUnfinished()) return;
    const { signal } = (this.#following = new AbortController());
    this.#write({ error: null });
    this.#connection = "live";
    this.#noteText();
    follow(this.getAttribute("src"), {
      after: this.#cursor,
      signal,
      onText: (text) => this.#add(text),
      onEvent: (event) => {
        this.#add(event.event === "message" ? event.data : "");
        this.#tell("stream-event", event);
      },
      onReset: () => {
        [this.#text, this.#news, this.#shown] = ["", "", -1];
        this.#add("");
        this.#tell("stream-reset");
      },
      onCursor: (cursor) => (this.#cursor = cursor),
      onStatus: (status) => ((this.#connection = status), this.#showStatus()),
    }).then(
      (end) => signal.aborted || ((this.#end = end), this.#pause(), this.#updateSoon()),
      (error) => signal.aborted || (this.#pause(), this.#fail(error)),
    );
  }

  #pause() {
    this.#following?.abort();
    this.#following = null;
    clearTimeout(this.#quietTimer);
    this.#showStatus();
  }

  #add(text) {
    this.#text += text;
    this.#news += text;
    if (this.getAttribute("state") === "pending") this.#write({ state: "running" });
    this.#noteText();
    this.#updateSoon();
  }

  #noteText() {
    clearTimeout(this.#quietTimer);
    this.#quietTimer = setTimeout(() => ((this.#isQuiet = true), this.#showStatus()), WAITING_AFTER);
    this.#isQuiet = false;
    this.#showStatus();
  }

  #showStatus() {
    const connection = this.#isQuiet && this.#connection === "live" ? "waiting" : this.#connection;
    this.#write({ status: this.#following && (this.#stopping ? "stopping" : connection) });
    // A screen reader is told of the answer when it has ended, and not of each word.
    if (this.#following) this.#write({ "aria-live": "off", "aria-busy": "true" });
  }

  #redraw() {
    if (!this.#isRead || !this.#text || !(render || this.hasAttribute("rendered"))) return;
    this.#shown = -1;
    this.#updateSoon();
  }

  #updateSoon() {
    if (this.#isUpdateDue) return;
    this.#isUpdateDue = true;
    const update = () => {
      cancelAnimationFrame(frame);
      clearTimeout(timer);
      if (performance.now() < this.#restUntil) return wait();
      this.#isUpdateDue = false;
      if (this.#isRead) this.#update();
    };
    let frame, timer;
    const wait = () => ([frame, timer] = [requestAnimationFrame(update), setTimeout(update, HIDDEN_FRAME)]);
    wait();
  }

  #update() {
    const began = performance.now(), news = this.#news, end = this.#end;
    this.#news = "";
    if (this.#shown !== this.#text.length) this.#draw();
    if (news) this.#tell("stream-text", { text: news });
    if (end && end !== this.#shownEnd) {
      this.#shownEnd = end;
      this.#write({ state: end.state, message: end.message ?? null, error: null });
      this.#write({ "aria-live": "polite", "aria-atomic": "true", "aria-busy": null });
      this.#tell("stream-end", end);
    }
    // The timer runs after the browser has laid the text out, so that is counted too.
    setTimeout(() => (this.#restUntil = began + (performance.now() - began) * (1 + REST_FACTOR)));
  }

  #draw() {
    if (render && this.#hasSelection()) { // which a new rendering would take away
      const options = { once: true, signal: this.#listening.signal };
      return document.addEventListener("selectionchange", () => this.#updateSoon(), options);
    }
    if (render) {
      this.#write({ rendered: "" });
      if (this.style.whiteSpace === "pre-wrap") this.style.whiteSpace = "";
      try {
        render(this.#text, this);
      } catch (error) { // the answer must still end
        reportError(error);
      }
    } else if (this.#shown < 0) {
      if (this.hasAttribute("rendered")) this.style.whiteSpace = "pre-wrap";
      this.#write({ rendered: null });
      this.textContent = this.#text;
    } else if (this.lastChild instanceof Text) this.lastChild.appendData(this.#text.slice(this.#shown));
    else this.append(this.#text.slice(this.#shown));
    this.#shown = this.#text.length;
    this.#write({ after: this.#cursor || null });
  }

  #hasSelection() {
    const selection = getSelection();
    return selection && !selection.isCollapsed && selection.containsNode(this, true);
  }

  async #postStop() {
    const url = new URL(this.getAttribute("src"), document.baseURI), name = this.getAttribute("csrf-header");
    url.pathname = url.pathname.replace(/\/?$/, "/stop");
    const headers = name ? { [name]: this.getAttribute("csrf-token") } : {};
    for (let wait = 500; ; wait = Math.min(2 * wait, LONGEST_STOP_WAIT)) {
      // A server whose worker has died takes a lease to answer.
      const signal = AbortSignal.timeout(30_000);
      const response = await fetch(url, { method: "POST", headers, signal, keepalive: true }).catch(() => null);
      if (response?.ok) return (await response.json()).stopped;
      if (response && response.status < 500 && response.status !== 429)
        throw Object.assign(new Error(`The server answered ${response.status}.`), { status: response.status });
      await new Promise((resolve) => setTimeout(resolve, wait));
      if (!this.#isUnfinished()) return false;
    }
  }

  #fail(error) {
    this.#write({ error: String(error.status ?? "") });
    this.#tell("stream-error", error);
  }

  #write(attributes) {
    this.#isWriting = true;
    for (const [name, value] of Object.entries(attributes)) {
      if (value === null) this.removeAttribute(name);
      else if (value !== this.getAttribute(name)) this.setAttribute(name, value);
    }
    this.#isWriting = false;
  }

  #tell(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail, bubbles: true }));
  }
}

if (!customElements.get(TAG)) {
  customElements.define(TAG, ResumableStream);
  document.addEventListener("click", (event) => {
    const button = event.target.closest?.("[data-stop-stream]");
    if (!button) return;
    event.preventDefault(); // in a form, it would submit
    document.getElementById(button.dataset.stopStream)?.stop?.().catch(() => {}); // `stream-error` tells of that
  });
}
