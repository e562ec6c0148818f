"""The fallbacks other than attention's, and what all of them have in common."""

import functools
import inspect
import math
import pkgutil
import sys
import types

import pytest
import torch

from probe import fallbacks as ops
from probe import op_facts
from probe.analysis.replay import replay
from tests.support.observing import record


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_is(actual, values):
    torch.testing.assert_close(actual, tensor(values), atol=1e-6, rtol=0)


def test_rms_norm():
    gamma, y = tensor([1, 0.5, 2, -1]), [[0.365148, 0.365148, 2.190890, -1.460593]]
    for results in (
        ops.npu_rms_norm(tensor([[1, 2, 3, 4]]), gamma),
        added := ops.npu_add_rms_norm(tensor([[0, 3, 1, 1]]), tensor([[1, -1, 2, 3]]), gamma),
    ):
        assert_is(results[0], y)
        assert_is(results[1], [[0.365148]])
    assert_is(added[2], [[1, 2, 3, 4]])


def test_rms_norm_reduces_all_of_gammas_axes():
    x, gamma = randn(2, 3, 4) * 1e-3, randn(3, 4)
    y, rstd = ops.npu_rms_norm(x, gamma)
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x, (3, 4), gamma, 1e-6))
    assert rstd.shape == (2, 1, 1)
    assert [t.dtype for t in ops.npu_rms_norm(x.half(), gamma.float())] == [torch.float16, torch.float32]


def test_gated_activations():
    x = tensor([1, -2, 3, 0.5])
    assert_is(ops.npu_swiglu(x), [2.193176, -0.119203])
    assert_is(ops.npu_swiglu(x[:, None], 0), [[2.193176], [-0.119203]])
    y, gelu = ops.npu_geglu(x)
    assert_is(y, [2.996363, -0.691428])
    assert_is(gelu, [2.996363, 0.345714])
    exact = [z / 2 * (1 + math.erf(z / math.sqrt(2))) for z in (1, -2)]
    assert_is(ops.npu_geglu(x, -1, 0, True)[0], [exact[0] * 3, exact[1] * 0.5])


@pytest.mark.parametrize("function", [ops.fast_gelu, ops.npu_fast_gelu])
def test_fast_gelu(function):
    assert_is(function(tensor([-1, 0.5, 2])), [-0.154204, 0.350388, 1.935659])


def test_rotary_mul():
    x, cos, sin = tensor([1, 2, 3, 4]), tensor([0.8] * 4), tensor([0.6] * 4)
    assert_is(ops.npu_rotary_mul(x, cos, sin), [-1, -0.8, 3, 4.4])
    assert_is(ops.npu_rotary_mul(x, cos, sin, "interleave"), [-0.4, 2.2, 0, 5])
    interleaving = tensor([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1], [0, 0, -1, 0]])
    assert_is(ops.npu_rotary_mul(x, cos, sin, rotate=interleaving), [-0.4, 2.2, 0, 5])


def test_scaled_masked_softmax_makes_a_hidden_row_uniform():
    mask = torch.tensor([[False, True, False], [True, True, True]])
    y = ops.npu_scaled_masked_softmax(tensor([[0, 9, math.log(3) / 2], [1, 2, 3]]), mask, 2)
    assert_is(y, [[0.25, 0, 0.75], [1 / 3] * 3])


def test_linear_and_confusion_transpose():
    assert_is(ops.npu_linear(tensor([[1, 2]]), tensor([[1, 0], [3, 4], [0, -1]]), tensor([0, 1, 2])), [[1, 12, 0]])
    x = tensor([[0, 1, 2], [3, 4, 5]])
    assert_is(ops.npu_confusion_transpose(x, [1, 0], [2, 3], True), [[0, 3, 1], [4, 2, 5]])
    assert_is(ops.npu_confusion_transpose(x, [1, 0], [3, 2], False), [[0, 2, 4], [1, 3, 5]])
    assert ops.npu_confusion_transpose(x, [0, 1], [2, 3], True).data_ptr() != x.data_ptr()


def test_moe_gating():
    x = tensor([[1, 3, 2], [0, -1, 4]])
    y, experts, rows = ops.npu_moe_gating_top_k_softmax(x, k=2)
    assert_is(y, [[0.665241, 0.244728], [0.975559, 0.017868]])
    assert (experts.tolist(), rows.tolist()) == ([[1, 2], [2, 0]], [[0, 2], [1, 3]])
    assert experts.dtype == rows.dtype == torch.int32
    batched = ops.npu_moe_gating_top_k_softmax(x[:, None], torch.tensor([[True], [False]]), 2)
    assert torch.equal(batched[0][:, 0], y) and torch.equal(batched[2][:, 0], rows)
    assert batched[1].tolist() == [[[3, 3]], [[2, 0]]]
    assert ops.npu_moe_gating_top_k_softmax(tensor([[0, 5, 5, 5]]), k=2)[1].tolist() == [[1, 2]]


