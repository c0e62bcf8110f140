// The core's errors advise Rust calls. This gives them JavaScript's names.

const PHRASES: [RegExp, string | ((...match: string[]) => string)][] = [
  [/`None`/g, "`null`"],
  [/`Storage`/g, "`storage`"],
  [/`Storage::Borrowed`/g, '`storage: "borrowed"`'],
  [/`Weights::(\w+)`/g, (_, choice = "") => `\`weights: "${choice.toLowerCase()}"\``],
  [/`WeightsFile::\w+`/g, "the option `rename` of `WeightsFile.from`"],
  [/`load` and `load_from` read/g, "`load` reads"],
  [/`Checkpoint::read_weights`/g, "the checkpoint's `readWeights`"],
  // `restart_schedule` is also an option of a load, and options keep their names.
  [/(?<=call )`restart_schedule`|`(bind|swap|load|replace)_\w+`/g, camelCase],
  [/expected f(32|64)\b/g, "expected a number"],
  [/expected u(32|size)\b/g, "expected a whole number from 0 to 4294967295"],
  [/expected struct \w+/g, "expected an object"],
];

function camelCase(name: string): string {
  return name.replace(/_(\w)/g, (_, letter: string) => letter.toUpperCase());
}

/** Tensors' names are in double quotes, and stay as they are. */
const QUOTED = /("(?:\\.|[^"\\])*")/;

function reword(text: string): string {
  return PHRASES.reduce(
    (text, [phrase, to]) => text.replace(phrase, typeof to === "string" ? () => to : to),
    text,
  );
}

export function reworded(error: unknown): unknown {
  // Any other class of error comes from this package's own checks, or from the platform.
  if (!(error instanceof Error) || error.constructor !== Error) return error;
  const parts = error.message.split(QUOTED);
  return new Error(parts.map((part, index) => (index % 2 ? part : reword(part))).join(""));
}

/** Runs a call into the core. */
export function inOurWords<T>(work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw reworded(error);
  }
}
