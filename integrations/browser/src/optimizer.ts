// The optimizer's calls. Each checks its arguments' types and hands them to the core.

import * as check from "./check.js";
import { parseDescription, parseGroup, readDescription, tensorsAsJson } from "./descriptions.js";
import { Checkpoint, joined, WeightsFile } from "./files.js";
import { Core } from "./generated/glue.js";
import type { Rule } from "./generated/rules.js";
import { Loans } from "./loans.js";
import { reworded } from "./messages.js";
import { pendingReport } from "./report.js";
import { offer } from "./scope.js";
import { Session } from "./session.js";
import { StandIn } from "./stand-in.js";
import type * as T from "./types.js";
import { init } from "./wasm.js";

/** In a list of row origins: the new row continues no old one. */
export const FRESH_ROW = 0xffff_ffff;

/** A loop that awaits `step` gets at most twice this far ahead of the device. */
const STEPS_PER_MARK = 32;

export interface ExportOptions {
  /** Write the moving average in place of the weights. @default false */
  average?: boolean;
  /** Round every tensor to this format. By default each keeps its own. */
  format?: T.Format;
  /** Also copy this file's tensors that the optimizer lacks. */
  base?: WeightsFile | T.Bytes;
}

type Names = string | readonly string[];

/** One result for one name, and an array of them for an array. */
type Each<N extends Names, Result> = N extends string ? Result : Result[];

function each<N extends Names, Result>(names: N, results: Result[]): Each<N, Result> {
  return (typeof names === "string" ? results[0] : results) as Each<N, Result>;
}

function toRange([buffer, offset, size]: unknown[]): T.BufferRange {
  return { buffer, offset, size } as T.BufferRange;
}

/**
 * Tensors, their state and the step that updates them, on your own `GPUDevice`.
 *
 * A call that returns a promise settles with the device's verdict. Most have done their work when
 * they return. Those that say they *wait* have not, so await them before you change anything.
 */
export class Optimizer {
  /** The device that it runs on. */
  readonly device: GPUDevice;
  readonly #session: Session;
  readonly #loans: Loans;
  #steps = 0;
  #mark: Promise<unknown> | undefined;

  private constructor(device: GPUDevice, standIn: unknown, core: unknown) {
    if (!(standIn instanceof StandIn && core instanceof Core)) {
      throw new TypeError("use `await Optimizer.create(device, description)`");
    }
    this.device = device;
    this.#session = new Session(device, standIn, core);
    this.#loans = new Loans(device, standIn);
  }

  /** Checks the description and allocates the tensors. The device needs only default limits. */
  static async create(device: GPUDevice, description: T.Description): Promise<Optimizer> {
    if (typeof device?.createComputePipeline !== "function") {
      throw check.wrongType("device", "a GPUDevice", device);
    }
    // The caller may change the description while the WebAssembly loads.
    const copy: T.Description = JSON.parse(check.json("description", description));
    await init();
    const standIn = new StandIn(device);
    try {
      const { parts, gaps } = parseDescription(copy);
      const core = await offer(standIn, () => Core.create(...parts));
      for (const gap of gaps) core.remove_group(gap);
      const optimizer = new Optimizer(device, standIn, core);
      await optimizer.#session.submit("create", "broken", () => {});
      return optimizer;
    } catch (error) {
      standIn.destroyBuffers();
      throw reworded(error);
    }
  }

  /** Frees the optimizer's buffers, and leaves yours. Submit recorded steps first. */
  destroy(): void {
    this.#session.destroy();
    this.#loans.forgetAll();
  }

