"""Moves attention's tensors between the vendor's layouts and BNSD: batch, head, position, channel."""

import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from probe.fallbacks.kernel import Invalid, Unsettled

_AXIS_COUNTS = {"BSH": 3, "SBH": 3, "BSND": 4, "BNSD": 4, "TND": 3, "NTD": 3}


def chosen_layout(given: str, known: Collection[str]) -> str:
    if given.upper() not in known:
        raise Unsettled(f"input_layout {given!r}")
    return given.upper()


def split_heads(query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """Packed sequences become one batch item."""
    if any(tensor.dim() != _AXIS_COUNTS[layout] for tensor in (query, key, value)):
        raise Invalid(f"in layout {layout}, query, key and value must have {_AXIS_COUNTS[layout]} axes")
    q = to_bnsd(query, layout, heads)
    kv_heads = key.shape[-1] // q.shape[-1]  # only read where the layout has no axis for them
    k, v = to_bnsd(key, layout, kv_heads), to_bnsd(value, layout, kv_heads)
    if q.shape[1] != heads:
        raise Invalid(f"in layout {layout} the query has {q.shape[1]} heads, but the call says {heads}")
    if k.shape[:3] != v.shape[:3] or (len(q), q.shape[3]) != (len(k), k.shape[3]) or heads % k.shape[1]:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (query, key, value))
        raise Invalid(f"query, key and value of shapes {shapes} do not fit {heads} heads in layout {layout}")
    return q, k, v


def with_rope(
    query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, layout: str, key_layout: str
) -> tuple[Tensor, Tensor]:
    """Query and key in BNSD, with the rotary channels that latent attention passes apart from them."""
    if query_rope is None and key_rope is None:
        return query, key
    if query_rope is None or key_rope is None:
        raise Invalid("query_rope and key_rope must be given together")
    q, k = to_bnsd(query_rope, layout, query.shape[1]), to_bnsd(key_rope, key_layout, key.shape[1])
    if q.shape[:-1] != query.shape[:-1] or k.shape != (*key.shape[:-1], q.shape[-1]):
        raise Invalid("query_rope and key_rope must have the shapes of query and key, but for a head size of their own")
    return torch.cat((query, q), -1), torch.cat((key, k), -1)


def to_bnsd(tensor: Tensor, layout: str, heads: int) -> Tensor:
    if "H" in layout:
        if heads < 1 or tensor.shape[-1] % heads:
            raise Invalid(f"a hidden size of {tensor.shape[-1]} cannot be split into {heads} heads")
        tensor = tensor.unflatten(-1, (heads, -1))
    match layout:
        case "BSH" | "BSND":
            return tensor.transpose(1, 2)
        case "SBH":
            return tensor.permute(1, 2, 0, 3)
        case "TND":
            return tensor.transpose(0, 1).unsqueeze(0)
        case "NTD":
            return tensor.unsqueeze(0)
    return tensor


def from_bnsd(tensor: Tensor, layout: str) -> Tensor:
    match layout:
        case "BSH" | "BSND":
            tensor = tensor.transpose(1, 2)
        case "SBH":
            tensor = tensor.permute(2, 0, 1, 3)
        case "TND":
            tensor = tensor.squeeze(0).transpose(0, 1)
        case "NTD":
            tensor = tensor.squeeze(0)
        case "NBSD":
            tensor = tensor.transpose(0, 1)
    return (tensor.flatten(-2) if "H" in layout else tensor).contiguous()


def packed_sequences(
    query_ends: Sequence[int] | None, key_ends: Sequence[int] | None, query_count: int, key_count: int
) -> list[tuple[slice, slice]]:
    """The query rows and the keys of each sequence in layout TND."""
    if query_ends is None or key_ends is None or not len(query_ends) == len(key_ends) > 0:
        raise Invalid("layout TND needs the ends of its sequences, in equally long lists for query and key")
    ends = [(int(q), int(k)) for q, k in zip(query_ends, key_ends, strict=True)]
    while len(ends) > 1 and not ends[-1][0]:  # trailing zeros switch sequences off
        ends.pop()
    spans = [(slice(q0, q1), slice(k0, k1)) for (q0, k0), (q1, k1) in itertools.pairwise([(0, 0), *ends])]
    if not all(q.start <= q.stop <= query_count and k.start <= k.stop <= key_count for q, k in spans):
        raise Invalid(
            f"layout TND takes cumulative ends within {query_count} query and {key_count} key tokens "
            f"(lengths 3, 1, 4 are [3, 4, 8]), not {list(query_ends)} and {list(key_ends)}"
        )
    return spans


def check_key_heads(key: Tensor, expected: int) -> None:
    if key.shape[1] != expected:
        raise Invalid(f"the key has {key.shape[1]} heads, but the call says {expected}; set num_key_value_heads")


def valid_lengths(given: Sequence[int] | None, batch: int, limit: int) -> list[int]:
    lengths = [int(length) for length in given or [limit]]
    if len(lengths) not in (1, batch) or not all(0 <= length <= limit for length in lengths):
        raise Invalid(f"valid lengths must be one number, or {batch}, each from 0 to {limit}, not {lengths}")
    return lengths * batch if len(lengths) == 1 else lengths


def unpaged(pool: Tensor, block_table: Tensor, block_size: int, heads: int) -> Tensor:
    """Each item's pages end to end, in BNSD."""
    if pool.dim() == 5:  # the vendor's NZ tiles: [page, head, tile, token, channel within the tile]
        pool = pool.transpose(2, 3).flatten(3)
    pages = to_bnsd(pool, "BSH" if pool.dim() == 3 else "BNSD", heads)
    if pages.shape[2] != block_size:
        raise Invalid(f"block_size is {block_size}, but the pages hold {pages.shape[2]} tokens")
    # Entries past an item's length may hold anything.
    return pages[block_table.long().clamp(0, len(pages) - 1)].transpose(1, 2).flatten(2, 3)
