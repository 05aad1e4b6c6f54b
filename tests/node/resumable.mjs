// The AI SDK's and OpenAI's own clients on `resumableFetch`. Prints what each has got.
import { json } from "node:stream/consumers";
import { AbstractChat, DefaultChatTransport } from "ai7";
import OpenAI from "openai";
import { chatState } from "./chat_state.mjs";

const [module, headers, requests] = await json(process.stdin);
const { resumableFetch } = await import(`data:text/javascript,${encodeURIComponent(module)}`);

const clients = {
  async "ai-sdk"(api) {
    const transport = new DefaultChatTransport({ api, headers, fetch: resumableFetch });
    const chat = new (class extends AbstractChat {})({ state: chatState([]), transport });
    await chat.sendMessage({ text: "Well?" });
    return { text: chat.lastMessage.parts.map((part) => part.text ?? "").join(""), error: chat.error?.name ?? null };
  },
  async openai(path) {
    const client = new OpenAI({ apiKey: "none", defaultHeaders: headers, fetch: resumableFetch, maxRetries: 0 });
    let text = "";
    try {
      for await (const part of await client.post(path, { body: {}, stream: true })) text += part.choices[0].delta.content;
    } catch (error) {
      return { text, error: error.name };
    }
    return { text, error: null };
  },
};
console.log(JSON.stringify(await Promise.all(requests.map(([format, url]) => clients[format](url)))));
