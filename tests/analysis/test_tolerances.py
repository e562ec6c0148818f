"""Each rule against the error that its ops really pass on.

An op runs twice in float64, the second time on perturbed inputs. The true error of each output and gradient, over the
one that the rule expects, is bounded from above, or healthy runs would raise alarms, and from below, or faults would
pass.
"""

# ruff: noqa: E501  (a table, one op to a line)

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from probe import PrecisionDebugger, open_dump
from probe.analysis.compare import measure, pair
from probe.analysis.compare.expected import Expectations
from probe.analysis.compare.renames import NameMapping
from probe.analysis.dataflow import OP
from probe.analysis.tolerances import MARGIN, RULES, Case, Operand, expected_error, rule_name

NOISE = 1e-3  # relative, in each element of each input and of the incoming gradient
# Sketches can overstate a ratio by 1.7, so a rule that is exceeded by more than this can blame a healthy op.
MOST = MARGIN / 1.7
SEEDS = range(3)


def normal(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64)


def shifted(mean, spread, *shape):
    return lambda: mean + spread * torch.randn(shape, dtype=torch.float64)


def positive(*shape):
    return lambda: torch.rand(shape, dtype=torch.float64) + 0.5


def between_steps(*shape):
    """So far from the integers that the noise never carries a value across one."""
    return lambda: torch.randint(-3, 3, shape) + 0.25 + torch.rand(shape, dtype=torch.float64) / 2


def indices(limit, *shape):
    return lambda: torch.randint(limit, shape)


def adam_step(parameter, gradient):
    parameter = torch.nn.Parameter(parameter.detach())
    parameter.grad = gradient.detach()
    torch.optim.Adam([parameter], lr=1e-2).step()


class Op(NamedTuple):
    rule: str
    function: Callable
    inputs: list[Callable]
    forward: tuple[float, float]  # bounds on the true error over the expected one
    backward: tuple[float, float] | None
    same_sign: bool = False  # of the noise in all elements, which is the case that the rules for sums allow for


