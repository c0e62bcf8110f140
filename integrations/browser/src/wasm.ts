// Loads the WebAssembly, once.

import instantiate, { initSync } from "./generated/glue.js";

/** Where the WebAssembly is, or the WebAssembly itself. */
export type WasmSource = string | URL | BufferSource | WebAssembly.Module;

interface NodeProcess {
  getBuiltinModule?(name: "node:fs/promises"): { readFile(url: URL): Promise<BufferSource> };
}

let loading: Promise<unknown> | undefined;

async function load(source: WasmSource): Promise<void> {
  // Node cannot fetch a file. It is asked for its module this way because bundlers chase imports.
  const { process } = globalThis as { process?: NodeProcess };
  const isFile = source instanceof URL && source.protocol === "file:";
  try {
    const files = isFile ? process?.getBuiltinModule?.("node:fs/promises") : undefined;
    // `instantiate` looks at `Response`, which makes Node load its HTTP client and add a global.
    if (files) initSync({ module: await WebAssembly.compile(await files.readFile(source as URL)) });
    else await instantiate({ module_or_path: source });
  } catch (cause) {
    loading = undefined;
    const advice = "if fusestep.wasm is served from elsewhere, give `init` its address";
    throw new Error(`cannot load fusestep's WebAssembly (${cause}); ${advice}`, { cause });
  }
}

/**
 * Loads the WebAssembly, from beside this module unless `source` is given. Whatever needs it calls
 * this, so call it yourself only to load early or from elsewhere. Only the first call counts.
 */
export async function init(source?: WasmSource): Promise<void> {
  loading ??= load(source ?? new URL("./fusestep.wasm", import.meta.url));
  await loading;
}
