// The live run: it trains in rounds, shows each round's result, and makes changes between rounds.

import { Checkpoint, type Rule } from "fusestep";
import { LossChart } from "./chart.js";
import { find, messageOf, notify, setText } from "./dom.js";
import { Network } from "./network.js";
import { landscape, loss, type Picture, show } from "./picture.js";

/** A round is sized to take about this long, so that the page keeps answering. */
const ROUND_MILLISECONDS = 50;
/** Drawing the whole picture costs as much as dozens of steps, so a slow device takes this many. */
const MIN_STEPS = 20;

export class Training {
  readonly #device: GPUDevice;
  readonly #chart = new LossChart(find("#chart", HTMLElement));
  #network: Network;
  #isRunning = false;
  #isLooping = false;
  #queue: Promise<unknown> = Promise.resolve();

  private constructor(device: GPUDevice, network: Network) {
    this.#device = device;
    this.#network = network;
  }

  static async create(device: GPUDevice): Promise<Training> {
    const network = await Network.create(device, landscape(), { rule: "adam", lr: 0.01 });
    const training = new Training(device, network);
    await training.#begin();
    return training;
  }

  /** The rule and its options, once the changes so far have been made. */
  rule(): Promise<Required<Rule>> {
    return this.#inTurn(async () => this.#rule());
  }

  toggle(): void {
    this.#setRunning(!this.#isRunning);
    if (!this.#isLooping) void this.#loop();
  }

  /** Settles when the last round is over. */
  pause(): Promise<void> {
    this.#setRunning(false);
    return this.#inTurn(async () => {});
  }

  setRate(lr: number): Promise<void> {
    return this.#inTurn(async () => this.#network.optimizer.setLr(0, lr));
  }

  /** The weights stay. */
  setRule(rule: Rule): Promise<void> {
    return this.#inTurn(() => this.#network.optimizer.replaceGroup(0, rule));
  }

  /** Starts again from random weights, by default on the same picture. */
  reset(picture?: Picture): Promise<void> {
    return this.#replace((old) =>
      Network.create(this.#device, picture ?? old.picture, this.#rule()),
    );
  }

  save(): Promise<Blob> {
    return this.#inTurn(
      async () => new Blob([await this.#network.optimizer.save({ weights: "all" })]),
    );
  }

  async resume(file: Blob): Promise<void> {
    const checkpoint = await Checkpoint.from(file);
    await this.#replace((old) => Network.resume(this.#device, old.picture, checkpoint));
  }

  #rule(): Required<Rule> {
    return this.#network.optimizer.description().groups[0] as Required<Rule>;
  }

  /** Runs `work` after all that was asked for earlier, so that no two calls overlap. */
  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  /** The old network stays if no new one can be made. */
  #replace(make: (old: Network) => Promise<Network>): Promise<void> {
    return this.#inTurn(async () => {
      const old = this.#network;
      this.#network = await make(old);
      old.destroy();
      await this.#begin();
    });
  }

  async #begin(): Promise<void> {
    show(this.#network.picture, find("#target", HTMLCanvasElement));
    this.#chart.clear();
    await this.#round(0);
  }

  async #round(steps: number): Promise<void> {
    const { drawing, step } = await this.#network.train(steps);
    const error = loss(drawing, this.#network.picture);
    show(drawing, find("#drawing", HTMLCanvasElement));
    setText("#step", String(step));
    setText("#loss", error.toExponential(2));
    this.#chart.add(step, error);
    if (!Number.isFinite(error))
      throw new Error("the loss is not finite. Lower the rate, and reset.");
  }

  async #loop(): Promise<void> {
    this.#isLooping = true;
    find("#drawing", HTMLElement).ariaBusy = "true";
    try {
      for (let steps = MIN_STEPS; this.#isRunning; ) {
        const start = performance.now();
        await this.#inTurn(() => this.#round(steps));
        const change = Math.min(2, ROUND_MILLISECONDS / (performance.now() - start));
        steps = Math.max(MIN_STEPS, Math.round(steps * change));
      }
    } catch (error) {
      notify("#problem", `Training stopped: ${messageOf(error)}`);
      this.#setRunning(false);
    }
    this.#isLooping = false;
    find("#drawing", HTMLElement).ariaBusy = "false";
  }

  #setRunning(isRunning: boolean): void {
    this.#isRunning = isRunning;
    setText("#run", isRunning ? "Pause" : "Start");
  }
}
