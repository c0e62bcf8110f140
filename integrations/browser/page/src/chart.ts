// The loss curve.

import uPlot from "uplot";

/** Past this many points the curve is thinned evenly, so that a long run stays quick to draw. */
const MAX_POINTS = 2000;
const GREY = "#888";

export class LossChart {
  readonly #plot: uPlot;
  #points: { step: number; loss: number }[] = [];

  constructor(box: HTMLElement) {
    const lines = { stroke: "#8883", width: 1 };
    const axis = { stroke: GREY, grid: lines, ticks: lines };
    const powers = (_: uPlot, splits: (number | null)[]): string[] =>
      splits.map((split) => split?.toExponential(0) ?? "");
    const options: uPlot.Options = {
      width: 0,
      height: 0,
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: (_, first, last) => [first, Math.max(last, first + 100)] },
        y: { distr: 3 },
      },
      axes: [
        { ...axis, size: 30, space: 70 },
        { ...axis, values: powers },
      ],
      series: [{}, { stroke: "#2f6fdd", width: 2, points: { show: false } }],
    };
    this.#plot = new uPlot(options, [[], []], box);
    new ResizeObserver(() =>
      this.#plot.setSize({ width: box.clientWidth, height: box.clientHeight }),
    ).observe(box);
  }

  clear(): void {
    this.#points = [];
  }

  add(step: number, loss: number): void {
    // A logarithmic axis has no place for the others.
    if (loss > 0 && Number.isFinite(loss)) this.#points.push({ step, loss });
    if (this.#points.length > MAX_POINTS) {
      const start = this.#points[0]?.step ?? 0;
      const slot = (at = -Infinity): number =>
        Math.floor(((at - start) * MAX_POINTS) / 2 / (step - start + 1));
      this.#points = this.#points.filter(
        (point, at, all) => slot(point.step) !== slot(all[at - 1]?.step),
      );
    }
    const points = this.#points;
    this.#plot.setData([points.map((point) => point.step), points.map((point) => point.loss)]);
  }
}
