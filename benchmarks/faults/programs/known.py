"""The faults that the rules for outcomes, flips, lost precision and training loops were developed against."""

import contextlib
import copy

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from benchmarks.faults.programs import program

BF16 = torch.bfloat16


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU(), nn.Linear(48, width))


def llama(**changes):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    tokens = {"eos_token_id": None, "pad_token_id": 0}
    config = hf.LlamaConfig(**sizes | changes, **tokens, num_attention_heads=2, initializer_range=0.1)
    return hf.LlamaForCausalLM(config).eval()


def with_narrow_parameters(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(BF16)
    return model


def lowered(variant, dtype=BF16):
    return torch.autocast("cpu", dtype, enabled=variant != "golden")


def descend(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


# ---- lost precision ----


@program({"module": "rotary_emb$", "cause": "lost precision"})
def frequencies_in_bfloat16(variant):
    """`model.bfloat16()` rounds the rotary frequencies along with the weights."""
    model = llama() if variant == "golden" else with_narrow_parameters(llama())
    if variant == "faulty":
        model.bfloat16()
    yield
    with torch.no_grad():
        model(torch.arange(48)[None], position_ids=torch.arange(0, 4800, 100)[None])


@program({"module": "rotary_emb$", "cause": "lost precision"})
def frequencies_rounded_in_a_float32_model(variant):
    """The twin's round trip through bfloat16 is of a weight, which does no such harm."""
    model = llama()
    if variant != "golden":
        (model.model.rotary_emb if variant == "faulty" else model.lm_head).bfloat16().float()
    yield
    with torch.no_grad():
        model(torch.arange(512)[None] % 256)


@program({"cause": "lost precision", "reason": "bfloat16.*topk"})
def routing_bias_in_bfloat16(variant):
    """The bias is large beside its spread. The twin narrows only the experts."""
    scores, bias, experts = torch.randn(96, 32).mul(0.1).sigmoid(), 5 + torch.rand(32) * 0.1, torch.randn(32, 16)
    if variant != "golden":
        experts = experts.to(BF16)
    if variant == "faulty":
        bias = bias.to(BF16)
    yield
    experts[(scores + bias).topk(4).indices].sum(1)


@program({"cause": "lost precision", "reason": "layer_norm"})
def normalising_around_a_large_mean(variant):
    model, x = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), torch.randn(16, 32) + 200
    if variant != "golden":
        model[1].to(BF16)
        model[0].register_forward_hook(lambda _, args, output: output.to(BF16))
    yield
    model(x.to(BF16) if variant == "faulty" else x)


@program({"op": "^Optimizer", "cause": "lost precision"})
def small_updates_of_narrow_weights(variant):
    model, x = mlp(), torch.randn(8, 32)
    optimizer = torch.optim.AdamW(model.to(BF16 if variant == "faulty" else torch.float32).parameters(), 1e-5)
    for _ in range(2):
        yield
        with lowered(variant):
            loss = model(x).float().square().mean()
        descend(loss, optimizer)


@program({"code": r"\.mul_\(", "cause": "lost precision"})
def moving_average_in_bfloat16(variant):
    """The twin's average is in float32, of weights that are rounded."""
    weights = [torch.randn(24, 24), torch.randn(24)]
    averages = [
        (weight + torch.randn_like(weight)).to(BF16 if variant == "faulty" else torch.float32) for weight in weights
    ]
    yield
    for average, weight in zip(averages, weights, strict=True):
        average.mul_(0.9995).add_(weight if variant == "golden" else weight.to(BF16), alpha=0.0005)


@program({"phase": "backward", "cause": "lost precision", "reason": "underflow"})
def gradients_underflow_in_float16(variant):
    """The twin's bfloat16 has the range."""
    model, x = mlp(), torch.randn(8, 32)
    yield
    with lowered(variant, torch.float16 if variant == "faulty" else BF16):
        loss = model(x).float().square().mean() * 1e-6
    loss.backward()


@program({"cause": "amplification"})
def chaos_in_bfloat16(variant):
    """Each layer amplifies an error. The twin's float64 and the golden's float32 still end alike."""
    model = nn.Sequential(*(part for _ in range(20) for part in (nn.Linear(48, 48, bias=False), nn.Tanh())))
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.45)
    dtype, x = {"golden": torch.float32, "faulty": BF16, "twin": torch.float64}[variant], torch.randn(8, 48)
    model.to(dtype)
    yield
    with torch.no_grad():
        model(x.to(dtype))


