"""Turns a fault among the tokens into a suspect: the op or module, the first token, and what sets that token apart."""

import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from probe import op_facts
from probe.analysis import estimates, wording
from probe.analysis.compare.tokens.alignment import TokenAlignment
from probe.analysis.compare.tokens.blame import Fault, pass_of_site
from probe.analysis.compare.tokens.leftovers import Parting
from probe.analysis.compare.tokens.passes import Pass
from probe.analysis.compare.tokens.sequences import Tokens
from probe.analysis.compare.tokens.sites import Site
from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.result import Cause, Suspect, rerun_command, suspect_at
from probe.dtypes import roundoff
from probe.errors import as_ranges, counted
from probe.records import Array
from probe.store.schema import NONE

FOR_BOTH_RUNS = "likewise the golden, and compare them"

_ONLY_MOVES = {"cat", "concat", "concatenate", "stack", "repeat", "repeat_interleave", "dropout"}


class _Stretch(NamedTuple):
    """What ran in the target between the last sites that agree and the one that does not."""

    record: int  # the only op among them that computes, or else the innermost module around them all
    ops: list[int]


def suspect_of(aligned: TokenAlignment, fault: Fault) -> Suspect:
    token, pair = aligned.first(fault.affected), aligned.site_pairs[fault.at]
    one, row = pass_of_site(aligned, pair.target, token)
    flow, stretch = one.flow, _stretch(aligned, fault.at, token)
    cause, clues = _clues(aligned, fault, token, stretch)
    error, noise = float(fault.errors[token]), float(fault.noise[token])
    size = "has NaN or Inf in one run only" if np.isinf(error) else f"differs by {error:.0e}"
    if np.isfinite(error):
        size += f", {wording.times(error / noise)} the noise before it"
    what = wording.tensor_name(flow, row)
    if flow.owner[row] != stretch.record:
        what = f"{what} of {pair.target.name.module or pair.target.name.callee}"
    where = f"sequence {aligned.sequence[token]}, position {aligned.position[token]}"
    reason = "; ".join([f"first at {where}: {what} {size}", *clues, _spread(aligned, fault.affected, fault.errors)])
    golden_pass = int(aligned.golden.pass_of[aligned.pairs.golden[token]])
    theirs = aligned.golden.passes[golden_pass].flow
    evidence = {
        "sequence": int(aligned.sequence[token]),
        "position": int(aligned.position[token]),
        "output_error": error,
        "expected_error": noise,
        "tokens_affected": int(fault.affected.sum()),
        "target_token": _token_evidence(aligned.target, int(aligned.pairs.target[token])),
        "golden_token": _token_evidence(aligned.golden, int(aligned.pairs.golden[token])),
        "golden_record": theirs.trace.name(int(theirs.owner[pair.golden.rows[golden_pass]])),
        "ops": [flow.trace.name(op) for op in stretch.ops],
    }
    cause = Cause.OVERFLOW if np.isinf(error) else cause
    return suspect_at(flow.trace, stretch.record, reason, cause, evidence=evidence, command=_command(one, stretch))


def suspect_of_parting(aligned: TokenAlignment, parting: Parting) -> Suspect:
    one = aligned.target.passes[aligned.target.pass_of[parting.target]]
    ours, theirs = _token_evidence(aligned.target, parting.target), _token_evidence(aligned.golden, parting.golden)
    reason = (
        f"the token ids differ: the sequence in row {ours['row']} has {ours['id']} at position {parting.position}, "
        f"and in the golden {theirs['id']}; if a text was tokenised again, pass the ids on instead"
    )
    evidence = {"position": parting.position, "target_token": ours, "golden_token": theirs}
    return suspect_at(one.flow.trace, int(one.flow.owner[one.source.row]), reason, Cause.INPUT_DATA, evidence=evidence)


def _token_evidence(run: Tokens, token: int) -> dict[str, Any]:
    (row, column), one = run.place(token), run.passes[run.pass_of[token]]
    found = {"step": one.flow.trace.step, "rank": one.flow.trace.rank, "call": int(run.pass_of[token])}
    found |= {"row": row, "column": column}
    return found | ({"id": int(run.ids[token])} if one.has_ids else {"id": None})


# ---- the op ----


