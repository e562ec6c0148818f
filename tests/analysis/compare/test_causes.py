import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.faults.cases import ADAMW, EXACT
from benchmarks.faults.kernels import MATMULS, Kernel, altered, aten, scaled, with_arguments
from probe import ProbeError, compare_dumps, open_dump
from probe.cli import main
from tests.analysis.conftest import Call, train

TANH_GELU = Kernel((aten.gelu,), with_arguments(approximate="tanh"), "1.act")


def only_suspect(*dumps, **options):
    (suspect,) = compare_dumps(*dumps, **options).suspects
    return suspect


def with_activation(function):
    return lambda model: setattr(model[1], "act", Call(function))


def test_a_kernel_is_blamed_once_with_its_place_and_what_it_spoils(record):
    target, golden = record(kernel=TANH_GELU, steps=2), record(steps=2)
    suspect = only_suspect(target, golden)
    assert (suspect.name, suspect.module, suspect.step, suspect.cause) == (
        "Functional.gelu.1.forward",
        "1.act",
        0,
        "computation",
    )
    assert suspect.source.startswith("conftest.py:")
    assert "self.act(" in suspect.code
    first = compare_dumps(target / "step0", golden / "step0").suspects[0]
    pairs = zip(open_dump(target).records(step=0), open_dump(golden).records(step=0), strict=True)
    differing = sum(any(x._summary != b.outputs[slot]._summary for slot, x in a.outputs.items()) for a, b in pairs)
    assert first.spoils == differing - 1


def test_independent_causes_are_listed_apart_earliest_first(record):
    def two_faults(op, *args, **kwargs):
        return (
            op(*args, **kwargs) * {aten.gelu: 1.0001, aten.gelu_backward: 1.5}[op.overloadpacket]
            if next(picks)
            else op(*args, **kwargs)
        )

    picks = iter([False, True, False, False, False, True])
    result = compare_dumps(record(kernel=Kernel((aten.gelu, aten.gelu_backward), two_faults)), record())
    assert [s.name for s in result.suspects] == ["Functional.gelu.1.forward", "Functional.gelu.0.backward"]
    assert result.suspects[0].spoils > result.suspects[1].spoils > 0


def scribble(model):
    model[1].down.register_forward_pre_hook(lambda _, args: args[0].detach().numpy()[0, 0].fill(0))


