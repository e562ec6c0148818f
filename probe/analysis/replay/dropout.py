"""Dropout cannot be drawn again, but its output shows the mask that it drew, and the rest is arithmetic."""

import math

import torch

from probe import op_facts
from probe.analysis.replay import facts
from probe.analysis.replay.functions import Function
from probe.analysis.replay.invocation import load
from probe.analysis.replay.outcome import Outcome
from probe.records import Record

REMARK = "drew random numbers, which are not checked: dropout is held only to its own mask, scale and rate"
_RATE_LIMIT = 7.0  # standard deviations


def draws_mask(forward: Record) -> bool:
    is_dropout = op_facts.base_name(forward.op) in facts.section("dropouts") and len(forward.outputs) == 1
    return is_dropout and 0 < forward.inputs.get("1", 0.5) < 1 and bool(forward.inputs.get("2", True))


def reference_with_mask(record: Record, forward: Record) -> Function:
    kept = load(forward.outputs["0"]) != 0
    if record is not forward:  # an input of zero hides its part of the mask, which then only the gradient shows
        kept |= (load(forward.inputs["0"]) == 0) & (load(record.outputs["0"]) != 0)
    rate = forward.inputs.get("1", 0.5)
    return lambda tensor, *_, **__: tensor * (kept.double() / (1 - rate))


def wrong_rate(forward: Record) -> Outcome | None:
    if not facts.section("dropouts")[op_facts.base_name(forward.op)]:
        return None
    visible, rate = load(forward.inputs["0"]) != 0, forward.inputs.get("1", 0.5)
    count, dropped = int(visible.sum()), int(torch.sum(visible & (load(forward.outputs["0"]) == 0)))
    # The second term covers small counts, whose tails are heavier than a normal distribution's. The third covers
    # kernels that compare 8 random bits with the rate.
    allowed = _RATE_LIMIT * math.sqrt(count * rate * (1 - rate)) + _RATE_LIMIT + count / 256
    if abs(dropped - count * rate) <= allowed:
        return None
    reason = f"output 0 drops {dropped / count:.1%} of {count:,} elements, where the rate is {rate:.1%}"
    return Outcome("failed", reason, "0", abs(dropped / count - rate) / rate, allowed / count / rate)
