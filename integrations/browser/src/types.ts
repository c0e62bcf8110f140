// The plain data that the calls take and give. Names and defaults are those of the Rust library.
// `test/types.test.ts` compares these types with what the core reads and writes.

import type { Rule } from "./generated/rules.js";

/** The format of weights or gradients. */
export type Format = "f32" | "bf16" | "f16";

/** How a group's tensors are stored. Maths is always in f32. */
export interface Precision {
  /** The weights. @default "f32" */
  params?: Format;
  /** The gradients. @default "f32" */
  grads?: Format;
  /** The moments. @default "f32" */
  state?: "f32" | "bf16" | "int8";
  /** Update an f32 copy of 16-bit weights, and round it to nearest for them. @default false */
  master_weights?: boolean;
  /** For 16-bit weights without a master copy. @default "stochastic" */
  rounding?: "stochastic" | "nearest";
}

/** A rule with its options, and the formats of the tensors that follow it. */
export type Group = Rule & { precision?: Precision };

/** A named array of weights. */
export interface Tensor {
  /** Unique within an optimizer. Every call knows the tensor by it. */
  name: string;
  /** The dimensions, outermost first. The first counts the rows. */
  shape: readonly number[];
  /** The number of its group. @default 0 */
  group?: number;
  /** Whether you lend nothing, its gradients, or its weights and gradients. @default "owned" */
  storage?: "owned" | "borrowed_grads" | "borrowed";
}

/** Dynamic loss scaling, as in PyTorch's `GradScaler`. */
export interface DynamicScale {
  /** The first scale. @default 65536 */
  init_scale?: number;
  /** Multiplies the scale after `growth_interval` good steps in a row. @default 2 */
  growth_factor?: number;
  /** Multiplies the scale after a skipped step. @default 0.5 */
  backoff_factor?: number;
  /** @default 2000 */
  growth_interval?: number;
}

/** How the rate goes on after the warm-up, starting from a factor of 1. */
export type Decay =
  | "constant"
  | { linear: { steps: number; end_factor: number } }
  | { cosine: { steps: number; end_factor: number } }
  | { exponential: { gamma: number } };

/** A stretch of a schedule. Without `steps`, it never ends. */
export type Segment =
  | { constant: { steps: number; factor: number } }
  | { linear: { steps: number; from: number; to: number } }
  | { cosine: { steps: number; from: number; to: number } }
  | { sqrt: { steps: number; from: number; to: number } }
  | { polynomial: { steps: number; from: number; to: number; power: number } }
  | { exponential: { steps?: number; from: number; gamma: number } }
  | { inverse_sqrt: { steps?: number; from: number; timescale: number } };

/** How the last segments start again once they are over. Each pass through them is a cycle. */
export interface Restarts {
  /** The index of the segment that starts a cycle. @default 0 */
  first_segment?: number;
  /** The number of cycles. The default never stops. @default 4294967295 */
  cycles?: number;
  /** Each cycle is this many times as long as the one before. @default 1 */
  stretch?: number;
  /** Each cycle's factors are those of the one before, times this. @default 1 */
  gamma?: number;
}

/** A factor on every rate: a warm-up, and then either `decay` or `segments`. */
export interface Schedule {
  /** Step `n` of the warm-up, counted from 1, has the factor `n / warmup_steps`. @default 0 */
  warmup_steps?: number;
  /** @default "constant" */
  decay?: Decay;
  segments?: readonly Segment[];
  restarts?: Restarts;
}

/** What a step does around the update, for all groups together. */
export interface StepOptions {
  /** Clip by the L2 norm of all gradients together. @default null */
  max_grad_norm?: number | null;
  /** Limit each gradient to this magnitude. @default null */
  max_grad_value?: number | null;
  /** The factor by which the gradients are too large: fixed, or dynamic as `{}`. @default null */
  loss_scale?: number | DynamicScale | null;
  /** Skip the whole step on a non-finite gradient, as clipping and scaling do. @default false */
  skip_non_finite?: boolean;
  /** Multiplies every gradient: 1/n after accumulating n batches. @default 1 */
  grad_scale?: number;
  /** Zero every gradient in the step. @default false */
  zero_grads?: boolean;
  /** Warm-up and decay of every group's rate. */
  schedule?: Schedule;
  /** Multiplies every rate, for a schedule of your own. @default 1 */
  lr_scale?: number;
  /** Keep a moving average of the weights with this decay. @default null */
  ema_decay?: number | null;
  /** Seeds stochastic rounding. @default 0 */
  seed?: number;
  /** Keep each tensor's norms for the report. @default false */
  statistics?: boolean;
}

