// Runs a function, given as text, with the package's follow.js, and prints its result.
import { json } from "node:stream/consumers";

const [module, code, argument] = await json(process.stdin);
globalThis.module = `data:text/javascript,${encodeURIComponent(module)}`;
Object.assign(globalThis, await import(globalThis.module));
console.log(JSON.stringify(await eval(code)(argument)));