def dropout_seeded(seed):
    return with_activation(lambda x: (torch.manual_seed(seed), F.dropout(x, 0.1))[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("fault", "twin", "cause", "module", "words"),
    [
        (
            {"run": lambda m, x: train(m, torch.from_numpy(x.numpy()[::-1].copy()))},
            {},
            "input data",
            "0.norm",
            "input data",
        ),
        ({"edit": lambda m: m[2].up.weight.mul_(1.05)}, {}, "weights", "2.up", "different weights"),
        ({"edit": lambda m: setattr(m[1].norm, "eps", 0.1)}, {}, "argument", "1.norm", "eps is 0.1"),
        ({"edit": dropout_seeded(1)}, {"edit": dropout_seeded(2)}, "random numbers", "1.act", "seed_all"),
        ({"edit": scribble}, {}, "changed tensor", "1.down", "after Functional.gelu.1.forward"),
    ],
    ids=["data", "weights", "argument", "random", "changed"],
)
def test_each_kind_of_cause_is_called_by_its_name(record, dtype, fault, twin, cause, module, words):
    golden = record(**twin)
    suspect = only_suspect(record(dtype=dtype, **fault), golden)
    assert (suspect.cause, suspect.module) == (cause, module)
    assert words in suspect.reason
    assert shlex.split(suspect.command, comments=True)[0] == "msprobe"
    assert compare_dumps(record(dtype=dtype, kernel=EXACT, **twin), golden).verdict == "agrees"


def test_another_seed_is_one_cause_and_not_one_per_weight(record):
    suspect = only_suspect(record(edit=lambda m: [p.normal_() for p in m.parameters()]), record())
    assert (suspect.cause, suspect.module) == ("weights", "0.norm")


def test_an_argument_that_changes_nothing_is_no_cause(record):
    target, golden = (record(edit=with_activation(lambda x, top=top: x.clamp(max=top))) for top in (50.0, 60.0))
    assert compare_dumps(target, golden).verdict == "identical"


@pytest.mark.parametrize(
    "fill", [lambda dtype: torch.finfo(dtype).min, lambda _: -torch.inf, lambda d: -1e4 if d is torch.half else -1e9]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_masks_raise_no_alarm_and_hide_no_later_fault(record, fill, dtype):
    def attend(x):
        mask = torch.full((16, 96), fill(x.dtype), dtype=x.dtype).triu(40)
        return (x + mask).float().softmax(-1).to(x.dtype) * 40

    golden = record(edit=with_activation(attend))
    assert compare_dumps(record(edit=with_activation(attend), dtype=dtype), golden).verdict == "agrees"
    faulty = record(edit=with_activation(attend), dtype=dtype, kernel=Kernel(MATMULS, scaled(1.2), "1.down"))
    assert compare_dumps(faulty, golden).suspects[0].module == "1.down"


def test_uninitialised_memory_is_not_compared(record):
    def fill_in_halves(x):
        buffer = torch.empty(2, *x.shape).to(x.dtype)
        buffer[0] = x
        buffer[1].copy_(x)
        return buffer.sum(0)

    def garbage(value):
        return Kernel((aten.empty,), lambda op, *args, **kwargs: op(*args, **kwargs).fill_(value))

    target, golden = (record(edit=with_activation(fill_in_halves), kernel=garbage(v)) for v in (torch.nan, 7.0))
    assert compare_dumps(target, golden).verdict == "identical"
    forgetful = with_activation(lambda x: x + torch.empty(x.shape))
    target, golden = (record(edit=forgetful, kernel=garbage(v)) for v in (1.0, 7.0))
    assert only_suspect(target, golden).op == "Torch.empty"


def test_a_gradient_that_is_zero_in_theory_raises_no_alarm(record):
    def normalise_over_the_batch(model):
        model[1].act = Call(lambda x: F.batch_norm(x.flatten(0, 1), None, None, training=True).view(x.shape))

    target, golden = record(edit=normalise_over_the_batch, kernel=EXACT), record(edit=normalise_over_the_batch)
    gradients = [
        next(r for r in open_dump(d).records() if r.name == "Module.1.up.Linear.parameters_grad.0")
        for d in (target, golden)
    ]
    assert gradients[1].outputs["bias"].norm < 1e-5 * gradients[1].outputs["weight"].norm
    assert compare_dumps(target, golden).verdict == "agrees"


@pytest.mark.parametrize(
    "choose", [lambda x: x.argmax(-1, keepdim=True), lambda x: x.topk(4).indices], ids=["argmax", "topk"]
)
def test_a_flip_on_a_near_tie_is_reported_as_a_flip(record, choose):
    route = with_activation(lambda x: x.scatter(-1, choose(x), 5.0) * (choose(x)[..., :1] % 2))
    golden = record(edit=route, steps=4)
    result = compare_dumps(record(edit=route, dtype=torch.bfloat16, steps=4), golden)
    assert result.verdict == "agrees"
    assert result.details["flips"][0]["module"] == "1.act"
    assert "near tie" in result.notes[0]


def test_a_wrong_argmax_is_no_flip(record):
    route = with_activation(lambda x: x.scatter(-1, x.argmax(-1, keepdim=True), 5.0))
    wrong = Kernel((aten.argmax,), altered(lambda t: t.flip(0)))
    assert only_suspect(record(edit=route, kernel=wrong), record(edit=route, kernel=EXACT)).op == "Tensor.argmax"


def optimising(**options):
    def run(model, x):
        optimizer = vars(model).setdefault("_optimizer", ADAMW(model.parameters(), **options))
        optimizer.zero_grad()
        train(model, x)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
        for parameter in model.parameters():
            parameter.grad.div_(norm)
        optimizer.step()

    return run


@pytest.mark.parametrize("step", [None, 4, [0, 4]], ids=str)
@pytest.mark.parametrize("other", [{"kernel": EXACT}, {"dtype": torch.bfloat16}], ids=["other kernels", "bfloat16"])
def test_weights_that_drifted_by_rounding_stay_quiet(record, step, other):
    target, golden = (
        record(optimising(foreach=True), steps=5, step=step, **other),
        record(optimising(), steps=5, step=step),
    )
    assert compare_dumps(target, golden).verdict == "agrees"


def test_another_learning_rate_is_found_in_the_optimizer(record):
    for options in ({}, {"foreach": True}):
        first = compare_dumps(record(optimising(lr=2e-3, **options), steps=2), record(optimising(), steps=2)).suspects[
            0
        ]
        assert (first.cause, first.step) == ("argument", 0)


def test_an_overflow_counts_only_if_it_leaves_a_trace(record):
    for squash, verdict in ((torch.tanh, "agrees"), (lambda cube: 4e4 / (cube.abs() / 2 + 4e4), "diverged")):
        edit = with_activation(lambda x, squash=squash: x * squash((x.detach() * 30) ** 3).to(x.dtype))
        result = compare_dumps(record(edit=edit, dtype=torch.float16), record(edit=edit))
        assert result.verdict == verdict
        assert "Tensor.pow.0.forward" in (result.suspects[0].name if result.suspects else " ".join(result.notes))


def test_an_exception_in_one_run_is_a_cause(record):
    def run(model, x):
        try:
            train(model, x)
            x.sinh()
        except RuntimeError:
            pass

    def fail(*_):
        raise RuntimeError("no kernel image")

    suspect = only_suspect(record(run, kernel=Kernel((aten.sinh,), fail)), record(run))
    assert (suspect.op, suspect.cause) == ("Tensor.sinh", "exception")
    assert "no kernel image" in suspect.reason


def test_tensors_give_exact_figures(record):
    def bump(tensor):
        tensor[2, 5, 7] += 0.25
        return tensor

    target, golden = record(task="tensor", kernel=Kernel((aten.gelu,), altered(bump), "1.act")), record(task="tensor")
    suspect = only_suspect(target, golden)
    x, y = (
        next(r for r in open_dump(d).records() if r.name == suspect.name).outputs["0"].load().double()
        for d in (target, golden)
    )
    assert suspect.evidence["worst_index"] == [2, 5, 7]
    assert suspect.evidence["error"] == pytest.approx(float((x - y).norm() / max(x.norm(), y.norm())), rel=1e-5)
    assert suspect.evidence["cosine"] == pytest.approx(float(F.cosine_similarity(x.flatten(), y.flatten(), dim=0)))
    assert "replay confirms" in suspect.reason
    assert "fault in the golden" in only_suspect(golden, target).reason


def test_replay_and_a_baseline_find_what_bfloat16_noise_hides(record):
    def noisy(tensor):
        return tensor * (1 + 0.016 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)))

    fault = Kernel(MATMULS, altered(noisy), "2.down")
    target, healthy = (record(task="tensor", dtype=torch.bfloat16, kernel=kernel) for kernel in (fault, EXACT))
    golden, baseline = record(task="tensor"), record(dtype=torch.bfloat16)
    assert compare_dumps(target, golden, replay=False).verdict == "agrees"
    for options in ({}, {"replay": False, "baseline": baseline}):
        assert compare_dumps(target, golden, **options).suspects[0].module == "2.down"
        assert compare_dumps(healthy, golden, **options).verdict == "agrees"


