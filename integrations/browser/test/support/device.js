// A device in Node, and helpers for the tests that use it. WebGPU's globals are left out on purpose.

import assert from "node:assert/strict";
import { after, afterEach } from "node:test";
import { Optimizer } from "fusestep";
import { create } from "webgpu";

export const [MAP_READ, COPY_SRC, COPY_DST, STORAGE] = [0x1, 0x4, 0x8, 0x80];

const gpu = create([]);

export async function newDevice() {
  const adapter = await gpu.requestAdapter();
  assert.ok(adapter, "WebGPU has no adapter in Node");
  return await adapter.requestDevice();
}

export const device = await newDevice();
after(() => device.destroy());

// No test may leave an error on the device, or a scope open.
const uncaptured = [];
device.addEventListener("uncapturederror", (event) => uncaptured.push(event.error.message));
afterEach(async () => {
  await device.queue.onSubmittedWorkDone();
  await assert.rejects(device.popErrorScope());
  assert.deepEqual(uncaptured.splice(0), []);
});

/** An optimizer that is destroyed after the test. Its tensors are given as name: shape. */
export async function make(context, group, shapes, { storage, ...options } = {}) {
  const tensors = Object.entries(shapes).map(([name, shape]) => ({ name, shape, storage }));
  const optimizer = await Optimizer.create(device, { groups: [group], tensors, options });
  context.after(() => optimizer.destroy());
  return optimizer;
}

export function upload(values, usage = STORAGE | COPY_SRC | COPY_DST) {
  const data = ArrayBuffer.isView(values) ? values : Float32Array.from(values);
  const buffer = device.createBuffer({ size: data.byteLength, usage });
  device.queue.writeBuffer(buffer, 0, data);
  return buffer;
}

export async function download({ buffer, offset = 0, size = buffer.size }) {
  const staging = device.createBuffer({ size, usage: MAP_READ | COPY_DST });
  submit((encoder) => encoder.copyBufferToBuffer(buffer, offset, staging, 0, size));
  await staging.mapAsync(MAP_READ);
  return Array.from(new Float32Array(staging.getMappedRange()));
}

export function submit(record) {
  const encoder = device.createCommandEncoder();
  const result = record(encoder);
  device.queue.submit([encoder.finish()]);
  return result;
}
