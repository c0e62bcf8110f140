// Steps, on the optimizer's buffers and on the caller's.

import assert from "node:assert/strict";
import { test } from "node:test";
import { FRESH_ROW, rules } from "fusestep";
import { device, download, make, submit, upload } from "./support/device.js";
import { assertClose, randomValues } from "./support/numbers.js";

/** With this rule, a step takes each gradient off its weight. */
const SUBTRACT = { rule: "sgd", lr: 1 };

test("AdamW follows its equations, in weights and state", async (context) => {
  const optimizer = await make(context, { rule: "adamw", lr: 0.1 }, { w: [13, 79] });
  const weights = Array.from(randomValues(13 * 79, 1));
  const [mean, squares] = [weights.map(() => 0), weights.map(() => 0)];
  await optimizer.writeWeights("w", weights);
  for (let step = 1; step <= 5; step++) {
    const grads = randomValues(weights.length, 1 + step);
    await optimizer.writeGrads("w", grads);
    await optimizer.step();
    for (const [at, grad] of grads.entries()) {
      mean[at] = 0.9 * mean[at] + 0.1 * grad;
      squares[at] = 0.999 * squares[at] + 0.001 * grad ** 2;
      const root = Math.sqrt(squares[at] / (1 - 0.999 ** step)) + 1e-8;
      weights[at] = weights[at] * (1 - 0.1 * 0.01) - (0.1 * mean[at]) / (1 - 0.9 ** step) / root;
    }
  }
  const [got, state] = await Promise.all([optimizer.readWeights("w"), optimizer.readState("w")]);
  assertClose(got, weights);
  assert.equal(state.step, 5);
  assertClose(state.arrays.exp_avg, mean);
  assertClose(state.arrays.exp_avg_sq, squares, 1e-8);
});

test("every rule of the core takes its own defaults, and steps downhill", async (context) => {
  const all = await rules();
  assert.ok(all.length >= 8);
  for (const defaults of all) {
    const optimizer = await make(context, { rule: defaults.rule }, { w: [4, 8] });
    const { precision: _, ...described } = optimizer.description().groups[0];
    assert.deepEqual(described, defaults);
    optimizer.setRule(0, defaults);
    const grads = randomValues(32, 1);
    await optimizer.writeGrads("w", grads);
    await optimizer.step();
    const slope = (await optimizer.readWeights("w")).reduce((sum, w, at) => sum + w * grads[at], 0);
    assert.ok(slope < 0, `${defaults.rule} changed the loss by ${slope}`);
  }
});

test("recorded steps keep their own rates, and touch only the lent ranges", async (context) => {
  const optimizer = await make(context, SUBTRACT, { a: [2], b: [3] }, { storage: "borrowed" });
  const [weights, grads] = [upload([7, 0, 0, 7, 0, 0, 0, 7]), upload([1, 2, 3, 4, 5])];
  optimizer.bindWeights("a", { buffer: weights, offset: 4, size: 8 });
  optimizer.bindWeights("b", { buffer: weights, offset: 16, size: 12 });
  optimizer.bindGrads("a", { buffer: grads, size: 8 });
  optimizer.bindGrads("b", { buffer: grads, offset: 8 });
  optimizer.record(device.createCommandEncoder());
  const pending = submit((encoder) =>
    [1, 10].map((lr) => {
      optimizer.setLr(0, lr);
      optimizer.record(encoder);
      return optimizer.recordReport(encoder);
    }),
  );
  assert.deepEqual(await download({ buffer: weights }), [7, -11, -22, 7, -33, -44, -55, 7]);
  const reports = await Promise.all(pending.map((report) => report.read()));
  assert.deepEqual(
    reports.map((report) => [report.applied_steps, report.lr]),
    [
      [1, 1],
      [2, 10],
    ],
  );

  optimizer.bindGrads("b", null);
  await optimizer.step();
  optimizer.destroy();
  assert.deepEqual(await download({ buffer: weights }), [7, -21, -42, 7, -33, -44, -55, 7]);
});

