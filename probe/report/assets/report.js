// Joins the parts of the report: one file and one record are chosen at a time, and every part follows.

class Explorer {
  constructor({ command, files }) {
    Object.assign(this, { command, files, only: new Set() });
    const choose = (record) => this.choose(record);
    this.chart = new Chart(byId("chart"), (record) => {
      choose(record);
      byId("record").firstChild.scrollIntoView({ block: "nearest" });
    });
    this.tree = new Tree(byId("tree"), choose);
    this.heatMap = files.length > 1 ? new HeatMap(byId("heat-map"), files, (file) => this.open(file)) : null;
    for (const id of ["search", "phase"]) byId(id).addEventListener("input", () => this.filter());
    byId("search").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== "ArrowDown") return;
      event.preventDefault();
      const first = this.tree.rows.find((item) => typeof item === "number");
      if (first !== undefined) choose(first);
      byId("tree").focus();
    });
    byId("zoom-in").addEventListener("click", () => this.chart.zoom(0.25));
    byId("zoom-all").addEventListener("click", () => this.chart.zoom(Infinity));
    document.addEventListener("keydown", (event) => this.press(event));
  }

  async open(file) {
    this.wanted = file;
    const sheet = file === this.file ? this.sheet : new Sheet(await load(`file${file}`));
    if (this.wanted !== file || sheet === this.sheet) return; // another was picked meanwhile, or it is open already
    Object.assign(this, { file, sheet, record: sheet.gravest() });
    const { step, rank, counts } = this.files[file];
    const present = counts.flatMap((count, grade) => (count ? [grade] : [])).reverse();
    this.only = new Set(present.filter((grade) => this.only.has(grade)));
    byId("place").textContent = `step ${step}, rank ${rank}`;
    byId("filters").replaceChildren(...present.map((grade) => this.filterButton(grade, counts[grade])));
    const drawn = present.filter((grade) =>
      sheet.grade.some((other, i) => other === grade && !Number.isNaN(sheet.measure[i])),
    );
    byId("chart-key").replaceChildren(
      ...drawn.map(badge),
      el("span", {}, el("span", { class: "swatch band" }), `what ${words.limit}`),
    );
    byId("thinned").hidden = sheet.length === sheet.total;
    byId("thinned").textContent =
      `To keep the page small, it holds ${sheet.length.toLocaleString("en")} of this file's ` +
      `${counted(sheet.total, "record")}: the suspects, and the gravest of each stretch. The CSV has all.`;
    this.heatMap?.choose(file);
    this.chart.show(sheet);
    this.filter();
    if (sheet.length) this.choose(this.record);
    else byId("record").replaceChildren("This file has no records.");
  }

  filterButton(grade, count) {
    const toggle = ({ currentTarget }) => {
      if (!this.only.delete(grade)) this.only.add(grade);
      currentTarget.setAttribute("aria-pressed", this.only.has(grade));
      this.filter();
    };
    const attributes = { type: "button", "aria-pressed": String(this.only.has(grade)), onclick: toggle };
    return el("button", attributes, badge(grade), ` ${count.toLocaleString("en")}`);
  }

  filter() {
    const { sheet, only } = this;
    const [query, phase] = [byId("search").value.trim(), byId("phase").value];
    const matches = sheet.matcher(query);
    const wanted = (i) =>
      (!only.size || only.has(sheet.grade[i])) && (!phase || sheet.phase[i] === Number(phase)) && matches(i);
    const isNarrowed = Boolean(query || only.size);
    const count = this.tree.show(sheet, wanted, isNarrowed);
    byId("matches").textContent =
      `${count === sheet.length ? "" : `${count.toLocaleString("en")} of `}${counted(sheet.length, "record")}`;
    if (!isNarrowed) this.tree.choose(this.record);
  }

  choose(record) {
    const { sheet } = this;
    this.record = record;
    this.chart.choose(record);
    this.tree.choose(record);
    byId("record").replaceChildren(...describeRecord(sheet, record, this.command === "compare"));
    byId("spoken").textContent = `${sheet.name[record]}, ${GRADES[sheet.grade[record]].word}`;
  }

  async locate(file, index) {
    await this.open(file);
    this.choose(this.sheet.suspectAt[index]);
    byId("chart").focus({ preventScroll: true });
    byId("chart").parentNode.scrollIntoView();
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, select") || !this.sheet?.length)
      return;
    const { sheet } = this;
    const go = (from, direction, wanted) => this.choose(sheet.next(from, direction, wanted));
    const [isSuspect, isDrawn] = [(i) => sheet.grade[i] === SUSPECT, (i) => !Number.isNaN(sheet.measure[i])];
    const inChart = {
      ArrowRight: () => go(this.record, 1, isDrawn),
      ArrowLeft: () => go(this.record, -1, isDrawn),
      Home: () => this.choose(0),
      End: () => this.choose(sheet.length - 1),
      "+": () => this.chart.zoom(0.5),
      "=": () => this.chart.zoom(0.5),
      "-": () => this.chart.zoom(2),
    };
    const action = {
      n: () => go(this.record, 1, isSuspect),
      p: () => go(this.record, -1, isSuspect),
      "/": () => byId("search").focus(),
      ...(event.target === byId("chart") && inChart),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

async function copyCommand({ currentTarget: button }) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command); // if the browser refuses the clipboard, Ctrl+C will do
  await navigator.clipboard?.writeText(command.textContent).then(
    () => (button.textContent = "Copied"),
    () => {},
  );
}

async function main() {
  const report = await load("report");
  for (const button of document.querySelectorAll(".copy")) button.addEventListener("click", copyCommand);
  if (!report.files.length) return;
  speakOf(report.command);
  for (const holder of document.querySelectorAll(".close-up")) {
    drawCloseUp(holder, report.closeUps[holder.dataset.suspect], report.command === "overflow_check");
  }
  const explorer = (window.explorer = new Explorer(report));
  for (const button of document.querySelectorAll(".locate")) {
    button.addEventListener("click", () => explorer.locate(Number(button.dataset.file), button.dataset.index));
  }
  await explorer.open(0);
}

main().then(() => document.body.classList.add("ready"));
