"""Events become rows in batches, on the writer's thread, while other threads go on logging."""

import concurrent.futures
import sys

import numpy as np
import pytest

from probe import open_dump
from probe.store.event_log import EventLog, output_key, pack_shape, pack_tensor
from probe.store.schema import NONE
from tests.support.step_files import new_writer, write_op


def event(call, origins, output_count, phase=0):
    inputs = b"".join(pack_tensor(0, NONE, origin, True) for origin in origins)
    outputs = pack_tensor(0, NONE, NONE, False) * output_count
    return call, NONE, 0, 0, 0, 0, pack_shape(0, phase, 0, 0, NONE, NONE, 0, 0), inputs, outputs


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_an_origin_becomes_the_row_of_that_output(batch):
    log, far, unrecorded = EventLog(), 5000, 3
    log.items += event(1, [NONE], 3)  # rows 0, and 1 to 3
    log.items += event(far, [output_key(1, 2)], 1)  # rows 4, and 5
    log.items += event(1, [NONE], 1, phase=1)  # rows 6, and 7
    log.items += event(2, [output_key(call, 0) for call in (far, 1, unrecorded, 10 * far)], 0)
    batches = [log.take(batch) for _ in range(4 // batch)]
    tensors, records = (np.concatenate([taken[name] for taken in batches]) for name in ("tensors", "records"))
    assert records[["first_input", "first_output", "end"]].tolist() == [(0, 1, 4), (4, 5, 6), (6, 7, 8), (8, 12, 12)]
    origins = tensors[["origin", "exact_origin"]][[0, 4, 8, 9, 10, 11]].tolist()
    assert origins == [(NONE, 0), (3, 1), (5, 1), (1, 1), (NONE, 0), (NONE, 0)] and not log


def test_threads_that_log_at_once_lose_nothing_and_mix_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setattr("probe.store.writer._FLUSH_SECONDS", 0.001)
    monkeypatch.setattr("probe.store.event_log._REMEMBERED", 16)
    writer, interval, count = new_writer(tmp_path), sys.getswitchinterval(), 1200

    def write(number):
        write_op(writer, number, {"0": np.zeros(number % 97)}, {"0": number}, op=f"Torch.op{number % 53}")

    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(count)))
    finally:
        sys.setswitchinterval(interval)
        writer.close()
    found = [(one.outputs["0"], one.op, one.inputs["0"].norm) for one in open_dump(tmp_path).records()]
    assert sorted(found) == [(number, f"Torch.op{number % 53}", number % 97) for number in range(count)]
