// What wgpu takes for a device. It passes one optimizer's calls on to the caller's device, keeps
// count of the buffers that they make, and listens for the errors that they cause.

import { GPUInternalError, GPUOutOfMemoryError, GPUValidationError } from "./scope.js";

const ERRORS = {
  validation: GPUValidationError,
  internal: GPUInternalError,
  "out-of-memory": GPUOutOfMemoryError,
};

/** From the outermost scope to the innermost. A failed allocation causes the others, so it wins. */
export const ALL_FILTERS: readonly GPUErrorFilter[] = ["validation", "internal", "out-of-memory"];

/** An error of the device's. */
export interface Fault {
  filter: GPUErrorFilter;
  message: string;
}

/** The error scopes around a synchronous call. They open only once it asks for something. */
interface Call {
  filters: readonly GPUErrorFilter[];
  isOpen: boolean;
}

export class StandIn {
  readonly #device: GPUDevice;
  readonly #buffers = new Set<WeakRef<GPUBuffer>>();
  readonly #collected = new FinalizationRegistry<WeakRef<GPUBuffer>>((reference) =>
    this.#buffers.delete(reference),
  );
  readonly #own = new WeakSet<GPUBuffer>();
  /** The error scopes that wgpu has open. */
  readonly #wgpuScopes: GPUErrorFilter[] = [];
  #call: Call | undefined;
  #verdicts: Promise<Fault | undefined>[] = [];
  #onLoan: unknown;

  constructor(device: GPUDevice) {
    this.#device = device;
  }

  /** Runs `work`, and answers the first buffer or encoder that it asks for with `object`. */
  lend<T>(object: GPUBuffer | GPUCommandEncoder, work: () => T): T {
    this.#onLoan = object;
    try {
      return work();
    } finally {
      this.#onLoan = undefined;
    }
  }

  /** Runs a synchronous call, and listens for those kinds of errors in all that it does. */
  listen<T>(filters: readonly GPUErrorFilter[], work: () => T): T {
    const call = { filters, isOpen: false };
    this.#call = call;
    try {
      return work();
    } finally {
      this.#call = undefined;
      if (call.isOpen) {
        this.#verdicts.push(...[...filters].reverse().map((filter) => this.#pop(filter)));
      }
    }
  }

  /** The device's verdicts on the work since the last time that this was called. */
  takeVerdicts(): Promise<Fault | undefined>[] {
    return this.#verdicts.splice(0);
  }

  owns(buffer: GPUBuffer): boolean {
    return this.#own.has(buffer);
  }

  destroyBuffers(): void {
    for (const reference of this.#buffers) reference.deref()?.destroy();
    this.#buffers.clear();
  }

  async #pop(filter: GPUErrorFilter): Promise<Fault | undefined> {
    // Some browsers reject this on a lost device, which has its own promise.
    const error = await this.#device.popErrorScope().catch(() => null);
    return error ? { filter, message: error.message.trim() } : undefined;
  }

  #forward<T>(work: () => T): T {
    if (this.#wgpuScopes.length > 0) return work();
    // A scope cannot stay open across an `await`, where it would catch the caller's errors. So in
    // an asynchronous call, each request has scopes of its own.
    if (!this.#call) return this.listen(ALL_FILTERS, () => this.#forward(work));
    if (!this.#call.isOpen) {
      this.#call.isOpen = true;
      for (const filter of this.#call.filters) this.#device.pushErrorScope(filter);
    }
    return work();
  }

  #takeLoan(): unknown {
    const object = this.#onLoan;
    this.#onLoan = undefined;
    return object;
  }

  #allocate(descriptor: GPUBufferDescriptor): GPUBuffer {
    let buffer: GPUBuffer;
    try {
      buffer = this.#device.createBuffer(descriptor);
    } catch {
      // The host had no memory for the mapping. wgpu would panic on that here, whereas it returns
      // an error once it finds the buffer unmapped.
      buffer = this.#device.createBuffer({ ...descriptor, mappedAtCreation: false });
    }
    // Buffers that wgpu drops, such as each new rate's, are left to the garbage collector.
    const reference = new WeakRef(buffer);
    this.#buffers.add(reference);
    this.#collected.register(buffer, reference);
    this.#own.add(buffer);
    return buffer;
  }

  // The rest is what wgpu calls.

  get limits(): GPUSupportedLimits {
    return this.#device.limits;
  }

  get adapterInfo(): object {
    // Older browsers lack this. Dawn does not count Mesa's software driver as a fallback.
    const info: Partial<GPUAdapterInfo> = this.#device.adapterInfo ?? {};
    const description = info.description ?? "";
    const isSoftware = /llvmpipe|swiftshader|software/i.test(`${info.architecture} ${info.device}`);
    return { description, isFallbackAdapter: info.isFallbackAdapter || isSoftware };
  }

  readonly queue = {
    submit: (commands: GPUCommandBuffer[]): void =>
      this.#forward(() => this.#device.queue.submit(commands)),
    writeBuffer: (...write: Parameters<GPUQueue["writeBuffer"]>): void =>
      this.#forward(() => this.#device.queue.writeBuffer(...write)),
  };

  createBuffer(descriptor: GPUBufferDescriptor): unknown {
    return this.#takeLoan() ?? this.#forward(() => this.#allocate(descriptor));
  }

  createCommandEncoder(): unknown {
    return this.#takeLoan() ?? this.#forward(() => this.#device.createCommandEncoder());
  }

  createShaderModule(descriptor: GPUShaderModuleDescriptor): GPUShaderModule {
    return this.#forward(() => this.#device.createShaderModule(descriptor));
  }

  createBindGroupLayout(descriptor: GPUBindGroupLayoutDescriptor): GPUBindGroupLayout {
    return this.#forward(() => this.#device.createBindGroupLayout(descriptor));
  }

  createPipelineLayout(descriptor: GPUPipelineLayoutDescriptor): GPUPipelineLayout {
    return this.#forward(() => this.#device.createPipelineLayout(descriptor));
  }

  createComputePipeline(descriptor: GPUComputePipelineDescriptor): GPUComputePipeline {
    return this.#forward(() => this.#device.createComputePipeline(descriptor));
  }

  createBindGroup(descriptor: GPUBindGroupDescriptor): GPUBindGroup {
    return this.#forward(() => this.#device.createBindGroup(descriptor));
  }

  pushErrorScope(filter: GPUErrorFilter): void {
    this.#wgpuScopes.push(filter);
    this.#device.pushErrorScope(filter);
  }

  async popErrorScope(): Promise<object | null> {
    const fault = await this.#pop(this.#wgpuScopes.pop() ?? "validation");
    return fault ? new ERRORS[fault.filter](fault.message) : null;
  }
}
