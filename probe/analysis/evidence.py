"""The figures behind a lead, and the command that takes it further."""

import math
import shlex
from typing import Any

import numpy as np

from probe.analysis.cases import Cases
from probe.analysis.dataflow import MODULE, OP
from probe.analysis.distances import Distances, comparable_blocks
from probe.analysis.findings import Cause, Suspect, rerun_command, suspect_at
from probe.analysis.leads import Lead
from probe.store.schema import NONE


def as_suspect(lead: Lead, cases: Cases) -> Suspect:
    target, d, partner = cases.target, cases.distances, int(cases.golden_of[lead.record])
    evidence: dict[str, Any] = {"golden_name": None if partner == NONE else cases.golden.trace.name(partner)}
    reason = lead.reason
    if lead.row != NONE and cases.is_compared(lead.row):
        side = "output" if target.is_output[lead.row] else "input"
        evidence |= {
            "method": "tensors" if d.is_exact[lead.row] else "sketch",
            "tensor": f"{target.trace.name(target.owner[lead.row])}.{side}.{target.slot(lead.row).name}",
            "error": float(d.relative[lead.row]),
            **_elementwise(d, lead.row),
        }
    if "cosine" in evidence:
        worst = f"{evidence['target_value']:.6g} against {evidence['golden_value']:.6g} at {evidence['worst_index']}"
        reason += f"; cosine {evidence['cosine']:.6f}, worst element {worst}"
    command = _next_command(lead, cases)
    return suspect_at(
        target.trace,
        lead.record,
        reason,
        lead.cause,
        spoils=lead.spoils,
        command=command,
        evidence=evidence | lead.evidence,
    )


def _elementwise(distances: Distances, row: int) -> dict[str, Any]:
    values = distances.values(row)
    if values is None or not values[0].size or values[0].dtype.kind == "c":
        return {}
    products, start, worst = np.zeros(3), 0, (-1.0, 0, 0.0, 0.0)
    for block in comparable_blocks(*values):
        x, y = (side.astype(np.float64) for side in block)
        products += np.einsum("i,i->", x, y), np.einsum("i,i->", x, x), np.einsum("i,i->", y, y)
        at = int(np.abs(x - y).argmax())
        worst = max(worst, (abs(x[at] - y[at]), start + at, float(x[at]), float(y[at])), key=lambda entry: entry[0])
        start += len(x)
    lengths = math.sqrt(products[1]) * math.sqrt(products[2])
    return {
        "cosine": float(products[0] / lengths) if lengths else 0.0,
        "worst_index": [int(index) for index in np.unravel_index(worst[1], values[0].shape)],
        "target_value": worst[2],
        "golden_value": worst[3],
    }


def _next_command(lead: Lead, cases: Cases) -> str:
    target, record = cases.target, lead.record
    trace, name = target.trace, target.trace.name(record)
    file = str(trace.reader.path)
    if lead.cause is Cause.RANDOM_NUMBERS:
        return rerun_command(trace, "seeded", "--seed", "1234", "--rm-dropout", remark="and the same for the golden")
    if lead.cause is Cause.OVERFLOW:
        return shlex.join(["msprobe", "overflow_check", file])
    if lead.cause is not Cause.COMPUTATION or (lead.row == NONE and not lead.evidence):
        return shlex.join(["msprobe", "show", file, name])
    if "collective" in target.traits(record):  # it takes the files of all its ranks
        return shlex.join(["msprobe", "check", str(trace.reader.path.parent)])
    if target.has_contents[record] and cases.is_transparent[record] and lead.ops:  # other ops, not a wrong one
        return shlex.join(["msprobe", "show", file, target.module(record) or name])
    has_values = lead.row != NONE and trace.tensors["blob"][lead.row] != NONE
    if has_values and target.kind(record) == OP and not target.has_contents[record]:
        return shlex.join(["msprobe", "export", file, name, "--repro", "repro"])
    # A backward record needs its forward one, and a module brings the ops inside it.
    stem = trace.string(int(target.records["stem"][record]))
    wanted = stem if target.kind(record) >= MODULE else f"{stem}.{target.records['count'][record]}."
    eager = ["--force-eager"] * trace.record(record).opaque
    return rerun_command(trace, "confirm", "--task", "tensor", "--list", wanted, *eager, then="msprobe check confirm")
