// All that the page knows of one record.

const LINKS_SHOWN = 8; // of one list, until the reader asks for all

/** `go` opens another record. `faultStep` is set if the fault lies in an earlier step than this record. */
function describeRecord(sheet, i, { isComparison, go, faultStep }) {
  const [source, code, ...frames] = sheet.shared("stack", i);
  const [measure, limit, module] = [sheet.measure[i], sheet.limit[i], sheet.shared("module", i)];
  const allowed = limit > 0 ? `; ${words.limit} ${figure(limit)}` : "";
  const figures =
    measure === Infinity
      ? `: ${words.unmeasurable}`
      : measure >= 0 && `: ${words.measure} ${figure(measure)}${allowed}`;
  const fact = (term, ...content) => [el("dt", {}, term), el("dd", {}, ...content)];
  const [sources, readers, half] = [sheet.sources(i), sheet.readers(i), sheet.otherHalf(i)];
  const none = el("span", { class: "muted" }, sheet.length < sheet.total ? "no record on this page" : "no record");
  const list = (links, describe) => (links.length ? linkList(sheet, links, describe, go) : none.cloneNode(true));
  return [
    el("h2", {}, el("code", {}, sheet.name[i])),
    el("p", {}, lossTag(sheet, i), badge(sheet.grade[i]), prose(figures || "")),
    sheet.grade[i] === INHERITS && faultStep !== null && el("p", {}, `It comes after the fault of step ${faultStep}.`),
    i in sheet.remark && el("p", {}, prose(sheet.remark[i])),
    el(
      "dl",
      {},
      i in sheet.goldenName && fact("In the golden", el("code", {}, sheet.goldenName[i])),
      module !== "" && fact("Module", el("code", {}, module)),
      source !== "" && fact("Source", el("code", {}, source), " ", el("code", { class: "line" }, code)),
      fact(
        "Came from",
        list(sources, (slot) => slot),
      ),
      fact(
        "Goes to",
        list(readers, (slot) => `as its ${slot}`),
      ),
      half >= 0 &&
        fact(
          "Same call",
          list([{ record: half }], () => ""),
        ),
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

function linkList(sheet, links, describe, go) {
  const slots = new Map();
  for (const { record, slot } of links) slots.set(record, [...(slots.get(record) ?? []), slot]);
  const item = ([record, [slot, ...others]]) => {
    const measure = sheet.measure[record];
    const remarks = [
      describe(slot) + (others.length ? ` and ${others.length} more` : ""),
      measure >= 0 && `${words.short} ${measured(measure)}`,
    ];
    const name = el("code", {}, sheet.name[record]);
    const link = el("button", { type: "button", class: "link", onclick: () => go(record) }, name);
    const small = el("small", {}, prose(remarks.filter(Boolean).join("; ")));
    return el("li", {}, mark(sheet.grade[record]), el("span", {}, link, " ", lossTag(sheet, record), small));
  };
  const [shown, rest] = [[...slots].slice(0, LINKS_SHOWN), [...slots].slice(LINKS_SHOWN)];
  const showRest = ({ currentTarget }) => {
    const items = rest.map(item);
    currentTarget.parentNode.replaceWith(...items);
    items[0].querySelector("button").focus();
  };
  const more = el("li", {}, el("button", { type: "button", onclick: showRest }, `${rest.length} more`));
  return el("ul", { class: "links" }, shown.map(item), rest.length > 0 && more);
}

function slotTable(rows, isComparison) {
  const held = (value, figures, run) =>
    el(
      "td",
      { "data-run": isComparison && value ? run : null },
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
        held(ours, ourFigures, "target"),
        isComparison && [held(theirs, theirFigures, "golden"), el("td", {}, error)],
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
