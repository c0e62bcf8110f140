// A WebGPU device in Node, from the package `webgpu`, and TensorFlow.js's backend on it.

import { WebGPUBackend } from "@tensorflow/tfjs-backend-webgpu";
import * as tf from "@tensorflow/tfjs-core";
import { create, globals } from "webgpu";

// Dawn shuts down if this object is collected, so it is kept at the top of the module.
const gpu = create([]);

/** In a browser, `await tf.setBackend("webgpu")` does all of this. */
export async function startTensorFlow(): Promise<GPUDevice> {
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("WebGPU has no adapter; docs/javascript.md names software ones");
  const device = await adapter.requestDevice();
  // TensorFlow.js needs these globals. fusestep does not.
  Object.assign(globalThis, globals);
  Object.defineProperty(globalThis, "navigator", { value: { gpu, userAgent: "Node.js" } });
  tf.registerBackend("webgpu", () => new WebGPUBackend(device, device.adapterInfo));
  await tf.setBackend("webgpu");
  return device;
}