def _stretch(aligned: TokenAlignment, at: int, token: int) -> _Stretch:
    one, row = pass_of_site(aligned, aligned.site_pairs[at].target, token)
    flow, owner = one.flow, int(one.flow.owner[row])
    number = int(aligned.target.pass_of[aligned.pairs.target[token]])
    compared = {id(pair.target.sketches) for pair in aligned.site_pairs[:at]}
    rows = [site.rows[number] for site in aligned.sites[0] if id(site.sketches) in compared and number in site.rows]
    agreeing = ({*rows, *flow.origin[rows].tolist()} - {NONE, row}) - {int(flow.origin[row])}
    ops = [op for op in _ops_between(one, agreeing, row) if not _only_moves(flow, op)]
    if flow.is_leaf_op[owner] and flow.is_output[row]:
        return _Stretch(owner, [owner])
    if len(ops) == 1:
        return _Stretch(ops[0], ops)
    record = owner if flow.is_output[row] or flow.parent[owner] == NONE else int(flow.parent[owner])
    record = int(flow.parent[ops[-1]]) if ops and flow.parent[ops[-1]] != NONE else record
    while flow.parent[record] != NONE and (
        flow.kind(record) != MODULE or not all(flow.is_inside(op, record) for op in ops)
    ):
        record = int(flow.parent[record])
    return _Stretch(record, ops)


def _ops_between(one: Pass, agreeing: set[int], row: int) -> list[int]:
    """The ops that lead to a row from those that agree. Masks and tables that only join in are left out."""
    flow, ancestors = one.flow, set()
    todo = [row if flow.is_output[row] and flow.is_leaf_op[flow.owner[row]] else int(flow.origin[row])]
    while todo:
        made = todo.pop()
        record = int(flow.owner[made])
        if made != NONE and made not in agreeing and record >= one.records[0] and record not in ancestors:
            ancestors.add(record)
            todo += [int(flow.origin[slot.row]) for slot in flow.inputs(record)]
    reached, ops = set(agreeing), []
    digests = flow.digests[list(agreeing)]  # for an input whose producer has no record
    for record in sorted(ancestors):
        rows = [slot.row for slot in flow.inputs(record)]
        is_reached = not reached.isdisjoint(flow.origin[rows].tolist()) or np.isin(flow.digests[rows], digests).any()
        if is_reached and flow.is_leaf_op[record]:
            reached.update(slot.row for slot in flow.outputs(record))
            ops.append(record)
    return ops


def _only_moves(flow: Dataflow, op: int) -> bool:
    if flow.is_random(op):
        return False
    return bool(flow.traits(op) & {"view", "cast", "index"}) or op_facts.base_name(flow.op(op)) in _ONLY_MOVES


def _command(one: Pass, stretch: _Stretch) -> str:
    flow, trace = one.flow, one.flow.trace
    if len(stretch.ops) > 1 and not flow.has_values[flow.records["first_output"][stretch.ops[-1]]]:
        modules = (flow.module(int(flow.owner[one.source.row])), flow.module(stretch.record))
        listed = [word for module in modules if all(modules) for word in ("--list", f"Module.{module}.")]
        return rerun_command(trace, "ops", "--task", "tensor", *listed, remark=FOR_BOTH_RUNS, every_step=True)
    return shlex.join(["msprobe", "show", str(trace.reader.path), trace.name(stretch.record)])


# ---- why ----


def _clues(aligned: TokenAlignment, fault: Fault, token: int, stretch: _Stretch) -> tuple[Cause, list[str]]:
    ours, theirs = int(aligned.pairs.target[token]), int(aligned.pairs.golden[token])
    pair, one = aligned.site_pairs[fault.at], aligned.target.passes[aligned.target.pass_of[ours]]
    calls = _calls(aligned.target, pair.target, ours), _calls(aligned.golden, pair.golden, theirs)
    if weights := next(_differing_weights(*calls), None):
        return Cause.WEIGHTS, [weights]
    if any(one.flow.is_random(op) for op in stretch.ops):
        return Cause.RANDOM_NUMBERS, ["the target draws random numbers here, as dropout does outside `eval()`"]
    clues = [*_context(aligned, token, "target"), *_context(aligned, token, "golden")]
    stated = aligned.target.stated[ours], aligned.golden.stated[theirs]
    if NONE not in stated and stated[0] != stated[1]:
        clues.insert(0, f"the target gives this token the position {stated[0]}, and the golden {stated[1]}")
    if clues:
        return Cause.INPUT_DATA, clues
    if arguments := _differing_arguments(*calls):
        return Cause.ARGUMENT, [wording.differing_arguments(arguments)]
    return Cause.COMPUTATION, []


