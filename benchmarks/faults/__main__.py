"""Prints, for each pair, whether the first suspect is the planted fault, and then the score."""

import argparse
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import transformers

from benchmarks.faults.cases import FAULTS, HEALTHY
from benchmarks.faults.programs import blind, known, programs_of
from benchmarks.faults.runs import record
from probe import compare_dumps


def outcome(case, result, *, is_healthy):
    if is_healthy:
        return "quiet" if result.verdict in ("identical", "agrees") else "FALSE ALARM"
    if not result.suspects:
        return "MISSED"
    return "found" if case.is_blamed_by(result.suspects[0]) else "WRONG"


def judge(pair, task, seed, folder):
    """The results of each method that the task allows."""
    target, golden = (record(getattr(pair, run), folder / run, task=task, seed=seed) for run in ("target", "golden"))
    results = {f"compare, {task}": compare_dumps(target, golden)}
    if task == "tensor" and (pair.module is None or pair.is_kernel_fault):
        from probe.analysis.check import check_dump

        results["check"] = check_dump(target)
    shutil.rmtree(folder)
    return results


def judge_pairs(only, task, seed, folder):
    for pair in FAULTS + HEALTHY:
        if only in (label := f"{pair.target.model}: {pair.name}"):
            for method, result in judge(pair, task, seed, folder).items():
                yield label, method, outcome(pair, result, is_healthy=pair.module is None), result


def judge_programs(only, task, seed, folder):
    for group, module in {"programs": known, "blind": blind}.items():
        for program in programs_of(module):
            if only not in f"{group}: {program.name}":
                continue
            golden = program.record("golden", folder / "golden", task=task, seed=seed)
            for variant in ("faulty", "twin") if program.blame else ("twin",):
                result = compare_dumps(program.record(variant, folder / variant, task=task, seed=seed), golden)
                word = outcome(program, result, is_healthy=variant == "twin")
                yield f"{program.name}, {variant}", f"{group}, {task}", word, result
            shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=("statistics", "tensor"), action="append")
    parser.add_argument("--seed", type=int, default=0, help="for the weights and the data")
    parser.add_argument("--only", default="", help="a part of a pair's name or model")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        for task, cases in itertools.product(options.task or ("statistics", "tensor"), (judge_pairs, judge_programs)):
            for label, method, word, result in cases(options.only, task, options.seed, Path(scratch, "pair")):
                scores.setdefault(method, []).append(word)
                extra = f"(+{len(result.suspects) - 1})" if len(result.suspects) > 1 else ""
                print(f"{label:58} {method:20} {word} {extra}", repr(result) * word.isupper(), flush=True)
    print()
    for method, words in scores.items():
        healthy, found = words.count("quiet") + words.count("FALSE ALARM"), words.count("found")
        print(
            f"{method:20} first suspect right for {found} of {len(words) - healthy} faults; "
            f"{words.count('FALSE ALARM')} false alarms on {healthy} healthy pairs"
        )
    return any("FALSE ALARM" in words for words in scores.values())


if __name__ == "__main__":
    sys.exit(main())
