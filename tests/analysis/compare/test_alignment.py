import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.faults.cases import EXACT
from benchmarks.faults.kernels import MATMULS, Kernel, aten, scaled
from probe import ProbeError, compare_dumps
from probe.analysis.compare.sequences import Aligner
from tests.analysis.conftest import Call, train


class Wrapper(nn.Module):
    def __init__(self, model, attribute):
        super().__init__()
        self.add_module(attribute, model)

    def forward(self, x):
        return next(self.children())(x)


def warm_up_first(model, x):
    with torch.no_grad():
        model(x)
        model(x * 2)
    train(model, x)


def extra_calls_first(model, x):
    F.gelu(F.linear(x, torch.ones(3, 32)))
    train(model, x.double().float().clone())


def checkpointed(reentrant):
    def run(model, x):
        x = model[0](x)
        x = checkpoint(model[2], checkpoint(model[1], x, use_reentrant=reentrant), use_reentrant=reentrant)
        x.float().square().mean().backward()

    return run


def by_keyword(model):
    for block in model:
        block.forward = lambda x, b=block: x + b.down(input=b.act(input=b.up(b.norm(input=x))))


VARIANTS = {
    "warm-up passes": {"run": warm_up_first},
    "extra calls": {"run": extra_calls_first},
    "checkpoint": {"run": checkpointed(False)},
    "reentrant checkpoint": {"run": checkpointed(True)},
    "keywords": {"edit": by_keyword},
    "other step numbers": {"first_step": 7},
}


