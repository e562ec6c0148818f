"""The two mechanisms that keep a file whole: appending with a commit, and writing under another name first."""

import errno
import os
import signal

import h5py
import numpy as np
import pytest

from probe.store.append_file import AppendFile, FileLayout
from probe.store.drafts import drafted
from tests.support.forked import run_forked

LAYOUT = FileLayout({"version": 7}, np.dtype([("rows", "<i8")]), {"rows": np.dtype("<i4")}, {"rows": 4})


def numbers(*values):
    return np.array(values, "<i4")


def whole_rows(path):
    with h5py.File(path, "r", swmr=True, locking=False) as file:
        return file["rows"][: file["state"]["rows"][0]].tolist()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_closed_file_is_continued(tmp_path):
    path = tmp_path / "a.h5"
    for resume in (False, True):
        file = AppendFile(path, LAYOUT, resume=resume)
        file.append("rows", numbers(1, 2, 3))
        file.commit()
        assert file.close() == path.stat().st_size
    assert whole_rows(path) == [1, 2, 3, 1, 2, 3]


def test_a_kill_keeps_what_was_committed(tmp_path):
    def program():
        file = AppendFile(tmp_path / "a.h5", LAYOUT)
        file.append("rows", numbers(1, 2, 3))
        file.commit()
        file.append("rows", numbers(4, 5))
        die()

    run_forked(program)
    assert whole_rows(tmp_path / "a.h5") == [1, 2, 3]
    with pytest.raises(OSError):
        AppendFile(tmp_path / "a.h5", LAYOUT, resume=True)


def test_appending_goes_on_after_a_full_disk(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    file = AppendFile(tmp_path / "a.h5", LAYOUT)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(os, "posix_fallocate", refuse, raising=False)
        file.append("rows", numbers(1))
    file.append("rows", numbers(2))
    file.commit()
    file.close()
    assert whole_rows(tmp_path / "a.h5") == [2]


def test_only_a_finished_draft_replaces_a_file(tmp_path):
    path = tmp_path / "new" / ("x" * 255)
    with drafted(path) as draft:
        draft.write_text("whole")
    with pytest.raises(KeyError), drafted(path) as draft:
        draft.write_text("half")
        raise KeyError
    with pytest.raises(FileExistsError), drafted(path, overwrite=False) as draft:
        draft.write_text("unwanted")
    assert path.read_text() == "whole" and list(path.parent.iterdir()) == [path]


def test_a_sole_writer_clears_the_draft_of_a_killed_one(tmp_path):
    def write(then):
        with drafted(tmp_path / "a", sole_writer=True) as draft:
            draft.write_text("text")
            then()

    run_forked(lambda: write(die))
    assert [path.suffix for path in tmp_path.iterdir()] == [".tmp"]
    write(lambda: None)
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]
