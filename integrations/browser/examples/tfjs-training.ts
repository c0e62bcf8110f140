// Trains one TensorFlow.js model twice from the same start: with its own Adam, and with fusestep's.

import * as tf from "@tensorflow/tfjs-core";
import { layers, type Sequential, sequential } from "@tensorflow/tfjs-layers";
import { FusedOptimizer } from "./tfjs-optimizer.js";

const ADAM = { lr: 0.02, betas: [0.9, 0.999], eps: 1e-7 } as const;

export interface Run {
  losses: number[];
  weights: Float32Array[];
}

function newModel(): Sequential {
  const dense = (units: number, activation: "tanh" | "linear", inputs: number) =>
    layers.dense({
      units,
      activation,
      inputShape: [inputs],
      weights: [
        tf.randomNormal([inputs, units], 0, inputs ** -0.5, "float32", units),
        tf.zeros([units]),
      ],
    });
  return sequential({
    layers: [dense(32, "tanh", 2), dense(16, "tanh", 32), dense(1, "linear", 16)],
  });
}

/** Fits the product of two numbers. */
async function fit(model: Sequential, optimizer: tf.Optimizer, steps: number): Promise<Run> {
  const inputs = tf.randomUniform([256, 2], -2, 2, "float32", 1);
  model.compile({ optimizer, loss: "meanSquaredError" });
  const { history } = await model.fit(inputs, tf.prod(inputs, 1, true), {
    epochs: steps,
    batchSize: 256,
    shuffle: false,
    verbose: 0,
  });
  const weights = await Promise.all(model.getWeights().map((tensor) => tensor.data<"float32">()));
  optimizer.dispose();
  return { losses: history.loss as number[], weights };
}

export async function trainBoth(steps: number): Promise<{ theirs: Run; ours: Run }> {
  const theirs = await fit(newModel(), tf.train.adam(ADAM.lr, ...ADAM.betas, ADAM.eps), steps);

  const model = newModel();
  const variables = model.trainableWeights.map((weight) => weight.read() as tf.Variable);
  const ours = await fit(
    model,
    await FusedOptimizer.create(variables, { rule: "adam", ...ADAM }),
    steps,
  );
  return { theirs, ours };
}
