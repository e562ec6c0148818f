"""Every row against the same tensor, obtained without the monitor and summarised in NumPy."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from probe.monitor.frameworks.pytorch.meter import Meter
from probe.monitor.table import unpack
from tests.monitor.models import batch, gradients, loss_of, mlp, train
from tests.monitor.outputs import ALERT, ALL, OPS, anomalies, assert_describes, assert_rows, monitor, rows, steps


@pytest.mark.parametrize("inplace", [False, True])
def test_module_rows(tmp_path, inplace):
    twin, values = mlp(), [batch(0).requires_grad_()]
    for layer in twin:
        values.append(layer(values[-1]))
    grads = torch.autograd.grad(values[-1].square().sum(), values)
    expected = {}
    for name, first, last in [("", 0, 3), ("0", 0, 1), ("1", 1, 2), ("2", 2, 3)]:
        expected |= {f"{name}.input.0": values[first], f"{name}.output.0": values[last]}
        expected |= {f"{name}.grad_input.0": grads[first], f"{name}.grad_output.0": grads[last]}

    model = mlp(inplace)
    with monitor(tmp_path, "module").start(model) as watching:
        model(batch(0).requires_grad_()).square().sum().backward()
        watching.step()
    assert_rows(rows(tmp_path, "module"), expected)
    assert all(("grad" in row["module_name"]) == (row["scope"] == "backward") for row in rows(tmp_path, "module"))


class Gate(nn.Module):
    def forward(self, x, *, by):
        return {"gated": x * by + x.sin(), "half": (x * 2)[0]}


def test_keywords_dicts_views_and_an_input_that_is_used_thrice(tmp_path):
    x, by = batch(0).requires_grad_(), batch(1).requires_grad_()
    model = nn.ModuleDict({"gate": Gate(), "other": nn.Identity()})
    with monitor(tmp_path, "module", options={"targets": ["gat"]}).start(model) as watching:
        result = model["gate"](model["other"](x), by=by)
        (result["gated"].sum() + 3 * result["half"].sum() + 7 * x.sum()).backward()
        watching.step()
    expected = {"input.0": x, "input.by": by, "output.gated": result["gated"], "output.half": result["half"]}
    expected |= {"grad_output.gated": torch.ones(1).expand_as(x), "grad_output.half": torch.full((4, 6), 3)}
    expected |= {"grad_input.0": x.grad - 7, "grad_input.by": by.grad}
    found = rows(tmp_path, "module")
    assert sorted(row["module_name"] for row in found) == sorted(f"gate.{name}" for name in expected)
    for row in found:
        tensor = expected[row["module_name"].removeprefix("gate.")]
        assert float(row["norm"]) == pytest.approx(tensor.double().norm().item(), rel=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_changes_no_row(tmp_path, reentrant):
    for name, call in {
        "plain": lambda f, x: f(x),
        "saving": lambda *a: checkpoint(*a, use_reentrant=reentrant),
    }.items():
        model = mlp()
        with monitor(tmp_path / name, "module").start(model) as watching:
            call(model, batch(0).requires_grad_()).sum().backward()
            watching.step()
    assert rows(tmp_path / "saving", "module") == rows(tmp_path / "plain", "module") != []


def test_gradients_moments_and_parameters_around_a_clipped_update(tmp_path):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with monitor(tmp_path, *ALL).start(model, optimizer) as watching:
        train(model, optimizer, 1)
        optimizer.zero_grad()
        loss_of(model, batch(1)).backward()
        local, origin = gradients(model), {name: p.clone() for name, p in model.named_parameters()}
        watching.before_clipping()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    for scope, expected in {"unreduced": local, "unclipped": local, "reduced": gradients(model)}.items():
        assert_rows(rows(tmp_path, "weight_grad", step=1, scope=scope, micro_step=1, vpp_stage=-1), expected)
    assert_rows(rows(tmp_path, "param", step=1, scope="param_origin"), origin)
    assert_rows(rows(tmp_path, "param", step=1, scope="param_updated"), dict(model.named_parameters()))
    for scope in ("exp_avg", "exp_avg_sq"):
        moments = {f"{name}.{scope}": optimizer.state[p][scope] for name, p in model.named_parameters()}
        assert_rows(rows(tmp_path, "optimizer", step=1, scope=scope), moments)


def sums_over_micro_batches():
    twin, sums = mlp(), []
    for micro in range(3):
        loss_of(twin, batch(micro)).backward()
        sums.append(gradients(twin))
    return sums


@pytest.mark.parametrize("declared", [None, 3])
@pytest.mark.parametrize("each", [False, True])
def test_micro_batches(tmp_path, each, declared):
    model, sums = mlp(), sums_over_micro_batches()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(tmp_path, "weight_grad", options={"monitor_mbs_grad": each}).start(model, optimizer, declared):
        for micro in range(3):
            loss_of(model, batch(micro)).backward()
        optimizer.step()
    for number, expected in enumerate(sums, 1):
        found = rows(tmp_path, "weight_grad", scope="unreduced", micro_step=number)
        assert_rows(found, expected if each or number == 3 else {})
    assert_rows(rows(tmp_path, "weight_grad", scope="reduced", micro_step=3), sums[-1])


class MegatronOptimizer:
    """Trains copies with the gradients in `main_grad`."""

    def __init__(self, model):
        self.model = model
        for p in model.parameters():
            p.main_grad, p.main_param = torch.zeros_like(p), p.detach().clone().requires_grad_()
        self.optimizer = torch.optim.Adam([p.main_param for p in model.parameters()])

    def step(self):
        for p in self.model.parameters():
            p.main_param.grad = p.main_grad
        self.optimizer.step()
        for p in self.model.parameters():
            p.data.copy_(p.main_param)
        return True, None, None


@pytest.mark.parametrize("moves", ["before the monitor's hook", "after it"])
def test_main_grad(tmp_path, moves):
    def move(p):
        p.main_grad += p.grad
        p.grad = None

    model, sums, nodes = mlp(), sums_over_micro_batches(), []
    optimizer = MegatronOptimizer(model)
    for p in model.parameters():
        if moves == "after it":
            nodes.append(p.expand_as(p).grad_fn.next_functions[0][0])
            nodes[-1].register_hook(lambda *_, p=p: move(p))
        else:
            p.register_post_accumulate_grad_hook(move)
    with monitor(tmp_path, "weight_grad", "param", "optimizer").start([model], optimizer, grad_acc_steps=3):
        for micro in range(3):
            loss_of(model, batch(micro)).backward()
        for p in model.parameters():
            p.main_grad /= 2
        optimizer.step()
    assert "step" not in vars(optimizer)
    named = {f"0:{name}": p for name, p in model.named_parameters()}
    assert_rows(rows(tmp_path, "weight_grad", scope="unreduced"), {f"0:{k}": v for k, v in sums[-1].items()})
    assert_rows(rows(tmp_path, "weight_grad", scope="reduced", vpp_stage=0), {k: p.main_grad for k, p in named.items()})
    assert_rows(rows(tmp_path, "param", scope="param_updated"), named)
    moments = {f"{name}.exp_avg": optimizer.optimizer.state[p.main_param]["exp_avg"] for name, p in named.items()}
    assert_rows(rows(tmp_path, "optimizer", scope="exp_avg"), moments)


def test_unused_frozen_and_unfrozen_parameters(tmp_path):
    model = nn.ModuleDict({"net": mlp(), "spare": nn.Linear(1, 1, bias=False)})
    model["net"][0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(tmp_path, *ALL, alert=ALERT).start(model, optimizer):
        train(model["net"], optimizer, 1)
        model["net"][0].requires_grad_()
        train(model["net"], optimizer, 2)
    assert [row["scope"] for row in rows(tmp_path, "weight_grad", module_name="spare.weight")] == ["unused"] * 3
    assert not rows(tmp_path, "weight_grad", step=0, module_name="net.0.bias")
    late = rows(tmp_path, "weight_grad", module_name="net.0.bias")
    assert [row["scope"] for row in late] == ["reduced", "unreduced", "reduced"]  # it is hooked when a step ends
    assert not any(math.isnan(float(row[op])) for row in rows(tmp_path, "weight_grad") for op in OPS)
    assert anomalies(tmp_path) == []


def test_a_gradient_that_is_only_zeroed_is_unused_but_a_true_zero_is_not(tmp_path):
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(2)) for name in ("flat", "once")})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(tmp_path, "weight_grad").start(model, optimizer):
        for extra in (model["once"], 0):
            optimizer.zero_grad(set_to_none=False)
            (model["flat"] * 0 + extra).sum().backward()
            optimizer.step()
    found = [(row["module_name"], row["scope"]) for row in rows(tmp_path, "weight_grad", step=1)]
    assert found == [("flat", "unreduced"), ("flat", "reduced"), ("once", "unused")]


@pytest.mark.parametrize("way", ["plain", "fused", "unscaled first", "no optimizer"])
def test_a_grad_scaler_is_divided_out_and_its_skips_are_marked(tmp_path, way):
    for name, scaler in {"scaled": torch.amp.GradScaler("cpu"), "plain": torch.amp.GradScaler(enabled=False)}.items():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), fused=way == "fused")
        watching = monitor(tmp_path / name, "module", "weight_grad", alert=ALERT, options={"eps": 1e-3})
        with watching.start(model, None if way == "no optimizer" else optimizer):
            for step in range(3):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, batch(step)) * (1e37 if step == 1 and name == "scaled" else 1)).backward()
                if way == "unscaled first":
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
                if way == "no optimizer":
                    watching.step()
    for name in ("module", "weight_grad"):
        scaled, plain = (rows(tmp_path / run, name, step=0) for run in ("scaled", "plain"))
        assert scaled == plain != []  # a power of two changes no digit
        marks = rows(tmp_path / "scaled", name, scope="skipped")
        assert [(row["step"], float(row["max"])) for row in marks] == [("1", 65536)]
        assert steps(tmp_path / "scaled", name) == [0, 1, 2]
    assert anomalies(tmp_path / "scaled") == []


def test_a_scale_of_the_programs_own(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with monitor(tmp_path, "weight_grad").start(model, optimizer) as watching:
        watching.set_loss_scale(512)
        (loss_of(model, batch(0)) * 512).backward()
        for p in model.parameters():
            p.grad /= 512
        optimizer.step()
        loss_of(model, batch(1) * math.inf).backward()
        watching.step(skipped=True)
    for scope in ("unreduced", "reduced"):
        assert_rows(rows(tmp_path, "weight_grad", step=0, scope=scope), sums_over_micro_batches()[0])
    assert [row["step"] for row in rows(tmp_path, "weight_grad", scope="skipped")] == ["1"]


def test_a_closure_two_optimizers_and_a_validation_pass(tmp_path):
    model = mlp()
    first, second = torch.optim.SGD(model[0].parameters(), 0.1), torch.optim.SGD(model[2].parameters(), 0.1)
    with monitor(tmp_path, "module", "weight_grad").start(model, [first, second]):
        with torch.no_grad():
            model.eval()(batch(9))
        first.step(lambda: loss_of(model.train(), batch(0)).backward())
        second.step()
    assert steps(tmp_path, "weight_grad") == [0]
    assert_rows(rows(tmp_path, "weight_grad", scope="reduced"), gradients(model))
    assert_rows(rows(tmp_path, "module", module_name=".input.0"), {".input.0": batch(0)})


def test_a_sparse_gradient(tmp_path):
    model = nn.Embedding(9, 2, sparse=True)
    with monitor(tmp_path, "weight_grad").start(model) as watching:
        model(torch.tensor([1, 1, 4])).sum().backward()
        watching.step()
    assert_rows(rows(tmp_path, "weight_grad", scope="reduced"), {"weight": model.weight.grad.to_dense()})


@settings(max_examples=80)
@given(
    st.lists(
        st.floats(-1024, 1024, width=16) | st.sampled_from([math.nan, math.inf, -math.inf]), min_size=1, max_size=6
    ),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int16, torch.bool]),
    st.sampled_from(["whole", "every other", "broadcast", "negated"]),
)
def test_any_dtype_and_layout(numbers, dtype, layout):
    tensor = torch.tensor(numbers) if dtype.is_floating_point else torch.tensor(numbers).nan_to_num(0, 1, -1)
    tensor = tensor.to(dtype)
    if layout == "negated" and dtype is torch.float32:
        tensor = torch.complex(tensor, tensor).conj().imag
    tensor = {"every other": tensor[::2], "broadcast": tensor.expand(3, -1)}.get(layout, tensor)
    for measure in both_ways_to_measure():
        assert_describes(dict(zip(OPS, measure(tensor, 0.5, True), strict=False)), tensor.resolve_neg(), eps=0.5)


def test_a_tensor_that_threads_share_out():
    tensor = torch.randn(301, 350, generator=torch.Generator().manual_seed(0))
    for measure, view in itertools.product(both_ways_to_measure(), [tensor, tensor.t(), tensor[1:, 3::2]]):
        assert_describes(dict(zip(OPS, measure(view, 0.5, True), strict=False)), view, eps=0.5)


def test_what_has_no_memory_is_not_read():
    whole = torch.ones(1000)
    parts = [whole, whole[500:], torch.ones(0), torch.ones(9, device="meta")[3:]]
    whole.untyped_storage().resize_(0)
    assert {measure(part, 0, False)[-1] for part in parts for measure in both_ways_to_measure()} == {0}


def both_ways_to_measure():
    meter = Meter(pytest.fail)
    return [lambda *a, way=way: unpack(way(*a)) for way in (meter.measure, meter.fastest_measure())]
