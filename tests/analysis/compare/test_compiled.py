"""Compiled code against an eager golden. Each fault is followed through the commands that its verdicts offer."""

import shlex

import pytest
import torch
from torch import nn

from probe import PrecisionDebugger, compare_dumps
from probe.analysis.check import check_dump
from probe.analysis.overflow import check_overflow
from tests.support import miscompiles
from tests.support.miscompiles import Block, Stack, train

PLACE = "layers.1.mlp"


@pytest.fixture(autouse=True)
def forget_compilations():
    yield
    torch.compiler.reset()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Program:
    """Stands for a script, so that a verdict's command can be run in this process."""

    def __init__(self, folder, compile_model, make=Stack, step=train, seed=0):
        self.folder, self.compile_model, self.make, self.step, self.seed = folder, compile_model, make, step, seed

    def dump(self, name, **settings):
        torch.compiler.reset()
        torch.manual_seed(self.seed)
        model = self.make()
        optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.1), self.compile_model(model)
        torch.manual_seed(1)
        with PrecisionDebugger(dump_path=self.folder / name, **settings).record():
            self.step(compiled)
            optimizer.step()
        return self.folder / name

    def eager(self, **settings):
        return Program(self.folder, lambda model: model, self.make, self.step).dump("eager", **settings)

    def follow(self, result):
        """The verdicts so far and to come, until one offers no new recording."""
        words = shlex.split(result.suspects[0].command if result.suspects else "", comments=True)
        if words[:2] != ["msprobe", "dump"]:
            return [result]
        assert "--force-eager" not in words
        settings = {key: words[words.index(f"--{key}") + 1] for key in ("task", "list") if f"--{key}" in words}
        dump = self.dump(words[3], inside_compiled="--inside-compiled" in words, **settings)
        verb, folder, *golden = words[words.index("&&") + 2 :]
        assert folder == words[3]
        return [result, *self.follow(compare_dumps(dump, *golden) if verb == "compare" else check_dump(dump))]

    def verdicts(self):
        return self.follow(compare_dumps(self.dump("compiled"), self.eager()))


def whole(backend, **options):
    return lambda model: torch.compile(model, backend=backend, **options)


def in_a_function(backend):
    return lambda model: torch.compile(lambda x: model(x) * 2, backend=backend)


def with_loss(model):
    return lambda x: model(x).square().mean()


def train_on_loss(compute):
    compute(torch.randn(16, 8)).backward()


@pytest.mark.parametrize(
    ("backend", "phase", "op"),
    [
        slow(miscompiles.wrong_forward, "forward", "Functional.silu"),
        slow(miscompiles.wrong_aot_forward, "forward", "Functional.silu"),
        slow(miscompiles.wrong_backward, "backward", "Functional.silu"),
    ],
)
def test_a_miscompile_is_followed_to_its_module_and_its_op(tmp_path, backend, phase, op):
    first, inside, ops = Program(tmp_path, whole(backend(PLACE, 1.01))).verdicts()
    assert "the compiler is to blame" in first.suspects[0].reason
    assert [(s.module, s.phase) for s in inside.suspects] == [(PLACE, phase)]
    assert (ops.suspects[0].op, ops.suspects[0].module, ops.suspects[0].phase) == (op, PLACE, phase)
    assert "replay confirms it" in ops.suspects[0].reason and "--repro" in ops.suspects[0].command


@pytest.mark.slow
def test_a_wrong_gradient_of_one_weight(tmp_path):
    verdicts = Program(tmp_path, whole(miscompiles.wrong_weight_gradient(f"{PLACE}.up", 1.01))).verdicts()
    assert [result.suspects[0].module for result in verdicts] == [f"{PLACE}.up"] * 3


@pytest.mark.parametrize("backend", [miscompiles.wrong_forward, slow(miscompiles.wrong_backward)])
def test_the_healthy_twins_agree_and_all_their_records_are_compared(tmp_path, backend):
    program = Program(tmp_path, whole(backend(PLACE, 1.0)))
    golden = program.eager()
    for name, settings in {"whole": {}, "inside": {"inside_compiled": True}}.items():
        result = compare_dumps(program.dump(name, **settings), golden)
        assert result.verdict == "agrees" and not result.coverage.target_only
    assert compare_dumps(golden, tmp_path / "whole").verdict == "agrees"
    checked = check_dump(program.dump("checked", task="acc_check", white_list=["Module.Stack"]))
    assert checked.verdict == "agrees" and checked.coverage.compared == 2


