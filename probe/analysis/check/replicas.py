"""Finds parameters and gradients that several ranks should hold alike, and do not.

Equal names prove nothing, since shards and pipeline stages have them too. A parameter counts as replicated where
DDP averages it, where its DTensor placement says so, or where ranks that computed different gradients for it gave
their optimizers the same one.
"""

import collections
import dataclasses
import json
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from probe.analysis import estimates, wording
from probe.analysis.collectives import CollectiveRecord
from probe.analysis.dataflow import MODULE, PARAMETER_GRAD, Dataflow
from probe.analysis.result import Cause, Suspect, suspect_at
from probe.errors import as_ranges
from probe.records import Layout
from probe.store.reader import StepReader
from probe.store.schema import NONE
from probe.store.trace import Trace

# The moments of a step at which a replica is looked at, in order, and what it means to differ first there.
_START, _REDUCED, _APPLIED, _END = range(4)
_FINDINGS = {
    _START: (Cause.WEIGHTS, "{} as the step begins"),
    _REDUCED: (Cause.COMPUTATION, "the gradient of {} as DDP has reduced it"),
    _APPLIED: (Cause.CHANGED_TENSOR, "the gradient of {} as the optimizer gets it"),
    _END: (Cause.COMPUTATION, "{} after the optimizer's step"),
}


class _Snapshot(NamedTuple):
    """A parameter or its gradient at one moment of a step."""

    digest: int
    record: int
    row: int
    shard: Hashable  # of a DTensor: equal on the ranks that hold the same part of it
    is_constant: bool


@dataclass(slots=True)
class _Parameter:
    """What one rank's step shows of one parameter."""

    snapshots: dict[int, _Snapshot] = field(default_factory=dict)  # by moment
    local_gradients: tuple[int, ...] = ()
    group: Sequence[int] | None = None  # over which DDP averaged it
    first_use: int = NONE


@dataclass
class RankParameters:
    """The parameters that one file shows, by name."""

    reader: StepReader
    parameters: dict[str, _Parameter]
    uses_ddp: bool
    has_experts: bool  # or anything else that an all-to-all serves: these may start alike and differ by design
    may_be_split: bool  # it communicates from inside the model or by messages, as shards and stages do


def parameters_of(trace: Trace, collectives: Sequence[CollectiveRecord]) -> RankParameters:
    flow, parameters = Dataflow(trace), collections.defaultdict[str, _Parameter](_Parameter)

    def see(name: str, moment: int, record: int, row: int, layout: Layout) -> None:
        summary, sharding = flow.summary(row), layout.sharding
        if summary is not None and not name.isdecimal() and "Partial" not in str(sharding and sharding["placements"]):
            is_constant = not summary["max"] > summary["min"]
            snapshot = _Snapshot(int(summary["digest"]), record, row, _shard(layout), is_constant)
            parameters[name].snapshots.setdefault(moment, snapshot)

    for record in np.flatnonzero(flow.optimizer_steps).tolist():
        if not flow.optimizer_steps[flow.parent[record]] or flow.parent[record] == NONE:
            for slots, moments in ((flow.inputs, {"param": _START, "grad": _APPLIED}), (flow.outputs, {"param": _END})):
                for slot, layout, row in slots(record):
                    if (role := slot.partition(".")[0]) in moments:
                        see(slot.partition(".")[2], moments[role], record, row, layout)
    for collective in collectives:
        if collective.op != "reduce_gradients":
            continue
        for slot, layout, row in flow.outputs(collective.record):
            see(name := slot.partition(".")[2], _REDUCED, collective.record, row, layout)
            parameters[name].group = collective.group
    for record in np.flatnonzero(flow.records["kind"] == PARAMETER_GRAD).tolist():
        for slot, _, row in flow.outputs(record):
            parameters[_full_name(flow, record, slot)].local_gradients += (int(flow.digests[row]),)
    for record in np.flatnonzero((flow.records["kind"] == MODULE) & ~flow.in_backward[:-1]).tolist():
        for slot, layout, row in flow.inputs(record):
            if (name := _full_name(flow, record, slot)) in parameters and parameters[name].first_use == NONE:
                parameters[name].first_use = record
                see(name, _START, record, row, layout)
    uses_ddp = bool(flow.where_op("DistributedDataParallel".__eq__).any())
    has_experts = any(collective.pattern == "all_to_all" for collective in collectives)
    seen = {name: parameter for name, parameter in parameters.items() if parameter.snapshots}
    is_inside = flow.in_backward | np.append(flow.records["parent"] != NONE, False)
    may_be_split = has_experts or any(one.is_message or is_inside[one.record] for one in collectives)
    return RankParameters(trace.reader, seen, uses_ddp, has_experts, may_be_split)


