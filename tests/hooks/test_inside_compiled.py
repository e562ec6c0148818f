"""With `inside_compiled`, modules in compiled code get the records of an eager run, and the program its own bits."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from probe import PrecisionDebugger, ProbeError
from tests.support import miscompiles, observing
from tests.support.miscompiles import Block, Stack, train
from tests.support.observing import Recording, bits


@pytest.fixture(autouse=True)
def forget_compilations():
    yield
    torch.compiler.reset()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def whole(model, backend):
    return torch.compile(model, backend=backend)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def by_layer(model, backend):
    """One graph then serves both layers."""
    for layer in model.layers:
        layer.compile(backend=backend)
    return model


def wrapped_layer(model, backend):
    model.layers[1] = torch.compile(model.layers[1], backend=backend)
    return model


def replaced_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def in_a_function(model, backend):
    return torch.compile(lambda x: model(x), backend=backend)


class Breaking(Block):
    def forward(self, x):
        hidden = self.norm(x)
        torch._dynamo.graph_break()
        return x + self.mlp(hidden)


class Checkpointed(Block):
    def forward(self, x):
        return x + checkpoint(self.mlp, self.norm(x), use_reentrant=False)


class Stateful(Block):
    """It draws random numbers, keeps statistics, and changes tensors in place."""

    def __init__(self):
        super().__init__()
        self.more = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.3))

    def forward(self, x):
        hidden = self.more(self.mlp(x))
        hidden += x
        return hidden


@dataclasses.dataclass
class Pair:
    value: torch.Tensor
    extras: dict


class Packing(nn.Module):
    def forward(self, parts, *, scale):
        return Pair(parts[0] * scale, {"other": parts[1].sin()})


class Structured(Block):
    def __init__(self):
        super().__init__()
        self.pack = Packing()

    def forward(self, x):
        pair = self.pack([self.norm(x), x], scale=2.0)
        return self.mlp(pair.value) + pair.extras["other"]


def record_compiled(folder, compile_model, block=Block, backend="eager", **settings):
    """Also demands the bits of a run without the probe."""

    def make():
        torch.compiler.reset()
        return Stack(block)

    def program(model):
        return train(compile_model(model, backend))

    return observing.observe(folder, program, make, give_model=False, inside_compiled=True, **settings)


def record_eager(folder, block=Block, **settings):
    torch.manual_seed(0)
    return observing.record(folder, train, Stack(block), give_model=False, **settings)


def tensors(record):
    sides = {"input": record.inputs, "output": record.outputs}
    return {(side, slot): v for side, slots in sides.items() for slot, v in slots.items() if hasattr(v, "load")}


def assert_like_eager(found, eager, kinds=("module", "parameter_grad")):
    """The eager run is the oracle, for each record but those of the regions themselves."""
    expected = [record for record in eager.records if record.kind in kinds and not record.recomputed]
    assert sorted(r.name for r in found.records if r.kind in kinds) == sorted(r.name for r in expected)
    for theirs in expected:
        ours = found[theirs.name]
        if ours.opaque:
            continue
        assert ours.module == theirs.module and tensors(ours).keys() == tensors(theirs).keys(), ours.name
        for slot, info in tensors(ours).items():
            torch.testing.assert_close(info.load(), tensors(theirs)[slot].load(), msg=f"{ours.name} {slot}")


@pytest.mark.parametrize(
    ("compile_model", "block", "backend"),
    [
        slow(whole, Block, "aot_eager"),
        slow(by_layer, Block, "eager"),
        slow(in_a_function, Block, "eager"),
        (in_place, Breaking, "eager"),
        (whole, Stateful, "eager"),
        slow(wrapped_layer, Block, "aot_eager"),
        slow(replaced_forward, Block, "aot_eager"),
        slow(whole, Breaking, "aot_eager"),
        slow(by_layer, Breaking, "aot_eager"),
        slow(whole, Checkpointed, "aot_eager"),
        slow(whole, Checkpointed, "eager"),
        slow(whole, Stateful, "aot_eager"),
        slow(whole, Structured, "aot_eager"),
        slow(whole, Breaking, "inductor"),
    ],
)
def test_modules_get_the_records_of_an_eager_run(tmp_path, compile_model, block, backend):
    found = record_compiled(tmp_path / "compiled", compile_model, block, backend)
    assert_like_eager(found, record_eager(tmp_path / "eager", block))
    assert not found.notes


@pytest.mark.slow
def test_a_tapped_call_has_its_source_line(tmp_path):
    found, eager = record_compiled(tmp_path / "compiled", whole), record_eager(tmp_path / "eager")
    name = "Module.layers.1.mlp.up.Linear.forward.0"
    assert found[name].source == eager[name].source != ""


@pytest.mark.parametrize("compile_model", [slow(whole), by_layer])
def test_list_gives_the_ops_of_one_module(tmp_path, compile_model):
    listed = {"list": ["Module.layers.1.mlp.Mlp."]}
    found, eager = record_compiled(tmp_path / "a", compile_model, **listed), record_eager(tmp_path / "b", **listed)
    for phase in ("forward", "backward"):
        ours, theirs = (
            sorted(dump.where(kind="op", phase=phase), key=lambda r: r.module + r.op) for dump in (found, eager)
        )
        assert [(r.op, r.module, r.source) for r in ours] == [(r.op, r.module, r.source) for r in theirs] != []
        for one, other in zip(ours, theirs, strict=True):
            assert bits({k: v.load() for k, v in tensors(one).items()}) == bits(
                {k: v.load() for k, v in tensors(other).items()}
            )
            assert one.inputs.keys() == other.inputs.keys()
    assert all(record.module.startswith("layers.1.mlp") or record.opaque for record in found.records)


@pytest.mark.slow
def test_the_backend_gets_the_graph_that_it_would_get_anyway(tmp_path):
    plain, watched = CompileCounterWithBackend("eager"), CompileCounterWithBackend("eager")
    train(whole(Stack(Breaking), plain))
    torch.compiler.reset()
    observing.record(tmp_path, lambda: train(whole(Stack(Breaking), watched)), inside_compiled=True)
    untapped = [graph.code for graph in watched.graphs if "_call_begins" not in graph.code]
    assert untapped == [graph.code for graph in plain.graphs] and len(watched.graphs) > len(untapped)


def test_code_that_was_compiled_before_its_step_gets_taps_once(tmp_path):
    backend = CompileCounterWithBackend("eager")
    model, debugger = whole(Stack(), backend), PrecisionDebugger(dump_path=tmp_path, step=[1, 3], inside_compiled=True)
    for _ in range(5):
        with debugger.record(model):
            train(model)
    assert [r.step for r in Recording(tmp_path).where(module="layers.0.mlp", phase="backward")] == [1, 3]
    assert backend.frame_count == 3  # before the first recorded step, and then with and without taps


@pytest.mark.slow
def test_taps_that_a_compiler_runs_early_keep_their_place(tmp_path):
    def run_taps_early(graph):
        taps = [node for node in graph.nodes if torch.ops.probe.tap.default in node.args[:2]]
        for tap in taps:
            tap.update_arg(0, taps[0].args[0])  # the token, by which they are in order
        for tap in taps:
            inputs = [node for node in graph.nodes if node in tap.all_input_nodes or node.op == "placeholder"]
            inputs[-1].append(tap)

    backend = miscompiles.through_aot(run_taps_early, run_taps_early)
    found, eager = record_compiled(tmp_path / "compiled", whole, backend=backend), record_eager(tmp_path / "eager")
    assert_like_eager(found, eager)
    ours, theirs = ([r.name for r in dump.where(kind="module", phase="forward")] for dump in (found, eager))
    assert ours == theirs and not found.notes


def test_a_backend_that_refuses_taps_leaves_the_boundary_and_a_note(tmp_path):
    def picky(module, inputs):
        if "_call_begins" in module.code:
            raise NotImplementedError("no such op")
        return module.forward

    found = record_compiled(tmp_path, whole, backend=picky)
    assert "no taps" in found.notes[0] and "no such op" in found.notes[0]
    assert [record.op for record in found.where(kind="module", phase="forward")] == ["Stack"]


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_compiled_layers_under_an_eager_checkpoint(tmp_path, reentrant):
    def program(model):
        by_layer(model, "aot_eager")
        return train(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))

    found = observing.observe(tmp_path, program, Stack, inside_compiled=True)
    assert len(found.where(module="layers.1.mlp", phase="backward")) == 1


@pytest.mark.slow
def test_a_whole_training_step_with_changing_sizes(tmp_path):
    def program(model):
        torch.compiler.reset()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @torch.compile(backend="aot_eager")
        def step(x):
            loss = F.mse_loss(model(x), x)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return [step(torch.randn(size, 8)) for size in (3, 4, 5)]

    found = observing.observe(tmp_path, program, Stack, inside_compiled=True, auto_step=False)
    for phase in ("forward", "backward"):
        assert [r.outputs["0"].shape[0] for r in found.where(module="layers.1.mlp", phase=phase)] == [3, 4, 5]


def test_force_eager_is_refused_with_it(tmp_path):
    with pytest.raises(ProbeError, match="Leave one of them out"):
        PrecisionDebugger(dump_path=tmp_path, inside_compiled=True, force_eager=True)


@pytest.mark.slow
def test_under_ddp_which_splits_the_graph(tmp_path):
    def wide():
        block = Block()
        block.mlp.gate, block.mlp.up, block.mlp.down = nn.Linear(8, 2**14), nn.Linear(8, 2**14), nn.Linear(2**14, 8)
        return block

    def program(model):
        torch.compiler.reset()
        return train(whole(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), "aot_eager"))

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        found = observing.observe(tmp_path, program, lambda: Stack(wide), inside_compiled=True, task="statistics")
    finally:
        torch.distributed.destroy_process_group()
    assert found.has("Module.layers.1.mlp.Mlp.forward.0", "Module.layers.1.mlp.Mlp.backward.0") and not found.notes