  /** The groups, tensors and options as they are now. */
  description(): T.FullDescription {
    return readDescription(this.#session.look((core) => core.description()));
  }

  /** The bytes allocated for tensors, state and tables. Borrowed memory does not count. */
  heldBytes(): number {
    return this.#session.look((core) => core.held_bytes());
  }

  /** Submits one step. Awaiting it does not wait for the step, unless the device is far behind. */
  async step(): Promise<void> {
    await this.#session.submit("step", "unchanged", (core) => core.step());
    this.#steps += 1;
    if (this.#steps % STEPS_PER_MARK === 0) {
      const earlier = this.#mark;
      this.#mark = this.device.queue.onSubmittedWorkDone().catch(() => {});
      await earlier;
    }
  }

  /**
   * Records a step into `encoder`, which must have no pass open. The step keeps the options and
   * ranges that are set now. If the encoder is never submitted, nothing has happened.
   */
  record(encoder: GPUCommandEncoder): void {
    this.#session.record("change", this.#loans.checkEncoder(encoder), (core) => core.record());
  }

  /** The dispatches in the next step. Allocates its state and builds its pipelines, if need be. */
  dispatches(): Promise<number> {
    return this.#session.submit("dispatches", "unchanged", (core) => core.dispatches());
  }

  /** Records a copy of the report as it stands at this point of `encoder`. */
  recordReport(encoder: GPUCommandEncoder): T.PendingReport {
    this.#loans.checkEncoder(encoder);
    const recorded = this.#session.record("look", encoder, (core) => core.record_report());
    return pendingReport(this.#session, recorded);
  }

  /** How the last step submitted before this call went. The optimizer stays free meanwhile. */
  async report(): Promise<T.Report> {
    const encoder = this.device.createCommandEncoder();
    const pending = this.recordReport(encoder);
    this.device.queue.submit([encoder.finish()]);
    return await pending.read();
  }

  /** Lends a borrowed tensor's weights, until they are bound again. The buffer needs `STORAGE`. */
  bindWeights(name: string, range: T.Range): void {
    this.#onTensor(name, (core) => this.#loans.bind(core, "weights", name, range));
  }

  /** Lends a tensor's gradients, until they are bound again. With `null`, it takes no step. */
  bindGrads(name: string, range: T.Range | null): void {
    this.#onTensor(name, (core) => {
      if (range !== null) return this.#loans.bind(core, "grads", name, range);
      core.unbind_grads(name);
      this.#loans.forget("grads", name);
    });
  }

