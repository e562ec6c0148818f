"""Two programs for one model, with no mapping. Each bug is placed in its block, and its healthy twin agrees."""

import functools
import itertools
import re

import pytest
import torch
import yaml
from torch import nn

from benchmarks.faults.kernels import Kernel, Swapped, aten, scaled
from probe import cli, compare_dumps
from tests.analysis.compare.ports import programs
from tests.analysis.compare.ports.programs import Decoder, Encoder, FoldedResNet, SmallGPT, llama, record, tokens

FAMILIES = {
    "llama": (llama, Decoder, tokens),
    "gpt2": (programs.gpt2, SmallGPT, tokens),
    "bert": (programs.bert, Encoder, tokens),
    "resnet": (programs.resnet, FoldedResNet, programs.images),
    "tied": (functools.partial(llama, tie_word_embeddings=True), Decoder, tokens),
}
ADAM = functools.partial(torch.optim.AdamW, lr=1e-3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Runs:
    """Records the models of one family. The golden is recorded once for each way of running it."""

    def __init__(self, folder):
        self.folder, self.numbers, self.goldens = folder, itertools.count(), {}

    def new(self, model, inputs=tokens, **how):
        return record(self.folder / str(next(self.numbers)), model, inputs, **how)

    def golden(self, family, **how):
        if (key := (family, *how.items())) not in self.goldens:
            make, _, inputs = FAMILIES[family]
            self.goldens[key] = self.new(make(), inputs, **how)
        return self.goldens[key]

    def port(self, family, bug=None, dtype=torch.float32, edit=None, **how):
        make, port, inputs = FAMILIES[family]
        model = port(make(), bug).to(dtype)
        if edit:
            with torch.no_grad():
                edit(model)
        return self.new(model, inputs, **how)

    def compare(self, family, bug=None, dtype=torch.float32, edit=None, **how):
        return compare_dumps(self.port(family, bug, dtype, edit, **how), self.golden(family, **how))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("ports"))


def first_suspect(result):
    assert result.verdict == "diverged", result
    return result.suspects[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "resnet"])
