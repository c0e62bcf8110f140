// Checkpoints and weights files, also to and from native Rust.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { Checkpoint, Optimizer, WeightsFile } from "fusestep";
import { device, make } from "./support/device.js";
import { assertClose, randomValues, seeded } from "./support/numbers.js";

const SHAPES = { matrix: [9, 33], "größe ✓": [5] };
const NAMES = Object.keys(SHAPES);
const OPTIONS = { max_grad_norm: 1, ema_decay: 0.9, schedule: { warmup_steps: 10 } };

/** The same steps as the Rust example `resume` takes. */
async function shrink(optimizer, steps) {
  for (let step = 0; step < steps; step++) {
    for (const name of NAMES) await optimizer.writeGrads(name, await optimizer.readWeights(name));
    await optimizer.step();
  }
}

async function trained(context, precision = {}) {
  const optimizer = await make(context, { rule: "adamw", lr: 0.1, precision }, SHAPES, OPTIONS);
  await optimizer.writeWeights(NAMES[0], randomValues(9 * 33, 1));
  await optimizer.writeWeights(NAMES[1], randomValues(5, 2));
  await shrink(optimizer, 3);
  return optimizer;
}

async function resumed(context, file) {
  const checkpoint = await Checkpoint.from(file);
  const optimizer = await Optimizer.create(device, checkpoint.description());
  context.after(() => optimizer.destroy());
  await optimizer.load(checkpoint);
  return optimizer;
}

/** scripts/test-browser builds the example, and sets RESUME to its path. */
function throughRust(context, bytes, steps) {
  const folder = mkdtempSync(join(tmpdir(), "fusestep-"));
  context.after(() => rmSync(folder, { recursive: true }));
  const [from, to] = [join(folder, "from"), join(folder, "to")];
  writeFileSync(from, bytes);
  execFileSync(process.env.RESUME, [from, to, `--steps=${steps}`], { timeout: 60_000 });
  return readFileSync(to);
}

test("a run goes to Rust, trains there, and comes back", async (context) => {
  const home = await trained(context);
  const away = await resumed(context, throughRust(context, await home.save(), 3));
  await shrink(home, 5);
  await shrink(away, 2);
  assert.deepEqual(away.description(), home.description());
  for (const name of NAMES) {
    assertClose(await away.readWeights(name), await home.readWeights(name));
    assertClose(await away.readAverage(name), await home.readAverage(name));
    const [got, expected] = [await away.readState(name), await home.readState(name)];
    assert.equal(got.step, 8);
    assertClose(got.arrays.exp_avg, expected.arrays.exp_avg, 1e-7);
    assertClose(got.arrays.exp_avg_sq, expected.arrays.exp_avg_sq, 1e-9);
  }
});

test("compact formats come back from Rust unchanged, and resume exactly", async (context) => {
  const home = await trained(context, { params: "bf16", grads: "bf16", state: "int8" });
  const saved = await home.save();
  const returned = throughRust(context, saved, 0);
  assert.deepEqual(new Uint8Array(returned), saved);
  const away = await resumed(context, new Blob([returned]));
  await shrink(home, 2);
  await shrink(away, 2);
  assert.deepEqual(await away.save(), await home.save());
});

test("a checkpoint of the first release opens whole", async (context) => {
  const fixture = (name) =>
    readFileSync(new URL(`../../../tests/fixtures/${name}`, import.meta.url));
  const expected = JSON.parse(fixture("version-1.json"));
  const optimizer = await resumed(context, fixture("version-1.safetensors"));
  const bits = (values) => Array.from(new Uint32Array(values.buffer));
  for (const { name } of optimizer.description().tensors) {
    assert.deepEqual(bits(await optimizer.readWeights(name)), expected[`weights of ${name}`]);
    assert.deepEqual(bits(await optimizer.readAverage(name)), expected[`average of ${name}`]);
  }
});

test("a description with a removed group makes an equal optimizer", async (context) => {
  const optimizer = await make(context, { rule: "sgd" }, {});
  const [gap, group] = [optimizer.addGroup({ rule: "adam" }), optimizer.addGroup({ rule: "lion" })];
  optimizer.removeGroup(gap);
  await optimizer.addTensors([{ name: "w", shape: [1], group }]);
  const copy = await Optimizer.create(device, optimizer.description());
  context.after(() => copy.destroy());
  assert.deepEqual(copy.description(), optimizer.description());
  await copy.load(await optimizer.save());
});

test("a load can take only the tensors that both sides have", async (context) => {
  const source = await trained(context);
  const checkpoint = await Checkpoint.from((await source.save()).buffer);
  const other = await make(context, { rule: "adamw" }, { matrix: [9, 33], head: [1] }, OPTIONS);
  await assert.rejects(other.load(checkpoint), /`loadMatching`/);
  const unmatched = await other.loadMatching(checkpoint, { keep_options: true });
  assert.deepEqual(unmatched, { missing: ["head"], extra: [NAMES[1]] });
  assert.deepEqual(await other.readState("matrix"), await source.readState("matrix"));
  assert.deepEqual(checkpoint.readWeights("matrix"), await source.readWeights("matrix"));
  assert.equal(other.description().groups[0].lr, 0.001);
});

test("weights are exported, renamed and loaded", async (context) => {
  const source = await trained(context);
  const exported = await source.exportWeights({ average: true });
  const rename = (name) => (name === "matrix" ? "w" : null);
  const file = await WeightsFile.from(exported, { rename });
  assert.deepEqual(file.tensors(), [{ name: "w", shape: [9, 33], dtype: "F32" }]);

  const other = await make(context, { rule: "sgd" }, { w: [9, 33] });
  await assert.rejects(other.loadWeights(exported), /the file lacks "w"/);
  await other.loadWeights(file);
  assert.deepEqual(await other.readWeights("w"), await source.readAverage("matrix"));

  const joined = await WeightsFile.from(
    await other.exportWeights({ base: exported, format: "f16" }),
  );
  assert.deepEqual(
    joined
      .tensors()
      .map(({ name }) => name)
      .sort(),
    [...NAMES, "w"].sort(),
  );
  assertClose(joined.read("w"), file.read("w"), 2 ** -11);
  assert.deepEqual((await other.loadMatchingWeights(joined)).extra.sort(), NAMES.toSorted());
});

test("a damaged checkpoint is refused, or loads as the sound one does", async (context) => {
  const optimizer = await trained(context);
  const saved = await optimizer.save();
  const random = seeded(1);
  let refused = 0;
  for (let round = 0; round < 300; round++) {
    const damaged = saved.slice();
    damaged[Math.floor(random() ** 3 * saved.length)] ^= 1 << Math.floor(8 * random());
    await optimizer.load(damaged).catch((error) => {
      assert.equal(error.constructor, Error);
      assert.match(error.message, /checkpoint|header/);
      refused += 1;
    });
  }
  assert.ok(refused > 280);
  assert.deepEqual(await optimizer.save(), saved);
});
