"""Trains for four steps and saves a checkpoint after two, or goes on from that checkpoint."""

import argparse

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--resume", choices=("everything", "weights"), help="what to load from checkpoint.pt")
arguments = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
batches = [(torch.randn(8, 16), torch.randint(4, (8,))) for _ in range(4)]

first = 0
if arguments.resume:
    checkpoint = torch.load("checkpoint.pt")
    first = checkpoint["step"]
    model.load_state_dict(checkpoint["model"])
    if arguments.resume == "everything":
        optimizer.load_state_dict(checkpoint["optimizer"])

for step in range(first, len(batches)):
    features, labels = batches[step]
    optimizer.zero_grad()
    F.cross_entropy(model(features), labels).backward()
    optimizer.step()
    if step == 1:
        torch.save({"step": 2, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
