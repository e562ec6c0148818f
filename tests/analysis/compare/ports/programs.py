"""Models of `transformers`, each with a port written from scratch. `bug` is planted in the block numbered `where`."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from probe import PrecisionDebugger


def linear(*parts, transposed=False):
    """One layer with the weights of several."""
    weight = torch.cat([part.weight.T if transposed else part.weight for part in parts]).detach()
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=parts[0].bias is not None, device="meta")
    layer.weight = nn.Parameter(weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.cat([part.bias for part in parts]).detach())
    return layer


def loaded(module, source):
    module.load_state_dict(source.state_dict())
    return module


def as_if_trained(model):
    """Gives the norms and biases values of their own."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point() and "freq" not in name:
            tensor += 0.2 * torch.rand_like(tensor) - 0.1
    return model.eval()


def tokens(step=0, shape=(2, 10)):
    return torch.randint(1, 96, shape, generator=torch.Generator().manual_seed(step))


def record(folder, model, inputs=tokens, *, optimizer=None, backward=False, steps=1, run=None, **settings):
    """`run(model, x)` takes the place of a plain call."""
    debugger = PrecisionDebugger(dump_path=folder, **settings)
    is_training = backward or optimizer is not None
    optimizer = optimizer and optimizer(model.parameters())
    for step in range(steps):
        x = inputs(step)
        x = x.to(next(model.parameters()).dtype) if x.is_floating_point() else x
        with debugger.record(model), torch.set_grad_enabled(is_training):
            y = run(model, x) if run else model(x)
            if is_training:
                y = (y if isinstance(y, torch.Tensor) else y[0]).float().flatten(0, -2)
                F.cross_entropy(y, torch.arange(len(y)) % y.shape[1]).backward()
            if optimizer:
                optimizer.step()
        model.zero_grad()
    return folder


# ---- Llama: fused projections, heads after positions, attention spelt out ----


def llama(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"vocab_size": 96, "num_hidden_layers": 3, "initializer_range": 0.15, "eos_token_id": None, **sizes}
    return as_if_trained(hf.LlamaForCausalLM(hf.LlamaConfig(**config | changes)))


class SlightlyWrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return F.silu(x)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + ctx.factor * x * (1 - x.sigmoid())), None


class DecoderBlock(nn.Module):
    def __init__(self, layer, config, bug):
        super().__init__()
        attention, mlp, self.bug = layer.self_attn, layer.mlp, bug
        self.head_size = config.hidden_size // config.num_attention_heads
        self.heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        eps = 1e-2 if bug == "eps" else config.rms_norm_eps
        self.before = loaded(nn.RMSNorm(config.hidden_size, eps), layer.input_layernorm)
        self.between = loaded(nn.RMSNorm(config.hidden_size, config.rms_norm_eps), layer.post_attention_layernorm)
        keys_and_values = [attention.k_proj, attention.v_proj]
        self.qkv = linear(attention.q_proj, *keys_and_values[:: -1 if bug == "order" else 1])
        self.merge, self.widen = linear(attention.o_proj), linear(mlp.gate_proj, mlp.up_proj)
        self.narrow = linear(mlp.down_proj)
        if bug == "weight":
            self.qkv.weight.data[-4:] = 0

    def rotate(self, x, turn):
        if self.bug == "rope":
            return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turn).flatten(-2).to(x)
        turned = torch.complex(*x.float().chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag], -1).to(x)

    def share(self, x):
        times = self.heads[0] // self.heads[1]
        if self.bug == "groups":
            return x.repeat(1, 1, times, 1)
        return x.repeat_interleave(times, 2)

    def forward(self, x, turn, future):
        q, k, v = self.qkv(self.before(x)).unflatten(-1, (-1, self.head_size)).split(self.heads, 2)
        q, k = self.rotate(q, turn), self.rotate(k, turn)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, self.share(k))
        scores = scores / self.head_size ** (1.0 if self.bug == "scale" else 0.5)
        if self.bug != "mask":
            scores = scores.masked_fill(future, -torch.inf)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), self.share(v))
        x = x + self.merge(mixed.flatten(2))
        gate, up = self.widen(self.before(x) if self.bug == "norm" else self.between(x)).chunk(2, -1)
        if self.bug == "gate":
            gate, up = up, gate
        if self.bug == "detach":
            x = x.detach() + 0 * x
        opened = SlightlyWrongBackward.apply(gate, 0.0 if self.bug == "backward" else 1.0)
        return x + self.narrow(opened * up)


