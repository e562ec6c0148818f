"""The verdict and the progress line, on a real terminal and in pipes."""

import contextlib
import dataclasses
import fcntl
import io
import os
import pty
import re
import select
import struct
import termios
import time

import pytest

from probe import compare_dumps, progress
from probe.analysis.result import as_text
from probe.cli import main
from tests.report.runs import SUSPECT


class Terminal:
    def __init__(self):
        self._screen, program = pty.openpty()
        self.stream = os.fdopen(program, "w", encoding="utf-8")

    def resize(self, columns, rows):
        fcntl.ioctl(self.stream, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def read_until(self, end):
        seen = b""
        while end.encode() not in seen:
            assert select.select([self._screen], [], [], 60)[0], f"only {seen!r} came"
            seen += os.read(self._screen, 65536)
        return seen.decode()

    def read(self):
        print("<end>", end="", file=self.stream, flush=True)
        return self.read_until("<end>").removesuffix("<end>")

    def close(self):
        self.stream.close()
        os.close(self._screen)


OPENING = rf"Diverged\. Outcomes: output off by .*\nFirst suspect: {SUSPECT}"


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    with contextlib.closing(Terminal()) as terminal:
        yield terminal


def test_colour_needs_a_terminal_and_users_text_brings_no_escape_code(dump, terminal, monkeypatch, capsys):
    arguments = ["compare", dump("=hostile target"), dump("hostile golden")]
    main(arguments)
    assert "\x1b" not in capsys.readouterr().out
    with contextlib.redirect_stdout(terminal.stream):
        main(arguments)
        coloured = terminal.read()
        monkeypatch.setenv("NO_COLOR", "1")
        main(arguments)
        plain = terminal.read()
    assert coloured.startswith("\x1b[1;31mDiverged.") and "\x1b" not in plain
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == plain


@pytest.mark.parametrize(("columns", "rows"), [(80, 24), (60, 20), (200, 50)])
@pytest.mark.parametrize("length", [1, 100])
def test_the_verdict_fits_one_screen_and_counts_what_it_leaves_out(dump, terminal, monkeypatch, columns, rows, length):
    monkeypatch.setenv("NO_COLOR", "1")
    terminal.resize(columns, rows)
    result = compare_dumps(dump("target statistics"), dump("golden statistics"))
    suspect = dataclasses.replace(result.suspects[0], module="layers." * length, reason="it is wrong; " * length)
    text = as_text(
        dataclasses.replace(result, suspects=[suspect] * 40, notes=["a limit " * length] * 30), terminal.stream
    )
    assert sum(-(-len(line) // columns) for line in text.splitlines()) < rows
    assert re.match(OPENING, text) and "Confirm it:" in text
    assert text.count(f"{SUSPECT} ") + int(re.search(r"(\d+) more suspects", text)[1]) == 40
    assert text.count("Note:") + int(re.search(r"(\d+) more notes", text)[1]) == 30


def test_a_reader_that_has_left_still_gets_the_files(dump, tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["compare", dump("target"), dump("golden"), "-o", str(tmp_path)]) == 141
    assert SUSPECT in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_narrow_encoding_loses_no_verdict(dump, tmp_path):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding="ascii")) as out:
        assert main(["compare", dump("golden"), dump("golden"), "-o", str(tmp_path / "报告")]) == 0
    assert b"\\u62a5" in out.buffer.getvalue()


def test_results_read_well_in_a_prompt(dump):
    result = compare_dumps(dump("=hostile target"), dump("hostile golden"))
    assert repr(result).startswith(f"<diverged: {SUSPECT}: inputs agree")
    assert repr(result.suspects[0]).startswith(f"<Suspect {SUSPECT} in <img")
    assert re.match(OPENING, str(result))


def test_long_work_shows_progress_and_wipes_it(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 0.01)
    with contextlib.redirect_stderr(terminal.stream), progress.progress("Comparing", 4, "files") as task:
        task.advance()
        for number in progress.track(iter(range(3)), "Replaying", "ops"):
            if number == 2:
                shown = terminal.read_until("Comparing [##        ] 1/4 files, Replaying 2 ops")
    assert "\x1b" not in shown and "\n" not in shown
    assert re.search(r"\r +\r$", terminal.read())


def test_short_work_and_pipes_get_no_progress(terminal, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 600)
    with contextlib.redirect_stderr(terminal.stream):
        assert list(progress.track(range(3), "Comparing")) == [0, 1, 2]
    assert terminal.read() == ""
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    with contextlib.redirect_stderr(io.StringIO()) as pipe, progress.progress("Comparing"):
        time.sleep(0.1)
    assert pipe.getvalue() == ""


def test_shards_that_agree_say_why_enough_was_compared(sharded):
    result = compare_dumps(sharded["healthy"], sharded["single"])
    assert result.verdict == "agrees" and result.coverage.target_only > 0
    reasons = result.summary.partition("That is enough: ")[2]
    assert f"the other {result.coverage.target_only:,} " in reasons and "lie inside calls whose results" in reasons
