import assert from "node:assert/strict";

/** Fails on NaN too. */
export function assertClose(got, expected, tolerance = 1e-6) {
  assert.equal(got.length, expected.length);
  for (const [at, value] of expected.entries()) {
    assert.ok(Math.abs(got[at] - value) <= tolerance, `[${at}] is ${got[at]}, and not ${value}`);
  }
}

/** A source of numbers from 0 up to 1, which is the same for the same seed. */
export function seeded(seed) {
  let state = seed;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
}

export function randomValues(length, seed) {
  const random = seeded(seed);
  return new Float32Array(length).map(() => 2 * random() - 1);
}