test("a step unscales, clips, skips, zeroes and reports", async (context) => {
  const options = {
    max_grad_norm: 1,
    loss_scale: { init_scale: 8 },
    zero_grads: true,
    statistics: true,
  };
  const optimizer = await make(context, SUBTRACT, { w: [2] }, options);
  const [{ buffer, offset }] = optimizer.gradRanges("w");
  device.queue.writeBuffer(buffer, offset, Float32Array.of(24, 32));
  await optimizer.step();
  const { grad_norm, statistics } = await optimizer.report();
  assertClose([grad_norm, statistics.get("w").grad, statistics.get("w").update], [5, 5, 1]);
  assertClose(await optimizer.readGrads("w"), [0, 0], 0);

  await optimizer.writeGrads("w", [Number.NaN, 1]);
  await optimizer.step();
  const { skipped, non_finite, loss_scale } = await optimizer.report();
  assert.deepEqual([skipped, non_finite, loss_scale], [true, 1, 4]);
  assert.deepEqual(await download(optimizer.lossScaleRange()), [4]);
  assertClose(await download(optimizer.weightRanges("w")[0]), [-0.6, -0.8]);
});

test("a schedule runs, restarts and changes", async (context) => {
  const optimizer = await make(
    context,
    SUBTRACT,
    { w: [1] },
    { schedule: { warmup_steps: 4 }, seed: 3 },
  );
  const factors = [];
  async function step() {
    await optimizer.step();
    factors.push((await optimizer.report()).lr_factor);
  }
  await step();
  await step();
  await optimizer.restartSchedule();
  await step();
  await optimizer.setOptions({
    schedule: { segments: [{ linear: { steps: 10, from: 1, to: 0 } }] },
  });
  await step();
  await optimizer.setOptions({ lr_scale: 0.5 });
  await step();
  assertClose(factors, [0.25, 0.5, 0.25, 0.9, 0.4]);
  assert.equal(optimizer.description().options.seed, 3);
});

test("changing one option of a dynamic loss scale keeps the others", async (context) => {
  const loss_scale = { init_scale: 4, growth_factor: 2, backoff_factor: 0.25, growth_interval: 7 };
  const optimizer = await make(context, SUBTRACT, { w: [1] }, { loss_scale });
  await optimizer.setOptions({ loss_scale: { growth_factor: 3 } });
  assert.deepEqual(optimizer.description().options.loss_scale, { ...loss_scale, growth_factor: 3 });
});

test("16-bit weights in the caller's buffer take 8-bit state", async (context) => {
  const precision = { params: "bf16", grads: "bf16", state: "int8", rounding: "nearest" };
  const group = { rule: "adam", lr: 0.5, precision };
  const optimizer = await make(context, group, { w: [64] }, { storage: "borrowed" });
  const ones = () => upload(new Uint16Array(64).fill(0x3f80));
  optimizer.bindWeights("w", ones());
  optimizer.bindGrads("w", ones());
  await optimizer.step();
  assertClose(await optimizer.readWeights("w"), Array(64).fill(0.5), 0);
  // A code keeps four bits of mantissa.
  assertClose((await optimizer.readState("w")).arrays.exp_avg, Array(64).fill(0.1), 0.1 / 16);
});

test("masks, rates per column and resizing follow the rows", async (context) => {
  const optimizer = await make(context, { ...SUBTRACT, momentum: 0.5 }, { w: [3, 2] });
  await optimizer.writeGrads("w", [1, 1, 2, 2, 3, 3]);
  await optimizer.writeMask("w", [1, 0, 0]);
  await optimizer.step();
  optimizer.bindMask("w", upload(Uint32Array.of(0, 0, 1)));
  optimizer.setColumnRates("w", [1, 2]);
  await optimizer.step();
  assertClose(await optimizer.readWeights("w"), [-1, -1, 0, 0, -3, -6], 0);

  await optimizer.resizeRows("w", [2, FRESH_ROW, 0, 2]);
  await optimizer.resizeRows(["w"], upload(Uint32Array.of(3, 1, 2)));
  assertClose(await optimizer.readWeights("w"), [-3, -6, 0, 0, -1, -1], 0);
  assertClose((await optimizer.readState("w")).arrays.momentum_buffer, [3, 3, 0, 0, 1, 1], 0);
  await assert.rejects(optimizer.step(), /mask was for the rows before the resize.*`null`/);
  optimizer.bindMask("w", null);
  await optimizer.step();
});