X, POSITIVE, VECTOR = normal(64, 128), positive(64, 128), normal(128)
IMAGES, HEADS, WIDE_HEADS = normal(8, 16, 12, 12), normal(2, 4, 32, 32), shifted(0, 3, 2, 4, 32, 32)
# The bounds are the measured ratios with 15% to spare. Well under 1, a rule is loose: it allows for a worse case than
# independent noise. Above 1, it expects too little, as the backward rules for kinks do, and `MOST` still covers that.
# fmt: off
OPS = {
    "add": Op("linear", torch.add, [X, X], (0.5, 0.9), (0.8, 1.2)),
    "cat": Op("linear", lambda a, b: torch.cat([a, b]), [X, X], (0.5, 0.9), (0.4, 0.6)),
    "embedding": Op("gather", F.embedding, [indices(64, 256), X], (0.8, 1.2), (0.05, 0.08)),
    "sum": Op("sum", lambda x: x.sum(1), [X], (0.07, 0.12), (0.8, 1.2)),
    "sum of like errors": Op("sum", lambda x: x.sum(1), [X], (0.6, 1.0), (0.8, 1.2), same_sign=True),
    "cumsum": Op("sum", lambda x: x.cumsum(1), [X], (0.5, 0.9), (0.8, 1.4)),
    "mean of like errors": Op("mean", lambda x: x.mean(1), [X], (0.6, 1.0), (0.8, 1.2), same_sign=True),
    "mean": Op("mean", lambda x: x.mean(1), [X], (0.07, 0.12), (0.8, 1.2)),
    "mul": Op("elementwise_product", torch.mul, [X, X], (0.8, 1.2), (0.7, 1.2)),
    "addcmul": Op("elementwise_product_added", torch.addcmul, [X, X, X], (0.6, 0.9), (0.8, 1.2)),
    "linear": Op("matrix_product", F.linear, [X, normal(128, 128), VECTOR], (0.7, 1.2), (0.09, 1.2)),
    "addmm": Op("matrix_product_added", torch.addmm, [VECTOR, X, normal(128, 128)], (0.7, 1.2), (0.09, 1.2)),
    "conv2d": Op("convolution", F.conv2d, [IMAGES, normal(16, 16, 3, 3)], (0.7, 1.2), (0.8, 1.2)),
    "einsum": Op("contraction", lambda a, b: torch.einsum("ik,jk->ij", a, b), [X, X], (0.8, 1.2), (0.7, 1.2)),
    "gelu": Op("smooth", F.gelu, [X], (0.5, 0.8), (0.35, 0.5)),
    "tanh": Op("smooth", torch.tanh, [X], (0.5, 0.8), (0.35, 0.6)),
    "sin of large angles": Op("smooth", torch.sin, [shifted(0, 30, 64, 128)], (0.5, 0.9), (0.5, 0.9)),
    "relu": Op("rectifier", F.relu, [X], (0.5, 0.9), (0.19, 1.9)),
    "clamp": Op("kinked", lambda x: x.clamp(-1, 1), [X], (0.7, 1.0), (0.3, 0.9)),
    "max_pool2d": Op("kinked", lambda x: F.max_pool2d(x, 2), [IMAGES], (0.4, 0.6), (0.14, 1.5)),
    "sort": Op("ranking", lambda x: x.sort().values, [X], (0.8, 1.2), (1.2, 1.9)),
    "frac": Op("stepped", torch.frac, [between_steps(64, 128)], (0.8, 1.2), (0.8, 1.2)),
    "exp": Op("exponential", torch.exp, [X], (0.18, 0.35), (0.05, 0.11)),
    "cube": Op("power", lambda x: x.pow(3), [X], (0.35, 0.5), (0.3, 0.45)),
    "div": Op("quotient", torch.div, [X, POSITIVE], (0.3, 0.5), (0.11, 0.35)),
    "addcdiv": Op("quotient_added", torch.addcdiv, [X, X, POSITIVE], (0.2, 0.3), (0.05, 0.3)),
    "rsqrt": Op("singular", torch.rsqrt, [POSITIVE], (0.25, 0.4), (0.25, 0.4)),
    "sqrt": Op("root", torch.sqrt, [POSITIVE], (0.2, 0.35), (0.12, 0.17)),
    "log": Op("logarithm", torch.log, [POSITIVE], (0.45, 0.7), (0.17, 0.25)),
    "softmax": Op("softmax", lambda x: x.softmax(-1), [X], (0.7, 1.2), (0.6, 1.0)),
    "sharp softmax": Op("softmax", lambda x: x.softmax(-1), [shifted(0, 10, 64, 128)], (0.25, 0.4), (0.14, 0.25)),
    "log_softmax": Op("softmax", lambda x: x.log_softmax(-1), [X], (0.35, 0.6), (0.5, 0.9)),
    "layer_norm": Op("normalisation", lambda x, w, b: F.layer_norm(x, [128], w, b), [X, VECTOR, VECTOR], (0.45, 0.8), (0.25, 0.6)),
    "layer_norm off centre": Op("normalisation", lambda x: F.layer_norm(x, [128]), [shifted(20, 1, 64, 128)], (0.5, 0.8), (0.07, 0.1)),
    "group_norm": Op("channel_normalisation", lambda x, w: F.group_norm(x, 4, w), [IMAGES, normal(16)], (0.6, 0.9), (0.2, 0.7)),
    "attention": Op("attention", F.scaled_dot_product_attention, [HEADS, HEADS, HEADS], (0.4, 0.6), (0.35, 0.6)),
    "sharp attention": Op("attention", F.scaled_dot_product_attention, [WIDE_HEADS, WIDE_HEADS, HEADS], (0.2, 0.4), (0.2, 0.45)),
    "cross_entropy": Op("loss", lambda x, y: F.cross_entropy(x, y, reduction="none"), [X, indices(128, 64)], (0.04, 0.08), (0.3, 0.6)),
    "mse_loss": Op("loss", lambda x, y: F.mse_loss(x, y, reduction="none"), [X, X], (0.2, 0.35), (0.35, 0.5)),
    "adam": Op("optimizer", adam_step, [X, X], (0.5, 0.8), None),
    "hypot": Op("unknown", torch.hypot, [X, X], (0.14, 0.25), (0.03, 0.07)),
}
# fmt: on


