// Times steps to completion by the page's clock.

import { Optimizer, type Precision } from "fusestep";
import type { OpenTable } from "./results.js";

/**
 * Browsers coarsen their clock, and a wait is a round trip between processes. A batch of steps this
 * long hides both.
 */
const BATCH_MILLISECONDS = 100;
const BATCHES = 5;

const SIZES = [
  { tensors: 1000, elements: 1024 },
  { tensors: 1, elements: 1 << 22 },
];
const PRECISIONS: Precision[] = [
  { params: "f32", grads: "f32", state: "f32" },
  { params: "bf16", grads: "bf16", state: "bf16" },
  { params: "bf16", grads: "bf16", state: "int8" },
];

/** The milliseconds from the first of `steps` until the device has finished the last. */
async function timeBatch(optimizer: Optimizer, steps: number): Promise<number> {
  const { device } = optimizer;
  const start = performance.now();
  const encoder = device.createCommandEncoder();
  for (let step = 0; step < steps; step++) optimizer.record(encoder);
  device.queue.submit([encoder.finish()]);
  await device.queue.onSubmittedWorkDone();
  return performance.now() - start;
}

async function timeStep(optimizer: Optimizer): Promise<number> {
  // The first step builds the pipelines.
  await timeBatch(optimizer, 1);
  const times: number[] = [];
  for (let steps = 1, taken = 1; times.length < BATCHES; ) {
    const elapsed = await timeBatch(optimizer, steps);
    taken += steps;
    // An invalid step costs nothing, so the batch would grow without end.
    const applied = (await optimizer.report()).applied_steps;
    if (applied !== taken) throw new Error(`only ${applied} of ${taken} steps were applied`);
    if (times.length === 0 && elapsed < BATCH_MILLISECONDS) steps *= 2;
    else times.push(elapsed / steps);
  }
  return times.sort((a, b) => a - b)[BATCHES >> 1] as number;
}

export async function benchmark(device: GPUDevice, openTable: OpenTable): Promise<void> {
  const addRow = openTable("#times");
  for (const { tensors, elements } of SIZES) {
    const names = Array.from({ length: tensors }, (_, index) => String(index));
    const grads = new Float32Array(elements).map(() => Math.random() - 0.5);
    for (const precision of PRECISIONS) {
      const optimizer = await Optimizer.create(device, {
        groups: [{ rule: "adamw", precision }],
        tensors: names.map((name) => ({ name, shape: [elements] })),
      });
      try {
        await Promise.all(names.map((name) => optimizer.writeGrads(name, grads)));
        const time = await timeStep(optimizer);
        const rate = ((tensors * elements) / time / 1e3).toFixed(0);
        addRow(
          `${tensors} × ${elements}, ${Object.values(precision).join("/")}`,
          true,
          `${time.toFixed(time < 10 ? 3 : 0)} ms a step, ${rate} million parameters a second`,
        );
      } finally {
        optimizer.destroy();
      }
    }
  }
}
