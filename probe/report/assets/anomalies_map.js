// The monitor's heat map: a row for each tensor, and a column for one step or several.
"use strict";

const FULL_COLOUR = 2; // decades from the reference
const REFERENCE_COLUMNS = 10;
const SETTLING_COLUMNS = 3; // these count as usual whatever they hold, unless an anomaly came before
const USUAL_WITHIN = 3; // times the reference
const MOST_LINES = 4; // of a name
const LABEL_SPACE = 70; // pixels from one step label to the next

const normsOf = (series, rankIndex) => series.norms[rankIndex].map((value) => (value === null ? null : number(value)));

/**
 * For each column, the norm that it is held against, or null if nothing came before it.
 * Only earlier columns count, and none that stood out, so a lasting fault never comes to look normal.
 */
function referenceNorms(norms, { restarts, firstAnomaly, followsDrift }) {
  let [kept, reference] = [[], null];
  return norms.map((norm, column) => {
    if (restarts.has(column)) [kept, reference] = [[], null];
    const before = reference;
    const isSettling = !kept.length || (kept.length < SETTLING_COLUMNS && (firstAnomaly < 0 || column < firstAnomaly));
    const isUsual = norm <= before * USUAL_WITHIN && norm >= before / USUAL_WITHIN;
    if (norm > 0 && norm < Infinity && (isSettling || isUsual) && (followsDrift || kept.length < REFERENCE_COLUMNS)) {
      kept = [...kept.slice(1 - REFERENCE_COLUMNS), norm];
      reference = [...kept].sort((a, b) => a - b)[(kept.length - 1) >> 1];
    }
    return before;
  });
}

/** How many decades a norm lies above its reference. NaN for a norm that is NaN or Inf. */
function decadesOff(norm, reference) {
  if (!Number.isFinite(norm)) return NaN;
  return reference === null ? 0 : Math.log10(norm / reference);
}

/** A colour, and its opacity. */
function shade(decades, palette) {
  if (Number.isNaN(decades)) return [palette.ink, 1];
  return [decades > 0 ? palette.bad : palette.accent, 0.03 + 0.97 * Math.min(Math.abs(decades) / FULL_COLOUR, 1)];
}

/** The steps of the columns, and of the runs. */
class StepColumns {
  constructor({ spans, runs }) {
    this.spans = spans;
    this.runs = runs;
    this.length = spans.length;
  }

  /** The column that holds this step, or else the next one; -1 if there is none. */
  columnOf(step) {
    return this.spans.findIndex(([, last]) => last >= step);
  }

  /** "step 7" or "steps 1236–1239", and which run that is. */
  describe(column) {
    const [first, last] = this.spans[column];
    const steps = (offset) => (first === last ? `step ${first - offset}` : `steps ${first - offset}–${last - offset}`);
    const runs = this.runs.filter((run) => run.first_step <= last && first < (run.end ?? Infinity));
    if (!runs.length) return steps(0);
    if (runs.length === 1 && runs[0].offset) return `${steps(0)} (${steps(runs[0].offset)} of run ${runs[0].number})`;
    return `${steps(0)} (run ${runs.map((run) => run.number).join(" and ")})`;
  }

  /** Round steps, at most `count`, each with its place as a share of the width. */
  labels(count) {
    const [low, high] = [this.spans[0][0], this.spans.at(-1)[1]];
    const stride = WHOLE_STRIDES.find((size) => size * count >= high - low) ?? high - low;
    const labels = [];
    for (let round = Math.ceil(low / stride) * stride; round <= high; round += stride) {
      const column = this.columnOf(round);
      const [first, last] = this.spans[column];
      const step = Math.max(round, first);
      const share = (column + (step - first + 0.5) / (last - first + 1)) / this.length;
      if (!labels.length || share - labels.at(-1).share >= 0.7 / count) labels.push({ step, share });
    }
    return labels.length ? labels : [{ step: low, share: 0.5 / this.length }];
  }
}

const WHOLE_STRIDES = [...Array(13).keys()].flatMap((power) => [1, 2, 5].map((digit) => digit * 10 ** power));

