// For a suspect whose tensors were kept: both histograms, and a map of where in the tensor the error lies.

function drawCloseUp(container, view, isOverflow) {
  const [left, right] = [el("figure"), el("figure")];
  container.append(left, right);
  drawHistograms(left, view);
  if (view.tiles) drawErrorMap(right, view, isOverflow);
  else right.append(el("figcaption", {}, "The two tensors differ in shape, so there is no map of the error."));
}

function drawHistograms(container, { tensor, labels, edges, counts, leftOut }) {
  const sides = labels.map((label, n) => ({ label, n })).filter(({ label }) => label);
  const styles = [
    { stroke: () => colour("bad"), fill: () => `${colour("bad")}30` },
    { stroke: () => colour("accent"), dash: [5, 4] },
  ];
  const omitted = ({ n }) => (leftOut[n] ? `, without ${leftOut[n].toLocaleString("en")} NaN, Inf or mask values` : "");
  container.append(
    el(
      "figcaption",
      {},
      labels[0] === tensor ? "Histograms: " : ["Histograms of ", el("code", {}, tensor), ": "],
      sides.flatMap((side) => [el("span", { class: `swatch side${side.n}` }), `${side.label}${omitted(side)} `]),
    ),
  );
  const area = container.appendChild(
    el("div", { role: "img", "aria-label": `Histograms of ${sides.map(({ label }) => label).join(" and ")}` }),
  );
  plot(
    area,
    {
      height: 170,
      legend: { show: false },
      cursor: { show: false },
      // A fault often shows in a thin tail, which a linear scale would hide.
      scales: { x: { time: false }, y: { distr: 4, range: (_, __, most) => [0, Math.max(most, 1) * 1.5] } },
      series: [
        {},
        ...sides.map(({ n }) => ({
          width: 1.5,
          points: { show: false },
          paths: uPlot.paths.stepped({ align: 1 }),
          ...styles[n],
        })),
      ],
      axes: [
        axis({ size: 26, space: 70, values: (_, ticks) => ticks.map((tick) => figure(tick, 4)) }),
        axis({
          size: 52,
          splits: (_, __, ___, most) => [0, ...Array.from({ length: Math.log10(most) + 1 }, (_, n) => 10 ** n)],
          filter: (_, ticks) => ticks,
          values: (_, ticks) => ticks.map((tick) => figure(tick, 5)),
        }),
      ],
    },
    [edges, ...sides.map(({ n }) => [...counts[n], counts[n].at(-1)])],
  );
}

function drawErrorMap(container, { shape, grid: [rows, columns], tiles, concentrations }, isOverflow) {
  const errors = numbers(tiles);
  const largest = errors.reduce((most, error) => (Number.isFinite(error) && error > most ? error : most), 0);
  const hasInfinite = errors.includes(Infinity);
  const what = isOverflow ? "magnitude" : "error";
  const places = concentrations.map(
    ({ dimension, first, last, share }) =>
      `${Math.round(share * 100)}% at ${first === last ? `index ${first}` : `indices ${first} to ${last}`} of dimension ${dimension}`,
  );
  const subject = hasInfinite ? "NaN and Inf" : `squared ${what}`;
  const title = isOverflow ? "Where the large values lie. " : "Where the error lies. ";
  const finding = places.length ? `Of the ${subject}: ${places.join("; ")}.` : "No one part of the tensor stands out.";
  const width = shape.at(-1);
  const size = (from) => shape.slice(from).reduce((a, b) => a * b, 1);
  const indexAt = (row, column) => {
    const flat = Math.ceil((row * size(0)) / width / rows) * width + Math.ceil((column * width) / columns);
    return shape.map((length, dimension) => Math.floor(flat / size(dimension + 1)) % length);
  };
  const isTiled = rows * columns < size(0);
  const rowLabel = (row) => (shape.length > 1 ? `[${[...indexAt(row, 0).slice(0, -1), ":"].join(", ")}]` : "");
  const key = [
    largest > 0 && [colourScale("0", figure(largest, 3)), isOverflow ? " magnitude" : " absolute error"],
    hasInfinite && [el("span", { class: "swatch infinite" }), "NaN or Inf"],
  ];
  container.append(
    el("figcaption", {}, title, el("b", {}, finding)),
    tileMap({
      rows,
      columns,
      height: Math.min(rows * 32, 128),
      values: errors,
      depth: (error) => Math.sqrt(error / largest),
      rowLabels: spread(rows, 4).map((row) => [row, rowLabel(row)]),
      columnLabel: (column) => indexAt(0, column).at(-1),
      across: `dimension ${shape.length - 1} of [${shape.join(", ")}]`,
      summary: finding,
      describe: (row, column, error) =>
        `${isTiled ? "From" : "At"} [${indexAt(row, column).join(", ")}]: ` +
        (error === Infinity ? "NaN or Inf" : figure(error)),
      key: key.filter(Boolean).flat(),
    }),
  );
}
