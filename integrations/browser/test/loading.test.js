// This file has a process of its own, in which nothing else has touched Node's lazy globals.

import assert from "node:assert/strict";
import { test } from "node:test";
import { init } from "fusestep";

test("loading the WebAssembly adds no global in Node", async () => {
  const before = Reflect.ownKeys(globalThis);
  await init();
  assert.deepEqual(Reflect.ownKeys(globalThis), before);
});
