// For a comparison by tokens: the largest error over all sequences, by layer and position.

const LAYER = 18; // pixels
const LEAST_DECADES = 4; // of the scale, so that rounding alone stays pale

function drawTokenMap(container, { modules, positions, width, errors, suspectRow, suspectPosition }) {
  const values = numbers(errors);
  const powers = values.map(Math.log10).filter(Number.isFinite);
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), 0));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), Math.min(low + LEAST_DECADES, 0)));
  const names = modules.map((module) => module || "(the model)");
  if (suspectRow !== null) names[suspectRow] = `◆ in ${names[suspectRow]}`;
  const suspectColumn = positions.findLastIndex((position) => position <= suspectPosition);
  const place = (first) => (width > 1 ? `positions ${first} to ${first + width - 1}` : `position ${first}`);
  const text = (error) =>
    Number.isNaN(error) ? "not compared" : error === Infinity ? "NaN or Inf in one run only" : figure(error);
  const key = [
    powers.length > 0 && [colourScale(figure(10 ** low, 1), figure(10 ** high, 1)), " relative error"],
    values.includes(Infinity) && [el("span", { class: "swatch infinite" }), "NaN or Inf"],
    values.some(Number.isNaN) && [el("span", { class: "swatch unknown" }), "not compared"],
  ];
  container.append(
    el(
      "p",
      { class: "muted" },
      "Each tile has the largest error of any sequence, and is blank if there is none. The layers run from the top down.",
      suspectRow !== null && " ◆ marks the tensor at which the runs part.",
    ),
    tileMap({
      rows: modules.length,
      columns: positions.length,
      height: modules.length * LAYER,
      values,
      depth: (error) => (Math.log10(error) - low) / Math.max(high - low, 1),
      rowLabels: [...names.entries()],
      columnLabel: (column) => positions[column],
      across: "position in the sequence",
      summary: "The error by layer and position.",
      describe: (row, column, error) => `${names[row]}, ${place(positions[column])}: ${text(error)}`,
      key: key.filter(Boolean).flat(),
      start: suspectRow !== null && suspectPosition !== null ? [suspectRow, Math.max(suspectColumn, 0)] : null,
    }),
  );
}
