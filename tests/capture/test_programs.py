"""Whole programs: real models, the usual training tools, and random mixes of views and in-place ops."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.capture.models import Mlp, leaf, train
from tests.support.observing import holds


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_llama_trains_with_checkpoints_and_generates(observe, attention):
    hf = pytest.importorskip("transformers", reason="transformers is not installed")

    def make():
        sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        config = hf.LlamaConfig(num_hidden_layers=2, attention_dropout=0.1, attn_implementation=attention, **sizes)
        model = hf.LlamaForCausalLM(config)
        model.gradient_checkpointing_enable()
        return model.train()

    def program(model):
        tokens = torch.randint(50, (2, 6))
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss, model.eval().generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=True)

    dump = observe(program, make, task="statistics")
    assert dump["Module.LlamaForCausalLM.forward.0"].outputs["loss"].max == dump.result[0].item()
    assert dump.has("Module.model.layers.1.LlamaDecoderLayer.backward.0", "Module.LlamaForCausalLM.forward.2")
    assert dump["Functional.silu.2.forward"].recomputed
    assert dump["Functional.silu.0.backward"].module == "model.layers.0.mlp.act_fn"


def test_gradient_scaling_clipping_and_scheduling(observe):
    def program(model):
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        scaler.scale(model(leaf(4)).sum()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        return optimizer.state_dict()

    dump = observe(program, Mlp)
    unscaled = dump["Torch._amp_foreach_non_finite_check_and_unscale_.0.forward"]
    assert unscaled.inputs["0.0"].max == 65536 * unscaled.outputs["mutated.0.0"].max
    assert holds(dump["Optimizer.AdamW.step.0.forward"].inputs["grad.fc1.weight"], dump.model.fc1.weight.grad)


def test_profilers_and_printing_see_nothing_of_the_probe(observe):
    def program(model):
        with FlopCounterMode(display=False) as counter:
            printed = str(train(model))
        return counter.get_flop_counts(), printed

    assert observe(program, Mlp).has("Module.fc1.Linear.backward.0")


@pytest.mark.skipif(not dist.is_available(), reason="this torch was built without torch.distributed")
def test_ddp_and_collectives(observe, monkeypatch):
    def program(model):
        result, total, parts = [train(model) for _ in range(2)], torch.ones(2), [torch.zeros(2)]
        dist.all_reduce(total)
        dist.all_gather(parts, total)
        dist.broadcast(total, 0, async_op=True).wait()
        return result, parts

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dump = observe(program, lambda: nn.parallel.DistributedDataParallel(Mlp(), gradient_as_bucket_view=True))
    finally:
        dist.destroy_process_group()
    assert dump.has("Module.module.fc1.Linear.parameters_grad.1", "Module.DistributedDataParallel.backward.1")
    gathered = dump["Distributed.all_gather.0.forward"]
    assert (gathered.inputs["0.0"].max, gathered.outputs["mutated.0.0"].max) == (0, 1)
    for op in ("Distributed.all_reduce", "Distributed.broadcast"):  # DDP's own come first
        assert dump.where(op=op)[-1].outputs["mutated.0"].max == 1


class Calling(nn.Module):
    def forward(self, function, *tensors):
        return function(*tensors)


MOVES = [
    lambda a, b: a * b,
    lambda a, b: a + b.sin(),
    lambda a, b: a.t(),
    lambda a, b: a.view_as(a),
    lambda a, b: a[:],
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.add_(b * 0.3),
    lambda a, b: a.mul_(1.7),
    lambda a, b: a[1].add_(b[0] * 0.7).expand(3, 3) + 0,
    lambda a, b: a.__setitem__((slice(None), 0), b[1] * 1.1) or a,
    lambda a, b: nn.functional.linear(a[None] + 0, b + 0)[0],
    lambda a, b: (a > 0) * 1.0 + b,
]


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_of_views_and_inplace_ops(observe, seed):
    def one_program(model, choices):
        x = leaf(3, 3)
        pool = [x * 1.1, x.exp() + 0]
        for _ in range(12):
            move, arguments = choices.choice(MOVES), choices.choices(pool, k=2)
            pool.append(model(move, *arguments) if choices.random() < 0.3 else move(*arguments))
        return torch.autograd.grad(sum((tensor * torch.randn(3, 3)).sum() for tensor in pool), x)

    def program(model):
        choices, results = random.Random(seed), []
        for _ in range(25):
            try:
                results.append(one_program(model, choices))
            except RuntimeError as error:  # it changed a tensor that backward needs
                results.append(str(error)[:60])
        return results

    assert sum(not isinstance(result, str) for result in observe(program, Calling, task="statistics").result) >= 5


def test_a_view_whose_base_has_changed_has_true_gradients(observe):
    def program(model):
        base = leaf(4) + 0
        first, second = base[:2], base[1:]
        base.mul_(2)
        ((first * 3).sum() + model(lambda x: x * 5, second).sum()).backward()

    dump = observe(program, Calling)
    assert holds(dump["Tensor.mul.0.backward"].outputs["0"], torch.full((2,), 3.0))
    assert holds(dump["Module.Calling.backward.0"].outputs["1"], torch.full((3,), 5.0))


def test_views_whose_history_torch_refuses_to_give(observe):
    def program(model):
        base = leaf(4) + 0
        first, _ = base.chunk(2)
        with torch.no_grad():
            frozen = base[1:]
        base.add_(1)
        return first > 0, frozen.detach(), model(lambda x: x, first).tolist()

    assert observe(program, Calling).has("Tensor.gt.0.forward", "Module.Calling.forward.0")
