"""A program recurses as deep under the probe as without it."""

import contextlib
import json
import sys

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, open_dump
from tests.monitor.outputs import monitor
from tests.support.forked import msprobe


class Calling(nn.Module):
    def forward(self, x, depth):
        return self(x, depth - 1) if depth else x.sin()


class Direct(nn.Module):
    def forward(self, x, depth):
        return self.forward(x, depth - 1) if depth else x.sin()


class Pair(nn.Module):
    """Two modules that call each other's `forward`."""

    def forward(self, x, depth):
        return PAIR[depth % 2].forward(x, depth - 1) if depth else x.sin()


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, depth):
        return Nested.apply(x, depth - 1) if depth else x.sin()


def plain_function(x, depth):
    return plain_function(x, depth - 1) if depth else x.sin()


def registered(x, depth):
    return registered(x, depth - 1) if depth else x.sin()


PAIR = nn.ModuleList([Pair(), Pair()])
X = torch.ones(2)


def deepest(recurse):
    depth = 0
    with contextlib.suppress(RecursionError):
        while True:
            recurse(X, depth + 1)
            depth += 1
    return depth


@pytest.fixture
def _small_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(400)
    yield
    sys.setrecursionlimit(before)


@pytest.mark.usefixtures("_small_limit")
@pytest.mark.parametrize(
    "recurse",
    [Calling(), Direct(), PAIR[0], lambda *a: Nested.apply(*a), plain_function, lambda *a: registered(*a)],
    ids=["call", "forward", "each other's forward", "autograd function", "function", "registered function"],
)
def test_up_to_the_last_frame(tmp_path, recurse):
    depth = deepest(recurse)
    PrecisionDebugger.register_custom_api(sys.modules[__name__], "registered")
    try:
        with monitor(tmp_path, "module").start(Calling()), PrecisionDebugger(dump_path=tmp_path / "dump").record():
            recurse(X, depth)
    finally:
        PrecisionDebugger.restore_custom_api(sys.modules[__name__], "registered")
    dump = open_dump(tmp_path / "dump")
    assert dump.notes == [] and next(dump.records()).op == "Tensor.sin" and sys.getrecursionlimit() == 400


@pytest.mark.usefixtures("_small_limit")
def test_the_limit_stays_the_programs_own(tmp_path):
    sys.setrecursionlimit(800)
    depth = deepest(Calling())
    sys.setrecursionlimit(400)
    with PrecisionDebugger(dump_path=tmp_path).record():
        for _ in range(3):
            earlier = sys.getrecursionlimit()
            sys.setrecursionlimit(800)
            Calling()(X, depth)
            sys.setrecursionlimit(earlier)
            Calling()(X, 0)
        with pytest.raises(RecursionError):
            plain_function(X, 10**6)
    assert sys.getrecursionlimit() == 400


TREE = """
import sys, torch
sys.setrecursionlimit(1000 + int(sys.argv[2]))
torch.manual_seed(0)

class Tree(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x, depth):
        return self(self.layer(x), depth - 1) if depth else x * float(sys.argv[1])

Tree()(torch.ones(2), 220 + int(sys.argv[2]) // 4).sum().backward()
"""


@pytest.mark.parametrize("more", [0, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_deep_run_is_dumped_and_compared(tmp_path, more):
    (tmp_path / "tree.py").write_text(TREE)
    for folder, factor in (("golden", 1), ("target", 2)):
        assert msprobe("dump", "-o", folder, "tree.py", factor, more + 200, cwd=tmp_path).status == 0
    compared = msprobe("compare", "target", "golden", "--json", *(["-o", "report"] if more else []), cwd=tmp_path)
    assert compared.status == 1 and "Traceback" not in compared.err, compared.err[-1500:]
    assert "mul" in json.loads(compared.out)["suspects"][0]["op"]
    assert msprobe("show", "target", "mul", cwd=tmp_path).status == 0
