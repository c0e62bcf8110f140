export { rules } from "./descriptions.js";
export { Checkpoint, WeightsFile } from "./files.js";
export type * from "./generated/rules.js";
export { type ExportOptions, FRESH_ROW, Optimizer } from "./optimizer.js";
export type * from "./types.js";
export { init, type WasmSource } from "./wasm.js";
