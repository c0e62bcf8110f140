// A TensorFlow.js optimizer that takes its steps with fusestep. Copy it into your own project.

import type { WebGPUBackend } from "@tensorflow/tfjs-backend-webgpu";
import * as tf from "@tensorflow/tfjs-core";
import { type Group, Optimizer, type StepOptions } from "fusestep";

type Gradients = Parameters<tf.Optimizer["applyGradients"]>[0];

/** Points `variable` at `buffer`, without a copy. */
function wrap(variable: tf.Variable, buffer: GPUBuffer): void {
  tf.tidy(() => variable.assign(tf.tensor({ buffer, zeroCopy: true }, variable.shape, "float32")));
}

export class FusedOptimizer extends tf.Optimizer {
  private constructor(
    /** For rates, reports and checkpoints. */
    readonly fused: Optimizer,
    private readonly backend: WebGPUBackend,
    private readonly weights: Map<tf.Variable, GPUBuffer>,
  ) {
    super();
  }

  /** Moves `variables` into buffers that both libraries use, so that steps update them in place. */
  static async create(
    variables: readonly tf.Variable[],
    group: Group,
    options: StepOptions = {},
  ): Promise<FusedOptimizer> {
    if (tf.getBackend() !== "webgpu")
      throw new Error("TensorFlow.js must use its backend `webgpu`");
    const backend = tf.backend() as WebGPUBackend;
    const tensors = variables.map(({ name, shape }) => ({
      name,
      shape,
      storage: "borrowed" as const,
    }));
    const fused = await Optimizer.create(backend.device, { groups: [group], tensors, options });
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    const weights = new Map<tf.Variable, GPUBuffer>();
    for (const variable of variables) {
      const buffer = backend.device.createBuffer({ size: 4 * variable.size, usage });
      fused.bindWeights(variable.name, buffer);
      await fused.writeWeights(variable.name, await variable.data<"float32">());
      wrap(variable, buffer);
      weights.set(variable, buffer);
    }
    return new FusedOptimizer(fused, backend, weights);
  }

  override applyGradients(gradients: Gradients): void {
    const byName = new Map(
      Array.isArray(gradients)
        ? gradients.map(({ name, tensor }) => [name, tensor])
        : Object.entries(gradients),
    );
    tf.tidy(() => {
      const encoder = this.backend.device.createCommandEncoder();
      for (const [variable, weights] of this.weights) {
        if (this.bufferOf(variable) !== weights) this.adopt(variable, weights, encoder);
        const gradient = byName.get(variable.name);
        const range = gradient && { buffer: this.copyOf(gradient), size: weights.size };
        this.fused.bindGrads(variable.name, range ?? null);
      }
      this.fused.record(encoder);
      this.backend.device.queue.submit([encoder.finish()]);
    });
    // TensorFlow.js keeps the values that it has read, and those are now out of date.
    for (const [variable, weights] of this.weights) wrap(variable, weights);
    this.incrementIterations();
  }

  /** The variables keep their buffers, which are freed once nothing uses them. */
  override dispose(): void {
    this.fused.destroy();
  }

  getConfig(): tf.serialization.ConfigDict {
    throw new Error("save this optimizer with `fused.save()`");
  }

  private bufferOf(tensor: tf.Tensor): unknown {
    return this.backend.tensorMap.get(tensor.dataId).resource;
  }

  /** Takes over values that were assigned between steps, as by `model.setWeights`. */
  private adopt(variable: tf.Variable, weights: GPUBuffer, encoder: GPUCommandEncoder): void {
    encoder.copyBufferToBuffer(this.copyOf(variable), 0, weights, 0, weights.size);
  }

  /**
   * A copy that lasts until the end of the surrounding `tidy`. Making it also submits the work that
   * TensorFlow.js has queued, which must come before the step.
   */
  private copyOf(tensor: tf.Tensor): GPUBuffer {
    // Small results are computed on the CPU.
    this.backend.uploadToGPU(tensor.dataId);
    return tensor.dataToGPU().buffer as GPUBuffer;
  }
}
