"""One small language model as two programs, a trainer's and a server's, and the ways in which each is fed.

A way of feeding is a generator that yields after each call of the model, so that a test can end a step there.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, VOCABULARY, PAD, BOS = 32, 2, 40, 0, 1


def sequences(*lengths, seed=0):
    """They all begin alike, and their ids repeat."""
    generator = torch.Generator().manual_seed(seed)
    return [[BOS, *torch.randint(2, VOCABULARY, (n - 1,), generator=generator).tolist()] for n in lengths]


def rotated(x, positions):
    """Heads are the last axis but one."""
    angles = positions[..., None, None] * 100.0 ** -(torch.arange(8) / 8)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.spoil = None  # (keys, values, allowed) -> the same
        self.scale = 0.25

    def forward(self, x, positions, allowed, cache):
        q, k, v = (part(x).unflatten(-1, (HEADS, -1)) for part in (self.q, self.k, self.v))
        q, k = rotated(q, positions), rotated(k, positions)
        if cache is not None:
            past = cache.get(self.number)
            k, v = cache[self.number] = (
                (k, v) if past is None else (torch.cat([past[0], k], 1), torch.cat([past[1], v], 1))
            )
        if self.spoil:
            k, v, allowed = self.spoil(k, v, allowed)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        return self.o(F.scaled_dot_product_attention(q, k, v, allowed, scale=self.scale).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, *context):
        x = x + self.attention(self.norm(x), *context)
        return x + self.mlp(x)


class Trainer(nn.Module):
    """Batch first, with a mask. A row whose positions start again holds packed sequences."""

    def __init__(self, layers=3):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(Layer() for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        for number, layer in enumerate(self.layers):
            layer.attention.number = number
        for parameter in self.layers.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.15)
        self.cache, self.is_causal = None, True

    def forward(self, input_ids=None, attention_mask=None, position_ids=None, embeddings=None, last_only=False):
        x = self.embed(input_ids) if embeddings is None else embeddings
        past = next(iter(self.cache.values()))[0].shape[1] if self.cache else 0
        columns = torch.arange(past + x.shape[1])
        allowed = ((columns <= columns[past:, None]) | (not self.is_causal)).expand(len(x), 1, -1, -1)
        if attention_mask is not None:
            allowed = allowed & (attention_mask.bool()[:, None, None] | (columns == columns[past:, None]))
        elif position_ids is not None and not past:
            number = (position_ids == 0).cumsum(1)
            allowed = allowed & (number[:, None, :, None] == number[:, None, None])
        positions = columns[past:].float() if position_ids is None else position_ids.float()
        for layer in self.layers:
            x = layer(x, positions, allowed, self.cache)
        return self.head(x[:, -1] if last_only else x)


class Block(nn.Module):
    """A layer of the server: fused projections, and attention spelt out over each request's own cache."""

    def __init__(self, layer):
        super().__init__()
        attention = layer.attention
        self.ln, self.wqkv, self.wo = layer.norm, nn.Linear(WIDTH, 3 * WIDTH, bias=False), attention.o
        self.wqkv.weight.data = torch.cat([attention.q.weight, attention.k.weight, attention.v.weight]).detach()
        self.up, self.down, self.pages, self.spoil = layer.mlp[0], layer.mlp[2], {}, None

    def forward(self, x, positions, requests):
        q, k, v = self.wqkv(self.ln(x)).unflatten(-1, (3, HEADS, -1)).unbind(1)
        q, k, mixed, start = rotated(q, positions), rotated(k, positions), [], 0
        for request, count in requests:
            new = slice(start, start := start + count)
            pages = self.pages.setdefault(request, [])
            pages.append(torch.stack([k[new], v[new]]))
            keys, values = torch.cat(self.spoil(request, pages) if self.spoil else pages, 1)
            scores = torch.einsum("thd,shd->hts", q[new], keys) / 4
            hidden = torch.ones(count, len(keys), dtype=torch.bool).triu(len(keys) - count + 1)
            mixed.append(torch.einsum("hts,shd->thd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
        x = x + self.wo(torch.cat(mixed).flatten(1))
        return x + self.down(F.gelu(self.up(x)))


class Server(nn.Module):
    """All tokens of a call in one flat row, and logits for the last one of each request."""

    def __init__(self, trainer):
        super().__init__()
        self.tok, self.blocks, self.out = trainer.embed, nn.ModuleList(map(Block, trainer.layers)), trainer.head

    def forward(self, ids, positions, requests):
        x = self.tok(ids)
        for block in self.blocks:
            x = block(x, positions, requests)
        return self.out(x[[end - 1 for end in itertools.accumulate(count for _, count in requests)]])


class SequenceFirst(nn.Module):
    """The trainer's model with the sequence as first axis between its layers, and perhaps in its ids."""

    def __init__(self, trainer, *, ids_too):
        super().__init__()
        self.embed, self.head, self.ids_too = trainer.embed, trainer.head, ids_too
        self.layers = nn.ModuleList(map(SequenceFirstLayer, trainer.layers))

    def forward(self, ids):
        x = self.embed(ids) if self.ids_too else self.embed(ids).transpose(0, 1).contiguous()
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class SequenceFirstLayer(Layer):
    def __init__(self, layer):
        nn.Module.__init__(self)
        self.norm, self.attention, self.mlp = layer.norm, layer.attention, layer.mlp

    def forward(self, x):
        allowed = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        x = x + self.attention(self.norm(x).transpose(0, 1), torch.arange(len(x)), allowed, None).transpose(0, 1)
        return x + self.mlp(x)


def padded(rows, side):
    longest = max(map(len, rows))
    fill = [[PAD] * (longest - len(row)) for row in rows]
    return torch.tensor([pad + row if side == "left" else row + pad for pad, row in zip(fill, rows, strict=True)])


def one_batch(model, rows, side="right"):
    ids = padded(rows, side)
    mask = (ids != PAD).long()
    yield model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0))


