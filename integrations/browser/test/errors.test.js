// Bad input names its cause, changes nothing, and never ends in a trap.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Checkpoint, Optimizer, WeightsFile } from "fusestep";
import { COPY_DST, device, make, newDevice, STORAGE, submit, upload } from "./support/device.js";
import { assertClose, seeded } from "./support/numbers.js";

const ADAM = { rule: "adam" };

function assertOrdinary(error) {
  assert.ok(error instanceof Error && !(error instanceof WebAssembly.RuntimeError), String(error));
  // These would come from a panic, from wasm-bindgen, or from an argument that nothing checked.
  assert.doesNotMatch(error.message, /has a bug|rust|Cannot read|not a function|not iterable/i);
}

async function assertRefused(call, message) {
  await assert.rejects(
    async () => call(),
    (error) => {
      assertOrdinary(error);
      assert.match(error.message, message);
      return true;
    },
    String(call),
  );
}

/** An optimizer that has taken a step, with an owned tensor "w" and a borrowed one "lent". */
async function started(context) {
  const optimizer = await make(context, ADAM, { w: [2, 2] });
  await optimizer.addTensors([{ name: "lent", shape: [4], storage: "borrowed" }]);
  const [weights, grads] = [upload([1, 2, 3, 4]), upload([1, 1, 1, 1])];
  optimizer.bindWeights("lent", weights);
  optimizer.bindGrads("lent", grads);
  await optimizer.writeGrads("w", [1, 2, 3, 4]);
  await optimizer.step();
  return { optimizer, weights, grads };
}

const snapshot = (optimizer) => optimizer.save({ weights: "all" });

test("a bad description is refused", async () => {
  const tensor = (fields) => ({ groups: [ADAM], tensors: [{ name: "w", shape: [1], ...fields }] });
  const cases = [
    [undefined, /`description` must be an object/],
    [{}, /`groups` must be an array/],
    [{ groups: [] }, /needs a first group/],
    [{ groups: [ADAM], tensor: [] }, /unknown field `tensor`/],
    [{ groups: [{ rule: "adan" }] }, /unknown variant `adan`.*`adam`/],
    [{ groups: [{ lr: 1 }] }, /missing field `rule`/],
    [{ groups: [{ ...ADAM, weightDecay: 1 }] }, /unknown field `weightDecay`.*`weight_decay`/],
    [{ groups: [{ ...ADAM, lr: "0.1" }] }, /lr.*expected a number/],
    [{ groups: [{ ...ADAM, lr: Number.NaN }] }, /lr.*NaN/],
    [{ groups: [{ ...ADAM, betas: [0.9, 1] }] }, /betas/],
    [{ groups: [{ ...ADAM, precision: { state: "int4" } }] }, /`int4`.*`int8`/],
    [{ groups: [ADAM], options: { max_norm: 1 } }, /unknown field `max_norm`/],
    [{ groups: [ADAM], options: { schedule: { warmup: 1 } } }, /unknown field `warmup`/],
    [tensor({ shape: [-1] }), /`shape`.*whole number/],
    [tensor({ shape: [1.5] }), /`shape`.*whole number/],
    [tensor({ shape: [65536, 65536] }), /limit/],
    [tensor({ shape: [0, 65536, 65536, 65536, 65536] }), /limit/],
    [tensor({ group: 3 }), /group/],
    [tensor({ storage: "lent" }), /`lent`.*`borrowed`/],
  ];
  for (const [description, message] of cases) {
    await assertRefused(() => Optimizer.create(device, description), message);
  }
  await assertRefused(() => Optimizer.create(undefined, tensor({})), /must be a GPUDevice/);
  await assertRefused(() => new Optimizer(device), /Optimizer.create/);
});

