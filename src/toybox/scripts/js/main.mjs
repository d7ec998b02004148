// Runs a workspace's functions or one automation for the toybox, which decides all that is not
// JavaScript. Usage: node main.mjs functions|automation FILE
//
// Descriptor 3 is a socket to the toybox, with one JSON message on each line. `node.rs` describes them.

import { readFileSync } from "node:fs";
import * as loader from "node:module";
import { Socket } from "node:net";
import process from "node:process";
import { pathToFileURL } from "node:url";

const channel = new Socket({ fd: 3 });

/** @type {Map<number, (reply: {result?: unknown, error?: string}) => void>} */
const awaited = new Map();
let lastId = 0;

/** @param {object} message */
function send(message) {
  // Half of a surrogate pair, as `slice` can leave, has no form in UTF-8.
  /** @type {(key: string, value: unknown) => unknown} */
  const wellFormed = (_, value) => (typeof value === "string" ? value.replace(/\p{Surrogate}/gu, "\ufffd") : value);
  channel.write(`${JSON.stringify(message, wellFormed)}\n`);
}

/** @type {(name: string, ...args: unknown[]) => Promise<any>} */
async function call(name, ...args) {
  const id = ++lastId;
  send({ call: { id, name, args } });
  channel.ref();
  const { result, error } = await new Promise((resolve) => awaited.set(id, resolve));
  if (error !== undefined) throw new Error(error);
  return result;
}

let received = "";
channel.setEncoding("utf8").on("data", (/** @type {string} */ text) => {
  const lines = text.split("\n");
  lines[0] = received + lines[0];
  received = lines.pop() || "";
  for (const reply of lines.map((line) => JSON.parse(line))) {
    /** @type {Function} */ (awaited.get(reply.id))(reply);
    awaited.delete(reply.id);
  }
  // Node then exits if the script waits for something that can no longer happen.
  if (awaited.size === 0) channel.unref();
});

// The toybox closes the channel once it has the result. A timer that is left must not keep us alive.
channel.on("error", () => {});
channel.on("close", () => process.stdout.write("", () => process.stderr.write("", () => process.exit())));

/** Lets TypeScript files be written as for codex-toys, which loads them with tsx. */
function addLoaderHooks() {
  loader.registerHooks({
    resolve(specifier, context, next) {
      if (specifier === "codex-toys/functions") {
        return { url: "data:text/javascript,export const defineFunctions = (all) => all;", shortCircuit: true };
      }
      const endings = specifier.startsWith(".") ? [".ts", ".js", "/index.ts", "/index.js"] : [];
      let firstError;
      for (const name of [specifier, ...endings.map((ending) => specifier.replace(/\.js$/, "") + ending)]) {
        try {
          return next(name, context);
        } catch (error) {
          firstError = firstError || error;
        }
      }
      throw firstError;
    },
    load(url, context, next) {
      if (!/^file:.*\.m?ts$/.test(url)) return next(url, context);
      const text = new TextDecoder().decode(readFileSync(new URL(url))).replace(/^#!/, "//");
      const source = toJavaScript(text, url);
      if (!/^\s*(import|export)[\s{*"']/m.test(text)) return { format: "commonjs", source, shortCircuit: true };
      const paths = "const __dirname = import.meta.dirname, __filename = import.meta.filename;";
      const hasPaths = /\b(const|let|var)\s+__(dir|file)name\b/.test(source);
      return { format: "module", source: hasPaths ? source : paths + source, shortCircuit: true };
    },
  });
}

/** @type {(text: string, sourceUrl: string) => string} */
function toJavaScript(text, sourceUrl) {
  try {
    return loader.stripTypeScriptTypes(text, { sourceUrl });
  } catch (error) {
    if (/** @type {{code?: string}} */ (error).code !== "ERR_UNSUPPORTED_TYPESCRIPT_SYNTAX") throw error;
    // An enum needs a transformation, which changes the line numbers in stack traces.
    return loader.stripTypeScriptTypes(text, { sourceUrl, mode: "transform" });
  }
}

/** @param {any} exported */
async function runFunction(exported) {
  const all = exported.default || exported.functions;
  if (Object(all) !== all) throw new Error("it must export an object of functions, as `default` or as `functions`");
  /** @type {(name: string) => any} */
  const definition = (name) => (typeof all[name] === "function" ? { handler: all[name] } : { ...all[name] });
  /** @type {(name: string) => object} */
  const describe = (name) => ({ ...definition(name), name, handler: typeof definition(name).handler });
  const { params, context } = await call("choose", ...Object.keys(all).map(describe));
  return definition(context.name).handler(params, context);
}

/** @param {any} exported */
async function runAutomation(exported) {
  if (typeof exported.default !== "function") throw new Error("its default export must be a function");
  const { context, calls } = await call("begin");
  for (const name of calls) {
    const [group, member] = name.split(".");
    context[group] = { ...context[group], [member]: call.bind(null, name) };
  }
  return exported.default(context);
}

async function main() {
  const [kind, file] = process.argv.splice(2);
  if ("registerHooks" in loader) addLoaderHooks();
  try {
    const exported = await import(pathToFileURL(file).href);
    send({ returned: { value: await (kind === "functions" ? runFunction : runAutomation)(exported) } });
  } catch (error) {
    const { message = error, stack = "" } = Object(error);
    send({ threw: { message: String(message), stack: String(stack) } });
  }
  channel.ref();
}

main();
