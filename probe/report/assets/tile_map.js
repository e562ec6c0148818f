// A matrix of figures as coloured tiles, with axes. The mouse or the arrow keys pick a tile to read.

/** At most `most` of the numbers below `count`, from 0 and an even stride apart. */
function spread(count, most) {
  const stride = 2 ** Math.max(Math.ceil(Math.log2(count / most)), 0);
  return Array.from({ length: Math.ceil(count / stride) }, (_, n) => n * stride);
}

const colourScale = (low, high) => el("span", {}, low, el("span", { class: "swatch scale" }), high);

/**
 * `values` go row by row: 0 stays blank, NaN is grey, and `depth` takes the others to a share between 0 and 1.
 * `rowLabels` are pairs of a row and its text. The tile at `start`, or else the largest, is picked first.
 */
function tileMap({
  rows,
  columns,
  height,
  values,
  depth,
  rowLabels,
  columnLabel,
  across,
  summary,
  describe,
  key,
  start,
}) {
  const canvas = el("canvas", { width: columns, height: rows });
  const paint = () => {
    const ctx = canvas.getContext("2d");
    const [bad, ink, line] = ["bad", "ink", "line"].map(colour);
    ctx.clearRect(0, 0, columns, rows);
    values.forEach((value, n) => {
      if (value === 0) return;
      ctx.fillStyle = Number.isFinite(value) ? bad : value > 0 ? ink : line;
      ctx.globalAlpha = Number.isFinite(value) ? 0.08 + 0.92 * depth(value) : 1;
      ctx.fillRect(n % columns, Math.floor(n / columns), 1, 1);
    });
  };
  paint();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);

  const [frame, reading] = [el("div", { class: "frame" }), el("p", { class: "reading", role: "status" })];
  const label = `${summary} The arrow keys move from tile to tile.`;
  const area = el("div", { class: "area", tabindex: 0, role: "application", "aria-label": label }, canvas, frame);
  area.style.height = `${height}px`;
  const share = (part, whole) => `${(100 * part) / whole}%`;
  let [row, column] = [0, 0];
  const pick = (y, x) => {
    [row, column] = [Math.min(Math.max(y, 0), rows - 1), Math.min(Math.max(x, 0), columns - 1)];
    const [top, left] = [share(row, rows), share(column, columns)];
    Object.assign(frame.style, { top, left, height: share(1, rows), width: share(1, columns) });
    reading.textContent = describe(row, column, values[row * columns + column]);
  };
  const largest = values.reduce((best, value, n) => (value > (values[best] || 0) ? n : best), 0);
  pick(...(start ?? [Math.floor(largest / columns), largest % columns]));
  area.addEventListener("mousemove", ({ offsetX, offsetY }) =>
    pick(Math.floor((offsetY / area.clientHeight) * rows), Math.floor((offsetX / area.clientWidth) * columns)),
  );
  area.addEventListener("keydown", (event) => {
    const moves = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
    const move = { ...moves, Home: [0, -columns], End: [0, columns] }[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    pick(row + move[0], column + move[1]);
    frame.scrollIntoView({ block: "nearest" });
  });

  const placed = (text, style) => {
    const node = el("span", { title: text }, String(text));
    Object.assign(node.style, style);
    return node;
  };
  const down = rowLabels.map(([at, text]) =>
    placed(text, { marginTop: `${Math.max(((at + 0.5) * height) / rows - 8, 0)}px` }),
  );
  const ticks = spread(columns, 8).filter((at) => at / columns < 0.93); // the last must have room for its text
  return el(
    "div",
    { class: "tile-map" },
    el("div", { class: "down" }, down),
    area,
    el(
      "div",
      { class: "across" },
      ticks.map((at) => placed(columnLabel(at), { left: share(at, columns) })),
    ),
    el("p", { class: "key muted" }, el("span", {}, `Across: ${across}`), el("span", {}, key)),
    reading,
  );
}