test("tensors and groups come, go, freeze and change their rule", async (context) => {
  const optimizer = await make(context, SUBTRACT, { a: [1], b: [1] });
  const [spare, group] = [
    optimizer.addGroup(SUBTRACT),
    optimizer.addGroup({ rule: "sgd", lr: 10 }),
  ];
  optimizer.removeGroup(spare);
  await optimizer.addTensors([{ name: "c", shape: [1], group }]);
  await Promise.all(["a", "b", "c"].map((name) => optimizer.writeGrads(name, [1])));
  optimizer.setFrozen("a", true);
  optimizer.setLrScale("b", 0.5);
  await optimizer.step();
  const all = async (names) => (await optimizer.readWeights(names)).map(([weight]) => weight);
  assert.deepEqual(await all(["a", "b", "c"]), [0, -0.5, -10]);

  await optimizer.removeTensors("b");
  await optimizer.replaceGroup(group, { rule: "lion", lr: 2 });
  await optimizer.writeState("c", { step: 4, arrays: { exp_avg: [-100] } });
  optimizer.setFrozen("a", false);
  await optimizer.step();
  assert.deepEqual(await all(["a", "c"]), [-1, -8]);
  assert.deepEqual(
    optimizer.description().groups.map((group) => group?.rule),
    ["sgd", undefined, "lion"],
  );
});

test("the average is kept, swapped in and swapped back", async (context) => {
  const optimizer = await make(
    context,
    SUBTRACT,
    { w: [1] },
    { ema_decay: 0.5, storage: "borrowed" },
  );
  const buffer = upload([0]);
  optimizer.bindWeights("w", buffer);
  optimizer.bindGrads("w", upload([2]));
  await optimizer.step();
  await optimizer.writeAverage("w", [10]);
  await optimizer.step();
  assertClose(await optimizer.readAverage("w"), [3]);
  assertClose(await download(optimizer.averageRanges("w")[0]), [3]);
  await optimizer.swapInAverage();
  assertClose(await download({ buffer }), [3]);
  await assert.rejects(optimizer.step(), /call `swapBack` first/);
  await optimizer.swapBack();
  assert.deepEqual(await download({ buffer }), [-4]);
});

test("Schedule-Free's evaluation weights are swapped in and back", async (context) => {
  const group = { rule: "schedule_free_adamw", lr: 1, betas: [0.5, 0.9], weight_decay: 0 };
  const optimizer = await make(context, group, { w: [1] });
  await optimizer.writeGrads("w", [1]);
  await optimizer.step();
  await optimizer.step();
  // The base sequence goes to -1 and -2. Evaluation uses its mean, and training a point between.
  await optimizer.swapInEvaluationWeights();
  assertClose(await optimizer.readWeights("w"), [-1.5], 1e-5);
  await optimizer.swapBack();
  assertClose(await optimizer.readWeights("w"), [-1.75], 1e-5);
});

test("borrowed tensors trade names, and one is set aside", async (context) => {
  const optimizer = await make(context, SUBTRACT, { a: [1], b: [1] }, { storage: "borrowed" });
  const weights = { a: upload([10]), b: upload([20]) };
  for (const name of ["a", "b"]) {
    optimizer.bindWeights(name, weights[name]);
    optimizer.bindGrads(name, upload([1]));
  }
  optimizer.renameTensors({ a: "b", b: "c" });
  optimizer.setAside("c");
  await optimizer.step();
  assert.deepEqual(await optimizer.readWeights(["b", "c"]), [
    Float32Array.of(9),
    Float32Array.of(20),
  ]);

  // Overlaps are still found under the new names.
  optimizer.bindWeights("b", upload([0]));
  optimizer.bindGrads("c", weights.b);
  await assert.rejects(optimizer.step(), /overlap/);
});
