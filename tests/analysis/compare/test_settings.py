"""Settings that differ are shown, and those that lower a matmul's precision widen what it may differ by."""

import json
import sys
import types

import numpy
import pytest
import torch

from benchmarks.faults.kernels import MATMULS, Kernel
from probe import PrecisionDebugger, compare_dumps, devices, open_dump, redaction
from probe.capture import environment
from probe.cli import main
from probe.records import Layout
from probe.store import trace
from tests.analysis.conftest import train


def with_mantissa(bits):
    """A matmul that cuts its operands short and sums in float32, as tensor cores do."""

    def cut(x):
        return ((x.view(torch.int32) + (1 << 22 - bits)) & -(1 << 23 - bits)).view(torch.float32)

    return Kernel(MATMULS, lambda op, *args: op(*args[:-2], *(cut(x.contiguous()) for x in args[-2:])))


@pytest.fixture
def claim(monkeypatch):
    """Makes the next recordings say that they ran under a setting, which no CPU would act on."""

    def claim(name, value):
        before = devices.settings
        monkeypatch.setattr(devices, "settings", lambda: before() | {name: value})
        monkeypatch.setitem(environment._READERS, name, lambda: value)

    return claim


@pytest.mark.parametrize(
    ("precision", "bits", "verdict"),
    [("highest", 10, "diverged"), ("high", 10, "agrees"), ("high", 5, "diverged"), ("medium", 7, "agrees")],
)
def test_matmul_precision_allows_what_it_names(record, claim, precision, bits, verdict):
    golden = record()
    claim("matmul_precision", precision)
    result = compare_dumps(record(kernel=with_mantissa(bits)), golden)
    assert result.verdict == verdict
    assert all(suspect.op == "Functional.linear" for suspect in result.suspects[:1])


def test_matmul_precision_excuses_no_other_op(record, claim):
    golden = record()
    claim("matmul_precision", "high")
    lossy = Kernel((torch.ops.aten.native_layer_norm,), lambda op, x, *rest: op(x.half().float(), *rest))
    assert compare_dumps(record(kernel=lossy), golden).suspects[0].name == "Functional.layer_norm.0.forward"


@pytest.fixture
def move_to_cuda(monkeypatch):
    """Reads one dump as if its tensors had been on a GPU."""

    def move(folder):
        form = trace.Trace.form

        def moved(self, index):
            slots, is_moved = form(self, index), folder in self.reader.path.parents
            return {
                slot: Layout(**vars(value) | {"device": "cuda:0"}) if is_moved and isinstance(value, Layout) else value
                for slot, value in slots.items()
            }

        monkeypatch.setattr(trace.Trace, "form", moved)

    return move


def test_the_tf32_switch_counts_only_on_a_gpu(record, claim, move_to_cuda):
    golden = record()
    claim("tf32_matmul", True)
    target = record(kernel=with_mantissa(10))
    assert compare_dumps(target, golden).verdict == "diverged"
    move_to_cuda(target)
    result = compare_dumps(target, golden)
    assert result.verdict == "agrees"
    assert "settings differ: device cuda against cpu; tf32_matmul True against False" in result.notes


def test_differing_settings_are_shown_and_equal_ones_are_not(record, claim, capsys):
    golden = record()
    assert compare_dumps(record(), golden).details["settings"] == {}
    claim("torch", "2.6.0")
    torch.use_deterministic_algorithms(True)
    try:
        target = record()
    finally:
        torch.use_deterministic_algorithms(False)
    assert main(["compare", str(target), str(golden)]) == 0
    text = capsys.readouterr().out
    for part in (f"torch 2.6.0 against {torch.__version__}", "deterministic True against False"):
        assert part in text
    main(["compare", str(target), str(golden), "--json"])
    assert json.loads(capsys.readouterr().out)["settings"]["deterministic"] == {"target": True, "golden": False}


def with_dropout(model, x):
    train(model, torch.dropout(x, 0.5, True))


def other_weights(seed, *, drawn):
    def edit(model):
        torch.manual_seed(seed)
        model[0].up.bias.copy_(torch.rand(96) if drawn else torch.full((96,), seed))

    return {"edit": edit}


