// With a version of the AI SDK, reads half of an answer and then resumes it. Prints the answers that the chat holds.
import { json } from "node:stream/consumers";
import { chatState } from "./chat_state.mjs";

const { AbstractChat, DefaultChatTransport } = await import(process.argv[2]);
const body = await json(process.stdin);
const half = [Buffer.from(body.slice(0, body.lastIndexOf('data: {"type":"text-delta')))];
const pull = (out) => (half.length ? out.enqueue(half.pop()) : setTimeout(() => out.error(new TypeError("network error")), 50));
const fetch = async (_, { method }) => new Response(method === "POST" ? new ReadableStream({ pull }) : body);
const state = chatState();
const chat = new (class extends AbstractChat {})({ state, transport: new DefaultChatTransport({ fetch }) });
await chat.sendMessage({ text: "hi" });
await chat.resumeStream();
console.log(JSON.stringify(state.messages.slice(1).map((message) => message.parts.map((part) => part.text).join(""))));
