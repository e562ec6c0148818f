"""`compare_dumps`: pairs two runs file by file, and takes their ranks through one step after another."""

import contextlib
import dataclasses
import functools
import itertools
from typing import Any

from probe.analysis.conclusion import Conclusion
from probe.analysis.file_comparison import Options
from probe.analysis.findings import Result
from probe.analysis.job_comparison import JobComparison
from probe.analysis.mapping import MappingSource, NameMapping
from probe.analysis.pairing import is_sharded, pair_files, world_size
from probe.analysis.ranks.absences import absences
from probe.analysis.ranks.workers import Workers
from probe.analysis.shards.placements import Declarations
from probe.errors import ProbeError, suggest
from probe.store.dump import Dump, DumpSource, as_dump


def compare_dumps(
    target: DumpSource,
    golden: DumpSource,
    *,
    bitwise: bool = False,
    baseline: DumpSource | None = None,
    module_mapping: MappingSource = None,
    tensor_mapping: MappingSource = None,
    shard_mapping: MappingSource = None,
    replay: bool = True,
    jobs: int = 1,
    **unknown: Any,
) -> Result:
    """Find where the run under test parts from the trusted one.

    `bitwise` looks for the first differing bit instead. `baseline` is a known-good run in the target's precision,
    taken as the measure of noise. The mappings are YAML files or dicts of `target: golden` names;
    `shard_mapping` says how tensors are split over ranks, against a golden of one process. With `replay`,
    ops whose tensors were kept are recomputed in float64. `jobs` is the number of processes that share the ranks.
    """
    for name in unknown:
        raise ProbeError(f"compare_dumps has no option {name!r}. {suggest(name, compare_dumps.__kwdefaults__ or ())}")
    return compare_runs(target, golden, bitwise, baseline, module_mapping, tensor_mapping, shard_mapping, replay, jobs)


def compare_runs(
    target: DumpSource,
    golden: DumpSource,
    bitwise: bool = False,
    baseline: DumpSource | None = None,
    module_mapping: MappingSource = None,
    tensor_mapping: MappingSource = None,
    shard_mapping: MappingSource = None,
    replay: bool = True,
    jobs: int | Workers = 1,
    itemise: bool = False,
) -> Result:
    """`compare_dumps` for the command, which brings its workers and may want each record's fate for a report."""
    if bitwise and baseline is not None:
        raise ProbeError("A bitwise comparison allows no noise, so it takes no baseline. Leave one of them out.")
    ours, theirs, known_good = as_dump(target), as_dump(golden), None if baseline is None else as_dump(baseline)
    declarations = Declarations(shard_mapping) if is_sharded(ours, theirs) and not bitwise else None
    if declarations is None and shard_mapping is not None:
        raise ProbeError(
            "A shard mapping is for a target of several ranks against a golden of one process, and not bit for bit. "
            "Leave it out."
        )
    if known_good is not None and is_sharded(known_good, theirs):
        raise ProbeError("Against a golden of one process, the baseline must be of one process too. Record such a run.")
    options = Options(NameMapping(module_mapping, tensor_mapping), bitwise, replay, itemise, declarations)
    return _compare(ours, theirs, known_good, options, jobs)


def _compare(target: Dump, golden: Dump, baseline: Dump | None, options: Options, jobs: int | Workers) -> Result:
    conclusion = Conclusion(bitwise=options.bitwise)
    pairing = pair_files(target, golden, one_for_all=options.declarations is not None)
    conclusion.notes += [*target._mixed_runs(), *golden._mixed_runs()]
    conclusion.add_unpaired(pairing)
    jobs_compared = {"target": target} if options.declarations else {"target": target, "golden": golden}
    sizes = world_size(target), world_size(golden)
    if sizes[1] not in (1, sizes[0]):
        remedy = "shards are put together only against a golden of one process"
        conclusion.notes.append(f"the target is a job of {sizes[0]} and the golden of {sizes[1]} ranks; {remedy}")
    for absence in absences(**jobs_compared):
        (conclusion.doubt if absence.is_doubt else conclusion.notes.append)(absence.message)
    baselines = None if baseline is None else {g.path: b for b, g in pair_files(baseline, golden).files}
    with contextlib.nullcontext(jobs) if isinstance(jobs, Workers) else Workers(jobs) as workers:
        comparison = JobComparison(options, baselines, workers, conclusion)
        for _, files in itertools.groupby(pairing.files, lambda pair: pair[0].step):
            comparison.add_step(list(files))
    again = functools.partial(_compare, target, golden, baseline, dataclasses.replace(options, itemise=True), jobs)
    return dataclasses.replace(
        conclusion.result(), _sheets=conclusion.sheets if options.itemise else None, _again=again
    )
