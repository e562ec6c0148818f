"""What is written is what is read."""

import math
import threading
import time

import h5py
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probe import open_dump
from probe.store import writer as writer_module
from probe.store.schema import NONE
from tests.support.step_files import new_writer, write_op

DTYPES = ["float16", "float32", "float64", "complex64", "complex128", "int8", "uint16", "int32", "uint64"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@st.composite
def arrays(draw):
    """Of any bits, so NaN payloads and signed zeros too."""
    dtype, shape = np.dtype(draw(st.sampled_from(DTYPES))), draw(st.lists(st.integers(0, 5), max_size=3))
    pattern = np.frombuffer(draw(st.binary(min_size=1, max_size=40)), np.uint8)
    array = np.resize(pattern, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


bounds = st.none() | st.integers()
scalars = bounds | st.booleans() | st.floats() | st.complex_numbers() | st.text() | st.just(...)
plain_values = st.recursive(
    scalars | st.builds(slice, bounds, bounds, bounds),
    lambda inner: st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple),
    max_leaves=5,
)
sides = st.dictionaries(st.text(max_size=5), arrays() | plain_values, max_size=3)


@settings(max_examples=40)
@given(
    calls=st.lists(st.tuples(st.text(), sides, sides, st.booleans()), min_size=1, max_size=4), compress=st.booleans()
)
def test_any_records_come_back_bit_for_bit(tmp_path_factory, calls, compress):
    folder = tmp_path_factory.mktemp("dump")
    writer = new_writer(folder, compress=compress)
    for count, (op, inputs, outputs, flush) in enumerate(calls):
        write_op(writer, count, inputs, outputs, op)
        if flush:
            writer.flush()
    writer.close()
    for record, (op, inputs, outputs, _) in zip(open_dump(folder).records(), calls, strict=True):
        assert record.op == op
        for read, written in ((record.inputs, inputs), (record.outputs, outputs)):
            assert list(read) == list(written)
            for slot, value in written.items():
                if isinstance(value, np.ndarray):
                    got = read[slot].numpy()
                    assert (got.dtype, got.shape, got.tobytes()) == (value.dtype, value.shape, value.tobytes())
                    assert read[slot].norm == value.size
                else:
                    assert repr(read[slot]) == repr(value)


def test_equal_contents_are_stored_once(tmp_path):
    writer, values = new_writer(tmp_path), np.arange(1000.0)
    for count in range(5):
        write_op(writer, count, {"0": values.copy()}, {"0": values.reshape(10, 100), "1": values[::-1]})
    writer.close()
    with h5py.File(writer.path) as file:
        assert len(file["heap"]) == 2 * values.nbytes


@pytest.mark.parametrize("backlog", [1 << 10, 1 << 30], ids=["borrowed", "copied"])
def test_values_are_those_at_the_time_of_the_call(tmp_path, monkeypatch, backlog):
    monkeypatch.setattr(writer_module, "_BACKLOG_BYTES", backlog)
    writer, values = new_writer(tmp_path), np.zeros(100_000, np.float32)
    for count in range(4):
        write_op(writer, count, {}, {"0": values})
        values += 1
    writer.close()
    assert [set(record.outputs["0"].numpy()) for record in open_dump(tmp_path).records()] == [{0}, {1}, {2}, {3}]


def test_compression_shrinks_typical_weights(tmp_path):
    weights = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(ml_dtypes.bfloat16)
    sizes = []
    for compress in (False, True):
        writer = new_writer(tmp_path / str(compress), compress=compress)
        write_op(writer, 0, {}, {"0": weights})
        sizes.append(writer.close())
        assert next(open_dump(writer.path).records()).outputs["0"].numpy().tobytes() == weights.tobytes()
    assert sizes[1] < 0.85 * sizes[0]


def test_values_written_ahead_of_their_records_count_toward_the_budget(tmp_path):
    halts, random = [], np.random.default_rng(0)
    writer = new_writer(tmp_path, halts=halts, compress=True, max_bytes=10 << 20)
    blobs = []
    for _ in range(3):
        blobs.append(writer.blob(random.integers(256, size=4 << 20, dtype=np.uint8)))
        while writer._values.pending:
            time.sleep(0.001)
    assert blobs == [0, 1, NONE] and halts == [writer_module.OVER_BUDGET] and 8 << 20 < writer.close() < 10 << 20


def test_threads_can_record_at_once(tmp_path):
    writer = new_writer(tmp_path)

    def work(first):
        for count in range(first, first + 300):
            write_op(writer, count, {}, {"0": np.full(count % 50 + 1, count)})

    threads = [threading.Thread(target=work, args=(first,)) for first in (0, 300, 600)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    writer.close()
    dump = open_dump(tmp_path)
    with dump.file(0, 0).opened():
        found = {record.name: record.outputs["0"].numpy().tolist() for record in dump.records()}
    assert found == {f"Torch.test.{count}.forward": [count] * (count % 50 + 1) for count in range(900)}


def test_a_finished_file_opens_in_plain_h5py_while_a_dump_of_it_is_alive(tmp_path):
    writer = new_writer(tmp_path)
    write_op(writer, 0, {}, {"0": np.ones(3)})
    writer.flush()
    early = next(open_dump(tmp_path).records())
    writer.close()
    late = next(open_dump(tmp_path).records())
    with h5py.File(writer.path, "r") as file:
        assert len(file["records"]) == 1
        assert early.outputs["0"].numpy().tolist() == late.outputs["0"].numpy().tolist() == [1, 1, 1]