def test_a_healthy_port_agrees(runs, family, dtype):
    result = runs.compare(family, dtype=dtype)
    assert result.verdict == "agrees", result
    assert 0 < result.details["outcomes"]["output"]["error"] < (1e-5 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize(
    ("family", "bug", "module", "code"),
    [
        ("llama", "rope", "blocks.1", "view_as_complex"),
        ("llama", "groups", "blocks.1", r"repeat\("),
        ("llama", "gate", "blocks.1", "silu"),
        slow("llama", "scale", "blocks.1", "scores /"),
        slow("llama", "eps", "blocks.1.before", ""),
        slow("llama", "weight", "blocks.1.qkv", ""),
        slow("llama", "mask", "blocks.1", ""),
        slow("llama", "order", "blocks.1", ""),
        slow("llama", "norm", "blocks.1.before", "widen"),
        slow("llama", "angles", "blocks.0", "turn"),
        ("gpt2", "transposed", "blocks.1.o", ""),
        slow("gpt2", "gelu", "blocks.1.ffn.1", ""),
        slow("gpt2", "heads", "blocks.1.o", "reshape"),
        slow("gpt2", "bias", "blocks.1.ffn.2", ""),
        slow("gpt2", "mask", "blocks.1", "is_causal"),
        slow("gpt2", "residual", "blocks.1", "normed if"),
        ("bert", "heads", "blocks.1.self_attn", ""),
        slow("bert", "relu", "blocks.1", ""),
        slow("bert", "norm_first", "blocks.1.norm1", ""),
        ("resnet", "eps", "blocks.1.b", ""),
        ("resnet", "relu", "blocks.1", "skip"),
        slow("resnet", "padding", "blocks.1.b", ""),
    ],
)
def test_a_bug_is_placed_by_module_and_line(runs, family, bug, module, code):
    first = first_suspect(runs.compare(family, bug))
    assert first.module == module and re.search(code, first.code), first
    assert first.evidence["golden_lines"]


@pytest.mark.parametrize(
    ("family", "bug"),
    [
        ("llama", "rope"),
        ("bert", "relu"),
        *(slow("llama", bug) for bug in ("groups", "gate", "scale", "mask", "order", "weight")),
        *(slow("gpt2", bug) for bug in ("transposed", "heads", "mask")),
        slow("resnet", "padding"),
    ],
)
def test_a_bug_above_the_noise_of_bfloat16_is_placed_in_its_block(runs, family, bug):
    assert f"{first_suspect(runs.compare(family, bug, torch.bfloat16)).module}.".startswith("blocks.1.")


def test_the_reason_has_the_lines_of_both_runs_and_the_notes_what_is_unmatched(runs):
    first = first_suspect(result := runs.compare("llama", "weight"))
    assert first.cause == "weights" and "blocks.1.qkv.weight, [64, 32], is none of the golden's" in first.reason
    assert "programs.py:" in first.reason and "model.layers.1.self_attn" in first.reason
    assert "only the golden has model.layers.1.self_attn.q_proj.weight and 2 more" in " ".join(result.notes)


def test_a_weight_of_another_layer_is_named(runs):
    def copy(model):
        model.blocks[1].narrow.weight.copy_(model.blocks[0].narrow.weight)

    first = first_suspect(runs.compare("llama", edit=copy))
    assert first.module == "blocks.1.narrow" and "not its model.layers.1.mlp.down_proj.weight" in first.reason


def test_a_factor_is_found_although_the_next_norm_takes_it_out(runs):
    result = runs.compare("llama", edit=lambda model: model.table.register_forward_hook(lambda _, x, y: y * 32**0.5))
    assert first_suspect(result).module == "table"


def test_other_data_is_named_as_such(runs):
    result = compare_dumps(runs.new(Decoder(llama()), lambda _: tokens(5)), runs.golden("llama"))
    assert first_suspect(result).cause == "input data"


def test_results_that_cannot_be_compared_never_agree(runs):
    half_the_batch = runs.new(Decoder(llama()), lambda _: tokens()[:1])
    assert compare_dumps(half_the_batch, runs.golden("llama")).verdict == "inconclusive"
    assert compare_dumps(runs.port("llama"), runs.golden("llama", backward=True)).verdict == "inconclusive"
    doubled = runs.port("llama", run=lambda model, x: model(x) * 2)
    assert first_suspect(compare_dumps(doubled, runs.golden("llama"))).op == "Tensor.mul"


def test_a_port_that_computes_everything_and_returns_another_tensor(runs):
    model = Encoder(programs.bert(), batch_first=True).train()  # which keeps torch from fusing the layers
    assert compare_dumps(runs.new(model), runs.golden("bert")).verdict == "agrees"
    model.blocks[2].norm2.register_forward_hook(lambda _, inputs, output: inputs[0])
    assert first_suspect(compare_dumps(runs.new(model), runs.golden("bert"))).module.startswith("blocks.2")


def test_an_output_may_have_other_axes_but_not_the_same_axes_in_another_order(runs):
    result = compare_dumps(runs.new(Encoder(programs.bert(), turns_back=False)), runs.golden("bert"))
    assert result.verdict == "agrees" and "only their norm, sum, max and min" in " ".join(result.notes)
    assert "elements in another order" in first_suspect(runs.compare("bert", "reshape")).reason


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"level": "L0"}, {"level": "L1"}, {"task": "tensor"}], ids=str)
def test_other_levels_and_tasks(runs, settings):
    assert runs.compare("llama", **settings).verdict == "agrees"
    assert first_suspect(runs.compare("llama", "rope", **settings)).module == "blocks.1"


# ---- training ----


@pytest.mark.slow
def test_a_backward_pass_is_compared_through_fused_and_tied_weights(runs):
    healthy = runs.compare("tied", backward=True)
    assert healthy.verdict == "agrees" and 0 < healthy.details["outcomes"]["gradients"]["error"] < 1e-5
    first = first_suspect(runs.compare("tied", "backward", backward=True))
    assert first.module == "blocks.1" and "gradient * x.sigmoid()" in first.code
    assert "one parameter in the golden, and two" in first_suspect(runs.compare("tied", "untied", backward=True)).reason


@pytest.mark.parametrize(
    ("family", "dtype", "steps"),
    [
        ("gpt2", torch.float32, 1),
        *(slow(family, dtype, 8) for family in ("tied", "gpt2", "bert") for dtype in (torch.float32, torch.bfloat16)),
    ],
    ids=str,
)
def test_healthy_training_agrees(runs, family, dtype, steps):
    result = runs.compare(family, dtype=dtype, optimizer=ADAM, steps=steps)
    assert result.verdict == "agrees" and {"loss", "gradients", "update"} <= result.details["outcomes"].keys(), result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"optimizer": functools.partial(ADAM, lr=2e-3)}, "lr is 0.002"),
        ({"optimizer": functools.partial(torch.optim.SGD, lr=1e-3)}, "the golden's optimizer is AdamW"),
        ({"optimizer": None, "backward": True}, "and none in the target"),
        ({"edit": lambda model: model.blocks[1].qkv.requires_grad_(False)}, "is trained only in the golden"),
        ({"edit": lambda model: setattr(model, "zero_grad", lambda: None)}, "check zero_grad"),
        ({"edit": lambda model: model.blocks[1].widen.weight.register_hook(lambda g: g * 0.9)}, "blocks.1.widen"),
    ],
)
def test_mistakes_in_training_a_port(runs, changes, words):
    how = {"optimizer": ADAM, "steps": 2}
    assert words in first_suspect(compare_dumps(runs.port("tied", **how | changes), runs.golden("tied", **how))).reason