def test_bitwise_finds_one_flipped_bit(record):
    def nudge(tensor):
        tensor.view(torch.int32)[0, 0, 0] ^= 1
        return tensor

    target, golden = record(kernel=Kernel((aten.gelu,), altered(nudge), "1.act")), record()
    assert compare_dumps(target, golden).verdict == "agrees"
    assert only_suspect(target, golden, bitwise=True).name == "Functional.gelu.1.forward"
    assert compare_dumps(record(), golden, bitwise=True).verdict == "identical"


def test_differing_settings_are_shown_and_secrets_are_not_stored(record, monkeypatch):
    golden = record()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("API_TOKEN", "hunter2-hunter2")
    target = record(torch.autocast("cpu")(train))
    settings = compare_dumps(target, golden).details["settings"]
    assert settings["NVIDIA_TF32_OVERRIDE"] == {"target": "0", "golden": None}
    assert settings["autocast"] == {"target": "bfloat16", "golden": None}
    assert b"hunter2" not in (target / "step0/rank0.h5").read_bytes()


@pytest.mark.parametrize(
    ("limit", "kept"),
    [(1, ["Functional.gelu.1.forward"]), (2, ["Functional.gelu.1.forward", "Functional.linear.3.forward"])],
)
def test_bench_path_keeps_tensors_only_where_a_run_first_departs(record, limit, kept):
    def with_values(path):
        return [r.name for r in open_dump(path).records() if any(t.has_values for t in r.outputs.values())]

    golden = record(steps=2)
    assert with_values(record(task="tensor", bench_path=golden, diff_nums=limit, kernel=TANH_GELU, steps=2)) == kept
    assert with_values(record(task="tensor", bench_path=golden, diff_nums=limit)) == []
    with pytest.raises(ProbeError, match="bench_path"):
        record(task="tensor", bench_path=golden / "absent")


