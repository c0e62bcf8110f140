// The device check. It needs the f64 reference, which the package leaves out, so it has WebAssembly
// of its own, from `crates/check`. That is fetched only when the visitor asks for the check.

import init, { Device } from "../../target/glue/fusestep_check.js";
import type { OpenTable } from "./results.js";

export async function check(openTable: OpenTable): Promise<void> {
  await init({ module_or_path: new URL("check.wasm", import.meta.url) });
  const device = await Device.open();
  await device.rules(openTable("#rules"));
  await device.interface(openTable("#interface"));
  device.free();
}
