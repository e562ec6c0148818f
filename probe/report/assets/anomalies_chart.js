// The monitor's chart: one tensor's norm over steps, with a line for each rank.
"use strict";

const RANK_COLOURS = ["#1f77d0", "#e0701a", "#22a06b", "#9a5fd6", "#c9a400", "#1aa7b8", "#d9559b", "#7d8590"];
const LOGARITHMIC_FROM = 20; // times the smallest norm

class NormChart {
  constructor(run, columns) {
    Object.assign(this, { run, columns, lines: [], flagged: [], column: 0 });
    this.middles = columns.spans.map(([first, last]) => (first + last) / 2);
    this.plots = new Map(); // a linear one and a logarithmic one, since uPlot cannot change a scale's kind
    addEventListener("resize", () => this.plots.forEach((one) => one.setSize({ width: one.width, height: this.height() })));
  }

  height() {
    return Math.round(Math.min(Math.max(innerHeight * 0.26, 110), 260));
  }

  /** `flagged` are the steps of its anomalies. */
  show(series, flagged, column) {
    this.lines = this.run.ranks.map((_, index) => normsOf(series, index));
    Object.assign(this, { flagged, column });
    const finite = this.lines.map((line) => line.map((norm) => (Number.isFinite(norm) ? norm : null)));
    const norms = finite.flat().filter((norm) => norm !== null);
    const isLogarithmic = Math.min(...norms) > 0 && Math.max(...norms) > LOGARITHMIC_FROM * Math.min(...norms);
    if (!this.plots.has(isLogarithmic)) this.plots.set(isLogarithmic, this.newPlot(isLogarithmic));
    this.plot = this.plots.get(isLogarithmic);
    for (const one of this.plots.values()) one.root.parentElement.hidden = one !== this.plot;
    this.plot.batch(() => this.plot.setData([this.middles, ...finite]));
    this.plot.setLegend({ idx: column });
  }

  newPlot(isLogarithmic) {
    const holder = byId("chart").appendChild(el("div"));
    const [low, high] = [this.columns.spans[0][0], this.columns.spans.at(-1)[1]];
    const spare = Math.max((high - low) / 200, 0.5);
    const shown = (norm) => (norm == null ? "–" : figure(norm, 4));
    const tick = (norm) => (norm == null ? "" : figure(norm, 5));
    const options = {
      height: this.height(),
      padding: [8, 24, 0, 0],
      cursor: { y: false, drag: { x: false, y: false } },
      scales: {
        x: { time: false, range: () => [low - spare, high + spare] },
        y: { distr: isLogarithmic ? 3 : 1 },
      },
      axes: [
        axis({ size: 24, incrs: WHOLE_STRIDES, space: LABEL_SPACE, values: (_, steps) => steps.map(String) }),
        axis({ size: 80, space: 24, values: (_, norms) => norms.map(tick) }),
      ],
      series: [
        { label: "at", value: (_, __, ___, column) => this.columns.describe(column ?? this.column) },
        ...this.run.ranks.map((rank, index) => ({
          label: `rank ${rank}`,
          stroke: RANK_COLOURS[index],
          value: (_, __, ___, column) => shown(this.lines[index]?.[column ?? this.column]),
        })),
      ],
      hooks: { drawAxes: [(chart) => this.drawMarks(chart)] },
    };
    return plot(holder, options, [this.middles, ...this.run.ranks.map(() => this.middles.map(() => null))]);
  }

  drawMarks(chart) {
    const { ctx, bbox } = chart;
    const bars = (steps, fill, width) => {
      ctx.fillStyle = fill;
      for (const step of new Set(steps)) ctx.fillRect(chart.valToPos(step, "x", true) - width / 2, bbox.top, width, bbox.height);
    };
    const isBroken = (column) => this.lines.some((line) => line[column] !== null && !Number.isFinite(line[column]));
    ctx.save();
    bars(this.middles.filter((_, column) => isBroken(column)), `${colour("ink")}55`, 4);
    bars(this.flagged, `${colour("bad")}55`, 4);
    bars([this.middles[this.column]], colour("muted"), 1);
    ctx.setLineDash([5, 4]);
    Object.assign(ctx, { strokeStyle: colour("other"), lineWidth: 2 });
    ctx.beginPath();
    for (const run of this.run.runs.slice(1)) {
      const x = Math.min(Math.max(chart.valToPos(run.first_step - 0.5, "x", true), bbox.left), bbox.left + bbox.width);
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
    }
    ctx.stroke();
    ctx.restore();
  }
}