def record(path, function, makers, seed, *, noise=0.0, same_sign=False, dtype=torch.float64):
    """The noise is added to each element, in proportion to the tensor's typical size."""
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(1000 + seed)

    def perturbed(tensor):
        if not tensor.is_floating_point():
            return tensor
        error = torch.randn(tensor.shape, dtype=torch.float64, generator=generator) * tensor.square().mean().sqrt()
        return (tensor + noise * (error.abs() if same_sign else error)).to(dtype).requires_grad_()

    inputs = [perturbed(make()) for make in makers]
    example = function(*(tensor.detach().clone() for tensor in inputs))
    gradient = None if example is None else perturbed(torch.randn(example.shape, dtype=torch.float64)).detach()
    with PrecisionDebugger(dump_path=path, task="tensor", level="L1").record():
        output = function(*inputs)
        if gradient is not None:
            output.backward(gradient)
    (trace,) = open_dump(path).traces()
    return trace


def errors(target, golden, rule):
    """For each phase, the true and the expected error of each floating-point output of the ops under this rule."""
    expect = Expectations(measure(pair(target, golden, NameMapping(), sets_overflows_aside=False)))
    flow, found = expect.target, {"forward": [], "backward": []}
    for index in range(len(target)):
        if flow.kind(index) == OP and rule_name(flow.op(index)) == rule:
            for slot in flow.outputs(index):
                is_state = rule == "optimizer" and not slot.name.startswith("param.")
                if flow.roundoff[slot.row] and not is_state:
                    ours, theirs = expect.distances.values(slot.row)
                    true = np.linalg.norm(ours.astype(np.float64) - theirs)
                    found[target.record(index).phase].append((true, expect.expected_error(index, slot)))
    return found


@pytest.mark.parametrize("name", OPS)
def test_a_rule_expects_about_the_error_that_its_op_passes_on(tmp_path, name):
    op, ratios = OPS[name], {"forward": [], "backward": []}
    for seed in SEEDS:
        target = record(tmp_path / f"target{seed}", op.function, op.inputs, seed, noise=NOISE, same_sign=op.same_sign)
        golden = record(tmp_path / f"golden{seed}", op.function, op.inputs, seed)
        for phase, pairs in errors(target, golden, op.rule).items():
            ratios[phase] += [true / expected for true, expected in pairs]
    for phase, bounds in (("forward", op.forward), ("backward", op.backward)):
        if bounds is None:
            assert not ratios[phase]
        else:
            assert bounds[0] <= min(ratios[phase]) and max(ratios[phase]) <= bounds[1], (phase, ratios[phase])


def test_a_solver_is_judged_only_on_equal_inputs(tmp_path):
    def well_conditioned():
        return (torch.randn(32, 32) / 16 + torch.eye(32)).double()  # float32 holds it exactly

    def run(name, **options):
        return record(tmp_path / name, torch.linalg.inv, [well_conditioned], 0, **options)

    golden = run("golden")
    ((_, expected),) = errors(run("perturbed", noise=NOISE), golden, "ill_conditioned")["forward"]
    assert expected == np.inf
    ((true, expected),) = errors(run("float32", dtype=torch.float32), golden, "ill_conditioned")["forward"]
    assert 0.003 <= true / expected <= 0.03  # float32 rounding, in a matrix that amplifies nothing


def test_every_rule_is_tested():
    assert {op.rule for op in OPS.values()} | {"ill_conditioned"} == set(RULES)


def test_no_bound_above_allows_a_false_alarm():
    assert not [name for name, op in OPS.items() if max(op.forward[1], (op.backward or (0, 0))[1]) > MOST]


def test_each_name_of_attentions_scale_is_known():
    heads = Operand((8, 16), 128, 11.3, 3.0, -3.0, 0.0, 1e-2, 0.0, 0.0)

    def expected(**arguments):
        case = Case("0", heads, dict.fromkeys("012", heads), arguments, {}, None)
        return expected_error("NPU.npu_fused_infer_attention_score_v2", case)

    assert expected(softmax_scale=1.0) == expected(scale=1.0) == expected(scale_value=1.0) > 2 * expected()
