// Joins the parts of the report: one file and one record are chosen at a time, and every part follows.

class Explorer {
  constructor({ command, files, faultStep }) {
    Object.assign(this, { command, files, faultStep, only: new Set() });
    const pick = (record) => {
      this.choose(record);
      byId("record").firstChild.scrollIntoView({ block: "nearest" });
    };
    this.chart = new Chart(byId("chart"), pick);
    this.tree = new Tree(byId("tree"), pick);
    byId("chosen").addEventListener("click", () => this.showPanes());
    this.heatMap = files.length > 1 ? new HeatMap(byId("heat-map"), files, (file) => this.open(file)) : null;
    for (const id of ["search", "phase"]) byId(id).addEventListener("input", () => this.filter());
    byId("search").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== "ArrowDown") return;
      event.preventDefault();
      const first = this.tree.rows.find((item) => typeof item === "number");
      if (first !== undefined) this.choose(first);
      this.showPanes();
    });
    byId("zoom-in").addEventListener("click", () => this.chart.zoom(0.25));
    byId("zoom-all").addEventListener("click", () => this.chart.zoom(Infinity));
    document.addEventListener("keydown", (event) => this.press(event));
  }

  async open(file) {
    this.wanted = file;
    const sheet = file === this.file ? this.sheet : new Sheet(await load(`file${file}`));
    if (this.wanted !== file || sheet === this.sheet) return; // another was picked meanwhile, or it is open already
    Object.assign(this, { file, sheet, record: -1 });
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
    byId("follows").hidden = this.earlierFault() === null || !counts[INHERITS];
    byId("follows").textContent = `This step comes after the fault of step ${this.faultStep}, and inherits its error.`;
    this.filter();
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

  /** Lists the records that the search and the filters leave, and keeps one of those open. */
  filter() {
    const { sheet, only } = this;
    const [query, phase] = [byId("search").value.trim(), byId("phase").value];
    const matches = sheet.matcher(query);
    this.isListed = (i) =>
      (!only.size || only.has(sheet.grade[i])) && (!phase || sheet.phase[i] === Number(phase)) && matches(i);
    const count = this.tree.show(sheet, this.isListed, Boolean(query || only.size));
    byId("matches").textContent =
      `${count === sheet.length ? "" : `${count.toLocaleString("en")} of `}${counted(sheet.length, "record")}`;
    if (count)
      return this.choose(this.record >= 0 && this.isListed(this.record) ? this.record : sheet.gravest(this.isListed));
    this.record = -1;
    this.chart.choose(-1);
    byId("chosen").replaceChildren();
    byId("record").replaceChildren(
      sheet.length ? "No record matches the search and the filters." : "This file has no records.",
    );
  }

  /** Opens a record. A search or a filter that hides it is cleared. */
  choose(record) {
    const { sheet } = this;
    this.record = record;
    if (!this.isListed(record)) return this.clearFilters();
    this.chart.choose(record);
    this.tree.choose(record);
    const go = (other) => {
      this.choose(other);
      byId("record").focus({ preventScroll: true });
    };
    const context = { isComparison: this.command === "compare", go, faultStep: this.earlierFault() };
    byId("record").replaceChildren(...describeRecord(sheet, record, context));
    byId("record").scrollTop = 0;
    const [name, grade, measure] = [sheet.name[record], sheet.grade[record], sheet.measure[record]];
    byId("chosen").replaceChildren(
      el("code", {}, name),
      " ",
      badge(grade),
      measure >= 0 ? ` ${measured(measure)}` : "",
    );
    byId("spoken").textContent = `${name}, ${GRADES[grade].word}`;
  }

  clearFilters() {
    byId("search").value = byId("phase").value = "";
    this.only.clear();
    for (const button of byId("filters").children) button.setAttribute("aria-pressed", false);
    this.filter();
  }

  /** The step of the first suspect, if that lies before the open one. */
  earlierFault() {
    return this.faultStep !== null && this.faultStep < this.files[this.file].step ? this.faultStep : null;
  }

  /** Brings the tree and the open record into view, and the keyboard to them. */
  showPanes() {
    byId("tree").focus({ preventScroll: true });
    byId("record").parentNode.scrollIntoView({ block: "nearest" });
  }

  async locate(file, index) {
    await this.open(file);
    this.choose(this.sheet.placeOf[index]);
    this.showPanes();
  }

  /** In the open file, or else in the first that has it. */
  async locateModule(module) {
    for (const file of [this.file, ...this.files.keys()]) {
      const sheet = file === this.file ? this.sheet : new Sheet(await load(`file${file}`));
      if (sheet.recordOf(module) < 0) continue;
      await this.open(file);
      this.choose(sheet.recordOf(module));
      return this.showPanes();
    }
  }

  /** Goes on to other steps and ranks once this file has no more. */
  async nextSuspect(direction) {
    const isSuspect = (i) => this.sheet.grade[i] === SUSPECT;
    const from = this.record < 0 && direction < 0 ? this.sheet.length : this.record;
    const record = this.sheet.next(from, direction, isSuspect);
    if (record !== from) return this.choose(record);
    const gap = (a, b) =>
      direction * (this.files[a].step - this.files[b].step || this.files[a].rank - this.files[b].rank);
    const further = [...this.files.keys()].filter(
      (file) => this.files[file].counts[SUSPECT] && gap(file, this.file) > 0,
    );
    if (!further.length) {
      byId("spoken").textContent = `There is no ${direction > 0 ? "later" : "earlier"} suspect.`;
      return;
    }
    await this.open(further.sort(gap)[0]);
    this.choose(this.sheet.next(direction > 0 ? -1 : this.sheet.length, direction, isSuspect));
  }

  press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, select") || !this.sheet?.length)
      return;
    const { sheet } = this;
    const go = (from, direction, wanted) => this.choose(Math.max(sheet.next(from, direction, wanted), 0));
    const isDrawn = (i) => !Number.isNaN(sheet.measure[i]);
    const toSuspect = async (direction) => {
      await this.nextSuspect(direction);
      if (event.target !== byId("chart")) this.showPanes();
    };
    const inChart = {
      ArrowRight: () => go(this.record, 1, isDrawn),
      ArrowLeft: () => go(this.record, -1, isDrawn),
      Enter: () => this.showPanes(),
      Home: () => this.choose(0),
      End: () => this.choose(sheet.length - 1),
      "+": () => this.chart.zoom(0.5),
      "=": () => this.chart.zoom(0.5),
      "-": () => this.chart.zoom(2),
    };
    const action = {
      n: () => toSuspect(1),
      p: () => toSuspect(-1),
      "/": () => byId("search").focus(),
      ...(event.target === byId("chart") && inChart),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}

/** Indents the two module trees, and gives each pair its status. */
function finishPairs(table, sheet) {
  for (const call of table.querySelectorAll(".call")) call.style.paddingLeft = `${Math.min(call.dataset.depth, 8)}em`;
  for (const cell of table.querySelectorAll("[data-pair]")) {
    const record = sheet.placeOf[cell.dataset.pair];
    const [grade, measure] = [sheet.grade[record], sheet.measure[record]];
    cell.title = GRADES[grade].word;
    cell.replaceChildren(mark(grade), measure >= 0 ? cell.dataset.sign + measured(measure) : "not compared");
  }
  const [view, blamed] = [table.parentNode, table.querySelector("b.bad")?.closest("tr")];
  if (blamed) view.scrollTop = blamed.offsetTop - view.clientHeight / 4;
}

async function copyCommand({ currentTarget: button }) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command); // if the browser refuses the clipboard, Ctrl+C will do
  await navigator.clipboard?.writeText(command.textContent).then(
    () => (button.textContent = "Copied"),
    () => {},
  );
}

