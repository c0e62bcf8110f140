// Times Adam beside TensorFlow.js's on one device, each step to completion: `npm run bench`.

import * as tf from "@tensorflow/tfjs-core";
import { Optimizer } from "fusestep";
import { startTensorFlow } from "../examples/node-device.js";

const ADAM = { lr: 0.001, betas: [0.9, 0.999], eps: 1e-7 } as const;
const TIMED_STEPS = 5;
/** TensorFlow.js submits after this many dispatches. The first is its default. */
const SUBMIT_SIZES = [15, 1000];

const device = await startTensorFlow();
const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;

interface Workload {
  tensors: number;
  elements: number;
  /** All tensors' values, one after another. */
  weights: Float32Array<ArrayBuffer>;
  grads: Float32Array<ArrayBuffer>;
}

interface Timing {
  milliseconds: number;
  /** The last tensor's weights afterwards. */
  last: Float32Array;
}

function workload(tensors: number, elements: number): Workload {
  const random = () => new Float32Array(tensors * elements).map(() => Math.random() - 0.5);
  return { tensors, elements, weights: random(), grads: random() };
}

function upload(values: Float32Array<ArrayBuffer>): GPUBuffer {
  const buffer = device.createBuffer({ size: values.byteLength, usage });
  device.queue.writeBuffer(buffer, 0, values);
  return buffer;
}

function separately({ tensors, elements }: Workload, all: Float32Array<ArrayBuffer>): GPUBuffer[] {
  return Array.from({ length: tensors }, (_, at) =>
    upload(all.subarray(at * elements, (at + 1) * elements)),
  );
}

function median(values: number[]): number {
  return values.toSorted((a, b) => a - b)[values.length >> 1] as number;
}

/** One step first builds the pipelines, and is not counted. */
async function timeSteps(step: () => unknown): Promise<number> {
  const times: number[] = [];
  while (times.length <= TIMED_STEPS) {
    const start = performance.now();
    await step();
    await device.queue.onSubmittedWorkDone();
    times.push(performance.now() - start);
  }
  return median(times.slice(1));
}

async function timeTensorFlow(work: Workload, submitSize: number): Promise<Timing> {
  tf.env().set("WEBGPU_DEFERRED_SUBMIT_BATCH_SIZE", submitSize);
  const onDevice = (buffer: GPUBuffer) => tf.tensor({ buffer }, [work.elements], "float32");
  const variables = separately(work, work.weights).map((buffer) =>
    tf.tidy(() => tf.variable(onDevice(buffer))),
  );
  const grads = separately(work, work.grads).map(onDevice);
  const named = variables.map(({ name }, at) => ({ name, tensor: grads[at] as tf.Tensor }));
  const adam = tf.train.adam(ADAM.lr, ...ADAM.betas, ADAM.eps);
  const marker = tf.tensor({ buffer: upload(new Float32Array(1)) }, [1], "float32");
  const milliseconds = await timeSteps(() => {
    adam.applyGradients(named);
    // Copying one value makes TensorFlow.js submit what it has queued.
    marker.dataToGPU().tensorRef.dispose();
  });
  const last = await (variables.at(-1) as tf.Variable).data<"float32">();
  adam.dispose();
  tf.dispose([variables, grads, marker]);
  return { milliseconds, last };
}

async function lend(work: Workload, layout: "separate" | "packed"): Promise<Optimizer> {
  const names = Array.from({ length: work.tensors }, (_, at) => String(at));
  const optimizer = await Optimizer.create(device, {
    groups: [{ rule: "adam", ...ADAM }],
    tensors: names.map((name) => ({ name, shape: [work.elements], storage: "borrowed" })),
  });
  const size = 4 * work.elements;
  for (const [bind, all] of [
    ["bindWeights", work.weights],
    ["bindGrads", work.grads],
  ] as const) {
    if (layout === "separate") {
      for (const [at, buffer] of separately(work, all).entries())
        optimizer[bind](String(at), buffer);
    } else {
      const buffer = upload(all);
      for (const [at, name] of names.entries())
        optimizer[bind](name, { buffer, offset: at * size, size });
    }
  }
  return optimizer;
}

async function compare(work: Workload, layouts: ("separate" | "packed")[]): Promise<object[]> {
  const theirs: Timing[] = [];
  for (const size of SUBMIT_SIZES) theirs.push(await timeTensorFlow(work, size));
  const best = theirs.reduce((a, b) => (a.milliseconds <= b.milliseconds ? a : b));
  const rows = [];
  for (const layout of layouts) {
    const optimizer = await lend(work, layout);
    const milliseconds = await timeSteps(() => optimizer.step());
    const last = await optimizer.readWeights(String(work.tensors - 1));
    if (!last.every((value, at) => Math.abs(value - (best.last[at] as number)) < 1e-6)) {
      throw new Error("the two optimizers have come to different weights");
    }
    rows.push({
      tensors: `${work.tensors}x${work.elements}, ${layout}`,
      "TensorFlow.js, ms": Number(best.milliseconds.toPrecision(4)),
      "fusestep, ms": Number(milliseconds.toPrecision(4)),
      "speed-up": Number((best.milliseconds / milliseconds).toPrecision(3)),
      dispatches: await optimizer.dispatches(),
    });
    optimizer.destroy();
  }
  return rows;
}

/** The host's microseconds for one `record`. The encoders are dropped, so the device stays idle. */
async function timeRecording(work: Workload): Promise<number> {
  const optimizer = await lend(work, "packed");
  await optimizer.step();
  await device.queue.onSubmittedWorkDone();
  const times = Array.from({ length: 2000 }, () => {
    const encoder = device.createCommandEncoder();
    const start = performance.now();
    optimizer.record(encoder);
    return 1000 * (performance.now() - start);
  });
  optimizer.destroy();
  return median(times);
}

const { device: name, description } = device.adapterInfo;
console.log(`Adapter: ${name} (${description})`);
const many = workload(1000, 1024);
console.log(
  `Recording an unchanged step of 1000 packed tensors: ${(await timeRecording(many)).toFixed(1)} µs`,
);
console.table([
  ...(await compare(many, ["separate", "packed"])),
  ...(await compare(workload(1, 1 << 22), ["separate"])),
]);
device.destroy();
