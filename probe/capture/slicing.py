"""Limits each tensor to the part that `slice` or `request_id` asks for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from probe import torch_internals
from probe.config.slices import Slice
from probe.errors import ProbeError

NOTE = "only a slice of some tensors was recorded, so an error may lie, or have begun, outside it"


def rows_of_request(request_id: str, scheduled_tokens: Any) -> Slice | None:
    """Where a request's tokens lie in a batch that holds those of all, one after another. None if it has none."""
    try:
        counts = {str(request): int(count) for request, count in scheduled_tokens.items()}
    except (AttributeError, TypeError, ValueError):
        counts = {"": -1}
    if any(count < 0 for count in counts.values()):
        raise ProbeError("scheduled_tokens must give each request's id its number of tokens, as in {'req-0': 10}.")
    name = _known_as(request_id, counts)
    if name is None or not counts[name]:
        return None
    begin = sum(list(counts.values())[: list(counts).index(name)])
    return Slice(0, sum(counts.values()), begin, begin + counts[name])


def _known_as(request_id: str, counts: Mapping[str, int]) -> str | None:
    """vLLM adds eight random hexadecimal digits to the id that its client gave."""
    if request_id in counts:
        return request_id
    return next((name for name in counts if re.fullmatch(f"{re.escape(request_id)}-[0-9a-f]{{8}}", name)), None)


class Slicer:
    """Applies the request's slice, and then each of the config's to what is left."""

    def __init__(self, rules: Sequence[Slice]) -> None:
        self._rules = rules
        self.request: Slice | None = None  # in the batch that is running

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view, or the tensor itself if nothing is cut off."""
        rules = self._rules
        # A weight may have as many rows as the batch has tokens by chance.
        if self.request is not None and not isinstance(tensor, torch.nn.Parameter):
            rules = [self.request, *rules]
        for rule in rules:
            if rule.dim >= tensor.ndim or rule.size not in (None, tensor.shape[rule.dim]):
                continue
            kept = range(tensor.shape[rule.dim])[rule.begin : rule.end]
            if len(kept) < tensor.shape[rule.dim]:
                with torch_internals.unobserved():
                    tensor = tensor.detach().narrow(rule.dim, kept.start, len(kept))
        return tensor
