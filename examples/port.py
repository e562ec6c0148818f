"""Runs a small encoder that is built from torch's own layers, or with `--port` a rewrite with the same weights."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, WIDTH, HEADS = 100, 64, 4


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, HEADS, 128, 0.0, "gelu") for _ in range(3)))

    def forward(self, tokens):
        return self.layers(self.embedding(tokens.T)).transpose(0, 1)


class Block(nn.Module):
    """Three projections for one, the batch before the positions, and attention spelt out."""

    def __init__(self, layer, scale):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        weights, biases = layer.self_attn.in_proj_weight.chunk(3), layer.self_attn.in_proj_bias.chunk(3)
        for projection, weight, bias in zip((self.q, self.k, self.v), weights, biases, strict=True):
            projection.load_state_dict({"weight": weight, "bias": bias})
        self.out, self.up, self.down = layer.self_attn.out_proj, layer.linear1, layer.linear2
        self.first_norm, self.second_norm, self.scale = layer.norm1, layer.norm2, scale

    def forward(self, x):
        q, k, v = (projection(x).unflatten(-1, (HEADS, -1)) for projection in (self.q, self.k, self.v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q * self.scale, k)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        x = self.first_norm(x + self.out(mixed.flatten(2)))
        return self.second_norm(x + self.down(F.gelu(self.up(x))))


class Port(nn.Module):
    def __init__(self, reference, has_bug):
        super().__init__()
        scales = [(WIDTH / HEADS) ** -0.5] * 3
        if has_bug:
            scales[1] = WIDTH**-0.5
        self.table = reference.embedding
        self.blocks = nn.Sequential(*map(Block, reference.layers, scales))

    def forward(self, tokens):
        return self.blocks(self.table(tokens))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", action="store_true")
    parser.add_argument("--bug", action="store_true", help="scale one block's attention by the width, not a head's")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokens, model = torch.randint(VOCABULARY, (2, 12)), Reference()
    if arguments.port:
        model = Port(model, arguments.bug)
    with torch.no_grad():
        print(model(tokens)[0, 0, :3].tolist())
