// The module tree, with records as its leaves. Only the rows in view exist in the document.

const ROW = 24; // pixels, as in report.css

const columnOf = (sheet, record) => Math.min(sheet.phase[record], 1); // the optimizer goes with backward

class Tree {
  constructor(container, onPick) {
    Object.assign(this, { container, onPick, rows: [], cursor: 0 });
    this.canvas = container.appendChild(el("div", { role: "none" }));
    container.addEventListener("scroll", () => this.draw());
    container.addEventListener("keydown", (event) => this.press(event));
    container.addEventListener("click", (event) => {
      const row = event.target.closest("[data-row]");
      if (row) this.activate(Number(row.dataset.row));
    });
  }

  /** Shows the records that are `wanted`, and returns their number. Children come in the order in which they began. */
  show(sheet, wanted, isFiltered) {
    const node = (label, parent) => ({
      label,
      parent,
      depth: parent ? parent.depth + 1 : -1,
      open: isFiltered,
      children: [],
      own: [], // the records of the module itself, which are listed first
      named: new Map(),
      count: 0,
      phases: [null, null], // the gravest grade and the largest figure, forward and backward
    });
    const root = node("", null);
    const nodes = [];
    const find = (path) =>
      (path ? path.split(".") : []).reduce((parent, label) => {
        if (!parent.named.has(label)) parent.children.push(parent.named.set(label, node(label, parent)).get(label));
        return parent.named.get(label);
      }, root);
    this.parents = [];
    for (let i = 0; i < sheet.length; i++) {
      if (!wanted(i)) continue;
      const parent = (this.parents[i] = nodes[sheet.module.of[i]] ??= find(sheet.shared("module", i)));
      (sheet.isOwn[i] ? parent.own : parent.children).push(i);
      for (let at = parent; at; at = at.parent) {
        at.count++;
        const worst = (at.phases[columnOf(sheet, i)] ??= { grade: 0, measure: NaN });
        worst.grade = Math.max(worst.grade, sheet.grade[i]);
        if (sheet.measure[i] >= (worst.measure || 0)) worst.measure = sheet.measure[i];
      }
    }
    Object.assign(this, { sheet, root, cursor: 0 });
    this.container.scrollTop = 0;
    this.flatten();
    return root.count;
  }

  /** Opens the way to a record, if it is shown, and scrolls to it. */
  choose(record) {
    this.chosen = record;
    const item = this.rows[this.cursor];
    if (item !== record && item?.own?.[0] !== record && this.parents[record]) {
      for (let at = this.parents[record]; at; at = at.parent) at.open = true;
      this.flatten();
      this.moveTo(this.rows.indexOf(record), true);
    }
    this.draw();
  }

  flatten() {
    this.rows = [];
    const add = (node) =>
      [...node.own, ...node.children].forEach((child) => {
        this.rows.push(child);
        if (child.open) add(child);
      });
    add(this.root);
    this.canvas.style.height = `${this.rows.length * ROW}px`;
    this.draw();
  }

  parentOf(item) {
    return typeof item === "number" ? this.parents[item] : item.parent;
  }

  moveTo(row, centred = false) {
    this.cursor = Math.min(Math.max(row, 0), this.rows.length - 1);
    const { scrollTop, clientHeight } = this.container;
    const top = this.cursor * ROW;
    if (top < scrollTop || top + ROW > scrollTop + clientHeight) {
      this.container.scrollTop = centred ? top - clientHeight / 2 : top < scrollTop ? top : top + ROW - clientHeight;
    }
    this.draw();
  }

  activate(row) {
    const item = this.rows[row];
    this.moveTo(row);
    if (typeof item !== "number") item.open = !item.open;
    this.flatten();
    this.pick();
  }

  /** Opens the record under the cursor. For a module, that is its own first one. */
  pick() {
    const item = this.rows[this.cursor];
    const record = typeof item === "number" ? item : item.own[0];
    if (record !== undefined) this.onPick(record);
  }

  press(event) {
    const item = this.rows[this.cursor];
    if (item === undefined) return;
    const page = Math.floor(this.container.clientHeight / ROW) - 1;
    const go = (row) => {
      this.moveTo(row);
      this.pick();
    };
    const action = {
      ArrowDown: () => go(this.cursor + 1),
      ArrowUp: () => go(this.cursor - 1),
      PageDown: () => go(this.cursor + page),
      PageUp: () => go(this.cursor - page),
      Home: () => go(0),
      End: () => go(Infinity),
      ArrowRight: () => (item.open ? go(this.cursor + 1) : this.activate(this.cursor)),
      ArrowLeft: () =>
        item.open
          ? this.activate(this.cursor)
          : this.parentOf(item).parent && go(this.rows.indexOf(this.parentOf(item))),
      Enter: () => this.activate(this.cursor),
      " ": () => this.activate(this.cursor),
    }[event.key];
    if (!action || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  draw() {
    const first = Math.max(Math.floor(this.container.scrollTop / ROW) - 8, 0);
    const shown = this.rows.slice(first, first + Math.ceil(this.container.clientHeight / ROW) + 16);
    this.canvas.replaceChildren(...shown.map((item, n) => this.row(item, first + n)));
    this.container.setAttribute("aria-activedescendant", `row-${this.cursor}`);
  }

  row(item, row) {
    const { sheet } = this;
    const isRecord = typeof item === "number";
    const label = isRecord ? sheet.name[item] : item.label;
    const phases = isRecord ? [null, null] : item.phases;
    if (isRecord) phases[columnOf(sheet, item)] = { grade: sheet.grade[item], measure: sheet.measure[item] };
    const depth = this.parentOf(item).depth + 1;
    const node = el(
      "div",
      {
        id: `row-${row}`,
        role: "treeitem",
        title: label,
        "data-row": row,
        "aria-level": depth + 1,
        class: `${isRecord ? "leaf" : "module"}${row === this.cursor ? " cursor" : ""}`,
        "aria-expanded": isRecord ? null : String(item.open),
        "aria-selected": String(item === this.chosen),
      },
      el("span", { class: "twist", "aria-hidden": "true" }, isRecord ? "" : item.open ? "▾" : "▸"),
      el("span", { class: "label" }, isRecord ? this.recordLabel(item) : this.moduleLabel(item)),
      phases.map((worst, column) => this.cell(worst, ["forward", "backward"][column])),
    );
    node.style.top = `${row * ROW}px`;
    node.style.paddingLeft = `${4 + Math.min(depth, 10) * 10}px`;
    return node;
  }

  /** Without the module's path, which the tree shows. If it is still too long, the number and the phase are kept. */
  recordLabel(record) {
    const { sheet } = this;
    const prefix = `Module.${sheet.shared("module", record)}.`;
    const name = sheet.name[record].startsWith(prefix) ? sheet.name[record].slice(prefix.length) : sheet.name[record];
    const [, head, tail] = name.match(/^(.*?)((?:\.\d+)?\.[a-z_]+(?:\.\d+)*)$/s) ?? [name, name, ""];
    return [el("span", { class: "head" }, head), el("span", { class: "tail" }, tail), lossTag(sheet, record)];
  }

  moduleLabel({ label, count }) {
    return [el("span", { class: "head" }, label), el("small", {}, count.toLocaleString("en"))];
  }

  cell(worst, phase) {
    if (!worst) return el("span", { class: "figure" });
    const text = Number.isNaN(worst.measure) ? "" : measured(worst.measure);
    const title = `${phase}: ${GRADES[worst.grade].word}`;
    return el(
      "span",
      { class: "figure", title, role: "img", "aria-label": `${title} ${text}` },
      mark(worst.grade),
      text,
    );
  }
}
