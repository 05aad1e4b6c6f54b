// Feeds each cut of an SSE body to a parser. Prints the events that it gave, and the id that it would resume from.
import { json } from "node:stream/consumers";
import { createParser } from "eventsource-parser";
import library from "@microsoft/fetch-event-source";

globalThis.window = globalThis;
globalThis.document = new EventTarget();

const parsers = {
  "eventsource-parser": async (bytes) => {
    const events = [];
    let id = "";
    const onEvent = (event) => (events.push([event.event ?? "message", event.data]), (id = event.id ?? id));
    createParser({ onEvent }).feed(new TextDecoder().decode(bytes, { stream: true }));
    return [events, id];
  },
  "fetch-event-source": async (bytes) => {
    const events = [];
    let headers;
    await library.fetchEventSource("unused", {
      fetch: async (_, init) => ((headers = init.headers), new Response(bytes, { headers: { "content-type": "text/event-stream" } })),
      onmessage: (event) => events.push([event.event || "message", event.data]),
    });
    return [events, headers["last-event-id"] ?? ""];
  },
};

const body = Buffer.from(await json(process.stdin));
const results = [];
for (let cut = 0; cut <= body.length; cut++) results.push(await parsers[process.argv[2]](body.subarray(0, cut)));
console.log(JSON.stringify(results));
