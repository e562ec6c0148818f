// The module tree, with records as its leaves. Only the rows in view exist in the document.

const ROW = 24; // pixels, as in report.css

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
      named: new Map(),
      count: 0,
      grade: 0,
      measure: NaN,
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
      parent.children.push(i);
      for (let at = parent; at; at = at.parent) {
        at.count++;
        at.grade = Math.max(at.grade, sheet.grade[i]);
        if (sheet.measure[i] >= (at.measure || 0)) at.measure = sheet.measure[i];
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
    if (this.rows[this.cursor] !== record && this.parents[record]) {
      for (let at = this.parents[record]; at; at = at.parent) at.open = true;
      this.flatten();
      this.moveTo(this.rows.indexOf(record), true);
    }
    this.draw();
  }

  flatten() {
    this.rows = [];
    const add = (node) =>
      node.children.forEach((child) => {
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
    if (typeof item === "number") return this.onPick(item);
    item.open = !item.open;
    this.flatten();
  }

  press(event) {
    const item = this.rows[this.cursor];
    if (item === undefined) return;
    const page = Math.floor(this.container.clientHeight / ROW) - 1;
    const go = (row) => {
      this.moveTo(row);
      if (typeof this.rows[this.cursor] === "number") this.onPick(this.rows[this.cursor]);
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
    const [label, grade, measure] = isRecord
      ? [sheet.name[item], sheet.grade[item], sheet.measure[item]]
      : [item.label, item.grade, item.measure];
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
      mark(grade),
      el("span", { class: "label" }, label, !isRecord && el("small", {}, ` ${item.count.toLocaleString("en")}`)),
      el("span", { class: `status ${GRADES[grade].tone}` }, GRADES[grade].word),
      el("span", { class: "figure" }, Number.isNaN(measure) ? "" : measured(measure)),
    );
    node.style.top = `${row * ROW}px`;
    node.style.paddingLeft = `${4 + Math.min(depth, 12) * 14}px`;
    return node;
  }
}
