// Takes the comments and the indentation out of the shaders that the WebAssembly holds.

import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

const SHADERS = "../../shaders";

/**
 * The code knows each text by its place and length, so the rest is filled with spaces, which cost
 * next to nothing once compressed. Lines keep their numbers, for a compiler's messages.
 */
export function withShortShaders(wasm: Buffer): Buffer {
  const files = readdirSync(SHADERS, { recursive: true, encoding: "utf8" });
  const texts = files
    .filter((file) => file.endsWith(".wgsl"))
    .map((file) => readFileSync(join(SHADERS, file)));
  // A short file's text may also be part of a longer one's.
  for (const text of texts.sort((a, b) => b.length - a.length)) {
    const short = Buffer.alloc(text.length, " ");
    short.write(text.toString().replace(/ *\/\/.*|^ +/gm, ""));
    for (let at = wasm.indexOf(text); at >= 0; at = wasm.indexOf(text, at + text.length)) {
      short.copy(wasm, at);
    }
  }
  return wasm;
}