@pytest.mark.slow
def test_gradients_of_folded_weights_have_no_counterpart(runs):
    result = runs.compare("resnet", backward=True)
    assert result.verdict == "inconclusive" and "have no counterpart" in result.summary


# ---- generating ----


def generate(model, x, **how):
    return model.generate(x, max_new_tokens=12, do_sample=False, **how)


@pytest.mark.slow
def test_a_loop_without_a_cache_against_generate(runs):
    def loop(model, x, pick=torch.argmax):
        for _ in range(12):
            x = torch.cat([x, pick(model(x)[:, -1], -1, keepdim=True)], 1)

    golden = runs.golden("llama", run=generate)
    for dtype in (torch.float32, torch.bfloat16):  # the latter may pick another token on a near tie
        assert compare_dumps(runs.port("llama", dtype=dtype, run=loop), golden).verdict == "agrees"
    assert first_suspect(compare_dumps(runs.port("llama", "rope", run=loop), golden)).module == "blocks.1"
    worst = runs.port("llama", run=functools.partial(loop, pick=torch.argmin))
    assert first_suspect(compare_dumps(worst, golden)).op == "Torch.argmin"


# ---- the mapping ----


def test_the_pairing_is_written_as_a_mapping_that_is_accepted(runs, tmp_path):
    twin, faulty, golden = runs.port("llama"), runs.port("llama", "gate"), runs.golden("llama")
    assert cli.main(["compare", str(faulty), str(golden), "-o", str(tmp_path)]) == 1
    mapping = yaml.safe_load((file := tmp_path / "mapping.yaml").read_text())
    for n in range(3):  # also past the bug
        assert mapping[f"blocks.{n}.DecoderBlock"] == f"model.layers.{n}.LlamaDecoderLayer"
        assert mapping[f"blocks.{n}.merge.Linear"] == f"model.layers.{n}.self_attn.o_proj.Linear"
    assert not any("qkv" in name for name in mapping)
    assert compare_dumps(twin, golden, module_mapping=file).verdict == "agrees"
    assert first_suspect(compare_dumps(faulty, golden, module_mapping=file)).module == "blocks.1"


@pytest.mark.slow
def test_a_wrong_mapping_pairs_no_unlike_tensors(runs):
    twin, golden = runs.port("llama"), runs.golden("llama")
    mapping = compare_dumps(twin, golden).details["mapping"]
    swapped = {name: re.sub(r"\.([01])\.", lambda n: f".{1 - int(n[1])}.", other) for name, other in mapping.items()}
    result = compare_dumps(twin, golden, module_mapping=swapped)
    assert result.verdict == "agrees" and "the mapping was not followed" in " ".join(result.notes), result


# ---- rewrites of one program ----


def edited(edit):
    model = llama()
    with torch.no_grad():
        for number, layer in enumerate(model.model.layers):
            edit(layer, number)
    return model


def test_reordered_units_are_a_rewrite_unless_one_matrix_is_forgotten(runs):
    def reorder(layer, number, forgets=None):
        order, mlp = torch.arange(48).flip(0), layer.mlp
        for part in (mlp.gate_proj, mlp.up_proj):
            part.weight.copy_(part.weight[order])
        if number != forgets:
            mlp.down_proj.weight.copy_(mlp.down_proj.weight[:, order])

    result = compare_dumps(runs.new(edited(reorder)), runs.golden("llama"))
    assert result.verdict == "agrees" and "an equivalent rewrite in model.layers.0.mlp: other weights" in str(result)
    faulty = runs.new(edited(functools.partial(reorder, forgets=1)))
    assert first_suspect(compare_dumps(faulty, runs.golden("llama"))).module == "model.layers.1.mlp.down_proj"


def test_a_weight_whose_effect_drowns_in_the_noise_has_not_healed(runs):
    def shift(layer, number):
        layer.mlp.down_proj.weight[0] *= 1.2 if number == 1 else 1.0

    first = first_suspect(compare_dumps(runs.new(edited(shift).bfloat16()), runs.golden("llama")))
    assert (first.module, first.cause) == ("model.layers.1.mlp.down_proj", "weights")