test("a bad call is refused, and the run goes on as if it had not been made", async (context) => {
  const [{ optimizer, weights }, twin] = [await started(context), await started(context)];
  const cases = [
    [() => optimizer.writeGrads("v", [1]), /no tensor "v"/],
    [() => optimizer.writeGrads("w", [1]), /"w".*4.*1/],
    [() => optimizer.writeWeights("w", [1, 2, 3, Infinity]), /weights\[3\] is inf/],
    [() => optimizer.writeWeights("w", new Uint16Array(4)), /Float32Array/],
    [() => optimizer.writeState("w", { step: 1, arrays: { mean: [1] } }), /exp_avg/],
    [() => optimizer.bindGrads("lent", upload([1, 2])), /"lent".*16.*8/],
    [() => optimizer.bindGrads("lent", upload([1, 2, 3, 4], COPY_DST)), /STORAGE/],
    [
      () => optimizer.bindGrads("lent", { buffer: upload(Array(8).fill(1)), offset: 2, size: 16 }),
      /4/,
    ],
    [() => optimizer.bindGrads("lent", { buffer: weights, offset: 4, size: 16 }), /buffer/],
    [() => optimizer.bindGrads("lent", { buffer: weights, length: 16 }), /unknown field `length`/],
    [() => optimizer.bindGrads("lent", new Float32Array(4)), /GPUBuffer/],
    [() => optimizer.bindWeights("w", weights), /owns its weights.*`storage`/],
    [() => optimizer.record(device), /GPUCommandEncoder/],
    [() => optimizer.setLr(0, -1), /lr/],
    [() => optimizer.setLr(1, 0.1), /no group 1/],
    [() => optimizer.setLr(0.5, 0.1), /`group` must be a whole number/],
    [() => optimizer.setRule(0, { amsgrad: true }), /`replaceGroup`/],
    [() => optimizer.setOptions({ zeroGrads: true }), /unknown field `zeroGrads`/],
    [
      () =>
        optimizer.addTensors([
          { name: "new", shape: [1] },
          { name: "w", shape: [1] },
        ]),
      /"w"/,
    ],
    [() => optimizer.removeTensors(["w", "v"]), /no tensor "v"/],
    [() => optimizer.renameTensors({ w: "lent" }), /"lent"/],
    [() => optimizer.renameTensors({ w: 1 }), /must be a string/],
    [() => optimizer.resizeRows("w", [0, -1]), /whole number/],
    [() => optimizer.writeMask("w", [1]), /2.*1/],
    [() => optimizer.swapInAverage(), /`ema_decay`/],
    [() => optimizer.load("run.safetensors"), /Uint8Array/],
    [() => optimizer.load(new Uint8Array(3)), /truncated/],
    [() => optimizer.save({ weight: "all" }), /unknown field `weight`/],
    [() => optimizer.recordReport(device.createCommandEncoder()).read(), /not been submitted/],
  ];
  for (const [call, message] of cases) await assertRefused(call, message);
  await Promise.all([optimizer.step(), twin.optimizer.step()]);
  assert.deepEqual(await snapshot(optimizer), await snapshot(twin.optimizer));
});

test("an array whose memory is gone is refused, and the run goes on", async (context) => {
  const [{ optimizer }, twin] = [await started(context), await started(context)];
  const memory = new ArrayBuffer(16);
  const [floats, words] = [new Float32Array(memory), new Uint32Array(memory)];
  structuredClone(memory, { transfer: [memory] });
  const calls = [
    () => optimizer.writeGrads("w", floats),
    () => optimizer.writeState("w", { step: 1, arrays: { exp_avg: floats, exp_avg_sq: floats } }),
    () => optimizer.setColumnRates("w", floats),
    () => optimizer.writeMask("w", words),
    () => optimizer.resizeRows("w", words),
  ];
  for (const call of calls) await assertRefused(call, /has lost its memory/);
  await Promise.all([optimizer.step(), twin.optimizer.step()]);
  assert.deepEqual(await snapshot(optimizer), await snapshot(twin.optimizer));
});

test("overlapping ranges are refused before anything is recorded", async (context) => {
  const { optimizer, weights } = await started(context);
  const before = await snapshot(optimizer);
  optimizer.bindGrads("lent", weights);
  await assertRefused(() => submit((encoder) => optimizer.record(encoder)), /overlap/);
  assert.deepEqual(await snapshot(optimizer), before);
});

test("a destroyed buffer fails the call that uses it, until another is bound", async (context) => {
  const [{ optimizer, weights, grads }, twin] = [await started(context), await started(context)];
  const [saved, values] = [await snapshot(optimizer), await optimizer.readWeights("lent")];
  grads.destroy();
  await assertRefused(() => optimizer.step(), /refused `step`.*destroyed/s);
  weights.destroy();
  await assertRefused(() => optimizer.readWeights("lent"), /destroyed/);
  await assertRefused(() => optimizer.load(saved), /destroyed/);
  optimizer.bindGrads("lent", upload([1, 1, 1, 1]));
  optimizer.bindWeights("lent", upload(values));
  await Promise.all([optimizer.step(), twin.optimizer.step()]);
  assert.deepEqual(await snapshot(optimizer), await snapshot(twin.optimizer));
});

test("a change must await a call that is under way", async (context) => {
  const { optimizer } = await started(context);
  const saving = snapshot(optimizer);
  await assertRefused(() => optimizer.step(), /busy with `save`/);
  const loading = optimizer.load(await saving);
  await assertRefused(() => optimizer.readWeights("w"), /busy with `load`/);
  await loading;
  await optimizer.step();
});

