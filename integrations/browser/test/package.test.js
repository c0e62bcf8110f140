// Installs the packed package in a fresh project, and runs the manual's example in every host.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { homedir, tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { after, test } from "node:test";
import { build, createServer } from "vite";
import { newPage, PATIENCE, ROOT, serve } from "./support/browser.js";

const RESULT = "w = 2.7713 after 10 steps";

const project = mkdtempSync(join(tmpdir(), "fusestep-"));
after(() => rmSync(project, { recursive: true }));
const read = (file) => readFileSync(join(project, file), "utf8");
const write = (file, text) => writeFileSync(join(project, file), text);

function execute(command, ...args) {
  const done = spawnSync(command, args, { cwd: project, encoding: "utf8", timeout: PATIENCE });
  assert.equal(done.status, 0, `${command}: ${done.error ?? ""}\n${done.stdout}${done.stderr}`);
  return done.stdout.trim();
}

function tsc(...args) {
  const options = ["--strict", "--module", "nodenext", "--target", "es2022"];
  execute(join(ROOT, "node_modules/.bin/tsc"), ...options, ...args);
}

/** What the page at `url` first logs, or the first thing that goes wrong there. */
async function firstWords(context, url) {
  const { page } = await newPage(context);
  const isOurs = (message) => message.type() !== "debug";
  const words = Promise.race([
    page.waitForEvent("console", isOurs).then((message) => message.text()),
    page.waitForEvent("pageerror").then(String),
  ]);
  await page.goto(url);
  return await words;
}

write("package.json", '{ "type": "module" }');
execute(
  "npm",
  "install",
  "--offline",
  "--no-audit",
  `./${execute("npm", "pack", "--silent", ROOT)}`,
);
const manual = readFileSync(join(ROOT, "../../docs/javascript.md"), "utf8");
for (const [, text, file] of manual.matchAll(/^```\w+\n((?:\/\/|<!--) (\w+\.\w+).*?)^```/gms)) {
  write(file, text);
}
tsc("main.ts");
write("index.html", '<link rel="icon" href="data:,"><script type="module" src="main.ts"></script>');

test("it depends on nothing, and names no folder of its builder", () => {
  const installed = Object.keys(JSON.parse(read("package-lock.json")).packages);
  assert.deepEqual(installed, ["", "node_modules/fusestep"]);
  for (const file of ["fusestep.js", "fusestep.wasm"]) {
    const text = read(`node_modules/fusestep/dist/${file}`);
    for (const folder of [resolve(ROOT, "../../src"), join(homedir(), ".cargo")]) {
      assert.ok(!text.includes(folder), `${file} has ${folder}`);
    }
  }
});

test("the manual's example runs in Node", () => {
  symlinkSync(join(ROOT, "node_modules/webgpu"), join(project, "node_modules/webgpu"));
  // The types of `webgpu` declare WebGPU a second time.
  tsc("--skipLibCheck", "node.ts");
  assert.equal(execute(process.execPath, "node.js"), RESULT);
});

test("it runs with no bundler", async (context) => {
  assert.equal(await firstWords(context, `${await serve(context, project)}/plain.html`), RESULT);
});

test("it runs in a worker", async (context) => {
  const path = '"./node_modules/fusestep/dist/fusestep.js"';
  write("by-path.js", read("train.js").replace('"fusestep"', path));
  write(
    "worker.js",
    read("main.js").replace("train.js", "by-path.js").replace("console.log", "postMessage"),
  );
  write(
    "worker.html",
    `<script>
      const worker = new Worker("worker.js", { type: "module" });
      worker.onmessage = worker.onerror = (event) => console.log(event.data ?? event.message);
    </script>`,
  );
  assert.equal(await firstWords(context, `${await serve(context, project)}/worker.html`), RESULT);
});

test("it runs in Vite's build", async (context) => {
  await build({ root: project, logLevel: "warn" });
  const address = await serve(context, join(project, "dist"));
  assert.equal(await firstWords(context, `${address}/index.html`), RESULT);
});

test("it runs in Vite's development server", async (context) => {
  const server = { host: "127.0.0.1", port: 0, watch: null };
  const vite = await createServer({ root: project, logLevel: "warn", server });
  context.after(() => vite.close());
  await vite.listen();
  assert.equal(await firstWords(context, vite.resolvedUrls.local[0]), RESULT);
});

test("it changes no global", async (context) => {
  const { page, complaints } = await newPage(context);
  write("empty.html", read("plain.html").replace(/<script type="module".*/, ""));
  await page.goto(`${await serve(context, project)}/empty.html`);
  const changed = await page.evaluate(async () => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    const classes = [Navigator, GPU, GPUDevice, GPUQueue, GPUBuffer, GPUCommandEncoder];
    const watched = [window, navigator, navigator.gpu, device, device.queue];
    const properties = () =>
      [...watched, ...classes.map((kind) => kind.prototype)].flatMap((object) =>
        Object.entries(Object.getOwnPropertyDescriptors(object)).map(([key, { value, get }]) => ({
          key,
          value: value ?? get,
        })),
      );
    const before = properties();
    await (await import("./train.js")).train(device);
    const isOld = (now) =>
      before.some((old) => old.key === now.key && Object.is(old.value, now.value));
    return [
      device.onuncapturederror,
      ...properties()
        .filter((now) => !isOld(now))
        .map(({ key }) => key),
    ];
  });
  assert.deepEqual(changed, [null]);
  assert.deepEqual(complaints, []);
});
