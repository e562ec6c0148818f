"""Reduces a batch of tiles on its device, with a fixed number of ops however many tensors it holds.

Only elementwise ops and sums in float32 and integers are used: an NPU has no float64, and a matmul would
follow the TF32 setting.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from probe.summary.keys import POSITION_KEYS, TILE, WIDTH, extreme_limit, tile_keys
from probe.summary.totals import EXTREME_SCALE, Totals

# Those whose every value is exact in float32.
REDUCIBLE = {torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.uint8, torch.int8, torch.int16}

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_GROUP = 16  # tiles whose columns are summed on the device; more would cost float32 precision


def tile_count(elements: int) -> int:
    return -(-elements // TILE)


def add_tiles(buffer: torch.Tensor, parts: Sequence[tuple[Totals, int]]) -> None:
    """Add to each `Totals` its next elements, which lie in the buffer one after another, each on a fresh tile."""
    filled, keys, groups, spans = [], [], [], []
    tiles = group_count = 0
    for totals, count in parts:
        number = tile_count(count)
        filled.append(np.minimum(count - TILE * np.arange(number), TILE))
        keys.append(tile_keys(totals.count // TILE, number))
        groups.append(group_count + np.arange(number) // _GROUP)
        spans.append((slice(tiles, tiles + number), slice(group_count, int(groups[-1][-1]) + 1)))
        tiles, group_count = spans[-1][0].stop, spans[-1][1].stop
    plan = np.concatenate([*filled, *keys, *groups, POSITION_KEYS, np.arange(TILE)]).astype(np.int32)
    on_device = torch.from_numpy(plan).to(buffer.device).split([tiles, tiles, tiles, TILE, TILE])

    whole, real = _reduce(buffer[: tiles * TILE].view(tiles, TILE), group_count, *on_device)
    digests, nans, non_finite, extremes = whole.cpu().numpy()
    reals = real.cpu().numpy().astype(np.float64)
    highs, lows, sums, scales, squares, extreme_sums, extreme_squares = reals[: 7 * tiles].reshape(7, tiles)
    columns = reals[7 * tiles :].reshape(-1, WIDTH)
    for (totals, count), (own, own_groups) in zip(parts, spans, strict=True):
        totals.count += count
        totals.digest += int(digests[own].sum())
        totals.nan_count += int(nans[own].sum())
        totals.inf_count += int((non_finite[own] - nans[own]).sum())
        totals.extreme_count += int(extremes[own].sum())
        totals.max, totals.min = max(totals.max, highs[own].max()), min(totals.min, lows[own].min())
        totals.sum += sums[own].sum()
        totals.extreme_sum += extreme_sums[own].sum()
        totals.sketched_norm = math.hypot(totals.sketched_norm, math.sqrt((squares[own] * scales[own] ** 2).sum()))
        totals.extreme_norm = math.hypot(totals.extreme_norm, math.sqrt(extreme_squares[own].sum()) / EXTREME_SCALE)
        totals.columns += columns[own_groups].sum(axis=0)


def _reduce(
    tiles: torch.Tensor,
    group_count: int,
    filled: torch.Tensor,
    tile_keys: torch.Tensor,
    groups: torch.Tensor,
    position_keys: torch.Tensor,
    positions: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    padding = positions >= filled[:, None]
    keys = (tile_keys[:, None] * position_keys).masked_fill_(padding, 0)
    digests = tiles.view(_WORDS[tiles.element_size()]).long().mul_(keys).sum(1)

    values = tiles.float().masked_fill(padding, 0.0)
    nans = values.isnan().sum(1)
    non_finite = ~(values.abs() < math.inf)
    unusable = non_finite | padding
    highs = values.masked_fill(unusable, -math.inf).amax(1)
    lows = values.masked_fill(unusable, math.inf).amin(1)
    values.masked_fill_(non_finite, 0.0)

    extreme = values.abs() >= extreme_limit(str(tiles.dtype).removeprefix("torch."))
    extremes = values.masked_fill(~extreme, 0.0).mul_(EXTREME_SCALE)
    extreme_sums, extreme_squares = extremes.sum(1), extremes.mul_(extremes).sum(1)
    values.masked_fill_(extreme, 0.0)

    scales = values.abs().amax(1, keepdim=True).clamp_min_(2.0**-126)  # so that tiny squares do not underflow
    squares = (values / scales).square_().sum(1)
    sums = values.sum(1)
    by_tile = values.mul_(keys.sign_()).view(len(tiles), -1, WIDTH).sum(1)
    columns = by_tile.new_zeros(group_count, WIDTH).index_add_(0, groups, by_tile)
    return (
        torch.stack([digests, nans, non_finite.sum(1), extreme.sum(1)]),
        torch.cat([highs, lows, sums, scales.view(-1), squares, extreme_sums, extreme_squares, columns.view(-1)]),
    )
