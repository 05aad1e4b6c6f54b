// Reads a run with TanStack AI's client, once for each byte at which its first response can be cut.
// The second response is cut at the same byte. Prints the text and the error of each read.
import { ChatClient, fetchServerSentEvents } from "@tanstack/ai-client";

const [url, how] = process.argv.slice(2);
const whole = Buffer.from(await (await fetch(url, { method: "POST", body: "{}" })).arrayBuffer());
const firstEvent = whole.indexOf("}\n") + 2; // before which the client has no position to come back with

async function read(cut) {
  let requests = 0;
  async function fetchClient(address, init) {
    const body = Buffer.from(await (await fetch(address, init)).arrayBuffer());
    if (++requests > (how === "broken" ? 2 : 1) || cut >= body.length) return new Response(body);
    const pieces = [body.subarray(0, cut)];
    const end = (out) => (how === "broken" ? out.error(new TypeError("network error")) : out.close());
    const pull = (out) => (pieces.length ? out.enqueue(pieces.pop()) : end(out));
    return new Response(new ReadableStream({ pull }, { highWaterMark: 0 }));
  }
  const connection = fetchServerSentEvents(url, { fetchClient, reconnect: { delayMs: 0 } });
  const client = new ChatClient({ threadId: "t", connection });
  await client.sendMessage("hi");
  const answers = client.getMessages().filter((message) => message.role === "assistant");
  return [answers.flatMap((message) => message.parts.map((part) => part.content)).join("|"), client.getError()?.message ?? null];
}

const results = [];
for (let cut = firstEvent; cut <= whole.length; cut++) results.push(await read(cut));
console.log(JSON.stringify(results));
