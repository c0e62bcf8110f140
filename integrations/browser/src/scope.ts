// The global scope, as wgpu sees it.
//
// wgpu cannot adopt a `GPUDevice`; it can only ask `navigator.gpu` for one. So the build has
// wasm-bindgen's glue import the names below in place of the real globals, which stay untouched.
// This also spares Node the globals that it lacks. It relies on how wgpu 31 uses them.

let offered: object | undefined;

/** Runs `open`, in which wgpu asks for an adapter, and gives it one whose device is `device`. */
export function offer<T>(device: object, open: () => T): T {
  offered = device;
  try {
    return open();
  } finally {
    offered = undefined;
  }
}

async function requestAdapter(): Promise<object> {
  const device = offered;
  return { requestDevice: async () => device };
}

export const scope = { Window: true, navigator: { gpu: { requestAdapter } } };

/** wgpu gives each new device to a canvas if it can make one. A stand-in would not be accepted. */
export const OffscreenCanvas = undefined;

// wgpu tells errors apart with `instanceof`.
export class GPUError {
  readonly message: string;

  constructor(message: string) {
    this.message = message;
  }
}
export class GPUValidationError extends GPUError {}
export class GPUInternalError extends GPUError {}
export class GPUOutOfMemoryError extends GPUError {}
