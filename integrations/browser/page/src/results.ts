// The sections that run at the press of a button, and fill tables with their results.

import { find, messageOf } from "./dom.js";

export type AddRow = (name: string, passed: boolean, detail: string) => void;

/** Empties and shows the table in the `<details>` that `selector` finds. */
export type OpenTable = (selector: string) => AddRow;

function openTable(selector: string): AddRow {
  const details = find(selector, HTMLDetailsElement);
  const table = find(`${selector} table`, HTMLTableElement);
  table.replaceChildren();
  details.hidden = false;
  return (name, passed, detail) => {
    const row = table.insertRow();
    for (const text of [passed ? "ok" : "FAILED", name, detail])
      row.insertCell().textContent = text;
    row.classList.toggle("failed", !passed);
    details.open ||= !passed;
    const good = table.querySelectorAll("tr:not(.failed)").length;
    find(`${selector} summary span`, HTMLElement).textContent =
      `(${good} of ${table.rows.length} ok)`;
  };
}

/** Has the button in `section` start `run`. Only one section runs at a time. */
export function offerRun(
  section: string,
  success: string,
  run: (openTable: OpenTable) => Promise<void>,
): void {
  const status = find(`${section} [role=status]`, HTMLElement);
  function setStatus(state: "running" | "passed" | "failed", text: string): void {
    status.dataset.state = state;
    status.textContent = text;
    for (const button of document.querySelectorAll("#check button, #benchmark button")) {
      button.toggleAttribute("disabled", state === "running");
    }
  }
  find(`${section} button`, HTMLButtonElement).addEventListener("click", async () => {
    setStatus("running", "Running…");
    try {
      await run(openTable);
      const failures = document.querySelectorAll(`${section} tr.failed`).length;
      if (failures === 0) setStatus("passed", success);
      else setStatus("failed", `Failures: ${failures}.`);
    } catch (error) {
      setStatus("failed", `Stopped: ${messageOf(error)}`);
    }
  });
}
