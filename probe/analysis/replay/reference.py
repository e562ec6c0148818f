"""What one output of a record should have been, for showing beside what it was."""

import numpy as np

from probe.analysis.replay.isolation import isolated
from probe.analysis.replay.outcome import NotReplayable
from probe.analysis.replay.replaying import Replay, forward_record, forward_to_replay
from probe.records import Array
from probe.store.trace import Trace


def float64_result(trace: Trace, row: int, slot: str) -> Array | None:
    """Of the reading that lies nearest to the recorded values. None if the record cannot be replayed."""
    record = trace.record(row)

    def results() -> list[Array]:
        work = Replay(record, forward_to_replay(record, forward_record(trace, row)))
        return [work.exact(reading)[0][slot].numpy(force=True) for reading in work.readings()]

    def distance(exact: Array) -> float:
        return float(np.nansum(np.abs(recorded - exact))) if exact.shape == recorded.shape else np.inf

    try:
        candidates = isolated(results)
    except (NotReplayable, KeyError, TypeError):  # the slot is not replayed, or NumPy lacks its dtype
        return None
    recorded = record.outputs[slot].numpy()
    with np.errstate(all="ignore"):
        return min(candidates, key=distance)
