"""`slice`, `request_id` and `custom_op_namespaces`. A slice is cut as mindstudio-probe was seen to cut it."""

import itertools

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, ProbeError, compare_dumps, module_dump, module_dump_end, open_dump
from probe.analysis.check import check_dump
from probe.config.recording import load_config

TOKENS = torch.randn(10, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def serve(tmp_path):
    """As vllm-ascend drives its debugger. A batch is its tokens and the `scheduled_tokens` that go with them."""
    numbers = itertools.count()

    def serve(*batches, act=None, dtype=torch.float32, **block):
        torch.manual_seed(0)
        model, path = nn.Sequential(nn.Linear(6, 10), act or nn.GELU()).to(dtype), tmp_path / str(next(numbers))
        debugger = PrecisionDebugger({"task": "tensor", "dump_path": path, "tensor": block})
        for tokens, scheduled in batches:
            tokens = tokens.to(dtype)
            debugger.start(model, scheduled_tokens=scheduled)
            model(tokens).sum().backward() if tokens.requires_grad else model(tokens)
            debugger.stop()
            debugger.step()
        return open_dump(path)

    return serve


def linear(dump, phase="forward"):
    return next(record for record in dump.records() if record.name == f"Functional.linear.0.{phase}")


@pytest.mark.parametrize(
    ("rules", "part"),
    [
        ([{"begin": 2, "end": 5}], TOKENS[2:5]),
        ([{"begin": -4}], TOKENS[-4:]),
        ([{"dim": 1, "end": -2}], TOKENS[:, :-2]),
        ([{"size": 7, "end": 2}, {"dim": 2, "end": 1}], TOKENS),
        ([{"size": 10, "begin": 2}, {"dim": 1, "end": 2}, {"end": 3}], TOKENS[2:5, :2]),
        ([{"begin": 20}], TOKENS[20:]),
    ],
)
def test_a_slice_is_all_that_is_summarised_and_kept(serve, rules, part):
    dump = serve((TOKENS.clone().requires_grad_(), None), slice=rules)
    given = linear(dump).inputs["0"]
    assert torch.equal(given.load(), part) and linear(dump, "backward").outputs["0"].shape == part.shape
    assert not part.numel() or given.norm == pytest.approx(part.norm().item())


def test_sliced_runs_compare_and_are_not_replayed(serve):
    rules = [{"begin": 2, "end": 5}]
    golden, half = (serve((TOKENS, None), slice=rules, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    healthy = compare_dumps(half, golden)
    assert healthy.verdict == "agrees" and "only a slice" in " ".join(healthy.notes)
    faulty = compare_dumps(serve((TOKENS, None), slice=rules, act=nn.GELU("tanh")), golden)
    assert faulty.suspects[0].op == "Functional.gelu"
    checked = check_dump(golden)
    assert checked.verdict == "inconclusive" and "only a slice" in str(checked.details["not_checked"])


def test_one_request_is_followed_through_the_batches_and_compares_with_itself_alone(serve):
    prompt, token, others = TOKENS[3:], TOKENS[:1], TOKENS[:3] * 2
    batches = [
        (others, {"other": 3}),
        (torch.cat([others, prompt]), {"other": 3, "mine-0a1b2c3d": 7}),
        (others[:1], {"other": 1, "mine-0a1b2c3d": 0}),
        (torch.cat([token, others[:1]]), {"mine-0a1b2c3d": 1, "other": 1}),
    ]
    busy = serve(*batches, request_id="mine")
    assert busy.steps == [1, 3] and torch.equal(linear(busy).inputs["0"].load(), prompt)
    assert linear(busy).inputs["1"].shape == (10, 6)  # the weight has as many rows as the batch, and stays whole
    alone = serve((prompt, {"mine": 7}), (token, {"mine": 1}), request_id="mine")
    result = compare_dumps(busy, alone)
    assert result.verdict in ("identical", "agrees") and len(result.details["steps"]) == 2, str(result)
    faulty = compare_dumps(serve(*batches, request_id="mine", act=nn.GELU("tanh")), alone)
    assert (faulty.suspects[0].op, faulty.suspects[0].step) == ("Functional.gelu", 1)


def test_scheduled_tokens_and_request_id_each_without_the_other(serve):
    assert linear(serve((TOKENS, {"a": 3, "b": 7}), request_id="", slice=[])).inputs["0"].shape == (10, 6)
    assert "no scheduled_tokens" in serve((TOKENS, None), request_id="a").notes[0]
    with pytest.raises(ProbeError, match="scheduled_tokens must give"):
        serve((TOKENS, {"a": -1}), request_id="a")
    PrecisionDebugger.step()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"slice": [{"start": 1}]}, "unknown key 'start'"),
        ({"slice": [{"dim": -1}]}, "whole number from 0 as dim"),
        ({"slice": [{"begin": 5, "end": 5}]}, "keeps nothing"),
        ({"slice": [3]}, "a list of blocks"),
        ({"request_id": ["a"]}, "one request"),
        ({"custom_op_namespaces": ["torch.ops.mine"]}, "namespaces of torch.ops"),
        ({"load": {"path": "dump"}}, "'load' is a key of mindstudio-probe that is not offered.*--repro"),
    ],
)
def test_bad_values_name_the_remedy(config, message):
    with pytest.raises(ProbeError, match=message):
        load_config(config)


def test_the_ops_of_a_namespace_are_recorded_and_known_by_their_names_there(tmp_path):
    with torch.library._scoped_library("vendor_ops", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        config = {"custom_op_namespaces": ["vendor_ops"], "risk_level": "CORE", "scope": ["vendor_ops.twice.1.forward"]}
        with PrecisionDebugger(config, dump_path=tmp_path, level="L1").record():
            torch.ops.vendor_ops.twice(torch.ops.vendor_ops.twice(TOKENS))
    assert [record.name for record in open_dump(tmp_path).records()] == ["Aten.vendor_ops.twice.1.forward"]


def test_module_dump_takes_its_keyword(tmp_path):
    layer = nn.Linear(6, 2)
    with PrecisionDebugger(dump_path=tmp_path, level="L1").record():
        module_dump(module=layer, dump_name="mine")
        layer(TOKENS)
        module_dump_end()
    assert "mine" in next(open_dump(tmp_path).records()).name
