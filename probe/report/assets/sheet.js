// The records of one step and rank, as `file_data` in html_records.py packs them.

const numbers = (text) =>
  Float64Array.from(text ? text.split(" ") : [], (word) => Number(word.replace("inf", "Infinity")));

/** Undoes the packing of a column as differences. */
function summed(steps) {
  let total = 0;
  return steps.map((step) => (total += step));
}

/** A test of whether a text has a word. A number is matched whole, so that `layers.1` leaves out `layers.10`. */
function finder(word) {
  const literal = word.replace(/[^\w]/g, (character) => `\\${character}`);
  const pattern = new RegExp(
    `${/^\d/.test(word) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(word) ? "(?!\\d)" : ""}`,
    "i",
  );
  return (text) => pattern.test(text);
}

class Sheet {
  constructor(data) {
    Object.assign(this, data);
    this.length = data.name.length;
    this.measure = numbers(data.measure);
    this.limit = numbers(data.limit);
    this.position = summed(data.position);
    this.call = summed(data.call);
    this.links = { ...data.links, reader: summed(data.links.reader) };
  }

  /** The links for which `wanted(reader, maker, output)` holds. */
  linksWhere(wanted) {
    const { reader, back, output, label, labels } = this.links;
    const found = [];
    reader.forEach((at, n) => {
      if (!wanted(at, at - back[n], output[n])) return;
      found.push({ reader: at, maker: at - back[n], output: output[n], slot: labels[label[n]] });
    });
    return found;
  }

  /** The records that made this one's inputs, and the outputs that it only passes on. */
  sources(record) {
    return this.linksWhere((reader) => reader === record).map(({ maker, slot }) => ({ record: maker, slot }));
  }

  /** The records that read this one's outputs. Those of a module are the readers of what an op inside it made. */
  readers(record) {
    const passed = this.linksWhere((reader) => reader === record).filter(({ slot }) => slot.startsWith("output"));
    const keys = new Set(passed.map(({ maker, output }) => `${maker} ${output}`));
    const isPassed = (reader, maker, output) => keys.size && reader > record && keys.has(`${maker} ${output}`);
    const links = this.linksWhere((reader, maker, output) => maker === record || isPassed(reader, maker, output));
    return links.map(({ reader, slot }) => ({ record: reader, slot }));
  }

  /** A forward record's backward one, or the other way round; -1 if there is none. */
  otherHalf(record) {
    const [, stem, phase] = this.name[record].match(/^(.*)\.(forward|backward)(\.\d+)*$/) ?? [];
    const other = `${stem}.${phase === "forward" ? "backward" : "forward"}`;
    return this.call.findIndex((call, i) => phase && call === this.call[record] && this.name[i].startsWith(other));
  }

  /** The first record of a module itself, or else of anything in it; -1 if there is none. */
  recordOf(module) {
    const isIn = (i) => this.shared("module", i) === module;
    const own = this.isOwn.findIndex((isOwn, i) => isOwn && isIn(i));
    return own >= 0 ? own : this.name.findIndex((_, i) => isIn(i));
  }

  /** The value of a column whose values are stored once. */
  shared(column, record) {
    return this[column].values[this[column].of[record]];
  }

  /** Which `wanted` record to open first: the earliest of the gravest, or the one with the largest figure, or -1. */
  gravest(wanted) {
    let best = this.name.findIndex((_, i) => wanted(i));
    const weight = (i) => (this.grade[i] >= DIFFERS ? this.grade[i] : 0);
    for (let i = best + 1; i < this.length; i++) {
      if (!wanted(i)) continue;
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
    const tests = query
      .split(/\s+/)
      .filter(Boolean)
      .map(finder)
      .map((has) => {
        const inModule = this.module.values.map(has);
        const inSource = this.stack.values.map(([source]) => has(source));
        return (i) =>
          inModule[this.module.of[i]] ||
          inSource[this.stack.of[i]] ||
          has(this.name[i]) ||
          (i in this.goldenName && has(this.goldenName[i]));
      });
    return (i) => tests.every((test) => test(i));
  }
}