@pytest.mark.slow
def test_a_fault_that_taps_remove_is_never_cleared(tmp_path):
    verdicts = Program(tmp_path, whole(miscompiles.wrong_fusion(PLACE, 1.01))).verdicts()
    assert {result.verdict for result in verdicts} == {"diverged"}
    assert "went away" in verdicts[-1].suspects[0].reason
    assert any("with taps the fault went away" in result.suspects[0].reason for result in verdicts)


@pytest.mark.parametrize("backend", [miscompiles.wrong_forward, slow(miscompiles.wrong_backward)])
def test_check_alone_finds_a_miscompile_and_then_its_op(tmp_path, backend):
    program = Program(tmp_path, whole(backend(PLACE, 1.001)))
    region, ops = program.follow(check_dump(program.dump("live", task="acc_check")))
    assert region.suspects[0].op == "Stack" and "the compiler is to blame" in region.suspects[0].reason
    assert (ops.suspects[0].op, ops.suspects[0].module) == ("Functional.silu", PLACE)


@pytest.mark.slow
def test_overflow_check_looks_inside_too(tmp_path):
    program = Program(tmp_path, whole(miscompiles.wrong_forward(PLACE, float("nan"))))
    (region,) = check_overflow(program.dump("compiled")).suspects
    assert region.op == "Stack" and "--inside-compiled --list Module.Stack" in region.command
    first = check_overflow(program.dump("inside", inside_compiled=True, list=["Module.Stack"])).suspects[0]
    assert (first.op, first.module) == ("Functional.silu", PLACE)


class Dropping(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)


@pytest.mark.slow
def test_random_numbers_are_not_taken_for_a_miscompile(tmp_path):
    def drawing_its_own(module, inputs):
        return lambda *args: (torch.rand(1), module(*args))[1]

    program = Program(tmp_path, whole(drawing_its_own), lambda: Stack(Dropping))
    (suspect, *_) = compare_dumps(program.dump("compiled"), program.eager()).suspects
    assert suspect.cause == "random numbers" and "--rm-dropout" in suspect.command
    checked = check_dump(program.dump("checked", task="acc_check", white_list=["Module.Stack"]))
    assert checked.verdict == "inconclusive" and any("random numbers" in note for note in checked.notes)


@pytest.mark.slow
@pytest.mark.parametrize("in_function", [False, True])
def test_other_weights_are_not_taken_for_a_miscompile(tmp_path, in_function):
    def compile_model(model):
        return torch.compile((lambda x: model(x)) if in_function else model, backend="eager")

    program = Program(tmp_path, compile_model, seed=5)
    assert compare_dumps(program.dump("compiled"), program.eager()).suspects[0].cause == "weights"


@pytest.mark.parametrize("factor", [1.0, slow(1.01)])
def test_a_compiled_function_that_computes_the_loss(tmp_path, factor):
    def compile_model(model):
        return torch.compile(with_loss(model), backend=miscompiles.wrong_forward(PLACE, factor))

    program = Program(tmp_path, compile_model, step=train_on_loss)
    golden = Program(tmp_path, with_loss, step=train_on_loss).dump("eager")
    verdicts = program.follow(compare_dumps(program.dump("compiled"), golden))
    if factor == 1:
        assert verdicts[0].verdict == "agrees" and not verdicts[0].coverage.target_only
        assert compare_dumps(program.dump("inside", inside_compiled=True), golden).verdict == "agrees"
    else:
        assert verdicts[0].suspects[0].op == "Compiled.<lambda>"
        assert (verdicts[-1].suspects[0].op, verdicts[-1].suspects[0].module) == ("Functional.silu", PLACE)


