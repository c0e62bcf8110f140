// The buffers and encoders that the caller lends.

import * as check from "./check.js";
import type { Core, LentBuffer } from "./generated/glue.js";
import type { StandIn } from "./stand-in.js";
import type { BufferRange, Range } from "./types.js";

// WebGPU's flags, which are not globals in Node.
const COPY_DST = 0x8;
const STORAGE = 0x80;
const COMPUTE_STAGE = 0x4;

const ROLES = ["weights", "grads", "mask"] as const;
type Role = (typeof ROLES)[number];

/** wgpu compares buffers by its own handles. To find overlaps, each buffer must have only one. */
interface Loan {
  buffer: GPUBuffer;
  handle: LentBuffer;
  uses: number;
}

export class Loans {
  readonly #device: GPUDevice;
  readonly #standIn: StandIn;
  readonly #bufferClass: typeof GPUBuffer;
  readonly #encoderClass: typeof GPUCommandEncoder;
  readonly #byBuffer = new Map<GPUBuffer, Loan>();
  readonly #byTensor: Record<Role, Map<string, Loan>> = {
    weights: new Map(),
    grads: new Map(),
    mask: new Map(),
  };

  constructor(device: GPUDevice, standIn: StandIn) {
    this.#device = device;
    this.#standIn = standIn;
    // Node has no globals for these classes either.
    const sample = device.createBuffer({ size: 0, usage: STORAGE });
    this.#bufferClass = sample.constructor as typeof GPUBuffer;
    this.#encoderClass = device.createCommandEncoder().constructor as typeof GPUCommandEncoder;
    sample.destroy();
  }

  checkEncoder(encoder: unknown): GPUCommandEncoder {
    if (encoder instanceof this.#encoderClass) return encoder;
    throw check.wrongType("encoder", "a GPUCommandEncoder", encoder);
  }

  /** The range with its offset and its size filled in. */
  checkRange(name: string, range: Range): BufferRange {
    const given = range instanceof this.#bufferClass ? { buffer: range } : range;
    if (!(given?.buffer instanceof this.#bufferClass)) {
      throw check.wrongType(name, "a GPUBuffer, or an object with one as its `buffer`", range);
    }
    const { buffer, offset = 0, size } = check.object(name, given, ["buffer", "offset", "size"]);
    if (this.#standIn.owns(buffer)) {
      throw new Error(`the buffer given as \`${name}\` belongs to this optimizer`);
    }
    check.whole(`${name}.offset`, offset, buffer.size);
    const bytes = size === undefined ? buffer.size - offset : size;
    return { buffer, offset, size: check.whole(`${name}.size`, bytes, Number.MAX_SAFE_INTEGER) };
  }

  /** A handle for one call, to be freed after it. */
  borrow(core: Core, buffer: GPUBuffer): LentBuffer {
    return this.#standIn.lend(buffer, () => core.borrow_buffer(buffer.size, buffer.usage));
  }

  bind(core: Core, role: Role, tensor: string, range: Range): void {
    const { buffer, offset, size } = this.checkRange("range", range);
    const loan = this.#byBuffer.get(buffer) ?? {
      buffer,
      handle: this.borrow(core, buffer),
      uses: 0,
    };
    this.#byBuffer.set(buffer, loan);
    loan.uses += 1;
    try {
      core[`bind_${role}`](tensor, loan.handle, offset, size);
    } catch (error) {
      this.#giveBack(loan);
      throw error;
    }
    this.forget(role, tensor);
    this.#byTensor[role].set(tensor, loan);
  }

  /** For a range that the core has let go of. */
  forget(role: Role, tensor: string): void {
    const loan = this.#byTensor[role].get(tensor);
    this.#byTensor[role].delete(tensor);
    if (loan) this.#giveBack(loan);
  }

  /** For tensors whose ranges the core has all let go of. By default, for every tensor. */
  forgetAll(tensors?: string[]): void {
    for (const role of ROLES) {
      for (const tensor of tensors ?? this.#byTensor[role].keys()) this.forget(role, tensor);
    }
  }

  rename(newNames: Map<string, string>): void {
    for (const role of ROLES) {
      const loans = Array.from(this.#byTensor[role]);
      this.#byTensor[role] = new Map(
        loans.map(([name, loan]) => [newNames.get(name) ?? name, loan]),
      );
    }
  }

  #giveBack(loan: Loan): void {
    loan.uses -= 1;
    if (loan.uses > 0) return;
    this.#byBuffer.delete(loan.buffer);
    loan.handle.free();
  }

  /** A new buffer that holds `words`. */
  upload(words: Uint32Array): GPUBuffer {
    const buffer = this.#device.createBuffer({ size: words.byteLength, usage: STORAGE | COPY_DST });
    this.#device.queue.writeBuffer(buffer, 0, words);
    return buffer;
  }

  /**
   * Throws if a buffer of weights is destroyed, mapped or from another device. Only a submit shows
   * that, so a call that could not be taken back first submits a pass that just binds them.
   */
  async checkWeights(): Promise<void> {
    const device = this.#device;
    const buffers = new Set(Array.from(this.#byTensor.weights.values(), (loan) => loan.buffer));
    if (buffers.size === 0) return;
    device.pushErrorScope("validation");
    const layout = device.createBindGroupLayout({
      entries: [{ binding: 0, visibility: COMPUTE_STAGE, buffer: { type: "read-only-storage" } }],
    });
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (const buffer of buffers) {
      const entries = [{ binding: 0, resource: { buffer, size: 4 } }];
      if (buffer.size >= 4) pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
    }
    pass.end();
    device.queue.submit([encoder.finish()]);
    const error = await device.popErrorScope();
    if (error)
      throw new Error(`a buffer of borrowed weights cannot be used: ${error.message.trim()}`);
  }
}
