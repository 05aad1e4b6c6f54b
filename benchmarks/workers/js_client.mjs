// The browser's side under Node. Prints one JSON object of figures.
const [module, task, url] = process.argv.slice(2);
const realFetch = fetch;
let requests = 0;
globalThis.fetch = (...given) => (requests++, realFetch(...given));
if (task === "hidden") globalThis.document = Object.assign(new EventTarget(), { hidden: true });
const { follow, resumableFetch } = await import(module);

async function read(get, id) {
  const began = performance.now(), decoder = new TextDecoder();
  let text = "", first;
  for await (const bytes of (await get(url.replace("ID", id))).body) {
    text += decoder.decode(bytes, { stream: true });
    first ??= text.includes("<0>") ? performance.now() - began : undefined;
  }
  const numbers = [...text.matchAll(/<(\d+)>/g)].map(([, n]) => Number(n));
  const count = Number(new URL(url).searchParams.get("chunks"));
  if (numbers.length !== count || numbers.some((n, at) => n !== at)) throw new Error("a wrong text");
  return [first, performance.now() - began];
}

if (task === "visible" || task === "hidden") {
  await follow(url, { signal: AbortSignal.timeout(60_000) }).catch((error) => {
    if (error.name !== "TimeoutError") throw error;
  });
  console.log(JSON.stringify({ requests }));
} else {
  const get = task === "fetch" ? fetch : resumableFetch, laps = [];
  for (let n = 0; n < 7; n++) laps.push(await read(get, crypto.randomUUID()));
  const median = (column) => laps.map((lap) => lap[column]).sort((a, b) => a - b)[3];
  console.log(JSON.stringify({ first_ms: median(0), whole_ms: median(1) }));
}
