"""A trainer's one pass over three sequences, or a server that reads their prompts and then decodes with a cache."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("role", choices=["trainer", "server"])
parser.add_argument("--fault", action="store_true", help="the cache of the second layer holds only 12 tokens")
options = parser.parse_args()


class Attention(nn.Module):
    def __init__(self, capacity):
        super().__init__()
        self.qkv, self.out, self.capacity, self.cache = nn.Linear(32, 96), nn.Linear(32, 32), capacity, None

    def forward(self, x):
        q, kv = self.qkv(x).split([32, 64], -1)
        is_prompt = self.cache is None
        self.cache = kv if is_prompt else torch.cat([self.cache, kv], 1)[:, -self.capacity :]
        return x + self.out(F.scaled_dot_product_attention(q, *self.cache.chunk(2, -1), is_causal=is_prompt))


torch.manual_seed(0)
model = nn.Sequential()
model.embedding = nn.Embedding(100, 32)
model.layers = nn.Sequential(Attention(64), Attention(12 if options.fault else 64), Attention(64))
model.head = nn.Linear(32, 100)
tokens = torch.randint(100, (3, 16))

with torch.no_grad():
    for part in [tokens] if options.role == "trainer" else tokens.split([10, 1, 1, 1, 1, 1, 1], 1):
        model(part).log_softmax(-1)