  /** Leaves a borrowed tensor out of steps, average and all, until one of its ranges is bound. */
  setAside(name: string): void {
    this.#onTensor(name, (core) => {
      core.set_aside(name);
      this.#loans.forget("grads", name);
    });
  }

  /** Limits steps to the rows whose `u32` is not zero when the step runs. `null` shows all. */
  bindMask(name: string, range: T.Range | null): void {
    this.#onTensor(name, (core) => {
      if (range !== null) return this.#loans.bind(core, "mask", name, range);
      core.write_mask(name);
      this.#loans.forget("mask", name);
    });
  }

  /** Where a tensor's weights are: in one range, or in several if it outgrows a binding. */
  weightRanges(name: string): T.BufferRange[] {
    return this.#ranges("weight_ranges", name);
  }

  /** Where a tensor's gradients are, split like its weights. */
  gradRanges(name: string): T.BufferRange[] {
    return this.#ranges("grad_ranges", name);
  }

  /** Where a tensor's moving average is, in f32. It is valid once a step has been applied. */
  averageRanges(name: string): T.BufferRange[] {
    return this.#ranges("average_ranges", name);
  }

  /** One `f32`: the loss scale for the next backward pass, to bind as a uniform. */
  lossScaleRange(): T.BufferRange {
    return toRange(this.#session.look((core) => core.loss_scale_range()));
  }

  /** Sets the weights, rounded to nearest. Writes land before everything in the next submit. */
  writeWeights(name: string, values: T.Values): Promise<void> {
    return this.#write("writeWeights", "write_weights", name, values);
  }

  /** Sets the gradients, rounded to nearest. */
  writeGrads(name: string, values: T.Values): Promise<void> {
    return this.#write("writeGrads", "write_grads", name, values);
  }

  /** Sets the moving average, from which the next step goes on. */
  writeAverage(name: string, values: T.Values): Promise<void> {
    return this.#write("writeAverage", "write_average", name, values);
  }

  /** Sets the step count and all of the rule's arrays. */
  writeState(name: string, state: T.State<T.Values>): Promise<void> {
    return this.#session.submit("writeState", "broken", (core) => {
      const { step, arrays } = check.object("state", state, ["step", "arrays"]);
      const entries = Object.entries(check.object("state.arrays", arrays));
      core.write_state(
        check.string("name", name),
        check.whole("state.step", step),
        entries.map(([array]) => array),
        entries.map(([array, values]) => check.floats(array, values)),
      );
    });
  }

  /** Limits the following steps to the rows whose flag is not zero. The flags are copied. */
  writeMask(name: string, visible: Uint32Array | readonly number[] | null): Promise<void> {
    return this.#session.submit("writeMask", "broken", (core) => {
      const flags = visible === null ? null : check.words("visible", visible);
      core.write_mask(check.string("name", name), flags);
      this.#loans.forget("mask", name);
    });
  }

  /** Waits for the weights, from the master copy if there is one. Many names share round trips. */
  readWeights<N extends Names>(names: N): Promise<Each<N, Float32Array>> {
    return this.#read("readWeights", names, (core, list) => core.read_weights(list));
  }

  /** Waits for the gradients. */
  readGrads<N extends Names>(names: N): Promise<Each<N, Float32Array>> {
    return this.#read("readGrads", names, (core, list) => core.read_grads(list));
  }

  /** Waits for the moving average of the weights. */
  readAverage<N extends Names>(names: N): Promise<Each<N, Float32Array>> {
    return this.#read("readAverage", names, (core, list) => core.read_average(list));
  }

  /** Waits for the step count and the rule's arrays. */
  readState<N extends Names>(names: N): Promise<Each<N, T.State>> {
    return this.#read("readState", names, async (core, list) => {
      const states = await core.read_state(list);
      return states.map(([step, arrays]) => ({ step, arrays: Object.fromEntries(arrays) }));
    });
  }

  /** Changes a group's learning rate from the next step on. */
  setLr(group: number, lr: number): void {
    this.#session.change((core) =>
      core.set_lr(check.whole("group", group), check.number("lr", lr)),
    );
  }

  /** Changes some options of a group's rule. For another rule, there is `replaceGroup`. */
  setRule(group: number, changes: Partial<Rule>): void {
    this.#session.change((core) => {
      const current = core.rule(check.whole("group", group));
      const rule = check.merged("changes", current, changes) as Rule;
      if (rule.rule !== JSON.parse(current).rule || "precision" in rule) {
        throw new Error("`setRule` changes neither `rule` nor `precision`; use `replaceGroup`");
      }
      core.set_rule(group, parseGroup("changes", rule));
    });
  }

  /** Changes the step options that are given. A `schedule` replaces the whole old one, and waits. */
  async setOptions(changes: T.StepOptions): Promise<void> {
    const session = this.#session;
    const current = session.look((core) => core.options());
    const options = JSON.stringify(check.merged("options", current, changes));
    if (session.look((core) => core.changes_schedule(options))) {
      await session.wait("change", "setOptions", (core) => core.set_options_async(options));
    } else {
      await session.submit("setOptions", "broken", (core) => core.set_options(options));
    }
  }

  /** Waits, and makes the next step the first of the schedule. */
  restartSchedule(): Promise<void> {
    return this.#session.wait("change", "restartSchedule", (core) => core.restart_schedule());
  }

  /** Leaves a tensor out of the following steps, or takes it back in. */
  setFrozen(name: string, frozen: boolean): void {
    this.#onTensor(name, (core) => core.set_frozen(name, check.boolean("frozen", frozen)));
  }

  /** Multiplies one tensor's learning rate by `factor`, from the next step on. */
  setLrScale(name: string, factor: number): void {
    this.#onTensor(name, (core) => core.set_lr_scale(name, check.number("factor", factor)));
  }

  /** Multiplies the learning rate by one factor per column. `null` removes them. */
  setColumnRates(name: string, factors: T.Values | null): void {
    this.#onTensor(name, (core) =>
      core.set_column_rates(name, factors === null ? null : check.floats("factors", factors)),
    );
  }

  /** Adds all of these tensors, or none. Submit recorded steps first. */
  addTensors(tensors: readonly T.Tensor[]): Promise<void> {
    return this.#session.submit("addTensors", "broken", (core) =>
      core.add_tensors(tensorsAsJson(tensors)),
    );
  }

  /** Removes tensors. Submit recorded steps first, and ask for owned ranges again afterwards. */
  removeTensors(names: string | readonly string[]): Promise<void> {
    return this.#session.submit("removeTensors", "broken", (core) => {
      const list = check.names(names);
      core.remove_tensors(list);
      this.#loans.forgetAll(list);
    });
  }

  /** Gives tensors other names, all at once: `{ old: "new" }`. They keep their state and ranges. */
  renameTensors(names: Readonly<Record<string, string>>): void {
    this.#session.change((core) => {
      const old = Object.keys(check.object("names", names));
      const renamed = old.map((name) => check.string(`names.${name}`, names[name]));
      core.rename_tensors(old, renamed);
      this.#loans.rename(new Map(Object.entries(names)));
    });
  }

  /** Adds a group for tensors that are added later, and returns its number. */
  addGroup(group: T.Group): number {
    return this.#session.change((core) => core.add_group(parseGroup("group", group)));
  }

  /** Removes a group that has no tensors. The others keep their numbers. */
  removeGroup(group: number): void {
    this.#session.change((core) => core.remove_group(check.whole("group", group)));
  }

  /**
   * Gives a group another rule or state format, and keeps what state it can. Submit recorded steps
   * first, and ask for owned ranges again afterwards.
   */
  replaceGroup(group: number, replacement: T.Group): Promise<void> {
    return this.#session.submit("replaceGroup", "broken", (core) =>
      core.replace_group(check.whole("group", group), parseGroup("replacement", replacement)),
    );
  }

  /**
   * Waits, and grows, prunes or reorders the tensors' rows. `origins` has one `u32` for each new
   * row: the old row that it continues, or `FRESH_ROW`. Submit recorded steps first. Afterwards, ask
   * for owned ranges again, and bind these tensors' borrowed ranges and masks again.
   */
  resizeRows(
    names: string | readonly string[],
    origins: T.Range | Uint32Array | readonly number[],
  ): Promise<void> {
    const loans = this.#loans;
    return this.#session.wait("change", "resizeRows", async (core) => {
      const list = check.names(names);
      const isOnHost = Array.isArray(origins) || ArrayBuffer.isView(origins);
      const given = isOnHost ? loans.upload(check.words("origins", origins)) : (origins as T.Range);
      const { buffer, offset, size } = loans.checkRange("origins", given);
      const handle = loans.borrow(core, buffer);
      try {
        await core.resize_rows(list, handle, offset, size);
        loans.forgetAll(list);
      } finally {
        handle.free();
        if (isOnHost) buffer.destroy();
      }
    });
  }

  /** Waits, and puts the moving average in the place of the weights until `swapBack`. */
  swapInAverage(): Promise<void> {
    return this.#changeWeights("swapInAverage", (core) => core.swap_in_average());
  }

  /** The same for the weights to evaluate with, which differ only under Schedule-Free rules. */
  swapInEvaluationWeights(): Promise<void> {
    return this.#changeWeights("swapInEvaluationWeights", (core) =>
      core.swap_in_evaluation_weights(),
    );
  }

  /** Waits, and restores the training weights bit for bit. */
  swapBack(): Promise<void> {
    return this.#changeWeights("swapBack", (core) => core.swap_back());
  }

  /** Waits for a checkpoint, which Rust can load too. Submit recorded steps first. */
  save(options: T.SaveOptions = {}): Promise<Uint8Array<ArrayBuffer>> {
    return this.#session.wait("look", "save", async (core) =>
      joined(await core.save(check.json("options", options))),
    );
  }

  /** Waits, and continues from a checkpoint. Everything is checked before anything changes. */
  async load(checkpoint: Checkpoint | T.Bytes, options: T.LoadOptions = {}): Promise<void> {
    const json = check.json("options", options);
    await this.#changeWeights("load", async (core) =>
      core.load(await Checkpoint.open(checkpoint), json),
    );
  }

  /** `load` for the tensors that both sides have. It lists the others. */
  async loadMatching(
    checkpoint: Checkpoint | T.Bytes,
    options: T.LoadOptions = {},
  ): Promise<T.Unmatched> {
    const json = check.json("options", options);
    return await this.#changeWeights("loadMatching", async (core) =>
      JSON.parse(await core.load_matching(await Checkpoint.open(checkpoint), json)),
    );
  }

  /** Waits, and sets every tensor's weights by name from an ordinary `model.safetensors`. */
  loadWeights(file: WeightsFile | T.Bytes): Promise<void> {
    return this.#changeWeights("loadWeights", async (core) =>
      core.load_weights(await WeightsFile.open(file)),
    );
  }

  /** `loadWeights` for the tensors that both sides have. It lists the others. */
  loadMatchingWeights(file: WeightsFile | T.Bytes): Promise<T.Unmatched> {
    return this.#changeWeights("loadMatchingWeights", async (core) =>
      JSON.parse(core.load_matching_weights(await WeightsFile.open(file))),
    );
  }

  /** Waits for the weights, as an ordinary safetensors file. Submit recorded steps first. */
  exportWeights(options: ExportOptions = {}): Promise<Uint8Array<ArrayBuffer>> {
    return this.#session.wait("look", "exportWeights", async (core) => {
      const { base, ...others } = check.object("options", options, ["average", "format", "base"]);
      const json = check.json("options", others);
      if (base === undefined) return joined(await core.export_weights(json));
      return joined(await core.export_weights_onto(await WeightsFile.open(base), json));
    });
  }

  #onTensor(name: string, work: (core: Core) => void): void {
    check.string("name", name);
    this.#session.change(work);
  }

  #ranges(method: `${"weight" | "grad" | "average"}_ranges`, name: string): T.BufferRange[] {
    return this.#session.look((core) => core[method](check.string("name", name))).map(toRange);
  }

  #write(
    call: string,
    method: `write_${"weights" | "grads" | "average"}`,
    name: string,
    values: T.Values,
  ): Promise<void> {
    return this.#session.submit(call, "unchanged", (core) =>
      core[method](check.string("name", name), check.floats("values", values)),
    );
  }

  #read<N extends Names, Result>(
    call: string,
    names: N,
    read: (core: Core, names: string[]) => Promise<Result[]>,
  ): Promise<Each<N, Result>> {
    return this.#session.wait("look", call, async (core) =>
      each(names, await read(core, check.names(names))),
    );
  }

  /** For a call that the device must not refuse halfway. */
  #changeWeights<Result>(
    call: string,
    work: (core: Core) => Result | Promise<Result>,
  ): Promise<Result> {
    return this.#session.wait("change", call, async (core) => {
      await this.#loans.checkWeights();
      return await work(core);
    });
  }
}
