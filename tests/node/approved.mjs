// With AI SDK 7, resumes a message whose tool has been approved. Prints what its parts then hold.
import { json } from "node:stream/consumers";
import { AbstractChat, DefaultChatTransport } from "ai7";
import { chatState } from "./chat_state.mjs";

const body = await json(process.stdin);
const tool = { type: "tool-pay", toolCallId: "c", state: "approval-responded", input: {}, approval: { id: "a", approved: true } };
const state = chatState([{ id: "m", role: "assistant", parts: [{ type: "text", text: "Shall I?" }, tool] }]);
const transport = new DefaultChatTransport({ fetch: async () => new Response(body) });
await new (class extends AbstractChat {})({ state, transport }).resumeStream();
console.log(JSON.stringify(state.messages.map((message) => message.parts.map((part) => part.text ?? part.state))));
