"""Compares two programs for one model by content, where their names and their structure give out.

    values     each run as a graph of distinct tensors
    matches    which of them the other run has too, found by `search`; and which differences heal
    results    the first value on the way to an output that should match and does not
    training   the same for gradients and updates
    stretches  the ops between the last match and that value, and which of them to blame
    flips      whether that stretch begins with a choice on a near tie
    modules    the pairs of modules that follow from the matches; `pairs` has those of records

`compare_programs` decides whether the runs are two programs. For one program with a few differences, it only asks
`rewrites` whether the first suspect by names heals, or can be narrowed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from probe.analysis import wording
from probe.analysis.compare.coverage import FileCoverage
from probe.analysis.compare.distances import Distances
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.outcomes import Outcome
from probe.analysis.compare.ports import rewrites
from probe.analysis.compare.ports.flips import FlippedChoice, flip_before
from probe.analysis.compare.ports.matches import Matches, match_runs
from probe.analysis.compare.ports.modules import pair_modules
from probe.analysis.compare.ports.pairs import distances_of
from probe.analysis.compare.ports.results import ForwardResults
from probe.analysis.compare.ports.stretches import blame_stretch
from probe.analysis.compare.ports.training import Training
from probe.analysis.compare.ports.values import Values
from probe.analysis.compare.renames import NameMapping, without_wrappers
from probe.analysis.compare.state import UNTRACED_FLIP, Blame, Context, first_cause_only
from probe.analysis.dataflow import MODULE, PARAMETER_GRAD
from probe.dtypes import is_narrow
from probe.records import Array
from probe.store.schema import NONE

_MOSTLY = 0.6  # the share of a run's calls that must pair by name for it to be the same program


@dataclass(frozen=True)
class Comparison:
    """What the stages up to blame have found, by names or by content."""

    expect: Expectations
    blame: Blame
    outcomes: list[Outcome] | None = None  # if they were found by content

    def amend(self, coverage: FileCoverage) -> FileCoverage:
        if self.outcomes is None:
            return coverage
        counts = replace(coverage.counts.all_covered(), all_bits_equal=False)
        return replace(coverage, counts=counts, outcomes=self.outcomes, is_coarse=False, added_errors={})


def compare_programs(
    expect: Expectations, context: Context, names: NameMapping, blame_by_names: Callable[[], Blame]
) -> Comparison:
    """What the names show stands if the runs are one program, or if they have no content in common."""
    d, history, by_names = expect.distances, context.history, functools.cache(blame_by_names)
    if not _has_whole_runs(d):
        return Comparison(expect, by_names())
    suspect, names_give_out = None, _names_give_out(d)
    if not history.is_port and not names_give_out:
        suspect = next(iter(by_names().candidates), None)
        if suspect is None or not rewrites.may_be_rewrite(suspect, d):
            return Comparison(expect, by_names())
    is_trained = bool(history.steps or history.was_trained or min(d.target.trace.step, d.golden.trace.step))
    ours, theirs = match_runs(Values(d.target), Values(d.golden), is_trained=is_trained)
    if not history.is_port and not (ours.is_match & ours.values.is_telling & ~ours.values.is_given).any():
        return Comparison(expect, by_names())

    forward, training = ForwardResults(ours, theirs), Training(ours, theirs, history.parameters)
    flip = None if forward.mismatch is None else flip_before(ours, forward.mismatch)
    blame = _blame(ours, theirs, forward, training, flip, context)
    if suspect is not None and not rewrites.heals(suspect, d, ours):
        return Comparison(expect, rewrites.narrowed(by_names(), blame, d.target))
    if suspect is not None or d.target.has_values.any():  # a replay needs no partner
        lasting = rewrites.lasting_suspect(by_names(), d)
        if lasting is not None and all(lasting.record <= fault.record for fault in blame.candidates):
            blame = first_cause_only(context, replace(lasting, row=NONE), blame.history, len(d.target.records))

    modules = pair_modules(ours)
    notes = [] if suspect is None else [rewrites.rewrite_note(suspect, ours)]
    if not history.is_port:
        notes += [_pairing_note(ours, theirs), *_wrong_hints(names, modules), *forward.notes]
    outcomes = [*forward.outcomes(len(d.target.records) if flip is None else flip.record), *training.outcomes()]
    if history.flips.is_everywhere:
        outcomes = []
    d = distances_of(ours, modules, flip, d) if names_give_out else rewrites.without_rewritten(d, ours, blame)
    return Comparison(Expectations(d), replace(blame, notes=notes), outcomes)


def _blame(
    ours: Matches,
    theirs: Matches,
    forward: ForwardResults,
    training: Training,
    flip: FlippedChoice | None,
    context: Context,
) -> Blame:
    """Only the first fault is reported, since what follows it has little left to match."""
    flow, before = ours.values.flow, context.history
    history = replace(
        before,
        steps=before.steps + 1,
        noise=max(before.noise, float(ours.noise[ours.values.is_activation].max(initial=0.0))),
        is_lowered=before.is_lowered or any(is_narrow(side.coarsest.max()) for side in (ours.values, ours.other)),
        is_port=True,
        parameters=training.names() or before.parameters,
    )
    if before.has_diverged or before.flips.is_everywhere:
        return first_cause_only(context, None, history, len(flow.records))
    if flip is not None:
        blame = first_cause_only(context, None, replace(history, flips=UNTRACED_FLIP), len(flow.records))
        if flip.is_proven and flow.parent[flip.record] == NONE:  # a token: the model has been compared up to it
            return replace(blame, flips=[flip.record])
        name = flow.trace.name(flip.record)
        return replace(
            blame, doubts=[f"{name} chose differently, perhaps on a near tie, and what follows does not match"]
        )
    fault = training.fault() if forward.mismatch is None else blame_stretch(ours, theirs, forward.mismatch)
    if fault is not None and context.reached is not None and fault.record >= context.reached:
        fault = None
    if fault is not None:
        fault = replace(fault, spoils=_spoilt(ours, fault.record))
    blame = first_cause_only(context, fault, history, len(flow.records))
    return replace(blame, doubts=[*forward.doubts, *training.doubts], allowed=_allowed(ours))


def _allowed(ours: Matches) -> Array:
    """For each row, the error up to which its value matches."""
    return np.asarray(np.append(np.where(ours.limit > 0, ours.limit, np.nan), [np.nan])[ours.values.of_row])


# ---- when names are not enough ----


def _has_whole_runs(d: Distances) -> bool:
    flows = d.target, d.golden
    if d.is_sharded or d.set_aside.records or any(flow.lacks_sketch.any() or not len(flow.summaries) for flow in flows):
        return False
    if any((flow.is_compiled & (flow.of_kind(MODULE) | (flow.parent == NONE))).any() for flow in flows):
        return False  # the ops of a compiled model have no records
    if d.target.trace.header.world_size != d.golden.trace.header.world_size:  # a rank may run only a part
        return False
    return not any(flow.trace.header.is_partial or flow.trace.lost_its_end for flow in flows)


def _names_give_out(d: Distances) -> bool:
    """Whether much of one run's forward pass has no partner: of its modules, or without any, of its ops.

    Or whether the runs train parameters that are cut up or listed in another way.
    """
    if _has_other_parameters(d):
        return True
    shares = []
    for flow, paired in ((d.target, np.flatnonzero(d.golden_of != NONE)), (d.golden, d.golden_of[d.golden_of != NONE])):
        is_forward = ~flow.in_backward & ~flow.from_first_backward
        calls = flow.of_kind(MODULE) & is_forward & (flow.parent != NONE)
        if not (d.pairs_modules and flow.is_model_call.any()):
            calls = np.append(flow.is_leaf_op & ~flow.ops_with("view", "cast"), False) & is_forward
        kinds = d.kinds[flow is d.golden]
        shares.append(np.isin(kinds[calls[:-1]], kinds[paired]).mean() if calls.any() else 1.0)
    return bool(min(shares) < _MOSTLY)


def _has_other_parameters(d: Distances) -> bool:
    for step in np.flatnonzero(d.target.optimizer_steps)[:1].tolist():
        partners = d.partner[[slot.row for slot in d.target.inputs(step) if slot.name.startswith("param.")]]
        if (np.diff(partners[partners != NONE]) < 0).any():
            return True
    ours, theirs = (np.sort(flow.size[flow.of_kind(PARAMETER_GRAD)[flow.owner]]) for flow in (d.target, d.golden))
    return bool(ours.sum() == theirs.sum() and not np.array_equal(ours, theirs))


# ---- what is reported ----


def _pairing_note(ours: Matches, theirs: Matches) -> str:
    is_weight = ours.values.is_weight & ours.values.is_telling
    matched = int((ours.is_proof & ~ours.values.is_weight).sum())
    note = (
        f"the programs differ, and were paired by content: {ours.is_accounted_for[is_weight].sum():,} of "
        f"{is_weight.sum():,} weights and {matched:,} other tensors match"
    )
    for run, side in (("target", ours), ("golden", theirs)):
        left = np.flatnonzero(side.values.is_weight & side.values.is_telling & ~side.is_accounted_for).tolist()
        if left:
            more = f" and {len(left) - 1:,} more" if len(left) > 1 else ""
            note += f"; only the {run} has {side.values.name(left[0])}{more}"
    return note


def _wrong_hints(names: NameMapping, modules: Mapping[str, str]) -> Iterator[str]:
    """Where the user's mapping pairs other modules than their content does."""
    known = {without_wrappers(partner) for partner in modules.values()}
    wrong = [
        f"{path} is {partner}, and not {hint}"
        for path, partner in modules.items()
        if (hint := names.golden_path(path)) in known
        and hint not in (without_wrappers(path), without_wrappers(partner))
    ]
    if wrong:
        yield f"the mapping was not followed where content shows otherwise: {wording.listed(wrong, most=1)}"


def _spoilt(ours: Matches, record: int) -> int:
    is_later: Array = ours.values.maker > record
    return len(np.unique(ours.values.maker[is_later & (ours.partner != NONE) & ~ours.is_match]))