def left_padded(model, rows):
    return one_batch(model, rows, "left")


def unmasked(model, rows):
    """Padding on the right needs no mask."""
    yield model(padded(rows, "right"))


def reordered(model, rows):
    return one_batch(model, rows[1:] + rows[:1])


def micro_batches(model, rows):
    for start in range(0, len(rows), 2):
        yield from one_batch(model, rows[::-1][start : start + 2])


def one_by_one(model, rows):
    for row in rows:
        yield model(torch.tensor([row]))


def packed(model, rows):
    positions = [position for row in rows for position in range(len(row))]
    yield model(torch.tensor([[*itertools.chain(*rows)]]), position_ids=torch.tensor([positions]))


def chunked(model, rows, size=4):
    """With neither mask nor positions."""
    for row in rows:
        model.cache = {}
        for chunk in torch.tensor([row]).split(size, 1):
            yield model(chunk)


def decoded(model, rows, new=3, shift=0):
    """Left-padded prompts, and then one token of each row at a time."""
    ids, model.cache = padded(rows, "left"), {}
    mask = (ids != PAD).long()
    positions, width = (mask.cumsum(1) - 1).clamp(min=0), ids.shape[1]
    for start, stop in itertools.pairwise([0, *range(width - new, width + 1)]):
        at = positions[:, start:stop] + (shift if start else 0)
        yield model(ids[:, start:stop], attention_mask=mask[:, :stop], position_ids=at, last_only=True)


def served(server, rows, prompt=4, budget=6):
    """Continuous batching: prompts come in chunks, requests join late, and their order changes from call to call."""
    done = [0] * len(rows)
    for call in itertools.count():
        waiting, requests, room = [n for n, row in enumerate(rows) if done[n] < len(row)], [], budget
        if not waiting:
            return
        for n in waiting[:: -1 if call % 2 else 1]:
            if count := min(max(prompt - done[n], 1), room):
                requests.append((n, count))
                room -= count
        positions = [done[n] + at for n, count in requests for at in range(count)]
        ids = [token for n, count in requests for token in rows[n][done[n] : done[n] + count]]
        for n, count in requests:
            done[n] += count
        yield server(torch.tensor(ids), torch.tensor(positions), requests)
