// Reads one stopped answer with a version of the AI SDK, and prints how often the chat posted.
import { json } from "node:stream/consumers";
import { chatState } from "./chat_state.mjs";

const { AbstractChat, DefaultChatTransport, lastAssistantMessageIsCompleteWithToolCalls } = await import(process.argv[2]);
const { body, recipe } = await json(process.stdin);
const sendAutomaticallyWhen = new Function(
  "lastAssistantMessageIsCompleteWithToolCalls",
  `${recipe}; return sendAutomaticallyWhen`,
)(lastAssistantMessageIsCompleteWithToolCalls);

let posts = 0;
const fetch = async () => (posts++ ? new Response("", { status: 500 }) : new Response(body));
const state = chatState();
const chat = new (class extends AbstractChat {})({ state, sendAutomaticallyWhen, transport: new DefaultChatTransport({ fetch }) });
await chat.sendMessage({ text: "hi" });
console.log(JSON.stringify({ posts, status: chat.status }));