def _full_name(flow: Dataflow, record: int, slot: str) -> str:
    return ".".join(filter(None, (flow.module(record), slot)))


def _shard(layout: Layout) -> Hashable:
    if (sharding := layout.sharding) is None:
        return None
    places = zip(sharding["placements"], sharding["coordinate"], strict=False)
    return json.dumps([sharding.get("mesh"), [None if "Replicate" in how else at for how, at in places]])


class Replicas:
    """Learns which ranks should hold each parameter alike, and compares them. It is given the steps in order."""

    def __init__(self) -> None:
        self.compared: set[str] = set()
        self._groups: dict[tuple[str, int], Hashable] = {}  # by name and rank: what earlier steps have shown
        self._last: dict[tuple[str, int], int] = {}  # each replica's digest when the previous step ended
        self._reported: set[str] = set()
        self._apart: list[int] = []  # ranks that train the same parameters, each by itself

    @property
    def doubt(self) -> str | None:
        if self.compared or not self._apart:
            return None
        return (
            f"No replica was compared: rank {as_ranges(self._apart)} train parameters of the same names to different "
            "values, and share no gradient. Is a DDP model called through .module?"
        )

    def suspects(self, files: Sequence[RankParameters]) -> Iterator[tuple[int, Suspect]]:
        """The suspects of one step, each with its position in it."""
        self._learn_groups(files)
        self._apart = self._apart or _ranks_that_train_apart(files)
        groups: dict[tuple[str, Hashable], list[RankParameters]] = collections.defaultdict(list)
        for file in files:
            for name, parameter in file.parameters.items():
                start = parameter.snapshots.get(_START)
                if group := (start and start.shard) or self._groups.get((name, file.reader.rank)):
                    groups[name, group].append(file)
        found: dict[tuple[int, tuple[int, ...]], list[tuple[str, RankParameters, list[RankParameters]]]] = {}
        for (name, _), holders in groups.items():
            if len(holders) > 1 and name not in self._reported:
                self.compared.add(name)
                if (difference := self._first_difference(name, holders)) is not None:
                    moment, odd, usual = difference
                    ranks = tuple(file.reader.rank for file in odd)
                    found.setdefault((moment, ranks), []).append((name, odd[0], usual))
        self._last = {
            (name, file.reader.rank): parameter.snapshots[_END].digest
            for file in files
            for name, parameter in file.parameters.items()
            if _END in parameter.snapshots
        }
        for (moment, ranks), cases in sorted(found.items(), key=lambda item: item[0]):
            if moment == min(found)[0]:  # one unequal replica soon makes others
                yield _suspect(moment, ranks, cases)
        if found:
            self._reported.update(name for name, _ in groups)

    def _learn_groups(self, files: Sequence[RankParameters]) -> None:
        alike: dict[Hashable, list[RankParameters]] = collections.defaultdict(list)
        equal_at_start: dict[Hashable, list[RankParameters]] = collections.defaultdict(list)
        for file in files:
            for name, parameter in file.parameters.items():
                applied = parameter.snapshots.get(_APPLIED)
                if parameter.group is not None:
                    self._groups[name, file.reader.rank] = ("ddp", parameter.group)
                elif applied and not applied.is_constant and parameter.local_gradients:
                    alike[name, applied.digest].append(file)
            starts = [(n, p.snapshots[_START].digest) for n, p in file.parameters.items() if _START in p.snapshots]
            equal_at_start[hash(tuple(starts))].append(file)
        partners: dict[int, frozenset[int]] = {}  # for each rank, the most ranks that it shares a gradient with
        sharing: list[tuple[str, frozenset[int]]] = []
        for (name, _), holders in alike.items():  # type: ignore[misc]
            if len({file.parameters[name].local_gradients for file in holders}) > 1:
                ranks = frozenset(file.reader.rank for file in holders)
                partners |= {rank: ranks for rank in ranks if len(ranks) > len(partners.get(rank, ()))}
                sharing.append((name, ranks))
        # Ranks that start wholly alike and share some gradients should share the others too.
        for holders in equal_at_start.values():
            ranks = frozenset(file.reader.rank for file in holders)
            if all((file.uses_ddp or file.reader.rank in partners) and not file.has_experts for file in holders):
                for group in {ranks & shared for shared in {partners.get(rank, ranks) for rank in ranks}}:
                    sharing += [(name, group) for name in holders[0].parameters if len(group) > 1]
        for name, ranks in sorted(sharing, key=lambda entry: -len(entry[1])):  # so that an odd rank is not left out
            for rank in ranks:
                self._groups.setdefault((name, rank), ranks)

    def _first_difference(
        self, name: str, holders: list[RankParameters]
    ) -> tuple[int, list[RankParameters], list[RankParameters]] | None:
        for moment in _FINDINGS:
            classes: dict[int, list[RankParameters]] = collections.defaultdict(list)
            for file in holders:
                snapshots = file.parameters[name].snapshots
                if moment in snapshots and snapshots[moment].shard == snapshots.get(_START, snapshots[moment]).shard:
                    classes[snapshots[moment].digest].append(file)
            if len(classes) > 1:
                first = holders[0]
                earlier = self._last.get((name, first.reader.rank)) if moment == _START else None
                if moment == _APPLIED and _REDUCED in first.parameters[name].snapshots:
                    earlier = first.parameters[name].snapshots[_REDUCED].digest
                # In a tie, the ranks on which nothing has touched it are in the right.
                usual = classes.pop(max(classes, key=lambda digest: (len(classes[digest]), digest == earlier)))
                odd = sorted((file for files in classes.values() for file in files), key=lambda file: file.reader.rank)
                return moment, odd, usual
        return None


