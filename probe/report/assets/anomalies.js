// The page of `msprobe anomalies`: joins the list of anomalies, the controls, the chart and the map.
"use strict";

class Monitoring {
  constructor(run) {
    this.run = run;
    this.columns = new StepColumns(run);
    this.chart = new NormChart(run, this.columns);
    this.map = new NormMap(run, this.columns, (series, column) => {
      this.drawChart(series, column);
      byId("explorer").scrollIntoView({ block: "nearest" });
    });

    const scopes = [...new Set(run.series.map((series) => series.scope))];
    const named = (scope) => (run.meanings[scope] === scope ? scope : `${run.meanings[scope]} (${scope})`);
    byId("scope").append(...scopes.map((scope) => el("option", { value: scope }, named(scope))));
    byId("rank").append(el("option", { value: "" }, "furthest off"));
    byId("rank").append(...run.ranks.map((rank, index) => el("option", { value: index }, String(rank))));
    byId("rank-choice").hidden = run.ranks.length < 2;
    for (const id of ["scope", "rank", "reference"]) byId(id).addEventListener("change", () => this.filter());
    byId("filter").addEventListener("input", () => this.filter());
    const width = Math.max(...run.spans.map(([first, last]) => last - first + 1));
    if (width > 1) byId("thinning").textContent = `Each point and column is the largest norm of ${width} steps.`;

    document.querySelectorAll("#anomalies tbody tr").forEach((row, index) => this.link(row, run.anomalies[index]));
    const first = run.anomalies.find((anomaly) => this.seriesOf(anomaly));
    if (first) this.reveal(this.seriesOf(first), first.step);
    else this.reveal(run.series.find((series) => series.scope === "reduced") ?? run.series[0], Infinity);
  }

  /** None for a tensor that is not drawn, such as one of integers. */
  seriesOf({ name, kind }) {
    return this.run.series.find((series) => series.name === name && series.kind === kind);
  }

  link(row, anomaly) {
    if (!this.seriesOf(anomaly)) return;
    const open = (event) => {
      event.preventDefault();
      this.reveal(this.seriesOf(anomaly), anomaly.step);
      byId("explorer").scrollIntoView({ block: "nearest" });
      byId("frame").focus({ preventScroll: true });
    };
    row.tabIndex = 0;
    row.addEventListener("click", (event) => getSelection().isCollapsed && open(event));
    row.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && open(event));
  }

  reveal(series, step) {
    const found = this.columns.columnOf(step);
    const column = found < 0 ? this.columns.length - 1 : found;
    [byId("scope").value, byId("filter").value, byId("rank").value] = [series.scope, "", ""];
    this.drawMap();
    this.map.point(series, column);
    this.drawChart(series, column);
    this.map.scrollToCursor({ centred: true });
  }

  /** The chart follows the controls, so that it always shows a row of the map. */
  filter() {
    this.drawMap();
    if (this.map.row < 0 && this.map.rows.length) {
      this.map.point(this.map.rows[0].series, this.map.column);
      this.drawChart(this.map.rows[0].series, this.map.column);
    }
    this.map.scrollToCursor();
  }

  drawMap() {
    const [scope, rank, text] = ["scope", "rank", "filter"].map((id) => byId(id).value);
    const wanted = text.trim().toLowerCase();
    const has = (name) => name.toLowerCase().includes(wanted);
    const matches = this.run.series.filter((series) => has(series.label) || has(series.name));
    const shown = matches.filter((series) => series.scope === scope);
    this.map.show(shown, rank === "" ? [...this.run.ranks.keys()] : [Number(rank)], byId("reference").value === "usual");
    const others = [...new Set(matches.map((series) => this.run.meanings[series.scope]))];
    const elsewhere = others.length ? ` There are matches under: ${others.join(", ")}.` : "";
    byId("no-match").textContent = shown.length ? "" : `No name here contains "${text.trim()}".${elsewhere}`;
    byId("no-match").hidden = shown.length > 0;
  }

  drawChart(series, column) {
    byId("chosen").textContent = `${series.label} (${this.run.meanings[series.scope]})`;
    const own = this.run.anomalies.filter(({ name, kind }) => name === series.name && kind === series.kind);
    this.chart.show(series, own.map((anomaly) => anomaly.step), column);
  }
}

/** If the browser refuses the clipboard, the command is left selected for Ctrl+C. */
async function copyDumpCommand() {
  try {
    await navigator.clipboard.writeText(byId("command").textContent);
    byId("copy").textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(byId("command"));
    byId("copy").textContent = "Press Ctrl+C";
  }
}

byId("copy")?.addEventListener("click", copyDumpCommand);
load("run").then((run) => run.series.length && new Monitoring(run));
