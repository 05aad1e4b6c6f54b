// Runs the chat guide's client, whose first connection is cut inside its second event.
import { json } from "node:stream/consumers";
import { createParser } from "eventsource-parser";

let requests = 0, text;
async function cuttingFetch(url, init) {
  const response = await fetch(url, init);
  return requests++ ? response : new Response((await response.text()).replace(/world[^]*/, "wor"));
}
const follow = new Function("createParser", "fetch", `${await json(process.stdin)}; return follow`)(createParser, cuttingFetch);
const { state } = await follow(process.argv[2], "a user", (shown) => (text = shown));
console.log(JSON.stringify([text, state]));
