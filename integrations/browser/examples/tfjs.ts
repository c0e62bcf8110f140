// Prints the losses of `tfjs-training.ts` side by side: `npm run example`.

import { startTensorFlow } from "./node-device.js";
import { trainBoth } from "./tfjs-training.js";

const device = await startTensorFlow();
const { theirs, ours } = await trainBoth(101);
const rows = ours.losses.map((loss, step) => ({
  step,
  "TensorFlow.js": theirs.losses[step]?.toFixed(6),
  fusestep: loss.toFixed(6),
}));
console.table(rows.filter(({ step }) => step % 10 === 0));
device.destroy();
