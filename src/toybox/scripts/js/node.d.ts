// The part of Node's API that main.mjs uses.

declare module "node:fs" {
  export function readFileSync(path: URL): Uint8Array;
}

declare module "node:module" {
  type Hook = (name: string, context: object, next: (name: string, context: object) => object) => object;
  export function registerHooks(hooks: { resolve: Hook; load: Hook }): void;
  export function stripTypeScriptTypes(code: string, options: { sourceUrl: string; mode?: "transform" }): string;
}

declare module "node:net" {
  export class Socket {
    constructor(options: { fd: number });
    on(event: "data", listener: (text: string) => void): this;
    on(event: "close" | "error", listener: () => void): this;
    ref(): this;
    setEncoding(encoding: "utf8"): this;
    unref(): this;
    write(text: string, written?: () => void): boolean;
  }
}

declare module "node:process" {
  import { Socket } from "node:net";
  const process: { argv: string[]; stdout: Socket; stderr: Socket; exit(): never };
  export default process;
}

declare module "node:url" {
  export function pathToFileURL(path: string): URL;
}
