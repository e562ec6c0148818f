// The page of `msprobe anomalies`: one metric's norm over steps, and a heat map of all metrics of a scope.
"use strict";

const RANK_COLOURS = ["#1f77d0", "#e0701a", "#22a06b", "#9a5fd6", "#c9a400", "#1aa7b8", "#d9559b", "#7d8590"];
const FULL_COLOUR = 2; // decades from the median

const norms = (series, rankIndex) => series.norms[rankIndex].map((value) => (value === null ? null : number(value)));

/** For each column, the largest norm of the chosen ranks. NaN beats all. */
function largest(series, rankIndices) {
  const lists = rankIndices.map((index) => norms(series, index));
  return lists[0].map((_, column) => {
    const values = lists.map((list) => list[column]).filter((value) => value !== null);
    return values.length ? Math.max(...values) : null;
  });
}

function median(values) {
  const usable = values.filter((value) => value > 0 && value < Infinity).sort((a, b) => a - b);
  return usable.length ? usable[usable.length >> 1] : 1;
}

/** A colour, and its opacity. */
function shade(ratio, palette) {
  if (!Number.isFinite(ratio)) return [palette.ink, 1];
  const decades = Math.log10(ratio);
  return [decades > 0 ? palette.bad : palette.accent, 0.03 + 0.97 * Math.min(Math.abs(decades) / FULL_COLOUR, 1)];
}

