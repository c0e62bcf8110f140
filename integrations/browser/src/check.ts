// Checks the types of arguments. WebAssembly would convert them silently: a rate of "0.1" to a
// number, a group of 0.5 to 0, and NaN in JSON to null.

import type { Values } from "./types.js";

const MAX_U32 = 2 ** 32 - 1;

/** The name of a value's class, which also holds for one from another frame. */
function classOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice("[object ".length, -1);
}

export function wrongType(name: string, expected: string, value: unknown): TypeError {
  const isShort = value === null || ["number", "boolean", "undefined"].includes(typeof value);
  const got = isShort ? String(value) : `a value of type ${classOf(value)}`;
  return new TypeError(`\`${name}\` must be ${expected}, but is ${got}`);
}

export function string(name: string, value: unknown): string {
  if (typeof value !== "string") throw wrongType(name, "a string", value);
  return value;
}

export function boolean(name: string, value: unknown): boolean {
  if (typeof value !== "boolean") throw wrongType(name, "true or false", value);
  return value;
}

export function number(name: string, value: unknown): number {
  if (typeof value !== "number") throw wrongType(name, "a number", value);
  return value;
}

export function whole(name: string, value: unknown, max = MAX_U32): number {
  if (typeof value !== "number" || !Number.isInteger(value) || value < 0 || value > max) {
    throw wrongType(name, `a whole number from 0 to ${max}`, value);
  }
  return value;
}

export function array<T>(name: string, value: readonly T[]): T[] {
  if (!Array.isArray(value)) throw wrongType(name, "an array", value);
  // This fills holes with `undefined`, which the check of the elements then finds.
  return Array.from(value);
}

export function names(value: string | readonly string[]): string[] {
  if (typeof value === "string") return [value];
  return array("names", value).map((name, index) => string(`names[${index}]`, name));
}

/** With `keys`, it may have no others. */
export function object<T extends object>(name: string, value: T, keys?: (keyof T & string)[]): T {
  if (classOf(value) !== "Object") throw wrongType(name, "an object", value);
  const unknown = keys && Object.keys(value).find((key) => !(keys as string[]).includes(key));
  if (keys && unknown !== undefined) {
    const known = keys.map((key) => `\`${key}\``).join(", ");
    throw new TypeError(`${name}: unknown field \`${unknown}\`, expected one of ${known}`);
  }
  return value;
}

/** An object of options as JSON. A key whose value is `undefined` is left out. */
export function json(name: string, options: object): string {
  return JSON.stringify(object(name, options), (key, value: unknown) => {
    if (ArrayBuffer.isView(value)) return Array.from(value as Uint8Array);
    const isPlain = ["Object", "Array", "String", "Boolean", "Null", "Undefined"].includes(
      classOf(value),
    );
    if (isPlain || Number.isFinite(value)) return value;
    throw wrongType(`${name}: ${key}`, "a finite number or other plain data", value);
  });
}

/** `current`, which is JSON, with the keys that `changes` has, also within a dynamic loss scale. */
export function merged(name: string, current: string, changes: object): object {
  const [old, given] = [JSON.parse(current), JSON.parse(json(name, changes))];
  if (classOf(old.loss_scale) === "Object" && classOf(given.loss_scale) === "Object") {
    given.loss_scale = { ...old.loss_scale, ...given.loss_scale };
  }
  return { ...old, ...given };
}

/**
 * Copying a detached array throws. Inside the WebAssembly, that would leave the optimizer locked
 * for good.
 */
function attached<T extends Float32Array | Uint32Array>(name: string, values: T): T {
  try {
    values.at(0);
  } catch {
    const causes = "its buffer has been transferred, unmapped or resized";
    throw new TypeError(`\`${name}\` has lost its memory: ${causes}`);
  }
  return values;
}

export function floats(name: string, values: Values): Float32Array {
  const kind = classOf(values);
  if (kind === "Float32Array") return attached(name, values as Float32Array);
  // An array of integers may hold the bits of 16-bit floats, so it is not taken for numbers.
  if (kind === "Float64Array" || kind === "Float16Array") return Float32Array.from(values);
  if (kind !== "Array") throw wrongType(name, "a Float32Array or an array of numbers", values);
  return Float32Array.from(values, (value) => number(`each of ${name}`, value));
}

export function words(name: string, values: Uint32Array | readonly number[]): Uint32Array {
  const kind = classOf(values);
  if (kind === "Uint32Array") return attached(name, values as Uint32Array);
  if (kind !== "Array") throw wrongType(name, "a Uint32Array or an array of numbers", values);
  return Uint32Array.from(values, (value) => whole(`each of ${name}`, value));
}

function isBytes(value: unknown): value is ArrayBuffer | ArrayBufferView {
  return ArrayBuffer.isView(value) || classOf(value) === "ArrayBuffer";
}

/** A file's bytes, without a copy unless they come from a `Blob`. */
export async function bytes(name: string, value: unknown): Promise<Uint8Array> {
  const data = value instanceof Blob ? await value.arrayBuffer() : value;
  if (!isBytes(data)) throw wrongType(name, "a Uint8Array, an ArrayBuffer or a Blob", value);
  if (data.byteLength > MAX_U32) {
    throw new RangeError(`\`${name}\` has ${data.byteLength} bytes, past the limit of ${MAX_U32}`);
  }
  if (!ArrayBuffer.isView(data)) return new Uint8Array(data);
  return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
}
