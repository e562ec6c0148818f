"""A small transformer written for an NPU. It knows nothing of the probe."""

import torch_npu  # isort: skip
import torch
from torch import nn

WIDTH, HEADS, LENGTH, VOCABULARY = 32, 4, 16, 50
HEAD_WIDTH = WIDTH // HEADS


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return torch_npu.npu_rms_norm(x, self.weight, epsilon=1e-5)[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        angles = torch.outer(torch.arange(LENGTH), 100 ** -torch.linspace(0, 1, HEAD_WIDTH // 2)).repeat(1, 2)
        self.register_buffer("cos", angles.cos().view(1, LENGTH, 1, HEAD_WIDTH))
        self.register_buffer("sin", angles.sin().view(1, LENGTH, 1, HEAD_WIDTH))
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_WIDTH)).unbind(2)
        q, k = torch_npu.npu_rotary_mul(q, self.cos, self.sin), torch_npu.npu_rotary_mul(k, self.cos, self.sin)
        mixed = torch_npu.npu_fusion_attention(q, k, v, HEADS, "BSND", atten_mask=self.future, scale=HEAD_WIDTH**-0.5)
        return self.out(mixed[0].flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(torch.ops.npu.npu_swiglu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = RMSNorm(), Attention(), RMSNorm(), MLP()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


torch.manual_seed(0)
torch.npu.set_device("npu:0")
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY)).npu()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    tokens = torch.randint(VOCABULARY, (2, LENGTH + 1)).to("npu")  # drawn on the CPU, so the same in every run
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.6f} on {loss.device}")
