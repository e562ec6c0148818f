"""What one rank holds of the golden's tensors. Summaries only, so its size does not depend on theirs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from probe.analysis.dataflow import MODULE, OP, Dataflow
from probe.analysis.distances import Distances
from probe.analysis.mapping import without_wrappers
from probe.analysis.shards.placements import Declarations
from probe.analysis.shards.stages import may_be_stage
from probe.records import Array, Layout
from probe.store.schema import NONE


@dataclass
class Pieces:
    """Parallel over the rows of the target that have a partner."""

    rank: int
    world_size: int
    rows: Array
    partners: Array
    summaries: Array
    layouts: list[Layout]
    patterns: list[str | None]  # of the shard mapping
    is_lopsided: Array  # an output of an op that has other operands in the golden, such as a bias
    golden_scale: Array  # the loss scale to divide out of the partner
    may_be_stage: bool  # of a pipeline


def list_pieces(distances: Distances, declarations: Declarations) -> Pieces:
    target, golden, partner = distances.target, distances.golden, distances.partner
    is_known = (target.summary_index != NONE) & (golden.summary_index[partner] != NONE) & ~distances.is_ignored
    rows = np.flatnonzero(is_known)
    operands = [np.append(f.records["first_output"] - f.records["first_input"], 0) for f in (target, golden)]
    is_lopsided = (operands[0] != operands[1][distances.golden_of]) & np.append(target.records["kind"] == OP, False)
    return Pieces(
        target.trace.rank,
        target.trace.header.get("world_size", 1),
        rows,
        partner[rows],
        target.trace.summaries[target.summary_index[rows]],
        [target.slot(row).layout for row in rows.tolist()],
        _patterns(distances, rows.tolist(), declarations),
        (is_lopsided[target.owner] & target.is_output)[rows],
        golden.scale[partner[rows]],
        may_be_stage(distances),
    )


def _patterns(distances: Distances, rows: list[int], declarations: Declarations) -> list[str | None]:
    """A tensor that is declared under one name is declared wherever else both runs show the same bits."""
    if not declarations.placements:
        return [None] * len(rows)
    target, golden, partners = distances.target, distances.golden, distances.partner[rows]
    columns = (target.digests[rows], target.size[rows], golden.digests[partners], golden.size[partners])
    contents = list(zip(*(column.tolist() for column in columns), strict=True))
    named = [declarations.pattern_for(_names(target, row)) for row in rows]
    # Constants, such as fresh biases, are equal by chance.
    varies = (target.statistic("max") != target.statistic("min"))[rows].tolist()
    known = {content: name for content, name, ok in zip(contents, named, varies, strict=True) if name and ok}
    return [name or known.get(content) for content, name in zip(contents, named, strict=True)]


def _names(flow: Dataflow, row: int) -> Iterator[str]:
    record, slot = int(flow.owner[row]), flow.slot(row).name
    side, kind = "output" if flow.is_output[row] else "input", flow.kind(record)
    if flow.optimizer_steps[record]:  # its state, such as a count of steps, need not lie as the parameter does
        yield from [without_wrappers(slot.partition(".")[2])] * slot.startswith(("param.", "grad."))
        return
    yield f"{flow.trace.name(record)}.{side}.{slot}"
    if kind == MODULE and not flow.is_backward[record]:
        tails = [f"{side}.{slot}", *([side] if slot == "0" else [slot] * (side == "input"))]
        for path in dict.fromkeys((flow.module(record), without_wrappers(flow.module(record)))):
            yield from (f"{path}.{tail}".lstrip(".") for tail in tails)
