"""A file that cannot be trusted is refused with its cause. It is never misread."""

import random
import shutil

import h5py
import numpy as np
import pytest

from probe import ProbeError, open_dump
from probe.cli import main
from tests.support.step_files import new_writer, read_whole, write_op


@pytest.fixture(params=["finished", "killed"])
def good(request, tmp_path):
    """A copy taken between two batches is what a kill leaves."""
    writer = new_writer(tmp_path / "source", compress=True, max_bytes=1 << 20)  # small chunks: few bytes are padding
    for count in range(12):
        write_op(writer, count, {"0": count}, {"0": np.arange(count * 9.0)})
    writer.note("opaque", "a note")
    writer.flush()
    killed = shutil.copy(writer.path, tmp_path / "killed.h5")
    writer.close()
    return killed if request.param == "killed" else writer.path


def refusal(path, capsys):
    assert main(["show", str(path)]) == 2
    return capsys.readouterr().err


def test_truncated(good, tmp_path, capsys):
    with open_dump(good).file(0, 0).opened() as file:
        size = int(file["state"][0]["file_size"])
    for length in (0, 5, 30, 100, 1000, 3000, 5000, size // 2, size - 1):
        (tmp_path / "cut.h5").write_bytes(good.read_bytes()[:length])
        assert "cut.h5 is truncated" in refusal(tmp_path / "cut.h5", capsys), length


def test_a_flipped_bit_is_refused_or_changes_nothing(good, tmp_path):
    data, expected, chance, refused = good.read_bytes(), read_whole(open_dump(good)), random.Random(0), 0
    for position in chance.sample([index for index, byte in enumerate(data) if byte], 25):
        damaged = bytearray(data)
        damaged[position] ^= 1 << chance.randrange(8)
        (tmp_path / "flipped.h5").write_bytes(damaged)
        try:
            assert read_whole(open_dump(tmp_path / "flipped.h5")) == expected, position
        except ProbeError:
            refused += 1
    assert refused > 12


def test_foreign(tmp_path, capsys):
    (tmp_path / "text.h5").write_text("hello, this is no HDF5 file")
    with h5py.File(tmp_path / "keras.h5", "w") as file:
        file["weights"] = np.ones(3)
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.attrs["format"] = [1, 2]
    for name in ("text.h5", "keras.h5", "other.h5"):
        assert "is not a precision-probe dump" in refusal(tmp_path / name, capsys)


def test_newer_version(tmp_path, capsys):
    writer = new_writer(tmp_path)
    write_op(writer, 0, {}, {})
    writer.close()
    assert main(["show", str(tmp_path)]) == 0
    with h5py.File(writer.path, "r+") as file:
        file.attrs["version"] = 99
    assert "version 99, newer than this release reads (2). Upgrade" in refusal(tmp_path, capsys)


def test_paths_that_hold_no_dump(tmp_path, capsys):
    assert "does not exist" in refusal(tmp_path / "absent", capsys)
    assert "Cannot read" in refusal(tmp_path / ("x" * 5000), capsys)
    assert "holds no dump" in refusal(tmp_path, capsys)
    writer = new_writer(tmp_path / "gpu")
    write_op(writer, 0, {}, {})
    writer.close()
    assert f"Did you mean {tmp_path / 'gpu'}?" in refusal(tmp_path, capsys)
    shutil.copytree(tmp_path / "gpu/step0", tmp_path / "gpu/step1")
    assert "hold the same step and rank" in refusal(tmp_path / "gpu", capsys)


def test_a_file_replaced_after_it_was_opened_is_not_mixed_with_the_new_one(tmp_path):
    def record(value):
        writer = new_writer(tmp_path)
        writer.path.unlink(missing_ok=True)
        write_op(writer, 0, {"0": value}, {})
        writer.close()

    record(1)
    dump = open_dump(tmp_path)
    record(2)
    with pytest.raises(ProbeError, match="replaced"):
        list(dump.records())
