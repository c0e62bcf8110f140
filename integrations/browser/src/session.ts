// Runs an optimizer's calls. It keeps them from overlapping, and turns what the device says later
// into the outcome of the call that caused it.

import type { Core } from "./generated/glue.js";
import { inOurWords, reworded } from "./messages.js";
import { ALL_FILTERS, type Fault, type StandIn } from "./stand-in.js";

/** A mistake in a recorded step makes the caller's submit fail, so they need to hear its cause. */
const RECORDING_FILTERS = ALL_FILTERS.filter((filter) => filter !== "validation");

/** Why each device was lost. One handler a device keeps no optimizer alive. */
const losses = new WeakMap<GPUDevice, { cause?: string }>();

function watchForLoss(device: GPUDevice): { cause?: string } {
  const known = losses.get(device);
  if (known) return known;
  const loss: { cause?: string } = {};
  losses.set(device, loss);
  void device.lost.then(({ message, reason }) => {
    loss.cause = message || reason;
  });
  return loss;
}

/**
 * What is left after the device refuses a call as invalid, as it does for a destroyed buffer: an
 * optimizer as it was, or one whose host side has changed while its device side has not.
 */
export type IfRefused = "unchanged" | "broken";

export class Session {
  readonly standIn: StandIn;
  readonly #core: Core;
  readonly #loss: { cause?: string };
  /** The calls that are waiting for the device in the midst of their work. */
  readonly #waiting: string[] = [];
  #isChanging = false;
  #isDestroyed = false;
  #breakage: string | undefined;
  /** Settles once all verdicts so far have been taken into account. */
  #judged: Promise<unknown> = Promise.resolve();

  constructor(device: GPUDevice, standIn: StandIn, core: Core) {
    this.standIn = standIn;
    this.#core = core;
    this.#loss = watchForLoss(device);
  }

  /** A call that changes nothing. */
  look<T>(work: (core: Core) => T): T {
    this.#enter(this.#isChanging);
    return inOurWords(() => work(this.#core));
  }

  /** A call that changes only the host's side. */
  change<T>(work: (core: Core) => T): T {
    this.#enter(this.#waiting.length > 0);
    return inOurWords(() => work(this.#core));
  }

  /** A call that records into the caller's encoder. `access` says whether it changes anything. */
  record<T>(access: "look" | "change", encoder: GPUCommandEncoder, work: (core: Core) => T): T {
    const { standIn } = this;
    try {
      return this[access]((core) =>
        standIn.listen(RECORDING_FILTERS, () => standIn.lend(encoder, () => work(core))),
      );
    } finally {
      this.#judge("recording a step", "broken");
    }
  }

  /** A call that gives the device all its work at once. The promise has the device's verdict. */
  async submit<T>(name: string, ifRefused: IfRefused, work: (core: Core) => T): Promise<T> {
    let result: T;
    let verdict: Promise<Fault | undefined> | undefined;
    try {
      result = this.change((core) => this.standIn.listen(ALL_FILTERS, () => work(core)));
    } finally {
      verdict = this.#judge(`\`${name}\``, ifRefused);
    }
    await this.#accept(name, verdict);
    return result;
  }

  /** A call that waits for the device. Those that only look may run side by side. */
  async wait<T>(
    access: "look" | "change",
    name: string,
    work: (core: Core) => Promise<T>,
  ): Promise<T> {
    const working = this[access](work);
    this.#waiting.push(name);
    this.#isChanging = access === "change";
    const [outcome] = await Promise.allSettled([working]);
    this.#waiting.splice(this.#waiting.indexOf(name), 1);
    this.#isChanging = false;
    this.#freeIfDone();
    const ifRefused = access === "change" ? "broken" : "unchanged";
    // A fault or a loss would be the cause of the call's own error.
    await this.#accept(name, this.#judge(`\`${name}\``, ifRefused));
    if (outcome.status === "rejected") throw reworded(outcome.reason);
    return outcome.value;
  }

  /** Throws if the optimizer is of no more use, going by all work that the device has been given. */
  async confirm(): Promise<void> {
    await this.#judged;
    this.#check();
  }

  destroy(): void {
    if (this.#isDestroyed) return;
    this.#isDestroyed = true;
    this.#freeIfDone();
  }

  #freeIfDone(): void {
    if (!this.#isDestroyed) return;
    this.standIn.destroyBuffers();
    if (this.#waiting.length === 0) this.#core.free();
  }

  #check(): void {
    if (this.#isDestroyed) throw new Error("the optimizer has been destroyed");
    if (this.#loss.cause !== undefined) throw new Error(`the device is lost: ${this.#loss.cause}`);
    if (this.#breakage !== undefined) {
      throw new Error(`${this.#breakage}\nDestroy this optimizer, and continue from a checkpoint.`);
    }
  }

  #enter(isBusy: boolean): void {
    this.#check();
    if (isBusy)
      throw new Error(`the optimizer is busy with \`${this.#waiting[0]}\`; await that first`);
  }

  /** The first fault in the work just done, if it asked anything of the device. */
  #judge(what: string, ifRefused: IfRefused): Promise<Fault | undefined> | undefined {
    // While a call changes things across its waits, the verdicts are its own.
    const verdicts = this.#isChanging ? [] : this.standIn.takeVerdicts();
    if (verdicts.length === 0) return undefined;
    const judged = this.#judged.then(async () => {
      const fault = (await Promise.all(verdicts)).find((verdict) => verdict !== undefined);
      if (fault && (fault.filter !== "validation" || ifRefused === "broken")) {
        const problem = fault.filter === "out-of-memory" ? "ran out of memory" : "failed";
        this.#breakage ??= `the device ${problem} in ${what}: ${fault.message}`;
      }
      return fault;
    });
    this.#judged = judged;
    return judged;
  }

  async #accept(name: string, verdict: Promise<Fault | undefined> | undefined): Promise<void> {
    await this.confirm();
    const fault = await verdict;
    if (fault) throw new Error(`the device refused \`${name}\`: ${fault.message}`);
  }
}