def _calls(run: Tokens, site: Site, token: int) -> tuple[Dataflow, int]:
    """The call that made a site's tensor."""
    number = int(run.pass_of[token])
    flow, row = run.passes[number].flow, site.rows[number]
    return flow, int(flow.owner[row]) if flow.is_output[row] else NONE


def _differing_weights(ours: tuple[Dataflow, int], theirs: tuple[Dataflow, int]) -> Iterator[str]:
    if NONE in (ours[1], theirs[1]):
        return
    others = {slot.name: slot for slot in theirs[0].inputs(theirs[1])}
    for slot in ours[0].inputs(ours[1]):
        other = others.get(slot.name)
        if slot.name in ("weight", "bias") and other is not None and other.layout.shape == slot.layout.shape:
            a, b = ours[0].summary(slot.row), theirs[0].summary(other.row)
            rounding = 2 * max(roundoff(slot.layout.dtype), roundoff(other.layout.dtype), 1e-6)
            if a is not None and b is not None and (distance := estimates.sketch_distance(a, b)) > rounding:
                yield f"the weights differ: its {slot.name} is off by {distance:.0e}"


def _differing_arguments(ours: tuple[Dataflow, int], theirs: tuple[Dataflow, int]) -> dict[str, tuple[Any, Any]]:
    """Only factors and the like. Flags and sizes follow from how the tokens are laid out."""
    if NONE in (ours[1], theirs[1]) or ours[0].op(ours[1]) != theirs[0].op(theirs[1]):
        return {}
    a, b = ours[0].arguments(ours[1]), theirs[0].arguments(theirs[1])
    names = (name for name in a | b if float in (type(a.get(name)), type(b.get(name))))
    return {name: (a.get(name), b.get(name)) for name in names if (a.get(name) or 0) != (b.get(name) or 0)}


def _context(aligned: TokenAlignment, token: int, name: str) -> Iterator[str]:
    """What one run has before this sequence in its row, and the other has not."""
    sides = [(aligned.target, aligned.pairs.target), (aligned.golden, aligned.pairs.golden)]
    (run, ours), (other, theirs) = sides if name == "target" else sides[::-1]
    start = int((aligned.sequence == aligned.sequence[token]).argmax())
    before = _shown_before(run, int(ours[start]))
    if not before.size or np.array_equal(run.ids[before], other.ids[_shown_before(other, int(theirs[start]))]):
        return
    if token - start > 1 and not run.may_be_padding[before].all():
        return  # tokens that see them just as well agree
    tokens = counted(len(before), "token")
    if np.isin(before, ours).any() and not run.may_be_padding[before].all():
        yield f"the {name} packs it behind {tokens} of another sequence, which a mask must hide"
    elif len(np.unique(run.ids[before])) == 1:
        yield f"the {name} has {tokens} of id {run.ids[before[0]]} before it; if that is padding, no mask hides it"
    else:
        yield f"the {name} has {tokens} before it that the other run lacks, and no mask hides them"


def _shown_before(run: Tokens, token: int) -> Array:
    row, column = run.place(token)
    before = run.grids[run.pass_of[token]][row, :column]
    return np.asarray(before[~run.is_masked[before]])


def _spread(aligned: TokenAlignment, affected: Array, errors: Array) -> str:
    """How the error runs over positions."""
    token, compared = aligned.first(affected), ~np.isnan(errors)
    if affected[compared].all():
        return f"all {compared.sum():,} tokens differ" if compared.sum() > 1 else "no other token was compared here"
    same = aligned.sequence == aligned.sequence[token]
    positions, sizes = np.unique(aligned.position[same & affected]), errors[same & affected]
    text = (
        f"{affected.sum():,} of {compared.sum():,} tokens differ: in this sequence position {as_ranges(positions):.60}"
    )
    if len(sizes) >= 4 and np.isfinite(sizes).all():
        early, late = (float(np.median(half)) for half in np.array_split(sizes, 2))
        trend = "rising" if late > 2 * early else "falling" if early > 2 * late else "steady"
        text += f", {trend} from {early:.0e} to {late:.0e}" if trend != "steady" else f", all by about {late:.0e}"
    for name, run, ours in (
        ("target", aligned.target, aligned.pairs.target),
        ("golden", aligned.golden, aligned.pairs.golden),
    ):
        from_cache = run.from_cache[ours]
        if from_cache[affected].all() and not from_cache.all():
            return f"{text}, and only where the {name} goes on from an earlier call's cache"
    return text
