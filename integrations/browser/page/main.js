// Messages can quote shaders and drivers, so all of them go in through `textContent`.

const element = (id) => document.getElementById(id);

function setStatus(state, text) {
  element("status").dataset.state = state;
  element("status").textContent = text;
}

// Fills the table of the `Device` method with this name, and returns how many rows failed.
async function fill(device, name) {
  const section = element(name);
  const table = section.querySelector("table");
  let failures = 0;
  section.hidden = false;
  await device[name]((title, passed, detail) => {
    const row = table.insertRow();
    for (const text of [passed ? "ok" : "FAILED", title, detail]) {
      row.insertCell().textContent = text;
    }
    if (!passed) {
      row.className = "failed";
      section.open = true;
      failures += 1;
    }
    const total = table.rows.length;
    section.querySelector("summary span").textContent = `(${total - failures} of ${total} ok)`;
  });
  return failures;
}

async function showAdapter(device) {
  // wgpu passes on only the description, which most browsers leave empty.
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  const { vendor, architecture, description } = adapter?.info ?? {};
  const name = [vendor, architecture, description].filter(Boolean).join(" ");
  element("adapter").textContent = `Adapter: ${name || "not named by the browser"}`;
  element("software").hidden = !device.software;
}

async function main() {
  const { default: init, Device } = await import("./pkg/fusestep_browser.js");
  await init();
  let device;
  try {
    device = await Device.open();
  } catch (error) {
    setStatus("missing", "WebGPU is missing, so nothing was run.");
    element("adapter").textContent = error.message;
    return;
  }
  await showAdapter(device);

  setStatus("running", "Verifying…");
  const failures = (await fill(device, "rules")) + (await fill(device, "interface"));
  if (failures > 0) {
    setStatus("failed", `Failed checks: ${failures}. The benchmark was not run.`);
    return;
  }
  setStatus("running", "Every check passed. Timing…");
  if ((await fill(device, "benchmark")) > 0) {
    setStatus("failed", "Every check passed, but the benchmark failed.");
    return;
  }
  setStatus("passed", "Every check passed.");
}

const stop = (error) => setStatus("failed", `Stopped: ${error}`);
// A panic in an async call rejects no promise.
addEventListener("error", (event) => stop(event.message));
main().catch(stop);
