"""`compare_dumps`: pairs two runs file by file, and takes their ranks through one step after another."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

from probe.analysis.conclusion import Conclusion
from probe.analysis.file_comparison import Assignment, Judgement, Options, compare_file
from probe.analysis.findings import Result
from probe.analysis.leads import History
from probe.analysis.mapping import MappingSource, NameMapping
from probe.analysis.pairing import pair_files
from probe.analysis.ranks.absences import absences
from probe.analysis.ranks.workers import Workers
from probe.errors import ProbeError, suggest
from probe.store.dump import Dump, DumpSource, as_dump
from probe.store.reader import StepReader


def compare_dumps(
    target: DumpSource,
    golden: DumpSource,
    *,
    bitwise: bool = False,
    baseline: DumpSource | None = None,
    module_mapping: MappingSource = None,
    tensor_mapping: MappingSource = None,
    replay: bool = True,
    jobs: int | Workers = 1,
    _itemise: bool = False,
    **unknown: Any,
) -> Result:
    """Find where the run under test parts from the trusted one.

    `bitwise` looks for the first differing bit instead. `baseline` is a known-good run in the target's precision,
    taken as the measure of noise. The mappings are YAML files or dicts of `target: golden` names. With `replay`,
    ops whose tensors were kept are recomputed in float64. `jobs` is the number of processes that share the ranks.
    """
    for name in unknown:
        known = (option for option in compare_dumps.__kwdefaults__ or () if not option.startswith("_"))
        raise ProbeError(f"compare_dumps has no option {name!r}. {suggest(name, known)}")
    if bitwise and baseline is not None:
        raise ProbeError("A bitwise comparison allows no noise, so it takes no baseline. Leave one of them out.")
    dumps = as_dump(target), as_dump(golden), None if baseline is None else as_dump(baseline)
    return _compare(*dumps, Options(NameMapping(module_mapping, tensor_mapping), bitwise, replay, _itemise), jobs)


def _compare(target: Dump, golden: Dump, baseline: Dump | None, options: Options, jobs: int | Workers) -> Result:
    conclusion, pairing = Conclusion(bitwise=options.bitwise), pair_files(target, golden)
    conclusion.notes += [*target._mixed_runs(), *golden._mixed_runs()]
    conclusion.add_unpaired(pairing)
    for absence in absences(target=target, golden=golden):
        (conclusion.doubt if absence.is_doubt else conclusion.notes.append)(absence.message)
    baselines = None if baseline is None else {g.path: b for b, g in pair_files(baseline, golden).files}
    with contextlib.nullcontext(jobs) if isinstance(jobs, Workers) else Workers(jobs) as workers:
        comparison = _Comparison(options, baselines, workers, conclusion)
        for _, files in itertools.groupby(pairing.files, lambda pair: pair[0].step):
            comparison.add_step(list(files))
    again = functools.partial(_compare, target, golden, baseline, dataclasses.replace(options, itemise=True), jobs)
    return dataclasses.replace(
        conclusion.result(), _sheets=conclusion.sheets if options.itemise else None, _again=again
    )


class _Comparison:
    def __init__(
        self, options: Options, baselines: dict[Path, StepReader] | None, workers: Workers, conclusion: Conclusion
    ) -> None:
        self._options, self._baselines, self._workers, self._conclusion = options, baselines, workers, conclusion
        self._histories: dict[int, History] = collections.defaultdict(History)

    def add_step(self, files: list[tuple[StepReader, StepReader]]) -> None:
        assignments = {ours.rank: self._assignment(ours, theirs) for ours, theirs in files}
        judgements: dict[int, Judgement] = {}
        outcomes = self._workers.map(compare_file, list(assignments.values()), f"Comparing step {files[0][0].step}:")
        for (ours, _), (extent, judgement) in zip(files, outcomes, strict=True):
            self._conclusion.add_extent(ours, extent, has_flipped=judgement.history.flipped)
            judgements[ours.rank] = judgement
        timed = [(at / found.length, suspect) for found in judgements.values() for at, suspect in found.suspects]
        self._conclusion.suspects += [suspect for _, suspect in sorted(timed, key=lambda entry: entry[0])]
        for rank, judgement in judgements.items():
            self._conclusion.add_remarks(assignments[rank].target, judgement)
            self._histories[rank] = judgement.history

    def _assignment(self, ours: StepReader, theirs: StepReader) -> Assignment:
        baseline = None if self._baselines is None else self._baselines.get(theirs.path)
        if self._baselines is not None and baseline is None:
            raise ProbeError(f"The baseline has no step to go with {theirs.path}. Record the same steps and ranks.")
        return Assignment(self._options, ours, theirs, baseline, self._histories[ours.rank])