@pytest.mark.slow
@pytest.mark.parametrize("drops_it", [False, True])
def test_a_compiled_function_that_leaves_out_its_last_op(tmp_path, drops_it):
    def backend(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=torch.tanh) if drops_it else []:
            node.replace_all_uses_with(node.args[0])
        module.recompile()
        return module.forward

    def squashed(model):
        return lambda x: torch.tanh(model(x))

    infer = torch.no_grad()(lambda compute: compute(torch.randn(16, 8)))
    target = Program(tmp_path, lambda model: torch.compile(squashed(model), backend=backend), step=infer).dump("target")
    result = compare_dumps(target, Program(tmp_path, squashed, step=infer).dump("eager"))
    assert result.verdict == ("diverged" if drops_it else "agrees")


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1.0, 1.01])
@pytest.mark.parametrize("backend", [miscompiles.wrong_aot_forward, miscompiles.wrong_backward])
@pytest.mark.parametrize("how", ["layers", "breaks"])
def test_compiled_layers_and_graph_breaks(tmp_path, how, backend, factor):
    class Breaking(Block):
        def forward(self, x):
            hidden = self.norm(x)
            torch._dynamo.graph_break()
            return x + self.mlp(hidden)

    def compile_model(model):
        for part in model.layers if how == "layers" else [model]:
            part.compile(backend=backend("mlp", factor))
        return model

    program = Program(tmp_path, compile_model, lambda: Stack(Breaking if how == "breaks" else Block))
    verdicts = program.verdicts()
    if factor == 1:
        assert verdicts[0].verdict == "agrees"
        assert compare_dumps(program.dump("inside", inside_compiled=True), tmp_path / "eager").verdict == "agrees"
    else:
        place = "layers.1.mlp" if backend is miscompiles.wrong_backward else "layers.0.mlp"
        assert (verdicts[-1].suspects[0].op, verdicts[-1].suspects[0].module) == ("Functional.silu", place)


def test_a_run_that_was_forced_to_be_eager_does_not_clear_the_compiler(tmp_path):
    program = Program(tmp_path, whole(miscompiles.wrong_forward(PLACE, 1.01)))
    result = compare_dumps(program.dump("forced", force_eager=True), program.eager())
    assert any("the compiler is to blame" in note for note in result.notes)


# ---- Inductor, on the models of Transformers ----


def llama(transformers):
    sizes = {"vocab_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **sizes))


def vit(transformers):
    sizes = {"image_size": 32, "patch_size": 8, "num_attention_heads": 4, "num_labels": 10}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, **sizes))


def resnet(transformers):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [2, 2, 2], "num_labels": 10}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(layer_type="basic", **sizes))


SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


def real_program(folder, make, dtype, compile_model):
    transformers = pytest.importorskip("transformers")

    def step(model):
        if make is llama:
            inputs = labels = torch.randint(128, (2, 16))
        else:
            inputs, labels = torch.randn(4, 3, 32, 32).to(dtype), torch.randint(10, (4,))
        model(inputs, labels=labels).loss.backward()

    return Program(folder, compile_model, lambda: make(transformers).to(dtype), step)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [llama, resnet, vit])
def test_healthy_runs_of_inductor_agree(tmp_path, make, dtype):
    program = real_program(tmp_path, make, dtype, whole("inductor"))
    golden = program.eager()
    for name, settings in {"whole": {}, "inside": {"inside_compiled": True}}.items():
        result = compare_dumps(program.dump(name, **settings), golden)
        assert result.verdict == "agrees" and not result.coverage.target_only, str(result)
    checked = check_dump(program.dump("checked", task="acc_check", white_list=["Module"]))
    assert checked.verdict == "agrees", str(checked)


@pytest.mark.slow
def test_a_wrong_pass_of_inductor_is_followed_to_its_module_and_its_op(tmp_path):
    compile_model = whole("inductor", options=miscompiles.wrong_inductor_pass(PLACE, 1.01))
    _, inside, ops = real_program(tmp_path, llama, torch.float32, compile_model).verdicts()
    assert inside.suspects[0].module == ops.suspects[0].module == f"model.{PLACE}.act_fn"
    assert ops.suspects[0].op == "Functional.silu"
