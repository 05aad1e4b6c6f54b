// Producer or follower for the npm package resumable-stream.
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { createResumableStreamContext } from "resumable-stream";
import { createClient } from "redis";

const spec = JSON.parse(process.argv[2]);
const SIZE = 64;
const now = () => process.hrtime.bigint();
const make = (n) =>
  `data: {"t":${String(now()).padStart(19)},"n":${String(n).padStart(9)},"delta":"tokens"}\n\n`;
const say = (message = {}) => console.log(JSON.stringify(message));
const waitForDriver = () => once(process.stdin, "data");

function countdown(count) {
  let release;
  const done = new Promise((resolve) => (release = resolve));
  if (count === 0) release();
  return { done, tick: () => --count === 0 && release() };
}

const connect = () => createClient({ url: spec.url }).connect();
const context = createResumableStreamContext({
  waitUntil: null,
  publisher: await connect(),
  subscriber: await connect(),
});

async function producer() {
  const [ready, go, finished] = [spec.streams, 1, spec.streams].map(countdown);
  let started;
  async function* source(index) {
    for (let n = 0; n < spec.backlog; n++) yield make(n);
    ready.tick();
    await go.done;
    for (let n = 0; n < spec.chunks; n++) {
      if (spec.rate) {
        const due = started + ((n + index / spec.streams) * 1000) / spec.rate;
        await sleep(Math.max(0, due - performance.now()));
      }
      yield make(spec.backlog + n);
    }
    finished.tick();
  }
  for (let index = 0; index < spec.streams; index++) {
    const own = await context.createNewResumableStream(`s${index}`, () =>
      ReadableStream.from(source(index)),
    );
    // Cancelling would make the library throw and catch on every chunk; leaving it unread is its cheaper path.
    own.getReader();
  }
  await ready.done;
  say();
  await waitForDriver();
  started = performance.now();
  go.tick();
  await finished.done;
  say();
}

async function follower() {
  const transcripts = [];
  const samples = [];
  const caughtUp = countdown(spec.streams * spec.followers);
  async function read(streamId) {
    const pieces = [];
    transcripts.push(pieces);
    const reader = (await context.resumeExistingStream(streamId)).getReader();
    for (let missing = spec.backlog * SIZE; missing > 0; missing -= pieces.at(-1).length) {
      pieces.push((await reader.read()).value);
    }
    caughtUp.tick();
    for (let n = 0, next; !(next = await reader.read()).done; n++) {
      pieces.push(next.value);
      if (n % 4 === 1) samples.push([now(), next.value]);
    }
  }
  const started = performance.now();
  const readers = Array.from({ length: spec.streams * spec.followers }, (_, n) =>
    read(`s${n % spec.streams}`),
  );
  await caughtUp.done;
  say({ catch_up_ms: performance.now() - started });
  await Promise.all(readers);
  say();
  await waitForDriver();
  const count = spec.backlog + spec.chunks;
  const right = (text) =>
    text.length === count * SIZE &&
    Array.from({ length: count }).every((_, n) => Number(text.substr(n * SIZE + 35, 9)) === n);
  say({
    wrong: transcripts.filter((pieces) => !right(pieces.join(""))).length,
    delays_ms: samples.map(([heard, piece]) => Number(heard - BigInt(piece.slice(11, 30))) / 1e6),
  });
}

// Short streams, each read to its end by its first reader.
async function starter() {
  let next = 0;
  let right = 0;
  let lastFirst;
  async function lane() {
    while (next < spec.streams) {
      let text = "";
      const stream = await context.createNewResumableStream(`s${next++}`, () => ReadableStream.from(["a", "b", "c"]));
      for await (const piece of stream) {
        if (!text) lastFirst = performance.now();
        text += piece;
      }
      right += text === "abc";
    }
  }
  say();
  await waitForDriver();
  const started = performance.now();
  await Promise.all(Array.from({ length: spec.lanes }, lane));
  say({ right, last_first_ms: lastFirst - started });
}

await { producer, follower, starter }[spec.role]();
await waitForDriver();
