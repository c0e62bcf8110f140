// tsc holds the lists below to the declared types, and the tests hold them to the core.

import assert from "node:assert/strict";
import { test } from "node:test";
import type * as T from "fusestep";
import { Checkpoint, Optimizer } from "fusestep";
import { device } from "./support/device.js";

function assertKeys<Type>(value: unknown, keys: Record<keyof Type, 0>): void {
  assert.deepEqual(Object.keys(value as object).sort(), Object.keys(keys).sort());
}

test("the declared types have the core's fields", async () => {
  const optimizer = await Optimizer.create(device, {
    groups: [{ rule: "sgd" }],
    tensors: [{ name: "w", shape: [1] }],
    options: { loss_scale: {}, statistics: true },
  });
  await optimizer.step();
  const { groups, tensors, options } = optimizer.description();
  const report = await optimizer.report();
  const progress = (await Checkpoint.from(await optimizer.save())).progress();
  optimizer.destroy();

  assertKeys<T.Tensor>(tensors[0], { name: 0, shape: 0, group: 0, storage: 0 });
  assertKeys<T.Precision>(groups[0]?.precision, {
    params: 0,
    grads: 0,
    state: 0,
    master_weights: 0,
    rounding: 0,
  });
  assertKeys<T.StepOptions>(options, {
    ...{ max_grad_norm: 0, max_grad_value: 0, loss_scale: 0, skip_non_finite: 0, grad_scale: 0 },
    ...{ zero_grads: 0, schedule: 0, lr_scale: 0, ema_decay: 0, seed: 0, statistics: 0 },
  });
  assertKeys<T.DynamicScale>(options.loss_scale, {
    init_scale: 0,
    growth_factor: 0,
    backoff_factor: 0,
    growth_interval: 0,
  });
  assertKeys<T.Report>(report, {
    ...{ applied_steps: 0, skipped_steps: 0, skipped: 0, non_finite: 0, total_non_finite: 0 },
    ...{ grad_norm: 0, loss_scale: 0, lr: 0, lr_factor: 0, invalid_rows: 0, statistics: 0 },
  });
  assertKeys<T.Norms>(report.statistics.get("w"), { grad: 0, weight: 0, update: 0 });
  assertKeys<T.Progress>(progress, {
    ...{ applied_steps: 0, schedule_steps: 0, skipped_steps: 0, loss_scale: 0, good_steps: 0 },
    ...{ total_non_finite: 0, invalid_rows: 0 },
  });
});

test("the core takes every declared kind of schedule", async () => {
  const ramp = { steps: 5, from: 1, to: 0.5 };
  const schedules: T.Schedule[] = [
    { warmup_steps: 2, decay: "constant" },
    { decay: { linear: { steps: 5, end_factor: 0.5 } } },
    { decay: { cosine: { steps: 5, end_factor: 0.5 } } },
    { decay: { exponential: { gamma: 0.9 } } },
    { segments: [{ constant: { steps: 5, factor: 1 } }, { exponential: { from: 1, gamma: 0.9 } }] },
    {
      segments: [
        { polynomial: { ...ramp, power: 2 } },
        { inverse_sqrt: { from: 1, timescale: 9 } },
      ],
    },
    {
      segments: [{ linear: ramp }, { cosine: ramp }, { sqrt: ramp }],
      restarts: { first_segment: 1, cycles: 3, stretch: 2, gamma: 0.5 },
    },
  ];
  for (const schedule of schedules) {
    const optimizer = await Optimizer.create(device, {
      groups: [{ rule: "sgd" }],
      options: { schedule },
    });
    const described = optimizer.description();
    await optimizer.setOptions(described.options);
    assert.deepEqual(optimizer.description(), described);
    optimizer.destroy();
  }
});

test("what tsc refuses, the core refuses too", async () => {
  const groups: T.Group[] = [
    // @ts-expect-error
    { rule: "adan" },
    // @ts-expect-error
    { rule: "adam", momentum: 0.9 },
    // @ts-expect-error
    { rule: "adam", betas: [0.9] },
    // @ts-expect-error
    { rule: "sgd", nesterov: 1 },
  ];
  for (const group of groups) await assert.rejects(Optimizer.create(device, { groups: [group] }));
});