def test_the_command_gives_strict_json_and_the_exit_status(record, capsys, tmp_path):
    golden, not_a_number = record(), Kernel((aten.gelu,), altered(lambda t: t * np.nan), "1.act")
    targets = {"identical": 0, "agrees": 0, "diverged": 1, "inconclusive": 3}
    for (verdict, status), options in zip(
        targets.items(), ({}, {"kernel": EXACT}, {"kernel": not_a_number}, {"task": "structure"}), strict=True
    ):
        assert main(["compare", str(record(**options)), str(golden), "--json", "-o", str(tmp_path / "out")]) == status
        printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert printed == json.loads((tmp_path / "out/result.json").read_text())
        assert (printed["verdict"], bool(printed["suspects"])) == (verdict, status == 1)
        assert printed["coverage"].keys() == {"compared", "target_only", "golden_only"}
    assert main(["compare", str(golden), str(tmp_path / "absent")]) == 2
    with pytest.raises(ProbeError, match="Did you mean 'bitwise'"):
        compare_dumps(golden, golden, bitwize=True)


def test_comparing_statistics_does_not_import_torch(record):
    code = "import sys, probe; print(probe.compare_dumps(*sys.argv[1:]).verdict, 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, record(kernel=TANH_GELU), record()]
    assert subprocess.check_output(command, text=True).split() == ["diverged", "False"]


def training(*, clips=False, clears=True, steps=True):
    def run(model, x):
        optimizer = vars(model).setdefault("_optimizer", torch.optim.SGD(model.parameters(), lr=0.5))
        if clears:
            optimizer.zero_grad()
        for half in x.chunk(2):
            train(model, half)
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        if steps:
            optimizer.step()

    return run


@pytest.mark.parametrize(
    ("bug", "step", "words"),
    [
        ({"run": training(clears=False)}, 1, "zero_grad"),
        ({"run": training(clips=True)}, 0, "the target runs Torch._foreach_norm"),
        ({"run": training(steps=False)}, 0, "takes a step in the golden, and none in the target"),
        ({"run": training(), "edit": lambda m: m[1].up.weight.requires_grad_(False)}, 0, "frozen"),
    ],
    ids=["no zero_grad", "clipping in one run", "no optimizer step", "a frozen weight"],
)
def test_a_bug_in_the_training_loop_is_found(record, bug, step, words):
    golden = record(training(), steps=2)
    first = compare_dumps(record(steps=2, **bug), golden).suspects[0]
    assert first.step == step
    assert words in first.reason
    assert compare_dumps(golden, record(steps=2, **bug)).verdict == "diverged"
    assert compare_dumps(record(training(), steps=2, dtype=torch.float16), golden).verdict == "agrees"


def test_a_stray_detach_is_found_in_the_backward_pass(record):
    target, golden = with_activation(lambda x: x + x.tanh().detach()), with_activation(lambda x: x + x.tanh())
    first = compare_dumps(record(edit=target), record(edit=golden)).suspects[0]
    assert first.name == "Module.1.act.Call.backward.0"


def test_scrambled_topk_indices_are_no_flip(record):
    route = with_activation(lambda x: x.scatter(-1, x.topk(4).indices, 5.0))
    wrong = Kernel((aten.topk,), altered(lambda t: t.flip(0), output=1))
    assert only_suspect(record(edit=route, kernel=wrong), record(edit=route, kernel=EXACT)).op == "Tensor.topk"


def test_another_batch_size_is_different_data(record):
    first = compare_dumps(record(lambda m, x: train(m, torch.from_numpy(x.numpy()[:3]))), record()).suspects[0]
    assert (first.cause, first.module) == ("input data", "0.norm")
    assert "[3, 16, 32]" in first.reason


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_mask_that_hides_other_positions_is_a_cause(record, dtype):
    def attend(first):
        return with_activation(lambda x: (x + torch.full_like(x[0], torch.finfo(x.dtype).min).triu(first)).softmax(-1))

    suspect = only_suspect(record(edit=attend(41), dtype=dtype), record(edit=attend(40)))
    assert (suspect.op, suspect.cause) == ("Tensor.triu", "argument")


def test_bitwise_names_the_op_and_not_the_module_around_it(record):
    def without_bias(model):
        model[1].up.bias = None

    fault = Kernel(MATMULS, scaled(1 + 2**-23), "1.up", "backward")
    suspect = only_suspect(record(edit=without_bias, kernel=fault), record(edit=without_bias), bitwise=True)
    assert suspect.name == "Functional.linear.2.backward"
