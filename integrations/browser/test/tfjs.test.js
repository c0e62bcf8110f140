// The TensorFlow.js example.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import * as tf from "@tensorflow/tfjs-core";
import { startTensorFlow } from "../examples/node-device.ts";
import { FusedOptimizer } from "../examples/tfjs-optimizer.ts";
import { trainBoth } from "../examples/tfjs-training.ts";
import { assertClose } from "./support/numbers.js";

const device = await startTensorFlow();
after(() => device.destroy());

test("a model follows TensorFlow.js's own Adam", async () => {
  const { theirs, ours } = await trainBoth(40);
  assert.ok(ours.losses.at(-1) < ours.losses[0] / 4);
  assertClose(ours.losses, theirs.losses, 1e-4);
  for (const [at, weights] of theirs.weights.entries())
    assertClose(ours.weights[at], weights, 1e-4);
});

test("variables can be read and assigned between steps, and no tensor leaks", async () => {
  const [used, unused] = [tf.variable(tf.tensor([1, 2])), tf.variable(tf.tensor([5]))];
  const optimizer = await FusedOptimizer.create([used, unused], { rule: "sgd", lr: 1 });
  const step = () => optimizer.minimize(() => tf.sum(used));
  step();
  assertClose(await used.data(), [0, 1], 0);
  const { numTensors } = tf.memory();
  step();
  assertClose(await used.data(), [-1, 0], 0);
  tf.tidy(() => used.assign(tf.tensor([10, 20])));
  step();
  assertClose([...(await used.data()), ...(await unused.data())], [9, 19, 5], 0);
  assert.equal(tf.memory().numTensors, numTensors);
  optimizer.dispose();
});