class Decoder(nn.Module):
    def __init__(self, model, bug=None, where=1):
        super().__init__()
        config, body = model.config, model.model
        self.table = nn.Embedding.from_pretrained(body.embed_tokens.weight.detach().clone(), freeze=False)
        layers = enumerate(body.layers)
        self.blocks = nn.ModuleList(DecoderBlock(layer, config, bug if n == where else None) for n, layer in layers)
        self.last = loaded(nn.RMSNorm(config.hidden_size, config.rms_norm_eps), body.norm)
        self.head = linear(model.lm_head)
        if config.tie_word_embeddings and bug != "untied":
            self.head.weight = self.table.weight
        self.frequencies, self.bug = body.rotary_emb.inv_freq.clone(), bug

    def forward(self, ids):
        length = ids.shape[1]
        angles = torch.arange(length)[:, None, None] * self.frequencies * (0.5 if self.bug == "angles" else 1)
        turn, future = torch.polar(torch.ones_like(angles), angles), torch.ones(length, length).triu(1).bool()
        x = self.table(ids)
        for block in self.blocks:
            x = block(x, turn, future)
        return self.head(x if self.bug == "last" else self.last(x))


# ---- GPT-2: Linear for Conv1D, whose weights are transposed, and three projections for one ----


def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "n_positions": 16, "n_embd": 32, "n_layer": 3, "n_head": 4}
    return as_if_trained(
        hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, initializer_range=0.15, bos_token_id=0, eos_token_id=0))
    )