function unfoldPath({ currentTarget: button }) {
  const [item, path] = [button.parentNode, button.closest(".path")];
  for (const stop of path.children) stop.hidden = false;
  item.nextElementSibling.firstElementChild.focus();
  item.remove();
}

/** Makes the buttons of a long list one stop of the Tab key. The arrows move among them. */
function moveByArrows(list) {
  const buttons = () => [...list.querySelectorAll("button")];
  const stopAt = (chosen) => buttons().forEach((button) => (button.tabIndex = button === chosen ? 0 : -1));
  stopAt(buttons()[0]);
  list.addEventListener("focusin", ({ target }) => stopAt(target));
  list.addEventListener("keydown", (event) => {
    const shown = buttons().filter((button) => !button.closest("[hidden]"));
    const at = shown.indexOf(event.target);
    const moves = {
      ArrowUp: at - 1,
      ArrowLeft: at - 1,
      ArrowDown: at + 1,
      ArrowRight: at + 1,
      Home: 0,
      End: shown.length - 1,
    };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    shown[moves[event.key]]?.focus();
  });
}

async function main() {
  const report = await load("report");
  for (const button of document.querySelectorAll(".copy")) button.addEventListener("click", copyCommand);
  if (report.tokens) drawTokenMap(byId("token-map"), report.tokens);
  if (!report.files.length) return;
  for (const button of document.querySelectorAll(".unfold")) button.addEventListener("click", unfoldPath);
  for (const list of document.querySelectorAll("[data-arrows]")) moveByArrows(list);
  speakOf(report.command);
  for (const holder of document.querySelectorAll(".close-up")) {
    drawCloseUp(holder, report.closeUps[holder.dataset.suspect], report.command === "overflow_check");
  }
  const explorer = (window.explorer = new Explorer(report));
  for (const button of document.querySelectorAll("[data-file]")) {
    button.addEventListener("click", () => explorer.locate(Number(button.dataset.file), button.dataset.index));
  }
  for (const button of document.querySelectorAll("[data-module]")) {
    button.addEventListener("click", () => explorer.locateModule(button.dataset.module));
  }
  await explorer.open(0);
  if (byId("pairs")) finishPairs(byId("pairs"), explorer.sheet);
}

main().then(() => document.body.classList.add("ready"));
