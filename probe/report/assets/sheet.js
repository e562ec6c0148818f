// The records of one step and rank, as `sheet_data` in html_records.py packs them.

const numbers = (text) =>
  Float64Array.from(text ? text.split(" ") : [], (word) => Number(word.replace("inf", "Infinity")));

class Sheet {
  constructor(data) {
    Object.assign(this, data);
    this.length = data.name.length;
    this.measure = numbers(data.measure);
    this.limit = numbers(data.limit);
    let position = 0;
    this.position = data.position.map((step) => (position += step));
  }

  /** The value of a column whose values are stored once. */
  shared(column, record) {
    return this[column].values[this[column].of[record]];
  }

  /** The record to open first: the earliest of the gravest, or else the one with the largest figure. */
  gravest() {
    let best = 0;
    const weight = (i) => (this.grade[i] >= DIFFERS ? this.grade[i] : 0);
    for (let i = 1; i < this.length; i++) {
      const isLarger = !weight(best) && this.measure[i] > (this.measure[best] || 0);
      if (weight(i) > weight(best) || isLarger) best = i;
    }
    return best;
  }

  /** The next record in a direction for which `wanted` holds, or the same one if there is none. */
  next(record, direction, wanted) {
    for (let i = record + direction; i >= 0 && i < this.length; i += direction) if (wanted(i)) return i;
    return record;
  }

  /** A test of whether each word is in a record's name, module or source. */
  matcher(query) {
    const lower = (text) => text.toLowerCase();
    this.lowerNames ??= this.name.map(lower);
    const tests = lower(query)
      .split(/\s+/)
      .filter(Boolean)
      .map((word) => {
        const inModule = this.module.values.map((path) => lower(path).includes(word));
        const inSource = this.stack.values.map(([source]) => lower(source).includes(word));
        return (i) =>
          inModule[this.module.of[i]] ||
          inSource[this.stack.of[i]] ||
          this.lowerNames[i].includes(word) ||
          (i in this.goldenName && lower(this.goldenName[i]).includes(word));
      });
    return (i) => tests.every((test) => test(i));
  }
}