@pytest.mark.parametrize(
    ("how", "is_shown"),
    [
        (lambda seed: {"edit": lambda _: torch.manual_seed(seed)}, False),
        (lambda seed: {"edit": lambda _: (torch.manual_seed(seed), torch.rand(3))}, False),
        (lambda seed: other_weights(seed, drawn=False), False),
        (lambda seed: other_weights(seed, drawn=True), True),
        (lambda seed: {"edit": lambda _: torch.manual_seed(seed), "run": with_dropout}, True),
    ],
    ids=["no draw", "a draw without effect", "loaded weights", "drawn weights", "dropout"],
)
def test_the_seed_is_shown_only_if_something_came_of_it(record, how, is_shown):
    result = compare_dumps(record(**how(2)), record(**how(1)))
    assert result.details["settings"] == ({"seed": {"target": 2, "golden": 1}} if is_shown else {})
    assert ("settings differ: seed 2 against 1" in result.notes) == is_shown


def forward(model, x):
    model[0].act(x)


@pytest.mark.parametrize(
    ("ours", "theirs", "shown"),
    [
        ("--lr 0.2 --bf16 --n 3", "--n 3 --lr=0.1", "--lr 0.2 --bf16 against --lr 0.1"),
        ("--n 3 --lr=0.1", "--lr 0.1 --n 3", None),
        ("a.yaml optim.lr=1 seed=0", "b.yaml seed=0 optim.lr=2", "a.yaml optim.lr=1 against b.yaml optim.lr=2"),
        ("--hf-token hunter2hunter2 --shift -1", "--hf-token other3secret3", "--shift -1 against none"),
        ("--api-key hunter2hunter2", "", "--api-key '<redacted>' against none"),
    ],
)
def test_the_arguments_that_differ_are_shown_without_their_secrets(record, monkeypatch, ours, theirs, shown):
    monkeypatch.setattr(redaction, "_learned", redaction._learned)
    dumps = []
    for words in (ours, theirs):
        monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
        dumps.append(record(forward))
    result = compare_dumps(*dumps)
    assert (result.verdict, result.notes) == ("identical", [f"arguments differ: {shown}"] if shown else [])
    assert b"hunter2" not in (dumps[0] / "step0/rank0.h5").read_bytes()


def test_the_releases_of_loaded_packages_are_shown(record, monkeypatch):
    class Lazy(types.ModuleType):
        def __getattr__(self, name):
            assert name != "__version__", "a lazy package was made to load"
            raise AttributeError(name)

    def loading(**releases):
        def run(model, x):
            for name, release in releases.items():  # within the step
                monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
                sys.modules[name].__version__ = release
            forward(model, x * len(releases))

        return run

    monkeypatch.setitem(sys.modules, "lazy_one", Lazy("lazy_one"))
    golden = record(loading(fast_kernels="1.0"))
    monkeypatch.delitem(sys.modules, "fast_kernels")
    result = compare_dumps(record(loading(fast_kernels="2.0", patcher="0.3")), golden)
    assert result.details["packages"]["patcher"] == {"target": "0.3", "golden": None}
    assert "packages differ: fast_kernels 2.0 against 1.0" in result.notes
    assert "patcher 0.3" in result.notes[-1]
    assert f"numpy {numpy.__version__}" in open_dump(golden).files()[0].header.settings["packages"]


@pytest.mark.parametrize(("first", "last"), [("highest", "high"), ("high", "highest")])
@pytest.mark.parametrize(("bits", "status"), [(10, 0), (5, 1)])
def test_a_switch_that_is_set_during_the_step_counts(record, claim, tmp_path, first, last, bits, status):
    def switching(model, x):
        train(model, x)
        claim("matmul_precision", last)

    golden = record(task="tensor")
    claim("matmul_precision", first)
    target = str(record(switching, kernel=with_mantissa(bits), task="tensor"))
    assert (main(["compare", target, str(golden)]), main(["check", target])) == (status, status)
    assert main(["export", target, "Functional.linear.0.forward", "--repro", str(tmp_path / "repro")]) == 0
    script = (tmp_path / "repro/repro.py").read_text()
    assert "set_float32_matmul_precision('high')" in script and ("FAILED_SLOT = None" in script) == (status == 0)


@pytest.mark.parametrize(("bits", "status"), [(10, 0), (5, 1)])
def test_the_live_task_follows_such_a_switch(record, claim, bits, status):
    def switching(model, x):
        claim("matmul_precision", "high")
        train(model, x)

    assert main(["check", str(record(switching, kernel=with_mantissa(bits), task="acc_check"))]) == status


def test_settings_that_the_header_lacked_are_shown_and_their_notes_are_not(record, claim):
    def with_two_notes(model, x):
        train(model, x)
        claim("gpu", "H100")
        PrecisionDebugger.stop()
        claim("cuda", "12.8")

    golden, target = record(), record(with_two_notes)
    assert compare_dumps(target, golden).notes == ["settings differ: gpu H100 against unset; cuda 12.8 against unset"]
    assert open_dump(target).notes == []