class Monitoring {
  constructor(run) {
    this.run = run;
    const scopes = [...new Set(run.series.map((series) => series.scope))];
    byId("scope").append(...scopes.map((scope) => el("option", {}, scope)));
    byId("rank").append(el("option", { value: "" }, "largest of all"));
    byId("rank").append(...run.ranks.map((rank, index) => el("option", { value: index }, String(rank))));
    for (const id of ["scope", "rank", "filter"]) byId(id).addEventListener("input", () => this.drawMap());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.drawMap());
    byId("cells").addEventListener("mousemove", (event) => this.describe(event));
    byId("cells").addEventListener("click", (event) => this.choose(this.cellAt(event)[0].series));
    document.querySelectorAll("#anomalies tbody tr").forEach((row, index) => {
      const show = () => this.reveal(this.seriesOf(run.anomalies[index]));
      row.addEventListener("click", show);
      row.addEventListener("keydown", (event) => event.key === "Enter" && show());
    });
    const marks = [0, 0.25, 0.5, 0.75, 1].map((share) => run.steps[Math.round(share * (run.steps.length - 1))]);
    byId("steps").append(...[...new Set(marks)].map((step) => el("span", {}, `step ${step}`)));
    if (run.width > 1) byId("thinning").textContent = `Each point is the largest norm of ${run.width} steps.`;
    const first = run.anomalies.map((anomaly) => this.seriesOf(anomaly)).find(Boolean);
    this.reveal(first ?? run.series.find((series) => series.scope === "reduced") ?? run.series[0]);
  }

  seriesOf({ name, kind }) {
    return this.run.series.find((series) => series.name === name && series.kind === kind);
  }

  reveal(series) {
    if (!series) return;
    byId("scope").value = series.scope;
    byId("filter").value = "";
    this.drawMap();
    this.choose(series);
    const index = this.rows.findIndex((row) => row.series === series);
    const frame = byId("map").parentElement;
    frame.scrollTop = (index / this.rows.length) * frame.scrollHeight - frame.clientHeight / 2;
  }

  choose(series) {
    this.chosen = series;
    byId("chosen").textContent = `${series.name} (${series.scope})`;
    for (const row of this.rows) row.label.classList.toggle("chosen", row.series === series);
    this.drawChart(series);
  }

  drawChart(series) {
    const { ranks, steps, width, anomalies } = this.run;
    const lines = ranks.map((_, index) => norms(series, index));
    const finite = lines.map((line) => line.map((value) => (Number.isFinite(value) ? value : null)));
    const values = finite.flat().filter((value) => value !== null);
    const isWide = Math.min(...values) > 0 && Math.max(...values) > 20 * Math.min(...values);
    const broken = steps.filter((_, column) => lines.some((line) => line[column] !== null && !Number.isFinite(line[column])));
    const flagged = anomalies.filter((one) => this.seriesOf(one) === series).map(({ step }) => step - (step % width));
    const mark = (chart, where, name) => {
      chart.ctx.fillStyle = `${colour(name)}55`;
      for (const step of where) chart.ctx.fillRect(chart.valToPos(step, "x", true) - 2, chart.bbox.top, 4, chart.bbox.height);
    };
    this.chart?.destroy();
    const holder = el("div");
    byId("chart").replaceChildren(holder);
    this.chart = plot(
      holder,
      {
        height: 260,
        scales: { x: { time: false }, y: { distr: isWide ? 3 : 1 } },
        axes: [axis({ label: "step" }), axis({ size: 70, values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : figure(tick, 5).replace(/\.?0+e/, "e"))) })],
        series: [
          { label: "step" },
          ...ranks.map((rank, index) => ({
            label: `rank ${rank}`,
            stroke: RANK_COLOURS[index],
            value: (_, __, ___, column) => (lines[index][column] == null ? "–" : figure(lines[index][column], 4)),
          })),
        ],
        hooks: { drawClear: [(chart) => mark(chart, broken, "ink"), (chart) => mark(chart, flagged, "bad")] },
      },
      [steps, ...finite],
    );
  }

  drawMap() {
    const { ranks, steps, series: all } = this.run;
    const rankIndices = byId("rank").value === "" ? [...ranks.keys()] : [Number(byId("rank").value)];
    const shown = all.filter((series) => series.scope === byId("scope").value && series.name.includes(byId("filter").value));
    this.rows = shown.map((series) => {
      const values = largest(series, rankIndices);
      const attributes = { title: series.name, class: series === this.chosen ? "chosen" : null, onclick: () => this.choose(series) };
      return { series, values, usual: median(values), label: el("div", attributes, series.name) };
    });
    byId("names").replaceChildren(...this.rows.map((row) => row.label));
    const canvas = Object.assign(byId("cells"), { width: steps.length, height: this.rows.length });
    canvas.style.height = `calc(${this.rows.length} * var(--row))`;
    const context = canvas.getContext("2d");
    const palette = Object.fromEntries(["ink", "bad", "accent"].map((name) => [name, colour(name)]));
    this.rows.forEach(({ values, usual }, y) =>
      values.forEach((value, x) => {
        if (value === null) return;
        [context.fillStyle, context.globalAlpha] = shade(value / usual, palette);
        context.fillRect(x, y, 1, 1);
      }),
    );
    const key = { "1/100": 0.01, "1/10": 0.1, median: 1, "10x": 10, "100x": 100, "NaN or Inf": NaN };
    byId("key").replaceChildren(
      ...Object.entries(key).flatMap(([text, ratio]) => {
        const swatch = el("i");
        [swatch.style.background, swatch.style.opacity] = shade(ratio, palette);
        return [swatch, text];
      }),
    );
  }

  cellAt(event) {
    const box = byId("cells").getBoundingClientRect();
    const index = (offset, size, count) => Math.max(0, Math.min(Math.floor((offset / size) * count), count - 1));
    const row = this.rows[index(event.clientY - box.top, box.height, this.rows.length)];
    return [row, index(event.clientX - box.left, box.width, this.run.steps.length)];
  }

  describe(event) {
    const [{ series, values, usual }, column] = this.cellAt(event);
    const value = values[column];
    const text = value === null ? "not recorded" : `norm ${figure(value, 4)}, ${figure(value / usual)}x its median`;
    byId("pointed").textContent = `${series.name}, step ${this.run.steps[column]}: ${text}`;
  }
}

load("run").then((run) => run.series.length && new Monitoring(run));
