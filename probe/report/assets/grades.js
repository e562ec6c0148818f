// How a record fared, in the order of `Grade` in analysis/grades.py. Each has a shape and a word as well as a colour.

const [PASSED_OVER, IDENTICAL, AGREES, NOT_JUDGED, GOLDEN_ONLY, TARGET_ONLY, DIFFERS, INHERITS, SUSPECT] =
  Array(9).keys();

const GRADES = [
  { mark: "·", tone: "muted", word: "passed over" },
  { mark: "=", tone: "good", word: "identical" },
  { mark: "●", tone: "good", word: "within rounding" },
  { mark: "?", tone: "muted", word: "not compared" },
  { mark: "−", tone: "other", word: "golden only" },
  { mark: "+", tone: "other", word: "target only" },
  { mark: "■", tone: "warn", word: "beyond rounding" },
  { mark: "▲", tone: "warn", word: "inherits an error" },
  { mark: "◆", tone: "bad", word: "suspect" },
];

const OF_ERRORS = {
  short: "error",
  limit: "rounding explains",
  infinite: "unlike",
  unmeasurable: "an output is unlike its counterpart in shape, or in NaN or Inf",
};

const WORDS = {
  compare: { ...OF_ERRORS, measure: "relative error", grades: {} },
  check: { ...OF_ERRORS, measure: "error against float64", grades: { [NOT_JUDGED]: "not checked" } },
  overflow_check: {
    measure: "largest magnitude",
    short: "largest",
    limit: "the dtype holds",
    infinite: "NaN, Inf",
    unmeasurable: "an output has NaN or Inf",
    grades: {
      [AGREES]: "finite",
      [NOT_JUDGED]: "not examined",
      [DIFFERS]: "NaN or Inf, not blamed",
      [INHERITS]: "inherits NaN or Inf",
    },
  },
};

let words = WORDS.compare;

function speakOf(command) {
  words = WORDS[command];
  for (const [grade, word] of Object.entries(words.grades)) GRADES[grade].word = word;
}

const measured = (value) => (value === Infinity ? words.infinite : figure(value));

/** A text as nodes, so that no line breaks between a figure and its exponent. */
const prose = (text) =>
  text.split(/(\d(?:\.\d+)?e[-+]\d+)/).map((part, n) => (n % 2 ? el("span", { class: "whole" }, part) : part));

const mark = (grade) => el("span", { class: `mark ${GRADES[grade].tone}`, "aria-hidden": "true" }, GRADES[grade].mark);
const badge = (grade) => el("span", { class: GRADES[grade].tone }, mark(grade), GRADES[grade].word);
const lossTag = (sheet, record) => record === sheet.loss && el("b", { class: "tag" }, "loss");
