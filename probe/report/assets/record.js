// All that the page knows of one record.

function describeRecord(sheet, i, isComparison) {
  const [source, code, ...frames] = sheet.shared("stack", i);
  const [measure, limit, module] = [sheet.measure[i], sheet.limit[i], sheet.shared("module", i)];
  const allowed = limit > 0 ? `; ${words.limit} ${figure(limit)}` : "";
  const figures =
    measure === Infinity
      ? `: ${words.unmeasurable}`
      : measure >= 0 && `: ${words.measure} ${figure(measure)}${allowed}`;
  const fact = (term, ...content) => [el("dt", {}, term), el("dd", {}, ...content)];
  return [
    el("h2", {}, el("code", {}, sheet.name[i])),
    el("p", {}, badge(sheet.grade[i]), figures),
    i in sheet.remark && el("p", {}, sheet.remark[i]),
    el(
      "dl",
      {},
      i in sheet.goldenName && fact("In the golden", el("code", {}, sheet.goldenName[i])),
      module !== "" && fact("Module", el("code", {}, module)),
      source !== "" && fact("Source", el("code", {}, source), " ", el("code", { class: "line" }, code)),
    ),
    ...(i in sheet.slots ? [slotTable(sheet.slots[i], isComparison)] : typesOnly(sheet, i)),
    frames.length > 0 &&
      el(
        "details",
        {},
        el("summary", {}, `Stack: ${counted(frames.length, "frame")}, innermost last`),
        el(
          "ol",
          { class: "stack" },
          frames.map((frame) => el("li", {}, frame)),
        ),
      ),
  ].filter(Boolean);
}

function slotTable(rows, isComparison) {
  const held = (value, figures) =>
    el(
      "td",
      {},
      el("code", {}, value),
      " ",
      el(
        "small",
        {},
        figures.split(/(?<=, )/).map((part) => el("span", {}, part)),
      ),
    );
  return el(
    "table",
    { class: "slots" },
    isComparison &&
      el(
        "tr",
        {},
        el("td"),
        ["target", "golden", "error"].map((title) => el("th", { scope: "col" }, title)),
      ),
    rows.map(([label, ours, ourFigures, theirs, theirFigures, error]) =>
      el(
        "tr",
        {},
        el("th", { scope: "row" }, label),
        held(ours, ourFigures),
        isComparison && [held(theirs, theirFigures), el("td", {}, error)],
      ),
    ),
  );
}

function typesOnly(sheet, i) {
  const rows = ["input", "output"].flatMap((side) =>
    sheet.shared(`${side}s`, i).map(([slot, value]) => [`${side} ${slot}`, value, ""]),
  );
  return [
    slotTable(rows, false),
    el(
      "p",
      { class: "muted" },
      "To keep the page small, the statistics of this record were left out. The CSV and ",
      el("code", {}, "msprobe show"),
      " have them.",
    ),
  ];
}
