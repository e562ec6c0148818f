// A cell for each step and rank. Its mark is the gravest grade in it, and its depth of colour the typical figure.

/** The gravest, but that a few records without a partner, such as casts, do not speak for a whole file. */
function overallGrade({ counts, isBlamed }) {
  if (isBlamed) return SUSPECT; // even without a record, as for a collective that a rank never entered
  const gravest = counts.findLastIndex(Boolean);
  const fine = counts[IDENTICAL] + counts[AGREES];
  if (gravest < DIFFERS && gravest > AGREES && fine > counts[NOT_JUDGED] + counts[GOLDEN_ONLY] + counts[TARGET_ONLY])
    return AGREES;
  return gravest > PASSED_OVER ? gravest : NOT_JUDGED;
}

class HeatMap {
  constructor(container, files, onPick) {
    const distinct = (key) => [...new Set(files.map((file) => file[key]))].sort((a, b) => a - b);
    const [down, across] = distinct("step").length > distinct("rank").length ? ["rank", "step"] : ["step", "rank"];
    const [rows, columns] = [distinct(down), distinct(across)];
    const powers = files.map((file) => Math.log10(number(file.typical)));
    const known = powers.filter(Number.isFinite);
    const [low, high] = [Math.min(...known), Math.max(...known)];
    const grid = rows.map(() => []);
    this.cells = files.map((file, n) => {
      const { mark: sign, tone, word } = GRADES[overallGrade(file)];
      const label = `step ${file.step}, rank ${file.rank}: ${word}; typical ${words.measure} ${measured(number(file.typical))}`;
      const cell = el(
        "button",
        { type: "button", title: label, "aria-label": label, tabindex: -1, onclick: () => onPick(n) },
        sign,
      );
      const depth = Number.isFinite(powers[n])
        ? 0.25 + (0.75 * (powers[n] - low)) / Math.max(high - low, 1)
        : Number(powers[n] > 0);
      cell.style.background = `color-mix(in srgb, var(--${tone}) ${Math.round(6 + 54 * depth)}%, var(--card))`;
      const [row, column] = [rows.indexOf(file[down]), columns.indexOf(file[across])];
      cell.addEventListener("keydown", (event) => {
        const [dy, dx] =
          { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
        if (dy === undefined) return;
        event.preventDefault();
        for (let [y, x] = [row + dy, column + dx]; grid[y] && x >= 0 && x < columns.length; y += dy, x += dx) {
          if (grid[y][x]) return grid[y][x].focus();
        }
      });
      return (grid[row][column] = cell);
    });
    container.append(
      el(
        "table",
        {},
        el(
          "tr",
          {},
          el("th", { scope: "row" }, across),
          columns.map((value) => el("th", { scope: "col" }, value)),
        ),
        rows.map((value, y) =>
          el(
            "tr",
            {},
            el("th", { scope: "row" }, `${down} ${value}`),
            columns.map((_, x) => el("td", {}, grid[y][x])),
          ),
        ),
      ),
    );
    const [least, most] = [low, high].map((exponent) => figure(10 ** exponent, 1));
    const span =
      known.length && least !== most ? ` A deeper colour is a larger median ${words.measure}, from ${least} to ${most}.` : "";
    byId("heat-key").textContent = `Pick a cell to see its records.${span}`;
    const grades = [...new Set(files.map(overallGrade))].sort().reverse();
    container.after(el("p", { class: "key" }, grades.map(badge)));
  }

  choose(file) {
    this.cells.forEach((cell, n) => {
      cell.setAttribute("aria-pressed", n === file);
      cell.tabIndex = n === file ? 0 : -1;
    });
  }
}