class SmallGPTBlock(nn.Module):
    def __init__(self, layer, config, bug):
        super().__init__()
        width, self.heads, self.bug = config.n_embd, config.n_head, bug
        self.first, self.second = loaded(nn.LayerNorm(width), layer.ln_1), loaded(nn.LayerNorm(width), layer.ln_2)
        fused = linear(layer.attn.c_attn, transposed=True)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        for part, weight, bias in zip(
            (self.q, self.k, self.v), fused.weight.chunk(3), fused.bias.chunk(3), strict=True
        ):
            part.load_state_dict({"weight": weight, "bias": bias})
        self.o = linear(layer.attn.c_proj, transposed=bug != "transposed")
        activation = nn.GELU("none" if bug == "gelu" else "tanh")
        up, down = (linear(part, transposed=True) for part in (layer.mlp.c_fc, layer.mlp.c_proj))
        self.ffn = nn.Sequential(up, activation, down)
        if bug == "bias":
            down.bias = None

    def forward(self, x):
        normed = self.first(x)
        q, k, v = (f(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.bug != "mask")
        x = x + self.o((mixed if self.bug == "heads" else mixed.transpose(1, 2)).reshape(x.shape))
        return (normed if self.bug == "residual" else x) + self.ffn(self.second(x))


class SmallGPT(nn.Module):
    def __init__(self, model, bug=None, where=1):
        super().__init__()
        body, config = model.transformer, model.config
        self.words, self.places = (nn.Parameter(table.weight.detach().clone()) for table in (body.wte, body.wpe))
        self.blocks = nn.Sequential(
            *(SmallGPTBlock(h, config, bug if n == where else None) for n, h in enumerate(body.h))
        )
        self.last = loaded(nn.LayerNorm(config.n_embd), body.ln_f)

    def forward(self, ids):
        return self.last(self.blocks(self.words[ids] + self.places[: ids.shape[1]])) @ self.words.T


# ---- BERT: torch's own encoder layers, with positions before the batch ----


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
    return as_if_trained(hf.BertModel(hf.BertConfig(vocab_size=96, initializer_range=0.15, **sizes)))


def encoder_layer(layer, config, bug, batch_first):
    heads = config.num_attention_heads // (2 if bug == "heads" else 1)
    sizes = config.hidden_size, heads, config.intermediate_size
    ours = nn.TransformerEncoderLayer(
        *sizes, 0.0, "relu" if bug == "relu" else "gelu", config.layer_norm_eps, batch_first
    )
    attention, after = layer.attention.self, layer.attention.output
    fused = linear(attention.query, attention.key, attention.value)
    ours.self_attn.in_proj_weight, ours.self_attn.in_proj_bias = fused.weight, fused.bias
    parts = [after.dense, layer.intermediate.dense, layer.output.dense, after.LayerNorm, layer.output.LayerNorm]
    for mine, part in zip(
        [ours.self_attn.out_proj, ours.linear1, ours.linear2, ours.norm1, ours.norm2], parts, strict=True
    ):
        loaded(mine, part)
    ours.norm_first = bug == "norm_first"
    return ours


class Encoder(nn.Module):
    def __init__(self, model, bug=None, where=1, *, batch_first=False, turns_back=True):
        super().__init__()
        tables, self.batch_first, self.turns_back = model.embeddings, batch_first, turns_back
        self.words, self.places, self.kinds = (
            nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)
            for table in (tables.word_embeddings, tables.position_embeddings, tables.token_type_embeddings)
        )
        self.norm = loaded(nn.LayerNorm(model.config.hidden_size, model.config.layer_norm_eps), tables.LayerNorm)
        layers = enumerate(model.encoder.layer)
        self.blocks = nn.Sequential(
            *(encoder_layer(x, model.config, n == where and bug, batch_first) for n, x in layers)
        )
        self.bug = bug
        self.eval()

    def forward(self, ids):
        places = self.places(torch.arange(ids.shape[1]))
        if self.batch_first:
            return self.blocks(self.norm(self.words(ids) + places + self.kinds.weight[0]))
        x = self.blocks(self.norm(self.words(ids.T) + places[:, None] + self.kinds.weight[0]))
        if self.bug == "reshape":
            return x.reshape(*ids.shape, -1)
        return x.transpose(0, 1) if self.turns_back else x


# ---- ResNet: each batch norm folded into its convolution ----


def resnet():
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2], "layer_type": "basic", "num_labels": 10}
    return as_if_trained(hf.ResNetForImageClassification(hf.ResNetConfig(**sizes)))


def images(step=0):
    return torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(step))


def folded(layer, bug=None):
    old, norm = layer.convolution, layer.normalization
    new = nn.Conv2d(old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding)
    factor = norm.weight / (norm.running_var + (1e-3 if bug == "eps" else norm.eps)).sqrt()
    bias = norm.bias - norm.running_mean * factor * (bug != "mean")
    new.load_state_dict({"weight": old.weight * factor[:, None, None, None], "bias": bias})
    new.padding_mode = "replicate" if bug == "padding" else "zeros"
    return new


class FoldedBlock(nn.Module):
    def __init__(self, block, bug):
        super().__init__()
        self.a, self.b, self.bug = folded(block.layer[0]), folded(block.layer[1], bug), bug
        self.skip = nn.Identity() if isinstance(block.shortcut, nn.Identity) else folded(block.shortcut)

    def forward(self, x):
        y = self.b(self.a(x).relu_()) + self.skip(x)
        return y if self.bug == "relu" else y.relu()


class FoldedResNet(nn.Module):
    def __init__(self, model, bug=None, where=1):
        super().__init__()
        self.stem, self.head = folded(model.resnet.embedder.embedder), linear(model.classifier[1])
        blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
        self.blocks = nn.Sequential(*(FoldedBlock(block, n == where and bug) for n, block in enumerate(blocks)))

    def forward(self, x):
        return self.head(self.blocks(F.max_pool2d(self.stem(x).relu(), 3, 2, 1)).mean((2, 3)))
