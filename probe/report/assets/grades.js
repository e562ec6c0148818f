// How a record fared, in the order of `Grade` in sheets.py. Each has a shape and a word as well as a colour.

const [PASSED_OVER, IDENTICAL, AGREES, NOT_JUDGED, GOLDEN_ONLY, TARGET_ONLY, DIFFERS, INHERITS, SUSPECT] = Array(9).keys();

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

const WORDS = {
  compare: { measure: "relative error", limit: "rounding explains", grades: {} },
  check: { measure: "error against float64", limit: "rounding explains", grades: { [NOT_JUDGED]: "not checked" } },
  overflow_check: {
    measure: "largest magnitude",
    limit: "the dtype holds",
    grades: { [AGREES]: "finite", [NOT_JUDGED]: "not examined", [DIFFERS]: "NaN or Inf, no fault", [INHERITS]: "inherits NaN or Inf" },
  },
};

let words = WORDS.compare;

function speakOf(command) {
  words = WORDS[command];
  for (const [grade, word] of Object.entries(words.grades)) GRADES[grade].word = word;
}

const mark = (grade) => el("span", { class: `mark ${GRADES[grade].tone}`, "aria-hidden": "true" }, GRADES[grade].mark);
const badge = (grade) => el("span", { class: GRADES[grade].tone }, mark(grade), GRADES[grade].word);