def _ranks_that_train_apart(files: Sequence[RankParameters]) -> list[int]:
    ends: dict[tuple[str, ...], dict[int, tuple[int, ...]]] = collections.defaultdict(dict)  # by names, then by rank
    for file in files:
        trained = {name: p.snapshots[_END] for name, p in file.parameters.items() if _END in p.snapshots}
        if trained and not file.may_be_split and not any(end.shard for end in trained.values()):
            ends[tuple(trained)][file.reader.rank] = tuple(end.digest for end in trained.values())
    return next((sorted(by_rank) for by_rank in ends.values() if len(set(by_rank.values())) > 1), [])


def _suspect(
    moment: int, ranks: Sequence[int], cases: list[tuple[str, RankParameters, list[RankParameters]]]
) -> tuple[int, Suspect]:
    name, odd, usual = cases[0]
    parameter, (cause, what) = odd.parameters[name], _FINDINGS[moment]
    trace, other = Trace(odd.reader), Trace(usual[0].reader)
    ours = trace.summaries[trace.tensors["summary"][parameter.snapshots[moment].row]]
    theirs = other.summaries[other.tensors["summary"][usual[0].parameters[name].snapshots[moment].row]]
    with np.errstate(all="ignore"):
        distance = estimates.sketch_distance(ours, theirs)
    others = as_ranges([file.reader.rank for file in usual])
    reason = f"replicas differ: {what.format(name)} is not the same on rank {as_ranges(ranks)} as on rank {others}"
    if 0 < distance < np.inf:
        reason += f" (by {distance:.0e})"
    if moment == _APPLIED:
        was_reduced = _REDUCED in parameter.snapshots
        reason += "; it was changed after DDP's all-reduce" if was_reduced else "; was it all-reduced?"
    if len(cases) > 1:
        reason += f"; likewise {wording.listed([name for name, _, _ in cases[1:]], most=2)}"
    is_first_use = moment == _START and parameter.first_use != NONE
    record = parameter.first_use if is_first_use else parameter.snapshots[moment].record
    evidence = {"method": "replicas", "parameters": [name for name, _, _ in cases], "ranks": list(ranks)}
    suspect = suspect_at(trace, record, reason, cause, evidence=evidence)
    return (-1 if moment == _START else record), dataclasses.replace(suspect, module=name.rpartition(".")[0])