def test_adam_w_example():
    state = tensor([1]), tensor([0.1]), tensor([0.01])
    got = ops.npu_apply_adam_w(0.9, 0.999, 0.1, 0.01, 0.9, 0.999, 1e-8, tensor([0.5]), None, False, False, out=state)
    assert all(returned is given for returned, given in zip(got, state, strict=True))
    assert_is(torch.cat(state), [0.966444, 0.14, 0.01024])


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w_follows_torchs(amsgrad, maximize):
    theirs = randn(5).requires_grad_()
    ours, m, v, peak = theirs.detach().clone().requires_grad_(), *torch.zeros(3, 5, dtype=torch.float64)
    optimizer = torch.optim.AdamW([theirs], 0.1, (0.9, 0.5), 1e-8, 0.01, amsgrad, maximize=maximize)
    for step in range(4):
        theirs.grad = randn(5) / 3**step
        optimizer.step()
        numbers = 0.9**step, 0.5**step, 0.1, 0.01, 0.9, 0.5, 1e-8
        ops.npu_apply_adam_w(*numbers, theirs.grad, peak, amsgrad, maximize, out=(ours, m, v))
        peak = peak.maximum(v)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("split_item", [0, 1, 2, 3])
def test_grouped_matmul(stacked, split_item):
    x, weight, bias = randn(5, 3), randn(3, 3, 2), randn(3, 2)
    expected = torch.stack([x[row] @ weight[g] + bias[g] for row, g in enumerate([0, 0, 2, 2, 2])])
    for inputs, grouping in [
        ([x[:2], x[:0], x[2:]], {"group_type": -1}),
        ([x], {"group_list": [2, 2, 5]}),
        ([x], {"group_list": torch.tensor([2, 2, 5]), "group_type": 0}),
        ([x], {"group_list": torch.tensor([2, 0, 3]), "group_type": 0, "group_list_type": 1}),
    ]:
        weights, biases = ([weight], [bias]) if stacked else (list(weight), list(bias))
        got = ops.npu_grouped_matmul(inputs, weights, bias=biases, split_item=split_item, **grouping)
        torch.testing.assert_close(got, [expected] if split_item >= 2 else list(expected.split([2, 0, 3])))


@pytest.mark.parametrize(
    ("act_type", "at_minus_one"), [(0, -1), (1, 0), (2, -0.158808), (4, -0.154204), (5, -0.268941)]
)
def test_grouped_matmul_activations(act_type, at_minus_one):
    assert_is(ops.npu_grouped_matmul([tensor([[1]])], [tensor([[-1]])], act_type=act_type)[0], [[at_minus_one]])


