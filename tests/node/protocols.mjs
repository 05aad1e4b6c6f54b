// Reads one run with OpenAI's client or AG-UI's, and prints its text and its error.
import { HttpAgent } from "@ag-ui/client";
import OpenAI from "openai";

const [format, url] = process.argv.slice(2);
let text = "", error = null;
if (format === "openai") {
  const client = new OpenAI({ baseURL: url, apiKey: "none", maxRetries: 0 });
  try {
    for await (const part of await client.chat.completions.create({ model: "m", messages: [], stream: true }))
      text += part.choices[0].delta.content;
  } catch (caught) {
    error = caught.message;
  }
} else {
  const agent = new HttpAgent({ url });
  await agent.runAgent({}, { onRunErrorEvent: ({ event }) => void (error = event.message) });
  text = agent.messages.map((message) => message.content).join("");
}
console.log(JSON.stringify([text, error]));
