// Opens the visitor's GPU, and sets up the page's three sections.

import "./style.css";
import { benchmark } from "./benchmark.js";
import { check } from "./check.js";
import { connect } from "./controls.js";
import { find, messageOf, notify, setText } from "./dom.js";
import { offerRun } from "./results.js";
import { Training } from "./training.js";

const MISSING = `WebGPU is missing, so nothing can run here. It needs a recent browser with a
  supported GPU, and a page that is served over HTTPS or from localhost.`;

async function main(): Promise<void> {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  setText("#adapter", "");
  if (!adapter) return notify("#trouble", MISSING);
  const { vendor, architecture, description, isFallbackAdapter } = adapter.info;
  const name = [vendor, architecture, description].filter(Boolean).join(" ");
  setText("#adapter", `Adapter: ${name || "not named by the browser"}`);
  find("#software", HTMLElement).hidden = !isFallbackAdapter;

  const device = await adapter.requestDevice();
  void device.lost.then(({ message }) =>
    notify("#trouble", `The GPU was lost, so reload the page. ${message}`),
  );
  const training = await Training.create(device);
  await connect(training);
  // Training would disturb the times, and slow the check.
  offerRun("#check", "Every check passed.", (table) => training.pause().then(() => check(table)));
  offerRun("#benchmark", "Done.", (table) => training.pause().then(() => benchmark(device, table)));
  find("main", HTMLElement).hidden = false;
}

function stop(error: unknown): void {
  notify("#trouble", `Stopped: ${messageOf(error)}`);
}

// A panic in one of the check's async calls rejects no promise.
addEventListener("error", (event) => stop(event.message));
main().catch(stop);
