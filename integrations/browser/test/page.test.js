// Drives the built page in headless Chromium. scripts/test-browser builds it and sets CHROMIUM.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { after, before, test } from "node:test";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

const ROOT = fileURLToPath(new URL("..", import.meta.url));
const TYPES = { ".html": "text/html", ".js": "text/javascript", ".wasm": "application/wasm" };

const server = createServer((request, response) => {
  const { pathname } = new URL(request.url, "http://127.0.0.1");
  readFile(join(ROOT, "page", pathname)).then(
    (body) => response.writeHead(200, { "content-type": TYPES[extname(pathname)] }).end(body),
    () => response.writeHead(404).end(),
  );
});
let browser;

before(async () => {
  await once(server.listen(0, "127.0.0.1"), "listening");
  browser = await chromium.launch({
    executablePath: process.env.CHROMIUM,
    args: ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"],
  });
});

after(async () => {
  server.close();
  await browser?.close();
});

// Opens the page after running `prepare` in it. Chromium logs shader warnings and uncaptured
// WebGPU errors to the console, so `complaints` gathers those along with exceptions.
async function visit(context, prepare = () => {}, argument = undefined) {
  const page = await browser.newPage({ viewport: { width: 1100, height: 700 } });
  context.after(() => page.close());
  page.setDefaultTimeout(600_000);
  const complaints = [];
  page.on("pageerror", (error) => complaints.push(String(error)));
  page.on("console", (message) => {
    if (["warning", "error"].includes(message.type())) complaints.push(message.text());
  });
  await page.addInitScript(prepare, argument);
  await page.goto(`http://127.0.0.1:${server.address().port}/index.html`);
  return { page, complaints };
}

const finalStatus = (page) => page.textContent('#status:not([data-state="running"])');

const rows = (page, selector) =>
  page.$$eval(selector, (rows) =>
    rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" | ")),
  );

// Replaces `from` with `to` in every shader.
function editShaders([from, to]) {
  const create = GPUDevice.prototype.createShaderModule;
  GPUDevice.prototype.createShaderModule = function (descriptor) {
    return create.call(this, { ...descriptor, code: descriptor.code.replace(from, to) });
  };
}

test("every check passes without a warning, and the benchmark runs", async (context) => {
  const { page, complaints } = await visit(context);
  const status = await finalStatus(page);
  await page.$$eval("details", (sections) => sections.forEach((section) => (section.open = true)));
  await page.screenshot({ path: join(ROOT, "target/page.png"), fullPage: true });
  (await page.locator("summary").allTextContents()).forEach((text) => context.diagnostic(text));

  assert.deepEqual(await rows(page, "tr.failed"), []);
  assert.deepEqual(complaints, []);
  assert.equal(status, "Every check passed.");
  assert.ok(await page.getByText("software adapter").isVisible());
  assert.match((await rows(page, "#rules tr")).join("\n"), /^ok \| adamw .*int8/m);
  assert.match((await rows(page, "#interface tr")).join("\n"), /^ok \| checkpoint round trip/m);
  const times = await rows(page, "#benchmark tr");
  assert.equal(times.length, 6);
  for (const time of times) {
    assert.match(time, /\d ms a step/);
    context.diagnostic(time);
  }
});

test("wrong arithmetic is shown as a mismatch", async (context) => {
  const { page } = await visit(context, editShaders, ["x.weight -= ", "x.weight += "]);
  // If no shader has that text any more, the page ends without a failure, and so does the wait.
  await page.waitForSelector('tr.failed, #status:not([data-state="running"])');
  assert.match((await rows(page, "tr.failed")).join("\n"), /MISMATCH/);
});

test("a compiler's error is shown, as text", async (context) => {
  const { page } = await visit(context, editShaders, ["const HUGE", "<b>bold</b> const HUGE"]);
  assert.match(await page.textContent("tr.failed"), /<b>bold<\/b>/);
  assert.equal(await page.locator("b").count(), 0);
});

test("shader warnings and uncaptured errors reach this test", async (context) => {
  const unreachable = "fn unused() { return; return; } const HUGE";
  const { page, complaints } = await visit(context, editShaders, ["const HUGE", unreachable]);
  await page.textContent("#rules tr");
  assert.match(complaints.join("\n"), /unreachable/);

  const logged = page.waitForEvent("console", (message) => message.text().includes("no usage"));
  await page.evaluate(async () => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    device.createBuffer({ label: "no usage", size: 4, usage: 0 });
    await device.queue.onSubmittedWorkDone();
  });
  await logged;
  assert.match(complaints.join("\n"), /no usage/);
});

const withoutWebGpu = {
  "no WebGPU": () => delete Navigator.prototype.gpu,
  "no adapter": () => (GPU.prototype.requestAdapter = async () => null),
};
for (const [name, prepare] of Object.entries(withoutWebGpu)) {
  test(`a browser with ${name} is told so`, async (context) => {
    const { page, complaints } = await visit(context, prepare);
    assert.match(await finalStatus(page), /WebGPU is missing/);
    assert.match(await page.textContent("#adapter"), /HTTPS or localhost/);
    assert.deepEqual(await rows(page, "tr"), []);
    assert.deepEqual(complaints, []);
  });
}
