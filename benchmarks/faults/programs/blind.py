"""Twenty mistakes, written and labelled by a model that saw neither the analysis nor its verdicts on them.

Each step yields its result, so that the variants can be told apart without the probe.
"""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

from . import program


def mlp(outputs=8):
    return nn.Sequential(OrderedDict(up=nn.Linear(16, 32), act=nn.GELU(), head=nn.Linear(32, outputs)))


def batches(count, size=16):
    inputs = torch.randn(count, size, 16)
    return [(x.clone(), x[:, :8].argmax(-1)) for x in inputs]


def mixed(variant, dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype, enabled=variant != "golden")


def dtype_of(variant):
    return torch.float32 if variant == "golden" else torch.bfloat16


def weights(model):
    return list(model.parameters())


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.mix = nn.Linear(16, 16)
        self.head = nn.Linear(16, 32, bias=False)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(hidden + torch.tanh(self.mix(hidden)))


# Data, labels and masks


@program({"name": r"cross_entropy.*forward", "step": "^0$"}, {"code": r"labels\[:, 1:\]", "step": "^0$"})
def labels_shifted_twice(variant):
    """The collator shifts the labels, and so does the loss: the model learns the token after next."""
    model = Language()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    shift = 1 if variant == "faulty" else 0
    data = [(row[:, :12].clone(), row[:, shift : 12 + shift].clone()) for row in torch.randint(32, (3, 4, 13))]
    yield
    for tokens, labels in data:
        with mixed(variant):
            logits = model(tokens)[:, :-1].flatten(0, 1)
            loss = F.cross_entropy(logits, labels[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield weights(model)


@program({"name": r"scaled_dot_product_attention\.0\.forward"}, {"code": r"keep = "})
def padding_mask_has_the_other_polarity(variant):
    """True means padding to MultiheadAttention but attention to SDPA, and the port keeps the old mask."""
    project, out = nn.Linear(16, 48), nn.Linear(16, 16)
    x, positions, lengths = torch.randn(3, 10, 16), torch.arange(10), torch.tensor([[9], [6], [4]])
    yield
    with torch.no_grad():
        q, k, v = project(x).chunk(3, -1)
        if variant == "golden":
            keep = positions < lengths
        elif variant == "twin":
            keep = ~(positions >= lengths)
        else:
            keep = positions >= lengths
        result = out(F.scaled_dot_product_attention(q, k, v, attn_mask=keep[:, None]))
    yield result


@program({"code": r"pixels = images", "phase": "forward"})
def images_arrive_as_bgr(variant):
    """The serving stack decodes images as BGR for a model that was trained on RGB."""
    dtype = dtype_of(variant)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)).to(dtype)
    images = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8)
    if variant == "faulty":
        images = images.flip(1)
    yield
    with torch.no_grad():
        pixels = images.to(dtype) / 127.5 - 1
        result = model(pixels)
    yield result


# Arguments


@program({"name": r"softmax\.0\.forward"})
def router_normalises_over_tokens(variant):
    """A router's softmax keeps dim=1 after its input gains a batch axis."""
    dtype = dtype_of(variant)
    router, experts = nn.Linear(16, 4).to(dtype), nn.Linear(16, 64).to(dtype)
    x = torch.randn(2, 4, 16).to(dtype)
    dim = {"golden": -1, "twin": 2, "faulty": 1}[variant]
    yield
    with torch.no_grad():
        gates = F.softmax(router(x), dim=dim)
        result = x + (experts(x).view(2, 4, 4, 16) * gates.unsqueeze(-1)).sum(2)
    yield result


