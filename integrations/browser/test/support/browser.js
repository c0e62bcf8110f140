// Headless Chromium on SwiftShader, and a server of files on loopback.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { extname, join } from "node:path";
import { after } from "node:test";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const ROOT = fileURLToPath(new URL("../..", import.meta.url));

/** For any one thing to happen. The slowest takes a few seconds on an idle machine. */
export const PATIENCE = 90_000;

const TYPES = {
  ".css": "text/css",
  ".html": "text/html",
  ".js": "text/javascript",
  ".wasm": "application/wasm",
};

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"],
});
after(() => browser.close());

/** The address at which `folder` is served until the end of the test. */
export async function serve(context, folder) {
  const server = createServer((request, response) => {
    const { pathname } = new URL(request.url, "http://127.0.0.1");
    readFile(join(folder, pathname)).then(
      (body) => response.writeHead(200, { "content-type": TYPES[extname(pathname)] }).end(body),
      () => response.writeHead(pathname === "/favicon.ico" ? 204 : 404).end(),
    );
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  context.after(() => server.close());
  return `http://127.0.0.1:${server.address().port}`;
}

/**
 * Chromium logs shader warnings and uncaptured WebGPU errors to the console, so `complaints` gathers
 * those along with exceptions.
 */
export async function newPage(context) {
  const page = await browser.newPage({ viewport: { width: 1100, height: 800 } });
  context.after(() => page.close());
  page.setDefaultTimeout(PATIENCE);
  const complaints = [];
  page.on("pageerror", (error) => complaints.push(String(error)));
  page.on("console", (message) => {
    if (["warning", "error"].includes(message.type())) complaints.push(message.text());
  });
  return { page, complaints };
}

/** Opens the example page after running `prepare` in it, and waits until it is ready or gives up. */
export async function visit(context, prepare = () => {}) {
  const { page, complaints } = await newPage(context);
  await page.addInitScript(prepare);
  await page.goto(`${await serve(context, join(ROOT, "page"))}/index.html`);
  await page.waitForSelector("main:visible, #trouble:visible");
  const trouble = await page.textContent("#trouble");
  return { page, complaints, trouble };
}

/** Saves target/NAME-desktop.png and target/NAME-phone.png. Returns whether the page fits a phone. */
export async function photograph(page, name) {
  for (const [kind, width] of Object.entries({ desktop: 1100, phone: 360 })) {
    await page.setViewportSize({ width, height: 800 });
    await page.waitForFunction(() => {
      const box = document.querySelector("#chart");
      return box.firstElementChild.clientWidth === box.clientWidth;
    });
    await page.screenshot({ path: join(ROOT, `target/${name}-${kind}.png`), fullPage: true });
  }
  return await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth);
}

export function rows(page, selector) {
  return page.$$eval(selector, (rows) =>
    rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" | ")),
  );
}

/**
 * Presses a section's button, and returns its status after `limit` rows, the first failure, or the
 * end. Each row has its own time limit, so a hang is found soon however many rows there are.
 */
export async function run(page, section, limit = Infinity) {
  await page.click(`${section} button`);
  for (let seen = 0; ; ) {
    const progress = await page.waitForFunction(
      ([section, seen]) => {
        const count = document.querySelectorAll(`${section} tr`).length;
        const end = `${section} tr.failed, ${section} [role=status]:not([data-state=running])`;
        const isOver = document.querySelector(`${end}, #trouble:not([hidden])`) !== null;
        return (isOver || count > seen) && { count, isOver };
      },
      [section, seen],
      { polling: 200 },
    );
    const { count, isOver } = await progress.jsonValue();
    if (isOver || count >= limit) return await page.textContent(`${section} [role=status]`);
    seen = count;
  }
}
