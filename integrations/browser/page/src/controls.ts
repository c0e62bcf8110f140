// Connects the buttons, fields and dropped files to the run.

import { rules } from "fusestep";
import { find, messageOf, notify } from "./dom.js";
import { readPicture } from "./picture.js";
import type { Training } from "./training.js";

/** Rates at which this network learns within seconds. Other rules start from their own default. */
const RATES: Record<string, number> = { sgd: 0.5, momentum: 3, adam: 0.01, adamw: 0.01 };

/** Far more than a photo or this network's checkpoint has, and quick to refuse. */
const MAX_FILE_MEGABYTES = 100;

function download(file: Blob, name: string): void {
  const href = URL.createObjectURL(file);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  // Some browsers read the file only after the click has returned.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function acceptDrops(open: (file: File) => void): void {
  const highlight = (isOn: boolean): boolean => document.body.classList.toggle("dropping", isOn);
  addEventListener("dragover", (event) => {
    event.preventDefault();
    highlight(true);
  });
  addEventListener("dragleave", () => highlight(false));
  addEventListener("drop", (event) => {
    event.preventDefault();
    highlight(false);
    const file = event.dataTransfer?.files[0];
    if (file) open(file);
  });
}

export async function connect(training: Training): Promise<void> {
  const section = find("#training", HTMLElement);
  const [ruleField, rateField] = [
    find("#rule", HTMLSelectElement),
    find("#rate", HTMLInputElement),
  ];
  const allRules = await rules();
  ruleField.append(...allRules.map(({ rule }) => new Option(rule)));

  let unfinished = 0;
  /** Shows why `work` failed, if it did. Afterwards the fields show what the run really uses. */
  async function attempt(what: string, work: () => Promise<unknown>): Promise<void> {
    notify("#problem", "");
    unfinished += 1;
    section.ariaBusy = "true";
    await work().catch((error) => notify("#problem", `Cannot ${what}: ${messageOf(error)}`));
    const current = await training.rule().catch(() => undefined);
    if (--unfinished > 0) return;
    section.ariaBusy = "false";
    if (!current) return;
    ruleField.value = current.rule;
    rateField.valueAsNumber = current.lr;
  }

  function open(file: File, isCheckpoint: boolean): void {
    void attempt(`use ${file.name}`, async () => {
      if (file.size > MAX_FILE_MEGABYTES * 1e6) {
        throw new Error(`it is larger than ${MAX_FILE_MEGABYTES} MB`);
      }
      await (isCheckpoint ? training.resume(file) : training.reset(await readPicture(file)));
    });
  }

  function onClick(button: string, act: () => unknown): void {
    find(button, HTMLButtonElement).addEventListener("click", act);
  }

  function offerFile(button: string, selector: string, isCheckpoint: boolean): void {
    const input = find(selector, HTMLInputElement);
    onClick(button, () => input.click());
    input.addEventListener("change", () => {
      if (input.files?.[0]) open(input.files[0], isCheckpoint);
      // Otherwise the same file could not be chosen twice.
      input.value = "";
    });
  }

  onClick("#run", () => {
    notify("#problem", "");
    training.toggle();
  });
  onClick("#reset", () => attempt("reset", () => training.reset()));
  onClick("#save", () =>
    attempt("save", async () => download(await training.save(), "picture.safetensors")),
  );
  offerFile("#pick", "#picture-file", false);
  offerFile("#resume", "#checkpoint-file", true);
  acceptDrops((file) => open(file, /\.safetensors$/i.test(file.name)));
  ruleField.addEventListener("change", () => {
    const rule = allRules[ruleField.selectedIndex];
    if (!rule) return;
    const lr = RATES[rule.rule] ?? rule.lr;
    void attempt("change the rule", () => training.setRule({ ...rule, lr }));
  });
  rateField.addEventListener("change", () =>
    attempt("change the rate", async () => {
      if (!(rateField.valueAsNumber >= 0)) throw new Error("it must be a number, 0 or more");
      await training.setRate(rateField.valueAsNumber);
    }),
  );
  await attempt("start", async () => {});
}