test("destroy frees the optimizer's buffers, even in the middle of a read", async (context) => {
  const { optimizer } = await started(context);
  const [{ buffer }] = optimizer.weightRanges("w");
  const reading = optimizer.readWeights("w");
  optimizer.destroy();
  await assertRefused(() => reading, /optimizer has been destroyed/);
  for (const call of ["step", "report", "save", "description", "heldBytes"]) {
    await assertRefused(() => optimizer[call](), /optimizer has been destroyed/);
  }
  device.pushErrorScope("validation");
  device.queue.writeBuffer(buffer, 0, new Float32Array(1));
  assert.match((await device.popErrorScope()).message, /destroyed/);
});

test("a lost device is named as the cause", async () => {
  const doomed = await newDevice();
  const description = { groups: [ADAM], tensors: [{ name: "w", shape: [4] }] };
  const optimizer = await Optimizer.create(doomed, description);
  const reading = optimizer.readWeights("w");
  doomed.destroy();
  await assertRefused(() => reading, /device.*lost/);
  await doomed.lost;
  await assertRefused(() => optimizer.step(), /device is lost/);
  await assertRefused(() => Optimizer.create(doomed, description), /device is lost/);
  optimizer.destroy();
});

test("running out of memory is reported, and ends an optimizer that it has hit", async (context) => {
  // Really running out would harm the machine, so this device only claims to.
  const strained = await newDevice();
  context.after(() => strained.destroy());
  const { pushErrorScope, popErrorScope } = strained;
  const filters = [];
  let isFull = true;
  const value = (value) => ({ value });
  Object.defineProperties(strained, {
    pushErrorScope: value(
      (filter) => filters.push(filter) && pushErrorScope.call(strained, filter),
    ),
    popErrorScope: value(async () => {
      const fails = filters.pop() === "out-of-memory" && isFull;
      return (await popErrorScope.call(strained)) ?? (fails ? { message: "full" } : null);
    }),
  });
  const description = { groups: [ADAM], tensors: [{ name: "w", shape: [4] }] };
  await assertRefused(() => Optimizer.create(strained, description), /out of memory/);
  isFull = false;
  const optimizer = await Optimizer.create(strained, description);
  isFull = true;
  optimizer.record(strained.createCommandEncoder());
  isFull = false;
  await assertRefused(() => optimizer.report(), /ran out of memory in recording a step/);
  await assertRefused(() => optimizer.step(), /continue from a checkpoint/);
  optimizer.destroy();
});

test("no call fails obscurely, whatever it is given", async (context) => {
  const { optimizer } = await started(context);
  const loop = {};
  loop.lr = loop;
  const values = [
    ...[undefined, null, true, 0, 1, -1, 0.5, 2 ** 32, Number.NaN, 1n, Symbol("w"), () => 1],
    ...["w", "w", "lent", "lent", "", "\ud800", [], [0], [1, 2, 3, 4], ["w", "w"], [null], [[]]],
    ...[{}, loop, ADAM, { buffer: null }, { step: 1 }, new Map(), new Float32Array(4)],
    ...[new Uint32Array(0), new ArrayBuffer(9), new Blob([]), device],
    ...[device.createBuffer({ size: 0, usage: STORAGE }), upload([1, 2, 3, 4])],
  ];
  const methods = Object.getOwnPropertyNames(Optimizer.prototype).filter(
    (name) => !["constructor", "destroy", "removeTensors", "renameTensors"].includes(name),
  );
  const calls = [
    ...methods.map((name) => [name, optimizer[name].bind(optimizer)]),
    ...Object.entries({ checkpoint: Checkpoint.from, weights: WeightsFile.from }),
    ["create", (description) => Optimizer.create(device, description)],
  ];
  const random = seeded(1);
  for (const [name, call] of calls) {
    // A call without parameters would only repeat itself.
    const takesInput = call.length > 0 || ["save", "exportWeights"].includes(name);
    for (const first of takesInput ? values : [undefined]) {
      for (let round = 0; round < (typeof first === "string" ? 30 : 3); round++) {
        try {
          await call(first, values[Math.floor(random() * values.length)]);
        } catch (error) {
          assertOrdinary(error);
        }
      }
    }
  }
  await optimizer.removeTensors(["w", "lent"]);
  await optimizer.addTensors([{ name: "new", shape: [1] }]);
  await optimizer.replaceGroup(0, { rule: "sgd", lr: 1 });
  await optimizer.writeGrads("new", [2]);
  await optimizer.step();
  assertClose(await optimizer.readWeights("new"), [-2], 0);
});
