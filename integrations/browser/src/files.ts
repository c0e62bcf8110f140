// Checkpoints and weights files that have been opened.

import * as check from "./check.js";
import { readDescription } from "./descriptions.js";
import { OpenCheckpoint, OpenWeights } from "./generated/glue.js";
import { inOurWords } from "./messages.js";
import type {
  Bytes,
  FullDescription,
  Progress,
  StoredTensor,
  WeightsFileOptions,
} from "./types.js";
import { init } from "./wasm.js";

/** A checkpoint whose structure and checksum have been checked. It keeps using your bytes. */
export class Checkpoint {
  readonly #open: OpenCheckpoint;

  private constructor(open: unknown) {
    if (!(open instanceof OpenCheckpoint)) throw new TypeError("use `await Checkpoint.from(…)`");
    this.#open = open;
  }

  /** Checks what `Optimizer.save` has given, or what fusestep has saved in Rust. */
  static async from(file: Bytes): Promise<Checkpoint> {
    const [bytes] = await Promise.all([check.bytes("checkpoint", file), init()]);
    return new Checkpoint(inOurWords(() => new OpenCheckpoint(bytes)));
  }

  /** @internal */
  static async open(file: Checkpoint | Bytes): Promise<OpenCheckpoint> {
    return (file instanceof Checkpoint ? file : await Checkpoint.from(file)).#open;
  }

  /** The saved groups, tensors and options, for `Optimizer.create`. Every tensor is owned. */
  description(): FullDescription {
    return readDescription(this.#open.description());
  }

  /** How far the run had come. */
  progress(): Progress {
    return JSON.parse(this.#open.progress());
  }

  /** A tensor's saved weights, from the master copy where there is one. */
  readWeights(name: string): Float32Array {
    return inOurWords(() => this.#open.read_weights(check.string("name", name)));
  }
}

/** An ordinary `model.safetensors`, or the shards of one. It keeps using your bytes. */
export class WeightsFile {
  readonly #open: OpenWeights;

  private constructor(open: unknown) {
    if (!(open instanceof OpenWeights)) throw new TypeError("use `await WeightsFile.from(…)`");
    this.#open = open;
  }

  /** Reads the header of a file, or those of a model's shards. */
  static async from(
    file: Bytes | readonly Bytes[],
    options: WeightsFileOptions = {},
  ): Promise<WeightsFile> {
    const { rename } = check.object("options", options, ["rename"]);
    const parts: unknown[] = Array.isArray(file) ? Array.from(file) : [file];
    const shards = await Promise.all(parts.map((part) => check.bytes("file", part)));
    await init();
    const opened = new WeightsFile(inOurWords(() => new OpenWeights(shards)));
    if (rename !== undefined) {
      const names = opened.tensors().map(({ name }) => rename(name));
      for (const name of names) if (name !== null) check.string("the result of rename", name);
      inOurWords(() => opened.#open.rename(names));
    }
    return opened;
  }

  /** @internal */
  static async open(file: WeightsFile | Bytes): Promise<OpenWeights> {
    return (file instanceof WeightsFile ? file : await WeightsFile.from(file)).#open;
  }

  /** The tensors, in the order in which they are stored. */
  tensors(): StoredTensor[] {
    const tensors: [string, number[], string][] = JSON.parse(this.#open.tensors());
    return tensors.map(([name, shape, dtype]) => ({ name, shape, dtype }));
  }

  /** A tensor's values, from any float type. */
  read(name: string): Float32Array {
    return inOurWords(() => this.#open.read(check.string("name", name)));
  }
}

/** Joins the pieces in which the core has written a file. */
export function joined(pieces: Uint8Array[]): Uint8Array<ArrayBuffer> {
  const file = new Uint8Array(pieces.reduce((size, piece) => size + piece.length, 0));
  let offset = 0;
  for (const piece of pieces) {
    file.set(piece, offset);
    offset += piece.length;
  }
  return file;
}