@pytest.mark.parametrize("level", ["mix", "L1", "L0"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_fault_is_found_past_a_different_sequence_and_its_twin_agrees(record, variant, level, phase):
    golden, other = record(level=level), VARIANTS[variant]
    assert compare_dumps(record(level=level, kernel=EXACT, **other), golden).verdict == "agrees"
    fault = Kernel((aten.gelu, aten.gelu_backward), scaled(1.01), "1.act", phase)
    first = compare_dumps(record(level=level, kernel=fault, **other), golden).suspects[0]
    assert (first.module, first.phase) == ("1.act", phase)
    assert compare_dumps(golden, record(level=level, kernel=fault, **other)).suspects[0].module == "1.act"


@pytest.mark.parametrize("attribute", ["module", "_orig_mod"])
def test_a_wrapper_prefix_is_seen_through(record, attribute):
    golden, wrap = record(), lambda model: Wrapper(model, attribute)
    healthy = compare_dumps(record(edit=wrap), golden)
    assert (healthy.verdict, healthy.coverage.target_only, healthy.coverage.golden_only) == ("agrees", 2, 0)
    faulty = record(edit=wrap, kernel=Kernel(MATMULS, scaled(1.01), f"{attribute}.2.up"))
    assert compare_dumps(faulty, golden).suspects[0].module.endswith("2.up")


def test_unmatched_records_are_named_on_both_sides_and_rule_out_identical(record):
    result = compare_dumps(record(lambda m, x: (x.sin(), train(m, x))), record(lambda m, x: (train(m, x), x.cos())))
    assert (result.verdict, result.coverage.target_only, result.coverage.golden_only) == ("agrees", 1, 1)
    assert result.details["unmatched"] == {
        "target": ["step0/rank0/Tensor.sin.0.forward"],
        "golden": ["step0/rank0/Tensor.cos.0.forward"],
    }


@pytest.mark.parametrize(
    "other",
    [
        {"list": "1.act"},
        {"data_mode": "forward"},
        {"task": "structure"},
        {"edit": lambda _: nn.Sequential(nn.Conv1d(16, 4, 3), nn.Tanh())},
    ],
    ids=["one module", "forward only", "no summaries", "another model"],
)
def test_too_little_overlap_is_inconclusive(record, other):
    result = compare_dumps(record(), record(**other))
    assert (result.verdict, result.suspects) == ("inconclusive", [])


def test_steps_pair_by_content_when_their_numbers_are_shifted(record):
    assert compare_dumps(record(steps=3, first_step=1), record(steps=3)).verdict == "identical"
    later = compare_dumps(record(steps=3, step=[1, 2]), record(steps=3))
    assert later.verdict == "agrees"
    assert "only the golden has step 0" in " ".join(later.notes)


def test_a_fused_op_is_compared_at_the_module_around_its_parts(record):
    def spelt_out(slope):
        return lambda model: setattr(model[1], "act", Call(lambda x: x * 0.5 * (1 + torch.erf(x * slope))))

    golden = record()
    assert compare_dumps(record(edit=spelt_out(0.5**0.5)), golden).verdict == "agrees"
    (suspect,) = compare_dumps(record(edit=spelt_out(0.7)), golden).suspects
    assert suspect.name == "Module.1.act.Call.forward.0"


def renamed(model):
    block = model[1]
    block.widen, block.forward = block.up, lambda x: x + block.down(block.act(block.widen(block.norm(x))))
    del block.up


@pytest.mark.parametrize("entry", ["1.widen.Linear: 1.up.Linear", "widen: up"])
def test_a_mapping_file_pairs_renamed_modules(record, tmp_path, entry):
    target, golden = record(extra_calls_first, edit=renamed), record()
    extra = compare_dumps(record(extra_calls_first), golden).coverage
    assert compare_dumps(target, golden).coverage.target_only > extra.target_only
    (tmp_path / "map.yaml").write_text(entry)
    assert compare_dumps(target, golden, module_mapping=tmp_path / "map.yaml").coverage == extra


def test_a_program_that_is_only_renamed_needs_no_mapping(record):
    def step(model, x):
        train(model, x)
        torch.optim.Adam(model.parameters()).step()

    result = compare_dumps(record(step, edit=renamed), record(step))
    assert result.details["mapping"]["1.widen.Linear"] == "1.up.Linear"
    assert (result.verdict, result.details["outcomes"]["update"]["error"]) == ("agrees", 0.0)
    assert compare_dumps(record(edit=renamed), record()).verdict == "identical"


def test_a_mapping_pairs_single_tensors(record):
    target, golden = record(lambda m, x: (train(m, x), x.exp())), record(lambda m, x: (train(m, x), x.exp2()))
    assert compare_dumps(target, golden).verdict == "agrees"
    names = {"Tensor.exp.0.forward.output.0": "Tensor.exp2.0.forward.output.0", "Tensor.nil.0.forward": "x"}
    result = compare_dumps(target, golden, tensor_mapping=names)
    assert result.suspects[0].name == "Tensor.exp.0.forward"
    assert "Tensor.nil.0.forward" in " ".join(result.notes)
    with pytest.raises(ProbeError, match="target: golden"):
        compare_dumps(target, golden, tensor_mapping={"a": ["b"]})


@pytest.mark.parametrize("period", [3, 500, None], ids=["one loop body", "a long loop body", "no repeats"])
def test_long_sequences_align_with_a_linear_number_of_looks(period):
    def edited(length):
        rng, golden = random.Random(length), list(range(length))
        target = [item for item in golden if rng.random() > 0.002]
        for _ in range(length // 500):
            target.insert(rng.randrange(len(target)), -rng.randrange(1, 1000))
        return [-5000 - n for n in range(200)] + target, golden

    looks = []
    for length in (4_000, 16_000):
        (target, golden), count = edited(length), [0]

        def score(i, j, target=target, golden=golden, count=count):
            count[0] += 1
            return 4.0 if target[i] == golden[j] else 1.0

        def fingerprint(side, at, sides=(target, golden), count=count):
            count[0] += 1
            return (sides[side][at], side if sides[side][at] % 7 == 0 else 0)  # noise spoils some

        keys = [[item % period if period else item for item in side] for side in (target, golden)]
        pairs = Aligner(keys, score, fingerprint).pairs()
        assert sum(target[i] == golden[j] for i, j in pairs) >= 0.99 * sum(item >= 0 for item in target)
        looks.append(count[0])
    assert looks[1] <= 6 * looks[0]


@pytest.mark.parametrize("levels", [("L0", "L0"), ("mix", "L0"), ("L0", "mix"), ("mix", "L1"), ("L1", "mix")], ids=str)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_one_fault_has_one_suspect_whatever_the_levels(record, levels, phase):
    level, golden = levels[0], record(level=levels[1])
    for healthy in (record(level=level), record(level=level, dtype=torch.bfloat16)):
        result = compare_dumps(healthy, golden)
        assert result.verdict in ("agrees", "identical") and not any("programs differ" in n for n in result.notes)
    fault = Kernel((aten.gelu, aten.gelu_backward), scaled(1.05), "1.act", phase)
    (suspect,) = compare_dumps(record(level=level, kernel=fault), golden).suspects
    assert (suspect.module, suspect.phase) == ("1.act", phase)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_ops_that_the_golden_did_not_record_are_not_said_to_be_absent(record, level):
    result = compare_dumps(record(level=level, kernel=Kernel((aten.add,), scaled(1.05), "1")), record(level="L0"))
    (suspect,) = result.suspects
    assert suspect.module == "1" and "were not recorded" in suspect.reason


def test_a_second_fault_around_a_faulty_module_is_still_found(record):
    def edit(model):
        model[1].register_forward_hook(lambda _, args, result: result * 2)

    slight = Kernel((aten.gelu,), scaled(1.0001), "1.act")
    result = compare_dumps(record(level="L0", kernel=slight, edit=edit), record(level="L0"))
    assert [suspect.module for suspect in result.suspects] == ["1.act", "1"]
