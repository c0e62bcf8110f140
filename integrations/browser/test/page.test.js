// Drives the example page's training and benchmark as a visitor would.

import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { test } from "node:test";
import { Checkpoint, rules } from "fusestep";
import { photograph, ROOT, rows, run, visit } from "./support/browser.js";

const number = async (page, selector) => Number(await page.textContent(selector));
const settle = (page) => page.waitForSelector('#training[aria-busy="false"]');
const pixels = (page, canvas) => page.$eval(canvas, (canvas) => canvas.toDataURL());
const size = (page, canvas) => page.$eval(canvas, (canvas) => [canvas.width, canvas.height]);

/** Starts, and pauses after at least `steps` steps. Returns the loss. */
async function train(page, steps) {
  const goal = (await number(page, "#step")) + steps;
  await page.getByRole("button", { name: "Start" }).click();
  await page.waitForFunction(
    (goal) =>
      document.querySelector("#step").textContent >= goal ||
      !document.querySelector("#problem").hidden,
    goal,
  );
  assert.equal(await page.textContent("#problem"), "");
  await page.getByRole("button", { name: "Pause" }).click();
  await page.waitForSelector('#drawing[aria-busy="false"]');
  return await number(page, "#loss");
}

async function choose(page, button, name, buffer) {
  const chooser = page.waitForEvent("filechooser");
  await page.getByRole("button", { name: button }).click();
  await (await chooser).setFiles({ name, mimeType: "", buffer });
  await settle(page);
  return await page.textContent("#problem");
}

async function drop(page, name, type, buffer) {
  const dataTransfer = await page.evaluateHandle(
    ([name, type, bytes]) => {
      const transfer = new DataTransfer();
      transfer.items.add(new File([Uint8Array.from(bytes)], name, { type }));
      return transfer;
    },
    [name, type, [...buffer]],
  );
  await page.dispatchEvent("h1", "drop", { dataTransfer });
  await settle(page);
  return await page.textContent("#problem");
}

async function save(page) {
  const download = page.waitForEvent("download");
  await page.getByRole("button", { name: "Save" }).click();
  return await readFile(await (await download).path());
}

async function setRate(page, text) {
  await page.getByLabel("Rate").fill(text);
  await page.getByLabel("Rate").blur();
  await settle(page);
}

test("a visitor trains, pauses, changes the rule, saves and resumes", async (context) => {
  const { page, complaints, trouble } = await visit(context);
  assert.equal(trouble, "");
  assert.ok(await page.getByText("This is a software adapter").isVisible());
  const offered = await page.locator("#rule option").allTextContents();
  assert.deepEqual(
    offered,
    (await rules()).map(({ rule }) => rule),
  );

  const [first, blank] = [await number(page, "#loss"), await pixels(page, "#chart canvas")];
  const trained = await train(page, 300);
  assert.ok(trained < first / 3, `the loss went from ${first} to ${trained}`);
  assert.notEqual(await pixels(page, "#chart canvas"), blank);

  await page.getByLabel("Rule").selectOption("lion");
  await settle(page);
  await setRate(page, "0.0005");
  const loss = await train(page, 20);
  assert.ok(loss < first / 2, "the weights outlive a change of rule");
  const [step, drawing] = [await number(page, "#step"), await pixels(page, "#drawing")];
  const saved = await save(page);
  const checkpoint = await Checkpoint.from(saved);
  assert.equal(checkpoint.progress().applied_steps, step);
  assert.equal(checkpoint.description().groups[0].lr, 0.0005);
  assert.ok(await photograph(page, "training"), "the page is wider than a phone");

  await page.reload();
  await settle(page);
  assert.equal(await page.getByLabel("Rule").inputValue(), "adam");
  assert.equal(await choose(page, "Resume", "picture.safetensors", saved), "");
  assert.deepEqual([await number(page, "#step"), await number(page, "#loss")], [step, loss]);
  assert.equal(await pixels(page, "#drawing"), drawing);
  assert.equal(await page.getByLabel("Rule").inputValue(), "lion");
  assert.equal(await page.getByLabel("Rate").inputValue(), "0.0005");
  assert.deepEqual(await save(page), saved);

  await page.getByRole("button", { name: "Reset" }).click();
  await settle(page);
  assert.equal(await number(page, "#step"), 0);
  assert.equal(await drop(page, "picture (1).safetensors", "", saved), "");
  assert.equal(await number(page, "#step"), step);
  assert.deepEqual(complaints, []);
});

test("a visitor's own pictures are learnt, and unusable files change nothing", async (context) => {
  const { page, complaints } = await visit(context);
  const png = await readFile(join(ROOT, "../../docs/picture.png"));
  assert.equal(await choose(page, "Choose a picture", "wide.png", png), "");
  const [width, height] = [png.readUInt32BE(16), png.readUInt32BE(20)];
  assert.deepEqual(await size(page, "#drawing"), [128, Math.round((128 * height) / width)]);

  const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="9" height="15">
    <rect width="9" height="7" fill="red"/></svg>`;
  assert.equal(await drop(page, "flag.svg", "image/svg+xml", Buffer.from(svg)), "");
  assert.deepEqual(await size(page, "#target"), [9, 15]);
  const first = await number(page, "#loss");
  assert.ok((await train(page, 200)) < first / 3);

  const saved = await save(page);
  const flipped = Buffer.from(saved);
  flipped[saved.length >> 1] ^= 1;
  const foreign = await readFile(join(ROOT, "../../tests/fixtures/version-1.safetensors"));
  const refusals = [
    [
      "Choose a picture",
      "<b>notes</b>.png",
      Buffer.from("text"),
      /<b>notes<\/b>.png: it is not a picture/,
    ],
    ["Choose a picture", "empty.png", Buffer.alloc(0), /not a picture/],
    ["Resume", "wide.png", png, /not a safetensors file/],
    ["Resume", "cut.safetensors", saved.subarray(0, -9), /truncated/],
    ["Resume", "flipped.safetensors", flipped, /corrupted/],
    ["Resume", "other.safetensors", foreign, /another model/],
  ];
  for (const [button, name, bytes, message] of refusals) {
    assert.match(await choose(page, button, name, bytes), message);
  }
  for (const rate of ["-1", "", "1e300"]) {
    await setRate(page, rate);
    assert.match(await page.textContent("#problem"), /Cannot change the rate: .*must be/);
    assert.equal(await page.getByLabel("Rate").inputValue(), "0.01");
  }
  assert.equal(await page.locator("b").count(), 0);
  assert.deepEqual(await save(page), saved);
  assert.deepEqual(complaints, []);
});

test("the benchmark runs", async (context) => {
  const { page, complaints } = await visit(context);
  assert.equal(await run(page, "#benchmark"), "Done.");
  const times = await rows(page, "#times tr");
  assert.equal(times.length, 6);
  for (const time of times) {
    assert.match(time, /\d ms a step/);
    context.diagnostic(time);
  }
  assert.ok(await photograph(page, "benchmark"), "the page is wider than a phone");
  assert.deepEqual(complaints, []);
});

const withoutWebGpu = {
  "no WebGPU": () => delete Navigator.prototype.gpu,
  "no adapter": () => Object.assign(GPU.prototype, { requestAdapter: async () => null }),
};
for (const [name, prepare] of Object.entries(withoutWebGpu)) {
  test(`a browser with ${name} is told so`, async (context) => {
    const { page, complaints, trouble } = await visit(context, prepare);
    assert.match(trouble, /WebGPU is missing.*HTTPS or from localhost/s);
    assert.equal(await page.locator("button:visible").count(), 0);
    assert.deepEqual(complaints, []);
  });
}
