// The network of the Rust example `picture`, on the same WGSL. It has buffers of its own, which
// fusestep updates in place.

import { type Checkpoint, type Group, Optimizer } from "fusestep";
import formats from "../../../../examples/picture/formats.wgsl";
import network from "../../../../examples/picture/network.wgsl";
import type { Picture } from "./picture.js";

const THREADS = 64;
const LAYERS = 3;
/** The inputs of every layer: a multiple of 4. */
const WIDTH = 32;
/** The pixels that one step sees. */
const BATCH = 128;
const WEIGHT_BYTES = 4 * (WIDTH + 1) * ((LAYERS - 1) * WIDTH + 4);

const TENSORS = Array.from({ length: LAYERS }, (_, layer) => ({
  name: `layer${layer + 1}`,
  shape: [WIDTH + 1, layer + 1 < LAYERS ? WIDTH : 4] as const,
  storage: "borrowed" as const,
}));

/** How the shader declares each buffer, in the order of their binding numbers. */
const BINDINGS = {
  weights: "uniform",
  grads: "storage",
  lossScale: "uniform",
  seed: "uniform",
  picture: "read-only-storage",
  batch: "storage",
  drawing: "storage",
} as const;

type Bindings = Record<keyof typeof BINDINGS, GPUBufferBinding>;
type Launch = (pass: GPUComputePassEncoder) => void;

/** The shader's entry points, each with its bindings and its number of threads. */
async function compile(
  device: GPUDevice,
  { width, height }: Picture,
  bindings: Bindings,
): Promise<[Launch, Launch, Launch]> {
  const constants = {
    ...{ THREADS, LAYERS, WIDTH, BATCH, WEIGHT_BYTES },
    ...{ PICTURE_WIDTH: width, PICTURE_SIDE: Math.max(width, height) },
    ...{ F32: 0, BF16: 1, WEIGHT_FORMAT: 0, GRAD_FORMAT: 0 },
  };
  const declarations = Object.entries(constants).map(
    ([name, value]) => `const ${name} = ${value}u;`,
  );
  const module = device.createShaderModule({
    code: [...declarations, formats, network].join("\n"),
  });
  const names = Object.keys(BINDINGS) as (keyof Bindings)[];
  const layout = device.createBindGroupLayout({
    entries: names.map((name, binding) => ({
      binding,
      visibility: GPUShaderStage.COMPUTE,
      buffer: { type: BINDINGS[name] },
    })),
  });
  const entries = names.map((name, binding) => ({ binding, resource: bindings[name] }));
  const bindGroup = device.createBindGroup({ layout, entries });
  async function launch(entryPoint: string, threads: number): Promise<Launch> {
    const pipeline = await device.createComputePipelineAsync({
      layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
      compute: { module, entryPoint },
    });
    return (pass) => {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, bindGroup);
      pass.dispatchWorkgroups(Math.ceil(threads / THREADS));
    };
  }
  return await Promise.all([
    launch("backpropagate", BATCH),
    launch("weight_gradients", LAYERS * (WIDTH / 4) ** 2),
    launch("draw", width * height),
  ]);
}

function recordPass(encoder: GPUCommandEncoder, ...launches: Launch[]): void {
  const pass = encoder.beginComputePass();
  for (const launch of launches) launch(pass);
  pass.end();
}

export class Network {
  private constructor(
    readonly optimizer: Optimizer,
    readonly picture: Picture,
    private readonly bindings: Bindings,
    private readonly launches: [Launch, Launch, Launch],
  ) {}

  /** A network with random weights. */
  static async create(device: GPUDevice, picture: Picture, group: Group): Promise<Network> {
    const options = { max_grad_norm: 1 };
    const optimizer = await Optimizer.create(device, {
      groups: [group],
      tensors: TENSORS,
      options,
    });
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const zeroed = (size: number): GPUBufferBinding => ({
      buffer: device.createBuffer({ size, usage: STORAGE | UNIFORM | COPY_SRC | COPY_DST }),
    });
    const bindings: Bindings = {
      weights: zeroed(WEIGHT_BYTES),
      grads: zeroed(WEIGHT_BYTES),
      lossScale: optimizer.lossScaleRange(),
      seed: zeroed(4),
      picture: zeroed(picture.pixels.byteLength),
      batch: zeroed(16 + BATCH * 2 * LAYERS * WIDTH * 4),
      drawing: zeroed(picture.pixels.byteLength),
    };
    device.queue.writeBuffer(bindings.picture.buffer, 0, picture.pixels);

    // All layers lie in one buffer of weights and one of gradients.
    let offset = 0;
    for (const { name, shape } of TENSORS) {
      const spread = 2 / Math.sqrt(WIDTH);
      const values = new Float32Array(shape[0] * shape[1]).map(
        () => spread * (Math.random() - 0.5),
      );
      const size = values.byteLength;
      optimizer.bindWeights(name, { buffer: bindings.weights.buffer, offset, size });
      optimizer.bindGrads(name, { buffer: bindings.grads.buffer, offset, size });
      await optimizer.writeWeights(name, values);
      offset += size;
    }
    return new Network(optimizer, picture, bindings, await compile(device, picture, bindings));
  }

  /** A network that goes on from `checkpoint`, with its rule. */
  static async resume(
    device: GPUDevice,
    picture: Picture,
    checkpoint: Checkpoint,
  ): Promise<Network> {
    const { groups, tensors } = checkpoint.description();
    const outline = (of: { name: string; shape: readonly number[] }[]): string =>
      JSON.stringify(of.map(({ name, shape }) => [name, shape]));
    if (outline(tensors) !== outline(TENSORS)) throw new Error("it was saved from another model");
    // The shader here reads and writes f32, whatever was saved.
    const network = await Network.create(device, picture, {
      ...(groups[0] as Group),
      precision: {},
    });
    try {
      await network.optimizer.load(checkpoint, { weights: "all" });
    } catch (error) {
      network.destroy();
      throw error;
    }
    // The shader picks each batch's pixels by its own count of steps.
    const { applied_steps, skipped_steps } = checkpoint.progress();
    const count = Uint32Array.of(applied_steps + skipped_steps);
    device.queue.writeBuffer(network.bindings.batch.buffer, 0, count);
    return network;
  }

  /** Trains for `steps` steps, all in one submit, and returns what the network then draws. */
  async train(steps: number): Promise<{ drawing: Picture; step: number }> {
    const { optimizer, picture } = this;
    const [backpropagate, weightGradients, draw] = this.launches;
    const encoder = optimizer.device.createCommandEncoder();
    for (let step = 0; step < steps; step++) {
      recordPass(encoder, backpropagate, weightGradients);
      optimizer.record(encoder);
    }
    recordPass(encoder, draw);
    const size = picture.pixels.byteLength;
    const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
    const staging = optimizer.device.createBuffer({ size, usage });
    encoder.copyBufferToBuffer(this.bindings.drawing.buffer, 0, staging, 0, size);
    const pending = optimizer.recordReport(encoder);
    optimizer.device.queue.submit([encoder.finish()]);

    const [report] = await Promise.all([pending.read(), staging.mapAsync(GPUMapMode.READ)]);
    const pixels = new Float32Array(staging.getMappedRange().slice(0));
    staging.destroy();
    return { drawing: { ...picture, pixels }, step: report.applied_steps };
  }

  destroy(): void {
    this.optimizer.destroy();
    for (const { buffer } of Object.values(this.bindings)) buffer.destroy();
  }
}
