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
  const finding = places.length
    ? `Of the ${subject}: ${places.join("; ")}.`
    : "No one part of the tensor stands out.";
  const canvas = el("canvas", { width: columns, height: rows, role: "img", "aria-label": finding });
  const ctx = canvas.getContext("2d");
  errors.forEach((error, n) => {
    ctx.fillStyle =
      error === Infinity ? "#000" : `hsl(${40 - (45 * error) / largest} 85% ${97 - 55 * Math.sqrt(error / largest)}%)`;
    if (error) ctx.fillRect(n % columns, Math.floor(n / columns), 1, 1);
  });
  const pointed = el("span", { class: "muted" });
  canvas.addEventListener("mouseleave", () => (pointed.textContent = ""));
  canvas.addEventListener("mousemove", ({ offsetX, offsetY }) => {
    const within = (offset, size, count) => Math.min(Math.max(Math.floor((offset / size) * count), 0), count - 1);
    const [row, column] = [within(offsetY, canvas.clientHeight, rows), within(offsetX, canvas.clientWidth, columns)];
    const size = (from) => shape.slice(from).reduce((a, b) => a * b, 1);
    const width = shape.at(-1);
    const flat = Math.ceil((row * size(0)) / width / rows) * width + Math.ceil((column * width) / columns);
    const index = shape.map((length, dimension) => Math.floor(flat / size(dimension + 1)) % length);
    pointed.textContent = ` From [${index.join(", ")}]: ${figure(errors[row * columns + column])}`;
  });
  const axes =
    shape.length > 1
      ? `[${shape.join(", ")}], with the last dimension across.`
      : `Across, its ${counted(shape[0], "element")}.`;
  container.append(
    el("figcaption", {}, title, el("b", {}, finding)),
    canvas,
    el(
      "p",
      {},
      el(
        "small",
        {},
        `${axes} Darker is larger, up to ${figure(largest, 3)}${hasInfinite ? "; black is NaN or Inf" : ""}.`,
        pointed,
      ),
    ),
  );
}
