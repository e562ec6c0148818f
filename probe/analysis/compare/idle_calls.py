"""Takes out of the graph the calls that only one run makes and that merely show a weight or data, as `detach` does.

Such a call would otherwise count as the producer of that tensor, wherever it is used afterwards.
"""

from dataclasses import replace

from probe.analysis.compare.align import Alignment
from probe.analysis.dataflow import Dataflow
from probe.records import Array
from probe.store.schema import NONE


def without_idle_calls(records: Alignment) -> Alignment:
    target = _bypassed(records.target, records.golden_of[:-1] != NONE)
    return replace(records, target=target, golden=_bypassed(records.golden, records.golden_is_paired[:-1]))


def _bypassed(flow: Dataflow, is_paired: Array) -> Dataflow:
    calls = flow.records[~is_paired & flow.ops_with("view", "cast") & ~flow.is_backward[:-1]]
    calls = calls[(calls["first_input"] < calls["first_output"]) & (calls["end"] == calls["first_output"] + 1)]
    given, made = calls["first_input"], calls["first_output"]
    is_idle = (flow.origin[given] == NONE) & (flow.digests[given] == flow.digests[made]) & (flow.digests[made] != 0)
    return flow.bypassing(made[is_idle], given[is_idle]) if is_idle.any() else flow
