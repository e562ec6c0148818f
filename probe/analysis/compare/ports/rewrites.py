"""A second opinion on a suspect that pairing by names has found: does its difference heal, or can it be narrowed?"""

from dataclasses import replace

import numpy as np

from probe.analysis.compare.distances import Distances
from probe.analysis.compare.ports.matches import Matches
from probe.analysis.compare.state import Blame, Candidate
from probe.analysis.dataflow import MODULE, Dataflow
from probe.analysis.result import Cause
from probe.analysis.tolerances import MARGIN, UNRELATED
from probe.store.schema import NONE

_EQUAL = 1e-5  # as near as float32 activations come


def may_be_rewrite(suspect: Candidate, d: Distances) -> bool:
    """Whether it is blamed for other weights, shapes or routes in a forward pass."""
    if suspect.row == NONE or _is_wrong_op(suspect) or d.target.in_backward[d.target.owner[suspect.row]]:
        return False
    if suspect.cause is Cause.WEIGHTS or not d.same_shape[suspect.row]:
        return True
    if d.only_one_has_ops:
        return False
    is_other_route = not np.array_equal(*d.kinds) or not d.target.is_output[suspect.row]
    return suspect.cause in (Cause.ARGUMENT, Cause.COMPUTATION) and is_other_route


def heals(suspect: Candidate, d: Distances, matches: Matches) -> bool:
    """Whether what the suspect gives is unlike its partner by name, and yet leads to the golden's results."""
    target, values, row = d.target, matches.values, suspect.row
    if not target.is_output[row]:
        if not (outputs := target.outputs(int(target.owner[row]))):
            return False
        row = outputs[0].row
    value, given = int(values.of_row[row]), int(values.of_row[suspect.row])
    partner, by_name = int(matches.partner[value]), int(matches.other.of_row[d.partner[row]])
    # A tensor that the golden goes on from has not had a step yet. Only what follows can show that this is made up for.
    is_unfinished = (
        NONE not in (partner, by_name) and partner != by_name and matches.other.leading_to([by_name])[partner]
    )
    if matches.is_proof[value] and matches.growth[value] <= MARGIN / 2 and not (is_unfinished and d.same_shape[row]):
        if matches.is_reordered[value] or partner != by_name:
            return not d.relative[row] <= matches.error[value]
        # The op gives what its partner does. A weight that differs has then had too little effect to show, and has
        # not been made up for, unless it is the golden's in another form.
        is_other_form = not d.same_shape[suspect.row] or (matches.is_match & matches.is_reordered)[given]
        return bool(is_other_form or (suspect.cause is not Cause.WEIGHTS and d.relative[suspect.row] > UNRELATED))
    return matches.heals(value, float(np.nan_to_num(d.relative[row], nan=1.0))) or _parts_match(matches, value)


def _parts_match(matches: Matches, whole: int) -> bool:
    """As for the result of a fused projection, which is split at once."""
    values = matches.values
    parts = [value for value in np.flatnonzero(values.is_moved).tolist() if whole in values.upstream[value]]
    proven = [part for part in parts if matches.is_proof[part] or matches.heals(part, 1.0)]
    return whole in matches.matches_in_parts or bool(values.size[proven].sum() >= values.size[whole])


def without_rewritten(d: Distances, matches: Matches, blame: Blame) -> Distances:
    """The pairs by name, less those that are unlike although nothing has gone wrong yet."""
    target = d.target
    end = min([*(fault.record for fault in blame.candidates), *blame.flips], default=len(target.records))
    is_unlike = d.relative > np.append(matches.limit, [0.0])[matches.values.of_row]
    return d if blame.context.history.has_diverged else d.ignoring(is_unlike & (target.owner < end))


def rewrite_note(healed: Candidate, matches: Matches) -> str:
    """Names the innermost module around a difference whose own output matches."""
    values, flow = matches.values, matches.values.flow
    module = healed.record if flow.kind(healed.record) == MODULE else int(flow.parent[healed.record])
    while module != NONE:
        outputs = values.of_row[[slot.row for slot in flow.outputs(module)[:1]]]
        if (matches.is_match & ~matches.is_reordered)[outputs].any():
            break
        module = int(flow.parent[module])
    place = "the model" if module == NONE else flow.module(module) or "the model"
    means = "other weights" if healed.cause is Cause.WEIGHTS else "other shapes or ops"
    return f"an equivalent rewrite in {place}: {means} give the same result"


def narrowed(by_names: Blame, by_content: Blame, target: Dataflow) -> Blame:
    """If the first suspect by names is a whole module, and content leaves fewer of its ops in doubt."""
    if not by_content.candidates:
        return by_names
    (wide, *rest), fault = by_names.candidates, by_content.candidates[0]
    if not target.has_contents[wide.record] or target.in_backward[wide.record]:
        return by_names
    is_less = target.module(fault.record) != target.module(wide.record) or len(fault.ops) < len(wide.ops)
    if not (is_less and target.is_inside(fault.record, wide.record)):
        return by_names
    narrow = replace(fault, row=wide.row, shown_by=wide.shown_by, spoils=wide.spoils)
    return replace(by_names, candidates=[narrow, *rest])


def lasting_suspect(by_names: Blame, d: Distances) -> Candidate | None:
    """The first suspect that no healing excuses. A pair may be mistaken, so a rule counts only on equal inputs."""
    for suspect in by_names.candidates:
        if suspect.evidence.get("method") == "replay" or suspect.cause in (Cause.LOST_PRECISION, Cause.EXCEPTION):
            return suspect
        if _is_wrong_op(suspect) and suspect.evidence["input_error"] < _EQUAL:
            calls = (d.target, suspect.record), (d.golden, int(d.golden_of[suspect.record]))
            if len({len(flow.all_inputs(record)) for flow, record in calls}) == 1:
                return suspect
    return None


def _is_wrong_op(suspect: Candidate) -> bool:
    """Whether one op, which both runs call alike, computes wrongly from inputs that agree."""
    return suspect.cause is Cause.COMPUTATION and "input_error" in suspect.evidence
