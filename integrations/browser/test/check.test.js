// Drives the example page's device check.

import assert from "node:assert/strict";
import { test } from "node:test";
import { rules } from "fusestep";
import { rows, run, visit } from "./support/browser.js";

/** Opens the page, and replaces `from` with `to` in every shader that the check then compiles. */
async function visitWithFault(context, from, to) {
  const visited = await visit(context);
  await visited.page.evaluate(
    ([from, to]) => {
      const create = GPUDevice.prototype.createShaderModule;
      GPUDevice.prototype.createShaderModule = function (descriptor) {
        window.isPlanted ||= descriptor.code.includes(from);
        return create.call(this, { ...descriptor, code: descriptor.code.replace(from, to) });
      };
    },
    [from, to],
  );
  await run(visited.page, "#check", 1);
  assert.ok(await visited.page.evaluate("window.isPlanted"), `no shader has the text "${from}"`);
  return visited;
}

test("wrong arithmetic is shown as a mismatch", async (context) => {
  const { page } = await visitWithFault(context, "x.weight -= ", "x.weight += ");
  assert.match((await rows(page, "tr.failed")).join("\n"), /MISMATCH/);
});

test("a compiler's error is shown, as text", async (context) => {
  const { page } = await visitWithFault(context, "", "<b>bold</b> ");
  assert.match((await rows(page, "tr.failed")).join("\n"), /<b>bold<\/b>/);
  assert.equal(await page.locator("b").count(), 0);
});

test("shader warnings and uncaptured errors reach this test", async (context) => {
  const { page, complaints } = await visitWithFault(
    context,
    "",
    "fn unused() { return; return; } ",
  );
  const logged = page.waitForEvent("console", (message) => message.text().includes("no usage"));
  await page.evaluate(async () => {
    const device = await (await navigator.gpu.requestAdapter()).requestDevice();
    device.createBuffer({ label: "no usage", size: 4, usage: 0 });
    await device.queue.onSubmittedWorkDone();
  });
  await logged;
  assert.match(complaints.join("\n"), /unreachable/);
  assert.match(complaints.join("\n"), /no usage/);
});

test("every check passes without a warning", async (context) => {
  const { page, complaints } = await visit(context);
  const status = await run(page, "#check");
  for (const text of await page.locator("#check summary").allTextContents())
    context.diagnostic(text);

  assert.deepEqual(await rows(page, "tr.failed"), []);
  assert.deepEqual(complaints, []);
  assert.equal(status, "Every check passed.");
  const checked = (await rows(page, "#rules tr")).join("\n");
  for (const { rule } of await rules())
    assert.match(checked, new RegExp(`^ok \\| ${rule}\\b`, "m"));
  assert.match(checked, /^ok \| adamw .*int8/m);
  assert.match((await rows(page, "#interface tr")).join("\n"), /^ok \| checkpoint round trip/m);
});