# ---- flips ----


def classify(variant, spoil):
    """Trains under autocast, and logs an accuracy whose argmax meets near ties."""
    model, batches = mlp(), [(torch.randn(512, 32), torch.randint(32, (512,))) for _ in range(2)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if variant == "faulty":
        batches[1] = spoil(*batches[1])
    for x, labels in batches:
        yield
        with lowered(variant):
            logits = model(x)
            loss = F.cross_entropy(logits, labels)
        (logits.argmax(-1) == labels).sum().item()
        descend(loss, optimizer)


@program({"cause": "input data", "step": "1"})
def other_data_after_a_flip(variant):
    return classify(variant, lambda x, labels: (x * 3, labels))


@program({"cause": "input data", "step": "1", "op": "cross_entropy"})
def shifted_labels_after_a_flip(variant):
    return classify(variant, lambda x, labels: (x, labels.roll(1)))


@program({"cause": "argument", "op": "div"})
def other_temperature_after_a_flip(variant):
    model, x = mlp(), torch.randn(512, 32)
    yield
    with lowered(variant), torch.no_grad():
        logits = model(x)
        logits.argmax(-1).tolist()
        (logits / (0.7 if variant == "faulty" else 1.0)).softmax(-1)


def generate(variant, vocabulary, **options):
    model = llama(vocab_size=vocabulary)
    if variant == "twin":
        with_narrow_parameters(model)
    yield
    model.generate(torch.arange(1, 25).view(-1, options.pop("length")), max_new_tokens=8, **options)


@program()
def greedy_decoding(variant):
    return generate(variant, 32000, length=24, do_sample=False)


@program()
def sampling(variant):
    return generate(variant, 1000, length=6, do_sample=True, top_k=40, top_p=0.9)


@program()
def tokens_that_pass_through_python(variant):
    embedding, model, tokens = nn.Embedding(4000, 32), nn.Sequential(mlp(), nn.Linear(32, 4000)), list(range(64))
    for _ in range(4):
        yield
        with lowered(variant), torch.no_grad():
            tokens = model(embedding(torch.tensor(tokens))).argmax(-1).tolist()


# ---- arguments and other routes ----


@program({"op": "attention", "cause": "argument"})
def attention_scale_under_large_scores(variant):
    """The twin leaves the scale to its default."""
    query, key, value = torch.randn(3, 2, 2, 12, 64).to(BF16)
    query[..., 0], key[..., 0] = 10, 14
    yield
    F.scaled_dot_product_attention(query, key, value, scale={"golden": 0.125, "faulty": 0.135}.get(variant))


class WindowedAttention(nn.Module):
    def __init__(self, window, *, is_fused):
        super().__init__()
        back = torch.arange(96)[:, None] - torch.arange(96)
        self.mask = torch.zeros(96, 96, dtype=BF16).masked_fill((back < 0) | (back >= window), -torch.inf)
        self.is_fused, self.qkv, self.out = is_fused, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        query, key, value = self.qkv(x).chunk(3, -1)
        if self.is_fused:
            return self.out(F.scaled_dot_product_attention(query, key, value, self.mask))
        return self.out((query @ key.mT * 0.25 + self.mask).softmax(-1) @ value)


@program({"module": "^1$"})
def window_one_too_wide(variant):
    attention = WindowedAttention(49 if variant == "faulty" else 48, is_fused=variant != "golden")
    model, x = nn.Sequential(mlp(16), attention, mlp(16)).to(BF16), torch.randn(1, 2, 96, 16).to(BF16)
    yield
    with torch.no_grad():
        model(x * 8)


@program({"module": r"mlp\.experts$", "cause": "weights"})
def square_experts_transposed(variant):
    """The twin runs all experts in one batch, so that nothing inside them has the golden's shape."""
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    config = hf.Qwen3MoeConfig(**sizes, vocab_size=64, num_hidden_layers=1, num_attention_heads=4)
    kernel = "batched_mm" if variant == "twin" else "eager"
    model = hf.AutoModelForCausalLM.from_config(config, experts_implementation=kernel)
    if variant == "faulty":
        weight = model.model.layers[0].mlp.experts.down_proj
        weight.data = weight.data.mT.contiguous()
    yield
    with torch.no_grad():
        model(torch.arange(32).view(2, 16))


@program({"op": "log_softmax"})
def another_last_op(variant):
    model, x = mlp(), torch.randn(8, 32)
    yield
    with torch.no_grad():
        logits = model(x)
        if variant == "twin":
            F.softmax(logits, -1)
        else:
            logits.log_softmax(-1) if variant == "faulty" else logits.softmax(-1)


# ---- training loops ----


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        ctx.in_place = in_place
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        if not ctx.in_place:
            return gradient * 2, None
        gradient.numpy()[...] *= 2  # as a kernel of one's own would, unseen by torch
        return gradient, None


@program({"op": "Doubled", "phase": "backward"})
def backward_overwrites_its_input(variant):
    """The residual branch is handed the same gradient."""
    first, branch, last, x = mlp(), mlp(), mlp(), torch.randn(8, 32)
    yield
    hidden = first(x)
    doubled = branch(hidden) * 2 if variant == "golden" else Doubled.apply(branch(hidden), variant == "faulty")
    last(hidden + doubled).square().mean().backward()


@program({"step": "1", "reason": "zero_grad"})
def gradient_not_cleared(variant):
    """Clipping leaves so little of the old gradient that it hides in the noise of bfloat16."""
    model, x = mlp(), torch.randn(8, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(2):
        yield
        with lowered(variant):
            loss = model(x).float().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        if variant != "faulty":
            optimizer.zero_grad()


@program({"op": "^Optimizer", "reason": "state is empty in the target"})
def resumed_without_the_optimizer(variant):
    model, x = mlp(), torch.randn(8, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    descend(model(x).square().mean(), optimizer)
    if variant != "golden":
        state, optimizer = copy.deepcopy(optimizer.state_dict()), torch.optim.AdamW(model.parameters())
    if variant == "twin":
        optimizer.load_state_dict(state)
    yield 1
    descend(model(x).square().mean(), optimizer)


@program({"op": "linear", "reason": "old copy of its weight.*autocast"})
def autocast_around_the_whole_loop(variant):
    """Autocast's copies of the weights outlive the optimizer's steps, which are too small to stand out of the noise."""
    model, x = mlp(), torch.randn(64, 32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with lowered(variant) if variant == "faulty" else contextlib.nullcontext():
        for _ in range(3):
            yield
            with lowered(variant):
                loss = model(x).float().square().mean()
            descend(loss, optimizer)


def backward_without_an_optimizer(variant, *, clears=True, afterwards=lambda model: None):
    model = mlp()
    for _ in range(2):
        if clears or variant != "faulty":
            model.zero_grad(set_to_none=variant == "golden")
        yield
        with lowered(variant):
            loss = model(torch.randn(64, 32)).float().square().mean()
        loss.backward()
        if variant == "faulty":
            afterwards(model)


@program({"step": "^1$", "reason": "check zero_grad.*as the step ends"})
def unread_gradient_not_cleared(variant):
    yield from backward_without_an_optimizer(variant, clears=False)


@program({"module": "^2$", "reason": "as the step ends, 2.weight.grad"})
def unread_gradient_halved(variant):
    yield from backward_without_an_optimizer(variant, afterwards=lambda model: model[2].weight.grad.mul_(0.5))


@program({"module": "^0$", "reason": "0.weight gets another update"})
def layer_left_out_of_an_update_by_hand(variant):
    model, x = mlp(), torch.randn(64, 32)
    yield
    with lowered(variant):
        loss = model(x).float().square().mean()
    loss.backward()
    for parameter in list(model.parameters())[2 if variant == "faulty" else 0 :]:
        parameter.data.add_(parameter.grad, alpha=-10)


@program({"op": "clamp_", "reason": "0.weight gets another update"})
def weight_clamped_after_the_last_update(variant):
    """The twin's bounds are wider than the weights."""
    model, x = mlp(), torch.randn(64, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    yield
    descend(model(x).square().mean(), optimizer)
    if variant != "golden":
        model[0].weight.data.clamp_(-0.05 if variant == "faulty" else -5)


@program({"reason": "the golden runs Tensor.sign"})
def attack_without_the_sign(variant):
    model, x = mlp(), torch.randn(64, 32, requires_grad=True)
    yield
    with lowered(variant):
        loss = model(x).float().square().mean()
    (gradient,) = torch.autograd.grad(loss, x)
    x + 0.1 * (gradient if variant == "faulty" else gradient.sign())


@program({"op": "sum", "reason": "the golden ends with Tensor.mean"})
def sum_in_place_of_a_mean(variant):
    """The twin spells the mean out."""
    model, x = mlp(), torch.randn(64, 32)
    yield
    with torch.no_grad():
        y = model(x)
    y.mean() if variant == "golden" else y.sum() / (1 if variant == "faulty" else y.numel())


@program()
def weights_that_one_run_detaches(variant):
    """The optimizer's first sight of each weight is then through a call that has no partner."""
    model, x = mlp(), torch.randn(64, 32)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        yield
        for parameter in model.parameters() if variant == "twin" else ():
            parameter.detach().to("cpu").contiguous()
        with lowered(variant):
            loss = model(x).float().square().mean()
        descend(loss, optimizer)


@program({"op": "var", "cause": "argument"})
def variance_with_another_correction(variant):
    """The twin counts the axis from the other end."""
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    yield
    with lowered(variant):
        model(x).var(-1 if variant == "twin" else 1, correction=int(variant == "faulty"))


@program({"reason": "takes a step in the golden, and none in the target"})
def optimizer_never_steps(variant):
    """The twin updates its weights by hand."""
    model, x = nn.Sequential(mlp(), mlp()), torch.randn(8, 32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    yield
    model(x).square().mean().backward()
    if variant == "golden":
        optimizer.step()
    for parameter in model.parameters() if variant == "twin" else ():
        parameter.data.sub_(parameter.grad, alpha=0.1)


@program({"op": "^Optimizer", "reason": "only the golden's optimizer updates 4"})
def layer_left_out_of_the_optimizer(variant):
    model, x = mlp(), torch.randn(8, 32)
    optimizer = torch.optim.SGD((model[:4] if variant == "faulty" else model).parameters(), 0.1)
    yield
    with lowered(variant):
        loss = model(x).float().square().mean()
    descend(loss, optimizer)


@program({"module": "^0$", "reason": "gradient only in the golden"})
def layer_without_a_gradient(variant):
    model, x = nn.Sequential(*mlp(), *mlp()), torch.randn(8, 32)
    if variant != "golden":
        model[0].register_forward_hook(
            lambda _, args, output: output.detach() if variant == "faulty" else output.clone()
        )
    yield
    model(x).square().mean().backward()


@program({"reason": "one parameter in the golden, and two in the target"})
def tie_between_weights_lost(variant):
    model = nn.Sequential(nn.Embedding(40, 32), mlp(), nn.Linear(32, 40, bias=False))
    model[2].weight = copy.deepcopy(model[0].weight) if variant == "faulty" else model[0].weight
    optimizer, tokens = torch.optim.SGD(model.parameters(), 0.1), torch.arange(16)
    yield
    with lowered(variant):
        loss = F.cross_entropy(model(tokens), tokens.roll(1))
    descend(loss, optimizer)