class NormMap {
  /** `onChoose(series, column)` is called when the user moves the cursor. */
  constructor(run, columns, onChoose) {
    Object.assign(this, { run, columns, onChoose, rows: [], row: -1, column: 0 });
    const starts = run.runs.slice(1).filter((one) => columns.columnOf(one.first_step) >= 0);
    // A run that the monitor numbered on from the one before has begun afresh, as far as anything shows.
    this.restarts = new Set(starts.filter((one) => one.offset).map((one) => columns.columnOf(one.first_step)));
    this.firstAnomaly = run.anomalies.length ? columns.columnOf(run.anomalies[0].step) : -1;
    for (const start of starts) {
      const line = el("div");
      line.style.left = `${(100 * columns.columnOf(start.first_step)) / columns.length}%`;
      byId("run-starts").append(line);
    }
    const cells = byId("cells");
    cells.addEventListener("mousemove", (event) => this.describe(...this.cellAt(event)));
    cells.addEventListener("mouseleave", () => this.describe(this.row, this.column));
    cells.addEventListener("click", (event) => this.move(...this.cellAt(event)));
    byId("frame").addEventListener("keydown", (event) => this.press(event));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.paint());
    new ResizeObserver(() => this.labelSteps()).observe(byId("steps"));
    addEventListener("resize", () => this.fitNames());
  }

  show(shown, rankIndices, followsDrift) {
    const chosen = this.rows[this.row]?.series;
    this.followsDrift = followsDrift;
    this.rows = shown.map((series, row) => ({
      series,
      cells: this.cellsOf(series, rankIndices),
      label: el("div", { onclick: () => this.move(row, this.column) }, series.label),
    }));
    byId("names").replaceChildren(...this.rows.map((row) => row.label));
    byId("frame").hidden = !shown.length;
    this.fitNames();
    this.paint();
    this.point(chosen, this.column);
  }

  /** Gives all rows the lines that the longest name needs. Cut short, the names of two layers would read the same. */
  fitNames() {
    const { style } = byId("frame");
    const isCut = ({ label }) => label.scrollHeight > label.clientHeight + 2;
    let lines = 0;
    do style.setProperty("--lines", ++lines);
    while (lines < MOST_LINES && this.rows.some(isCut));
  }

  /** For each column, the reading of the rank that is furthest from its own reference, or null. NaN beats all. */
  cellsOf(series, rankIndices) {
    const cells = Array(this.columns.length).fill(null);
    const distance = (decades) => (Number.isNaN(decades) ? Infinity : Math.min(Math.abs(decades), 1e9));
    for (const rankIndex of rankIndices) {
      const norms = normsOf(series, rankIndex);
      const references = referenceNorms(norms, this);
      norms.forEach((norm, column) => {
        if (norm === null) return;
        const decades = decadesOff(norm, references[column]);
        if (cells[column] && distance(cells[column].decades) >= distance(decades)) return;
        cells[column] = { rank: this.run.ranks[rankIndex], norm, reference: references[column], decades };
      });
    }
    return cells;
  }

  paint() {
    const canvas = Object.assign(byId("cells"), { width: this.columns.length, height: this.rows.length });
    canvas.style.height = `calc(${this.rows.length} * var(--row))`;
    const context = canvas.getContext("2d");
    const palette = Object.fromEntries(["ink", "bad", "accent"].map((name) => [name, colour(name)]));
    this.rows.forEach(({ cells }, y) =>
      cells.forEach((cell, x) => {
        if (cell === null) return;
        [context.fillStyle, context.globalAlpha] = shade(cell.decades, palette);
        context.fillRect(x, y, 1, 1);
      }),
    );
    const key = { "1/100": -2, "1/10": -1, unchanged: 0, "10x": 1, "100x": 2, "NaN or Inf": NaN };
    byId("key").replaceChildren(
      ...Object.entries(key).flatMap(([text, decades]) => {
        const [swatch, [fill, opacity]] = [el("i"), shade(decades, palette)];
        swatch.style.background = `color-mix(in srgb, ${fill} ${100 * opacity}%, transparent)`;
        return [swatch, text];
      }),
    );
  }

  labelSteps() {
    const count = Math.max(Math.floor(byId("steps").clientWidth / LABEL_SPACE), 1);
    byId("steps").replaceChildren(
      ...this.columns.labels(count).map(({ step, share }) => {
        const label = el("span", {}, String(step));
        label.style.left = `${100 * share}%`;
        return label;
      }),
    );
  }

  /** Puts the cursor on a cell. If the filter hides that series, there is no cursor. */
  point(series, column) {
    this.rows[this.row]?.label.classList.remove("chosen");
    [this.row, this.column] = [this.rows.findIndex((row) => row.series === series), column];
    const cursor = Object.assign(byId("cursor"), { hidden: this.row < 0 });
    this.describe(this.row, column);
    if (this.row < 0) return;
    this.rows[this.row].label.classList.add("chosen");
    cursor.style.top = `calc(${this.row} * var(--row))`;
    cursor.style.left = `${(100 * column) / this.columns.length}%`;
    cursor.style.width = `${100 / this.columns.length}%`;
  }

  /** Scrolls the map alone, and not the page. */
  scrollToCursor({ centred = false } = {}) {
    const frame = byId("frame");
    const [view, cursor] = [frame.getBoundingClientRect(), byId("cursor").getBoundingClientRect()];
    const top = view.top + byId("axis").offsetHeight;
    if (centred) frame.scrollTop += cursor.top - (top + view.bottom) / 2;
    else frame.scrollTop += Math.min(cursor.top - top - 3, 0) || Math.max(cursor.bottom - view.bottom + 3, 0);
  }

  move(row, column) {
    const within = (index, count) => Math.max(0, Math.min(index, count - 1));
    this.point(this.rows[within(row, this.rows.length)].series, within(column, this.columns.length));
    this.onChoose(this.rows[this.row].series, this.column);
    this.scrollToCursor();
  }

  press(event) {
    const stride = event.shiftKey ? 10 : 1;
    const page = Math.max(Math.floor(byId("frame").clientHeight / this.rows[0].label.offsetHeight) - 2, 1);
    const moves = {
      ArrowUp: [-1, 0],
      ArrowDown: [1, 0],
      PageUp: [-page, 0],
      PageDown: [page, 0],
      ArrowLeft: [0, -stride],
      ArrowRight: [0, stride],
      Home: [0, -Infinity],
      End: [0, Infinity],
    };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    this.move(this.row + moves[event.key][0], this.column + moves[event.key][1]);
  }

  cellAt(event) {
    const box = byId("cells").getBoundingClientRect();
    const index = (offset, size, count) => Math.max(0, Math.min(Math.floor((offset / size) * count), count - 1));
    const row = index(event.clientY - box.top, box.height, this.rows.length);
    return [row, index(event.clientX - box.left, box.width, this.columns.length)];
  }

  describe(row, column) {
    if (row < 0) return byId("pointed").replaceChildren();
    const { series, cells } = this.rows[row];
    const cell = cells[column];
    const rank = cell && this.run.ranks.length > 1 ? `, rank ${cell.rank}` : "";
    const [first, last] = this.columns.spans[column];
    const reading = cell ? `${first < last ? "largest norm" : "norm"} ${this.against(cell)}` : "not recorded";
    const text = `${series.label}, ${this.columns.describe(column)}${rank}: ${reading}`;
    byId("pointed").replaceChildren(...text.split(" ").flatMap((word) => [el("span", { class: "word" }, word), " "]));
  }

  against({ norm, reference }) {
    const shown = figure(norm, 4);
    if (reference === null) return Number.isFinite(norm) ? `${shown}, with no earlier norm above 0 to compare` : shown;
    const what = `its ${this.followsDrift ? "usual" : "early"} ${figure(reference, 4)}`;
    const ratio = norm / reference;
    if (!(ratio > 0 && ratio < Infinity)) return `${shown}, against ${what}`;
    return `${shown}, ${ratio >= 100 && ratio < 1e7 ? Math.round(ratio).toLocaleString("en") : figure(ratio, 3)}x ${what}`;
  }
}
