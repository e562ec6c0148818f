"""Nothing accumulates. `python -m tests.capture.test_memory FOLDER` measures the same runs at full length."""

import gc
import resource
import sys
from pathlib import Path

import torch

from probe import PrecisionDebugger, debugger
from probe.store.schema import RECORD
from tests.capture.models import Mlp, train


def many_steps(folder, measure, lengths):
    model, recording = Mlp(), PrecisionDebugger(dump_path=folder, task="tensor")
    optimizer = torch.optim.Adam(model.parameters())
    for length in lengths:
        for _ in range(length):
            with recording.record(model):
                train(model)
                optimizer.step()
        yield measure()


def one_long_step(folder, measure, lengths):
    """Each pass makes 23 records."""
    model = Mlp()
    with PrecisionDebugger(dump_path=folder).record(model):
        for length in lengths:
            for _ in range(length):
                train(model)
            yield measure()


def open_writer():
    return debugger._current._run.capture.recorder.writer


def live_blocks():
    gc.collect()
    return sys.getallocatedblocks()


def live_blocks_once_written():
    """How many records wait for the writer depends on the clock, so their bound has a test of its own."""
    open_writer().flush()
    return live_blocks()


def test_memory_is_flat_over_steps(tmp_path):
    warm, later = many_steps(tmp_path, live_blocks, [20, 40])
    assert later - warm < 40 * 15  # a step leaves the path of its file


def test_memory_is_flat_within_a_step(tmp_path, monkeypatch):
    monkeypatch.setattr("probe.store.event_log._REMEMBERED", 256)
    monkeypatch.setattr("probe.capture.backward._HANDLES_BETWEEN_PRUNINGS", 64)
    warm, later = one_long_step(tmp_path, live_blocks_once_written, [50, 400])
    assert later - warm < 400 * 23 // 5


def test_records_that_wait_for_the_writer_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("probe.store.writer._BACKLOG_BYTES", backlog := 20_000)
    monkeypatch.setattr("probe.store.writer._FLUSH_SECONDS", 600)
    waiting = one_long_step(tmp_path, lambda: len(open_writer()._events), [1] * 100)
    assert 0 < max(waiting) <= backlog // RECORD.itemsize < 100 * 23 // 4


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    print("peak MB after each 100 steps:", *many_steps(folder / "steps", peak_megabytes, [100] * 10))
    print("peak MB after each 100,000 records:", *one_long_step(folder / "records", peak_megabytes, [4348] * 10))