ENDS, EXPERTS = torch.tensor([2, 5]), torch.tensor([[2, 0], [1, 2], [0, 1]])
WITHOUT_GRADIENTS = {"npu_apply_adam_w", "npu_dynamic_quant", "npu_quant_matmul", "npu_trans_quant_param"}
# Each is a call with the differentiable results, and the shapes of its inputs.
CALLS = {
    "fast_gelu": (lambda *t: ops.fast_gelu(*t), [(2, 4)]),
    "npu_fast_gelu": (lambda *t: ops.npu_fast_gelu(*t), [(2, 4)]),
    "npu_swiglu": (lambda *t: ops.npu_swiglu(*t), [(2, 4)]),
    "npu_geglu": (lambda x: ops.npu_geglu(x)[0], [(2, 4)]),
    "npu_rms_norm": (lambda *t: ops.npu_rms_norm(*t)[0], [(2, 3, 4), (4,)]),
    "npu_add_rms_norm": (lambda *t: torch.cat(ops.npu_add_rms_norm(*t)[::2]), [(2, 4), (2, 4), (4,)]),
    "npu_rotary_mul": (lambda *t: ops.npu_rotary_mul(*t), [(2, 3, 2, 4), (1, 3, 1, 4), (1, 3, 1, 4)]),
    "npu_linear": (lambda *t: ops.npu_linear(*t), [(2, 4), (3, 4), (3,)]),
    "npu_confusion_transpose": (lambda x: ops.npu_confusion_transpose(x, [1, 0], [4, 2], False), [(2, 4)]),
    "npu_scaled_masked_softmax": (lambda x: ops.npu_scaled_masked_softmax(x, torch.eye(3).bool(), 0.5), [(3, 3)]),
    "npu_moe_gating_top_k_softmax": (lambda x: ops.npu_moe_gating_top_k_softmax(x, None, 2)[0], [(3, 4)]),
    "npu_grouped_matmul": (
        lambda x, w: ops.npu_grouped_matmul([x], [w], group_list=[1, 3], split_item=2, act_type=5)[0],
        [(3, 4), (2, 4, 2)],
    ),
    "npu_fusion_attention": (lambda *t: ops.npu_fusion_attention(*t, 2, "BSH")[0], [(2, 3, 4)] * 3),
    "npu_fusion_attention_v2": (
        lambda q, k, v, pse, q_rope, k_rope: ops.npu_fusion_attention_v2(
            q, k, v, 2, "BSH", pse=pse, query_rope=q_rope, key_rope=k_rope, scale=0.5, pse_type=0
        )[0],
        [*[(2, 3, 4)] * 3, (1, 2, 3, 3), (2, 3, 2), (2, 3, 2)],
    ),
    "npu_fusion_attention_v3": (
        lambda *t: ops.npu_fusion_attention_v3(*t, 2, "TND", actual_seq_qlen=ENDS, actual_seq_kvlen=ENDS)[0],
        [(5, 2, 4)] * 3,
    ),
    "npu_fused_infer_attention_score": (
        lambda *t: ops.npu_fused_infer_attention_score(*t, actual_seq_lengths_kv=[2, 3], softmax_lse_flag=True)[0],
        [(2, 3, 4)] * 3,
    ),
    "npu_fused_infer_attention_score_v2": (
        lambda *t: ops.npu_fused_infer_attention_score_v2(*t, num_query_heads=2)[0],
        [(2, 3, 4)] * 3,
    ),
    "npu_moe_token_permute": (lambda x: ops.npu_moe_token_permute(x, EXPERTS, 5)[0], [(3, 4)]),
    "npu_moe_token_unpermute": (
        lambda x, probs: ops.npu_moe_token_unpermute(x, torch.tensor([4, 0, 2, 5, 1, 3]).int(), probs),
        [(5, 4), (3, 2)],
    ),
    "npu_prompt_flash_attention": (
        lambda *t: ops.npu_prompt_flash_attention(*t, actual_seq_lengths=[2])[:, :2].contiguous(),
        [(2, 3, 4)] * 3,
    ),
    "npu_incre_flash_attention": (lambda *t: ops.npu_incre_flash_attention(*t), [(2, 1, 4), (2, 3, 4), (2, 3, 4)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients(name):
    call, shapes = CALLS[name]
    assert torch.autograd.gradcheck(call, [randn(*shape).requires_grad_() for shape in shapes])


@pytest.mark.parametrize("name", CALLS)
def test_16_bit_results_are_rounded_once_and_autocast_changes_nothing(name):
    call, shapes = CALLS[name]
    inputs = [randn(*shape).bfloat16() for shape in shapes]
    wide = call(*[t.float() for t in inputs])
    assert torch.equal(call(*inputs), wide.bfloat16()) and wide.is_contiguous()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(call(*[t.float() for t in inputs]), wide)


def test_every_listed_op_has_a_reference_and_a_fallback():
    assert {*CALLS, *WITHOUT_GRADIENTS} == set(op_facts.table("npu")) == set(op_facts.table("fallbacks"))
    assert op_facts.table("fallbacks")["npu_fusion_attention"].endswith(".gpu_fusion_attention")
    assert [ops.reference(name) for name in ("reference", "torch", "gpu_fusion_attention", "os.system")] == [None] * 4


@pytest.mark.parametrize("name", op_facts.table("npu"))
def test_signatures_are_those_of_the_schemas(name):
    """The dispatcher drops the arguments that equal the schema's defaults."""
    schema = torch._C.parse_schema(name + max(op_facts.table("npu")[name]["overloads"].values(), key=len))
    for function in (ops.reference(name), pkgutil.resolve_name(op_facts.table("fallbacks")[name])):
        for ours, theirs in zip(inspect.signature(function).parameters.values(), schema.arguments, strict=True):
            assert (ours.name, ours.kind is ours.KEYWORD_ONLY) == (theirs.name, theirs.kwarg_only)
            assert not theirs.has_default_value() or ours.default == theirs.default_value


def test_ignored_outputs():
    assert op_facts.ignored_outputs("NPU.npu_fusion_attention") == set("123456")
    assert op_facts.ignored_outputs("NPU.npu_fusion_attention_v2") == set("123456")
    assert op_facts.ignored_outputs("NPU.npu_fusion_attention_v3") == set("12345")
    for op in ("NPU.npu_swiglu", "NPU.unheard_of", "Torch.npu_fusion_attention", "Linear"):
        assert not op_facts.ignored_outputs(op)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replay_passes_each_op_and_fails_it_when_it_is_wrong(name, dtype, tmp_path, monkeypatch):
    call, shapes = CALLS[name]
    formula = ops.reference(name)

    def outcomes(folder, gain):
        def kernel(*args, **kwargs):
            result = formula(*args, **kwargs)
            return result * gain if isinstance(result, torch.Tensor) else type(result)([result[0] * gain, *result[1:]])

        inputs = [randn(*shape).to(dtype).requires_grad_() for shape in shapes]
        torch_npu = types.ModuleType("torch_npu")
        setattr(torch_npu, name, functools.wraps(formula)(kernel))
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch_npu", torch_npu)
            patch.setitem(globals(), "ops", torch_npu)
            recording = record(tmp_path / folder, lambda: call(*inputs).square().sum().backward())
        forward, backward = recording.where(op=f"NPU.{name}")
        return replay(forward), replay(backward, forward)

    assert [outcome.status for outcome in outcomes("healthy", 1)] == ["passed", "passed"]
    assert outcomes("faulty", 1.25)[0].status == "failed"
