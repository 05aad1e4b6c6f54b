// Reads one run with the named client, and prints its text and its error.
import { HttpAgent } from "@ag-ui/client";
import { createOpenAI } from "@ai-sdk/openai";
import Anthropic from "@anthropic-ai/sdk";
import { streamText } from "ai6";
import OpenAI from "openai";

const [name, url] = process.argv.slice(2), settings = { baseURL: url, apiKey: "none", maxRetries: 0 };
const asked = { model: "m", stream: true };
let text = "", error = null;

async function withAiSdk(model) {
  const onError = (event) => void (error = event.error.message ?? event.error.error.message);
  for await (const piece of streamText({ model, prompt: "?", maxRetries: 0, onError }).textStream) text += piece;
}

const clients = {
  async "openai chat"() {
    for await (const part of await new OpenAI(settings).chat.completions.create(asked)) text += part.choices[0].delta.content;
  },
  async "openai responses"() {
    for await (const event of await new OpenAI(settings).responses.create(asked)) text += event.delta ?? "";
  },
  "ai-sdk chat": () => withAiSdk(createOpenAI(settings).chat("m")),
  "ai-sdk responses": () => withAiSdk(createOpenAI(settings).responses("m")),
  async anthropic() {
    const stream = new Anthropic(settings).messages.stream({ model: "m", max_tokens: 9, messages: [] });
    await stream.on("text", (piece) => (text += piece)).finalMessage();
  },
  async "ag-ui"() {
    const agent = new HttpAgent({ url });
    await agent.runAgent({}, { onRunErrorEvent: ({ event }) => void (error = event.message) });
    text = agent.messages.map((message) => message.content).join("");
  },
};
await clients[name]().catch((caught) => (error = caught.error?.error?.message ?? caught.message));
console.log(JSON.stringify([text, error]));
