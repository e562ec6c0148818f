"""A program may do as it likes with its standard streams."""

import pytest

from probe import open_dump
from tests.support.forked import msprobe

PROGRAM = """
import atexit, io, sys, torch
from probe.errors import warn
from probe.progress import progress

class Tee:
    def __init__(self, stream):
        self.stream = stream

    def write(self, text):
        self.stream.write(text)

    def flush(self):
        self.stream.flush()

print("the program's own", flush=True)
{change}
model = torch.nn.Linear(2, 2)
model(torch.ones(2))
with progress("Comparing"):  # as in `probe.compare`
    warn("something is amiss")
atexit.register(setattr, sys, "stdout", io.StringIO())  # the test's fork flushes it
"""


@pytest.mark.parametrize(
    "change",
    [
        "sys.stdout, sys.stderr = Tee(sys.stdout), Tee(sys.stderr)",
        "sys.stdout = None",
        "sys.stderr = None",
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
    ],
)
def test_success_stays_success(tmp_path, change):
    (tmp_path / "train.py").write_text(PROGRAM.format(change=change))
    ending = msprobe("dump", "train.py", cwd=tmp_path)
    assert (ending.status, ending.out) == (0, "the program's own\n") and "Traceback" not in ending.err
    assert open_dump(tmp_path / "dump").complete