@program({"name": r"(?i)batch_?norm.*forward"})
def batch_norm_momentum_from_keras(variant):
    """Keras's momentum of 0.9 is torch's 0.1. Training is unchanged, and evaluation uses other statistics."""
    norm = nn.BatchNorm1d(32, momentum={"golden": 0.1, "twin": 1 - 0.9, "faulty": 0.9}[variant])
    model = nn.Sequential(nn.Linear(16, 32), norm, nn.ReLU(inplace=variant != "golden"), nn.Linear(32, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    *train, (held_out, _) = batches(4)
    yield
    for x, y in train:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield weights(model)
    with torch.no_grad():
        result = model.eval()(held_out)
    yield result


# Training loops


@program(
    {"module": r"^head", "phase": "grad|backward", "step": "^1$"},
    {"name": r"head.*grad", "step": "^1$"},
    {"name": r"^Optimizer\.SGD\.step", "step": "^1$"},
    {"name": "zero_grad"},
)
def new_head_is_never_zeroed(variant):
    """The loop clears the backbone's gradients only, so those of the head pile up."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    cleared = {"golden": optimizer, "twin": model, "faulty": model.up}[variant]
    data = batches(4)
    yield
    for x, y in data:
        cleared.zero_grad(set_to_none=variant == "golden")
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        yield weights(model)


@program({"code": r"share = loss /", "step": "^0$"})
def accumulation_divides_by_a_stale_count(variant):
    """Four micro-batches are accumulated, but the loss is still divided by the two of an older config."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    count = 2 if variant == "faulty" else 4
    data = [batches(4, size=8) for _ in range(2)]
    yield
    for group in data:
        for x, y in group:
            with mixed(variant):
                loss = F.cross_entropy(model(x), y)
            share = loss / count
            share.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield weights(model)


@program({"code": r"clip_grad_norm_|unscale_", "step": "^0$"}, {"name": r"clip_grad|unscale", "step": "^0$"})
def clipping_sees_scaled_gradients(variant):
    """Gradients are clipped before the loss scale is taken out, which leaves almost nothing of them."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    data = batches(3)
    yield
    for x, y in data:
        with mixed(variant, torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        if variant != "faulty":
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield weights(model)


@program({"name": r"^Optimizer\.AdamW\.step", "step": "^1$"})
def epoch_schedule_steps_every_batch(variant):
    """A schedule meant to halve the rate each epoch is stepped after each batch. The twin counts in batches."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3 if variant == "twin" else 1, gamma=0.5)
    data = batches(5)
    yield
    for index, (x, y) in enumerate(data):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if variant != "golden" or index % 3 == 2:
            schedule.step()
        yield weights(model)


@program({"name": r"^Optimizer\.Adam\.step", "step": "^4$"})
def resume_forgets_the_moments(variant):
    """A resumed run restores the weights but not Adam's state. The twin restores both, into a foreach optimizer."""
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = batches(7)

    def train(x, y):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in data[:4]:
        train(*batch)
    if variant != "golden":
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if variant == "twin":
            optimizer.load_state_dict(saved)
        optimizer.param_groups[0]["foreach"] = True
    yield 4
    for batch in data[4:]:
        train(*batch)
        yield weights(model)


@program(
    {"module": r"^(embed|head)", "phase": "grad|backward", "step": "^0$"},
    {"name": r"(embed|head)\..*grad", "step": "^0$"},
    {"name": r"^Optimizer\.SGD\.step", "step": "^0$"},
    {"module": r"^(embed|head)$", "phase": "forward", "step": "^1$", "reason": r"weight|param"},
)
def loading_unties_the_embedding(variant):
    """Loading with assign=True gives the head its own copy of the embedding. The twin ties them again."""
    model = Language()
    nn.init.normal_(model.embed.weight, std=0.3)
    model.head.weight = model.embed.weight
    if variant != "golden":
        model.load_state_dict({key: value.clone() for key, value in model.state_dict().items()}, assign=True)
    if variant == "twin":
        model.head.weight = model.embed.weight
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    data = [(row[:-1], row[1:]) for row in torch.randint(32, (3, 33))]
    yield
    for tokens, labels in data:
        with mixed(variant):
            loss = F.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield [model.embed.weight, model.head.weight]


@program({"module": r"^adapter", "step": "^0$"}, {"name": r"adapter", "step": "^0$"})
def adapter_runs_under_no_grad(variant):
    """The no_grad block around a frozen backbone also covers the adapter, which never learns."""

    class Tuned(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Linear(16, 16).requires_grad_(False)
            self.adapter = nn.Linear(16, 16)
            self.head = nn.Linear(16, 8)

        def forward(self, x):
            with torch.no_grad():
                features = self.backbone(x)
            with torch.set_grad_enabled(variant != "faulty"):
                change = self.adapter(features)
            return self.head(features + change)

    model = Tuned()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    data = batches(3)
    yield
    for x, y in data:
        with mixed(variant):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield weights(model)


@program({"name": r"^Optimizer\.SGD\.step", "step": "^0$"})
def optimizer_holds_the_model_before_its_copy(variant):
    """The model is copied after the optimizer is built, so the copy that runs is never stepped."""
    original = mlp()
    model = original if variant == "golden" else copy.deepcopy(original)
    optimizer = torch.optim.SGD((original if variant == "faulty" else model).parameters(), lr=0.2, momentum=0.9)
    data = batches(3)
    yield
    for x, y in data:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        model.zero_grad()
        yield weights(model)


# Precision that is lost although each op rounds correctly


@program({"code": r"total\.add_"})
def running_loss_is_kept_in_bfloat16(variant):
    """Late in an evaluation, a bfloat16 total is too coarse to take in a batch's loss. The twin's is float32."""
    dtype = dtype_of(variant)
    model = mlp().to(dtype)
    data = [(x.to(dtype), y) for x, y in batches(12)]
    total = torch.tensor(2048.0, dtype=dtype if variant == "faulty" else torch.float32)
    yield
    with torch.no_grad():
        for x, y in data:
            total.add_(F.cross_entropy(model(x), y))
        window_mean = (total - 2048) / len(data)
    yield window_mean


@program({"code": r"times = |angles = "}, {"code": r"angles\.(sin|cos)"})
def timesteps_are_embedded_in_bfloat16(variant):
    """A diffusion model casts timesteps near 1000 to bfloat16 before the sinusoids, and the twin after them."""
    dtype = dtype_of(variant)
    model = mlp().to(dtype)
    inner = dtype if variant == "faulty" else torch.float32
    timesteps = torch.randint(600, 1000, (16, 1))
    frequencies = (1000 ** -(torch.arange(8) / 8)).to(inner)
    yield
    with torch.no_grad():
        times = timesteps.to(inner)
        angles = times * frequencies
        embedding = torch.cat([angles.sin(), angles.cos()], -1)
        result = model(embedding.to(dtype))
    yield result


@program({"code": r"squares = "})
def small_activations_are_squared_in_float16(variant):
    """An RMS norm skips its upcast, and the squares of small activations underflow to zero."""
    dtype = torch.float32 if variant == "golden" else torch.float16
    inner = dtype if variant == "faulty" else torch.float32
    model = mlp().to(dtype)
    x = (torch.randn(16, 16) * 2e-4).to(dtype)
    yield
    with torch.no_grad():
        wide = x.to(inner)
        squares = wide.pow(2)
        scale = torch.rsqrt(squares.mean(-1, keepdim=True).float() + 1e-12)
        result = model((wide * scale).to(dtype))
    yield result


# Decoding


@program({"code": r"penalised = "}, {"code": r"logits\.scatter"})
def repetition_penalty_ignores_the_sign(variant):
    """Dividing a negative score by the penalty rewards a repeat. The twin is a rewrite that minds the sign."""
    model = Language()
    tokens = torch.randint(32, (4, 5))
    yield
    for _ in range(5):
        with torch.no_grad():
            logits = model(tokens[:, -1]).log_softmax(-1)
            seen = logits.gather(1, tokens)
            if variant == "golden":
                penalised = torch.where(seen < 0, seen * 1.3, seen / 1.3)
            elif variant == "twin":
                penalised = torch.minimum(seen * 1.3, seen / 1.3)
            else:
                penalised = seen / 1.3
            chosen = logits.scatter(1, tokens, penalised).argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, chosen], 1)
        yield tokens


@program({"code": r"tempered = ", "step": "^0$"})
def sampler_multiplies_by_the_temperature(variant):
    """The sampler multiplies by the temperature instead of dividing. The twin multiplies by its inverse."""
    model = Language()
    tokens = torch.randint(32, (6, 1))
    factor = 0.6 if variant == "faulty" else 1 / 0.6
    yield
    for _ in range(5):
        with torch.no_grad():
            logits = model(tokens[:, -1])
            tempered = logits / 0.6 if variant == "golden" else logits * factor
            tokens = torch.cat([tokens, torch.multinomial(tempered.softmax(-1), 1)], 1)
        yield tokens


# Custom autograd Functions


@program({"name": r"Swish.*backward", "step": "^0$"}, {"code": r"slope = |return grad \* slope", "step": "^0$"})
def swish_backward_uses_the_output(variant):
    """To save memory, a custom Swish saves its output, but its backward still treats that as the input."""

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x * torch.sigmoid(x)
            ctx.save_for_backward(y if variant == "faulty" else x)
            return y

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            slope = torch.sigmoid(x) * (1 + x * torch.sigmoid(-x))
            return grad * slope

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    data = [(x * 3, y) for x, y in batches(3)]
    yield
    for x, y in data:
        with mixed(variant):
            loss = F.cross_entropy(model.head(Swish.apply(model.up(x))), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield weights(model)


# The last op


@program({"name": r"sigmoid|softmax", "phase": "forward"})
def export_ends_in_softmax(variant):
    """The exported copy of a multi-label classifier ends in softmax instead of sigmoid."""
    dtype = dtype_of(variant)
    model = mlp(outputs=3).to(dtype)
    x = torch.randn(16, 16).to(dtype)
    yield
    with torch.no_grad():
        logits = model(x)
        scores = logits.softmax(-1) if variant == "faulty" else logits.sigmoid()
    yield scores
