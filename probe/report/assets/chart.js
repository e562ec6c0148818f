// Each record's figure in execution order, on a log scale, over the band that rounding explains.
// uPlot gives axes, cursor and zoom. The points are drawn here: each grade has a shape, and a pixel is drawn once.

const REACH = 14; // pixels within which a click hits a point
const DECADES = 24; // at most; smaller figures lie on the lowest line

const SHAPES = {
  [DIFFERS]: [
    [-0.9, -0.9],
    [0.9, -0.9],
    [0.9, 0.9],
    [-0.9, 0.9],
  ],
  [INHERITS]: [
    [0, -1.3],
    [1.2, 0.9],
    [-1.2, 0.9],
  ],
  [SUSPECT]: [
    [0, -1.3],
    [1.3, 0],
    [0, 1.3],
    [-1.3, 0],
  ],
  [IDENTICAL]: [
    [-1, -0.4],
    [1, -0.4],
    [1, 0.4],
    [-1, 0.4],
  ],
};

class Chart {
  constructor(container, onPick) {
    this.tip = el("div", { class: "tip", hidden: "" });
    this.plot = plot(
      container,
      {
        height: 260,
        legend: { show: false },
        cursor: { y: false, points: { show: false }, drag: { x: true, y: false, dist: 6 } },
        scales: {
          x: { time: false, range: (_, low, high) => this.padded(low, high) },
          y: { range: () => this.range() },
        },
        series: [{}, { paths: () => null, points: { show: false } }],
        axes: [
          axis({
            size: 28,
            grid: { show: false },
            incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)),
            space: 70,
          }),
          axis({ size: 70, splits: () => this.ticks(), values: (_, ticks) => ticks.map((tick) => this.label(tick)) }),
        ],
        hooks: { drawClear: [() => this.drawGround()], draw: [() => this.drawPoints()] },
      },
      [[], []],
    );
    const { over } = this.plot;
    over.append(this.tip);
    over.addEventListener("click", (event) => {
      const record = this.nearest(event);
      if (record !== null) onPick(record);
    });
    over.addEventListener("mousemove", (event) => this.hover(event));
    over.addEventListener("mouseleave", () => (this.tip.hidden = true));
  }

  show(sheet) {
    let [low, high] = [Infinity, -Infinity];
    for (const values of [sheet.measure, sheet.limit]) {
      for (const value of values) {
        if (!(value > 0 && value < (values === sheet.limit ? 1e5 : Infinity))) continue;
        low = Math.min(low, value);
        high = Math.max(high, value);
      }
    }
    if (low > high) [low, high] = [1e-8, 1e-2];
    this.high = Math.ceil(Math.log10(high) + 0.01);
    this.low = Math.max(Math.floor(Math.log10(low)), this.high - DECADES);
    this.stride = Math.ceil((this.high - this.low) / 8);
    this.hasInfinite = sheet.measure.includes(Infinity);
    this.sheet = sheet;
    this.heights = sheet.measure.map((value) => this.height(value));
    this.plot.batch(() => this.plot.setData([sheet.position, this.heights])); // so that the scales are set at once
  }

  choose(record) {
    this.chosen = record;
    const { min, max } = this.plot.scales.x;
    const at = this.sheet.position[record];
    if (at < min || at > max) this.zoom(1);
    else this.plot.redraw(false);
  }

  /** Around the chosen record. */
  zoom(factor) {
    const { min, max } = this.plot.scales.x;
    const width = Math.min(Math.max((max - min) * factor, 10), this.sheet.total);
    const start = Math.min(
      Math.max((this.sheet.position[this.chosen] ?? (min + max) / 2) - width / 2, 0),
      this.sheet.total - width,
    );
    this.plot.setScale("x", { min: start - 1, max: start + width });
  }

  padded(low, high) {
    const spare = Math.max((high - low) / 150, 0.5);
    return low == null ? [0, 1] : [low - spare, high + spare];
  }

  // Heights are powers of ten. Zero and infinity get a lane each, outside the scale.

  height(value) {
    if (value === 0) return this.low - this.stride;
    if (value === Infinity) return this.high + this.stride;
    return Math.min(Math.max(Math.log10(value), this.low), this.high + this.stride / 2);
  }

  range() {
    return this.sheet ? [this.low - this.stride * 1.4, this.high + this.stride * (this.hasInfinite ? 2 : 1)] : [0, 1];
  }

  ticks() {
    const ticks = [this.low - this.stride];
    for (let power = this.low; power <= this.high; power += this.stride) ticks.push(power);
    return this.sheet ? [...ticks, ...(this.hasInfinite ? [this.high + this.stride] : [])] : [];
  }

  label(tick) {
    return tick < this.low ? "0" : tick > this.high ? words.infinite : tick ? `1e${tick}` : "1";
  }

  /** Calls `visit(record, x, y)` for the records in view, in CSS pixels of the plotting area. */
  eachInView(visit) {
    const { plot: chart, sheet } = this;
    const { x, y } = chart.scales;
    const [width, height] = [chart.bbox.width / uPlot.pxRatio, chart.bbox.height / uPlot.pxRatio];
    for (let i = 0; i < (sheet?.length ?? 0); i++) {
      const share = (sheet.position[i] - x.min) / (x.max - x.min);
      if (share >= 0 && share <= 1) visit(i, share * width, ((y.max - this.heights[i]) / (y.max - y.min)) * height);
    }
  }

  inArea(draw) {
    const { ctx, bbox } = this.plot;
    ctx.save();
    ctx.beginPath();
    ctx.rect(bbox.left, bbox.top, bbox.width, bbox.height);
    ctx.clip();
    ctx.translate(bbox.left, bbox.top);
    ctx.scale(uPlot.pxRatio, uPlot.pxRatio);
    draw(ctx, bbox.width / uPlot.pxRatio, bbox.height / uPlot.pxRatio);
    ctx.restore();
  }

  /** The band, and a strip along the top that names the phases. */
  drawGround() {
    const columns = []; // for each pixel that has records: where it is, the highest limit, and the phase
    this.eachInView((i, x) => {
      if (columns.at(-1)?.x !== Math.round(x)) columns.push({ x: Math.round(x), limit: 0, phase: this.sheet.phase[i] });
      columns.at(-1).limit = Math.max(columns.at(-1).limit, this.sheet.limit[i] || 0);
    });
    this.inArea((ctx, width, height) => {
      const edge = (n) =>
        n <= 0 ? 0 : n >= columns.length ? width : Math.round((columns[n - 1].x + columns[n].x) / 2);
      let [limit, start] = [0, 0];
      ctx.font = "11px system-ui, sans-serif";
      ctx.textAlign = "left";
      ctx.textBaseline = "top";
      ctx.fillStyle = colour("band");
      columns.forEach((column, n) => {
        limit = column.limit || limit; // across records that have none
        const top = limit ? this.plot.valToPos(this.height(limit), "y") : height;
        ctx.fillRect(edge(n), top, edge(n + 1) - edge(n), height);
      });
      const [line, muted, faint] = ["line", "muted", "faint"].map(colour);
      columns.forEach((column, n) => {
        if (columns[n + 1]?.phase === column.phase) return;
        const end = edge(n + 1);
        ctx.fillStyle = column.phase === 1 ? line : faint;
        ctx.fillRect(start, 0, end - start, 15);
        ctx.fillStyle = muted;
        if (end - start > 64) ctx.fillText(["forward", "backward", "optimizer"][column.phase], start + 5, 2);
        start = end;
      });
    });
  }

  drawPoints() {
    const points = GRADES.map(() => new Map());
    let [count, chosen, loss] = [0, null, null];
    this.eachInView((i, x, y) => {
      count++;
      if (i === this.chosen) chosen = [x, y];
      if (i === this.sheet.loss) loss = x;
      if (!Number.isNaN(y)) points[this.sheet.grade[i]].set((x >> 1) * 4096 + (y >> 1), [x, y]);
    });
    this.inArea((ctx, width, height) => {
      points.forEach((places, grade) => {
        const size = grade === SUSPECT ? 6 : count < 150 ? 3.5 : count < 2000 ? 2.4 : 1.5;
        ctx.fillStyle = colour(GRADES[grade].tone);
        for (const [x, y] of places.values()) {
          ctx.beginPath();
          if (SHAPES[grade]) for (const [dx, dy] of SHAPES[grade]) ctx.lineTo(x + dx * size, y + dy * size);
          else ctx.arc(x, y, size, 0, 2 * Math.PI);
          ctx.fill();
        }
      });
      if (loss) this.markLoss(ctx, loss, width, height);
      if (!chosen) return;
      ctx.strokeStyle = colour("accent");
      ctx.lineWidth = 2;
      ctx.beginPath();
      if (Number.isNaN(chosen[1])) ctx.rect(chosen[0], 0, 0.1, height);
      else ctx.arc(...chosen, 12, 0, 2 * Math.PI);
      ctx.stroke();
    });
  }

  markLoss(ctx, x, width, height) {
    ctx.fillStyle = colour("ink");
    for (let y = 16; y < height; y += 6) ctx.fillRect(Math.round(x), y, 1, 2);
    ctx.font = "bold 11px system-ui, sans-serif";
    ctx.textBaseline = "top";
    ctx.textAlign = x > width - 36 ? "right" : "left";
    ctx.fillText("loss", x > width - 36 ? x - 4 : x + 5, 19);
  }

  /** The record whose point is under the mouse, or null. A suspect is drawn larger, and is hit from further away. */
  nearest(event) {
    const area = this.plot.over.getBoundingClientRect();
    let [best, least] = [null, REACH];
    this.eachInView((i, x, y) => {
      const [dx, dy] = [x + area.left - event.clientX, y + area.top - event.clientY];
      const distance = Math.sqrt(dx * dx + dy * dy) - (this.sheet.grade[i] === SUSPECT ? 4 : 0);
      if (distance < least) [best, least] = [i, distance];
    });
    return best;
  }

  hover(event) {
    const record = this.nearest(event);
    this.tip.hidden = record === null;
    if (record === null) return;
    const { name, grade, measure } = this.sheet;
    const area = this.plot.over.getBoundingClientRect();
    this.tip.replaceChildren(mark(grade[record]), `${name[record]}  ${measured(measure[record])}`);
    this.tip.style.left = `${Math.max(Math.min(event.clientX - area.left + 12, area.width - this.tip.offsetWidth), 0)}px`;
    this.tip.style.top = `${event.clientY - area.top - 34}px`;
  }
}
