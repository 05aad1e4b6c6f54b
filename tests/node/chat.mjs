// Drives the AI SDK's own chat and transport against examples/ai_sdk, and prints what the chats hold.
import { AbstractChat, DefaultChatTransport } from "ai7";
import { chatState } from "./chat_state.mjs";

const api = `${process.argv[2]}/api/chat`;
let cookie = "";
let piecesBeforeCut = Infinity;

// A browser's fetch: it keeps the cookie, and fails as a dropped connection does.
async function flakyFetch(url, init) {
  const response = await fetch(url, { ...init, headers: { ...init.headers, cookie } });
  cookie = response.headers.getSetCookie()[0]?.split(";")[0] ?? cookie;
  if (response.status !== 200) return response;
  let left = piecesBeforeCut;
  piecesBeforeCut = Infinity;
  const transform = (piece, out) => (left-- > 0 ? out.enqueue(piece) : out.error(new TypeError("network error")));
  return new Response(response.body.pipeThrough(new TransformStream({ transform })), response);
}

function open(id, messages = []) {
  const state = chatState(messages);
  return new (class extends AbstractChat {})({ id, state, transport: new DefaultChatTransport({ api, fetch: flakyFetch }) });
}

const view = (chat) => ({
  status: chat.status,
  error: chat.error?.message ?? null,
  answers: chat.messages
    .filter((message) => message.role === "assistant")
    .map((message) => message.parts.map((part) => part.text ?? "").join("")),
});

const result = {};
const chat = open("one");
piecesBeforeCut = 8;
await chat.sendMessage({ text: "count" });
result.cut = view(chat);

const reloaded = open("one", chat.messages.slice(0, 1));
await Promise.all([chat.resumeStream(), reloaded.resumeStream()]);
result.resumed = view(chat);
result.reloaded = view(reloaded);
result.sameId = chat.lastMessage.id === reloaded.lastMessage.id;

const later = open("one");
await later.resumeStream();
result.later = view(later);

const failing = open("two");
await failing.sendMessage({ text: "fail" });
result.failed = view(failing);

const stopped = open("three");
const sending = stopped.sendMessage({ text: "count" });
while (!view(stopped).answers[0]) await new Promise((resolve) => setTimeout(resolve, 10));
await flakyFetch(`${process.argv[2]}/streams/${stopped.lastMessage.id}/stop`, { method: "POST" });
await sending;
result.stopped = view(stopped);

console.log(JSON.stringify(result));
