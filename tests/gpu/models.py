"""Eight small models and five precisions. Weights and data are drawn on the CPU, so they are the same on any device."""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

# The dtype of the weights, that of autocast, and whether matmuls may use TF32. Convolutions and LSTMs do by default.
PRECISIONS = {
    "float32": (torch.float32, None, False),
    "tf32": (torch.float32, None, True),
    "bfloat16": (torch.bfloat16, None, False),
    "autocast-bfloat16": (torch.float32, torch.bfloat16, False),
    "autocast-float16": (torch.float32, torch.float16, False),
}
_VOCABULARY = 512
_TRANSFORMER = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _TRANSFORMER | {"vocab_size": _VOCABULARY, "num_key_value_heads": 2, "use_cache": False}


def tokens(*, padded=False):
    ids = torch.randint(3, _VOCABULARY, (2, 128))
    batch = {"input_ids": ids, "labels": ids}
    if padded:
        batch["attention_mask"] = (torch.arange(128) < torch.tensor([[128], [90]])).long()
    return batch


def images(side):
    return {"pixel_values": torch.randn(8, 3, side, side), "labels": torch.arange(8) % 2}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(_VOCABULARY, 64), nn.Linear(128, _VOCABULARY)
        self.lstm = nn.LSTM(64, 128, 2, batch_first=True)

    def forward(self, input_ids, labels):
        hidden, _ = self.lstm(self.embed(input_ids))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU())
        self.shrink = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(32, 64, 3, 2, 1), nn.GroupNorm(8, 64), nn.SiLU())
        self.grow = nn.Sequential(nn.ConvTranspose2d(64, 32, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear"))
        self.out = nn.Conv2d(64, 3, 3, padding=1)

    def forward(self, pixel_values, labels):
        skip = self.down(pixel_values)
        return F.mse_loss(self.out(torch.cat([skip, self.grow(self.shrink(skip))], 1)), pixel_values)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER))


MODELS = {
    "llama": lambda: (llama(), tokens()),
    "mixtral": lambda: (hf.MixtralForCausalLM(hf.MixtralConfig(**_DECODER, num_local_experts=4)), tokens()),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=_VOCABULARY, n_embd=256, n_layer=2, n_head=4, use_cache=False)),
        tokens(),
    ),
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**_TRANSFORMER, vocab_size=_VOCABULARY)), tokens(padded=True)),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**_TRANSFORMER, image_size=64, patch_size=8)),
        images(64),
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[64, 128], depths=[1, 1], embedding_size=32)),
        images(64),
    ),
    "lstm": lambda: (Recurrent(), tokens()),
    "unet": lambda: (UNet(), images(32)),
}


def train(name, device, precision, debugger):
    """Two recorded steps. Call `seed_all(rm_dropout=True)` first."""
    dtype, autocast, allows_tf32 = PRECISIONS[precision]
    torch.backends.cuda.matmul.allow_tf32 = allows_tf32
    torch.manual_seed(0)
    model, batch = MODELS[name]()
    model.to(device, dtype).train()
    batch = {key: value.to(device, dtype if value.is_floating_point() else None) for key, value in batch.items()}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=autocast is torch.float16)
    for _ in range(2):
        with debugger.record(model):
            with torch.autocast(device, autocast, enabled=autocast is not None):
                output = model(**batch)
            scaler.scale(getattr(output, "loss", output)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