def test_a_wrong_op_stays_a_suspect_although_a_norm_hides_it(runs):
    class Model(nn.Module):
        def __init__(self, name):
            super().__init__()
            torch.manual_seed(0)
            self.add_module(name, nn.Sequential(nn.Embedding(96, 16), nn.Tanh(), nn.RMSNorm(16, 1e-12)))

        def forward(self, ids):
            return next(self.children())(ids)

    def with_a_cast(model, x):
        return model(x.int())

    golden, model = runs.new(Model("body")), Model("trunk")
    assert compare_dumps(runs.new(model, run=with_a_cast), golden).verdict == "agrees"
    with Swapped(Kernel((aten.tanh,), scaled(1.5), "trunk.1"), model):
        faulty = runs.new(model, run=with_a_cast)
    assert first_suspect(compare_dumps(faulty, golden)).module == "trunk.1"


class Rotating(nn.Module):
    """Attention with rotary positions, which turn either neighbouring channels or the two halves against each other."""

    def __init__(self, by_halves, *, reorders):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16, bias=False) for _ in range(3))
        self.by_halves = by_halves
        if reorders:
            for layer in (self.q, self.k):
                layer.weight.data = layer.weight.data.view(8, 2, 16).transpose(0, 1).reshape(16, 16)

    def turn(self, x):
        angles = torch.outer(torch.arange(10.0), 0.6 ** torch.arange(8.0))
        axis = -2 if self.by_halves else -1
        real, imag = x.unflatten(-1, (2, 8) if self.by_halves else (8, 2)).unbind(axis)
        turned = [real * angles.cos() - imag * angles.sin(), imag * angles.cos() + real * angles.sin()]
        return torch.stack(turned, axis).flatten(-2)

    def forward(self, x):
        return x + nn.functional.scaled_dot_product_attention(self.turn(self.q(x)), self.turn(self.k(x)), self.v(x))


def test_the_rows_of_queries_and_keys_must_suit_the_rotation(runs):
    def run(by_halves, reorders):
        torch.manual_seed(0)
        layers = (Rotating(by_halves, reorders=reorders) for _ in range(2))
        return runs.new(nn.Sequential(nn.Embedding(96, 16), *layers))

    golden = run(False, False)
    twin = compare_dumps(run(True, True), golden)
    assert twin.verdict == "agrees" and "an equivalent rewrite in 1:" in str(twin)
    first = first_suspect(compare_dumps(run(True, False), golden))
    assert first.module == "1" and re.search("unflatten|angles", first.code)


def test_a_cache_of_fixed_size_is_a_rewrite(runs):
    def run(**how):
        return runs.new(llama(), run=lambda model, x: model.generate(x[:1], max_new_tokens=3, do_sample=False, **how))

    assert compare_dumps(run(cache_implementation="static", disable_compile=True), run()).verdict == "agrees"


def test_merged_adapters_against_separate_ones(runs):
    peft = pytest.importorskip("peft", reason="peft is not installed")

    def adapted():
        return peft.get_peft_model(
            llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        )

    golden, forgetful = runs.new(adapted().eval()), adapted()
    nn.init.zeros_(forgetful.get_submodule("base_model.model.model.layers.1.self_attn.v_proj.lora_B.default").weight)
    assert compare_dumps(runs.new(adapted().merge_and_unload()), golden).verdict == "agrees"
    first = first_suspect(compare_dumps(runs.new(forgetful.merge_and_unload()), golden))
    assert first.module == "model.layers.1.self_attn.v_proj" and "lora_A" in first.reason


# ---- pretrained ----


@pytest.mark.slow
def test_a_port_of_pretrained_smollm2(runs):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = programs.hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    text = "The harbour town kept its records in a stone house, and every spring the clerk copied them out by hand."
    ids = programs.hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    golden = runs.new(model, lambda _: ids)

    def compare(bug=None, where=0, dtype=torch.float32):
        return compare_dumps(runs.new(Decoder(model, bug, where).to(dtype), lambda _: ids), golden)

    assert compare().verdict == compare(dtype=torch.bfloat16).verdict == "agrees"
    for bug, where in {"rope": 3, "groups": 11, "gate": 17, "scale": 22, "mask": 28, "eps": 0}.items():
        assert first_suspect(compare(bug, where)).module.split(".")[:2] == ["blocks", str(where)], bug
    assert first_suspect(compare("groups", 14, torch.bfloat16)).module == "blocks.14"