/** What an optimizer updates, and how. */
export interface Description {
  /** A group's number is its index. `null` holds the place of one that was removed. */
  groups: readonly (Group | null)[];
  tensors?: readonly Tensor[];
  options?: StepOptions;
}

/** A description with every default filled in. */
export interface FullDescription extends Description {
  groups: ((Required<Rule> & { precision: Required<Precision> }) | null)[];
  tensors: Required<Tensor>[];
  options: Required<StepOptions>;
}

/** Some bytes of a buffer. It can be a bind group's `resource` as it is. */
export interface BufferRange {
  buffer: GPUBuffer;
  offset: number;
  size: number;
}

/** A whole buffer or a part of one. `offset` is a multiple of 4, and `size` defaults to the rest. */
export type Range = GPUBuffer | { buffer: GPUBuffer; offset?: number; size?: number };

/** A tensor's values, whatever format they are stored in. */
export type Values = Float32Array | Float64Array | readonly number[];

/** One tensor's optimizer state. */
export interface State<Array = Float32Array> {
  /** The steps applied to this tensor. */
  step: number;
  /** The rule's arrays, by PyTorch's names. */
  arrays: Record<string, Array>;
}

/** L2 norms of one tensor, over the elements that a step updated. */
export interface Norms {
  /** Of the gradients, after unscaling and before clipping. */
  grad: number;
  /** Of the weights after the step. */
  weight: number;
  /** Of the step's change to the weights. */
  update: number;
}

/** How the last step went, with totals for the run. */
export interface Report {
  applied_steps: number;
  skipped_steps: number;
  /** Whether the last step was skipped. */
  skipped: boolean;
  /** Gradient elements that were infinite or NaN in the last step. */
  non_finite: number;
  /** The same over all steps. */
  total_non_finite: number;
  /** The norm after unscaling and before clipping, if the step was applied and worked it out. */
  grad_norm: number | null;
  /** The scale for the next backward pass. */
  loss_scale: number;
  /** The first group's rate in the last step. */
  lr: number;
  /** What the schedule and `lr_scale` multiplied every rate by in the last step. */
  lr_factor: number;
  /** Rows that started fresh in a resize because their origin was out of range. */
  invalid_rows: number;
  /** By name, each tensor that the last step updated. Empty without the option `statistics`. */
  statistics: Map<string, Norms>;
}

/** A report that has been recorded into an encoder. */
export interface PendingReport {
  /** Call this once the encoder is submitted. The optimizer stays free meanwhile. */
  read(): Promise<Report>;
}

/** A file's contents. */
export type Bytes = Uint8Array | ArrayBuffer | Blob;

/**
 * Which tensors' weights are saved or loaded. `"auto"` saves those that the optimizer owns, and
 * loads all that the checkpoint holds. `"all"` includes borrowed ones.
 */
export type Weights = "auto" | "owned" | "all" | "none";

export interface SaveOptions {
  /** @default "auto" */
  weights?: Weights;
}

/** How to load a checkpoint. The default continues the run exactly, or fails. */
export interface LoadOptions {
  /** @default "auto" */
  weights?: Weights;
  /** Round what this optimizer's formats cannot hold. @default false */
  allow_narrowing?: boolean;
  /** Keep this optimizer's rates and options instead of the saved ones. @default false */
  keep_options?: boolean;
  /** Start this optimizer's schedule from its first step. @default false */
  restart_schedule?: boolean;
}

/** How far a saved run had come. */
export interface Progress {
  applied_steps: number;
  /** The position in the schedule. */
  schedule_steps: number;
  skipped_steps: number;
  /** The loss scale, if it is dynamic. */
  loss_scale: number | null;
  /** Good steps since a dynamic loss scale last changed. */
  good_steps: number;
  total_non_finite: number;
  invalid_rows: number;
}

/** The tensors that only one side of a load has. */
export interface Unmatched {
  /** Those that the file lacks. They stay as they were. */
  missing: string[];
  /** Those that the optimizer lacks. */
  extra: string[];
}

export interface WeightsFileOptions {
  /** Gives each tensor another name, or `null` to leave it out. */
  rename?: (name: string) => string | null;
}

/** One tensor of a weights file. */
export interface StoredTensor {
  name: string;
  shape: number[];
  /** Its type, as safetensors names it: `F32`, `BF16`, `I64` and so on. */
  dtype: string;
}
