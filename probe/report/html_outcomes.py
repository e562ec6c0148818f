"""The outcomes with which a page opens: how far apart each is, and how sure that figure is."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from probe.analysis.result import Result, outcome_values, unresolved_bound

_TITLES = {"output": "Output", "loss": "Loss", "gradients": "Gradients", "update": "Update"}
# By what an error was measured from: the sign before it, and what it is worth.
_SURENESS = {
    "digest": ("", "bit for bit"),
    "tensors": ("", "exact"),
    "sketch": ("≈ ", "an estimate, as a rule within 30%"),
    "statistics": ("≥ ", "only a lower bound"),
    "shards": ("≈ ", "put together from the ranks' parts"),
    "tokens": ("≈ ", "of the worst token; a rough estimate"),
}


class Tile(NamedTuple):
    """One outcome, in words."""

    title: str
    figure: str
    lines: list[str]
    is_measured: bool = True


def outcome_tiles(result: Result) -> list[Tile]:
    """One for each kind, so that what was not measured shows too. None at all for a command that has one run."""
    outcomes = result.details.get("outcomes")
    if not outcomes:
        return []
    tiles = [
        _tile(title, outcomes[kind]) if kind in outcomes else Tile(title, "not measured", [], is_measured=False)
        for kind, title in _TITLES.items()
    ]
    return [*tiles, _token_tile(outcomes["token"])] if "token" in outcomes else tiles


def _tile(title: str, outcome: Mapping[str, Any]) -> Tile:
    error, (sign, worth) = outcome["error"], _SURENESS[outcome["measured_from"]]
    lines = [outcome_values(outcome)] if "target" in outcome else []
    if math.isinf(error):
        return Tile(title, "NaN or Inf", [*lines, "in one run only", f"first in {_place(outcome)}"])
    if bound := unresolved_bound(outcome):
        return Tile(title, f"< {bound:.1e}", [*lines, "too small for the statistics to measure"])
    if error:
        return Tile(title, f"{sign}{error:.1e}", [*lines, worth, f"worst in {_place(outcome)}"])
    if sign:
        return Tile(title, "no difference seen", [*lines, "in the statistics, which may hide one"])
    return Tile(title, "equal", [*lines, worth])


def _token_tile(token: Mapping[str, Any]) -> Tile:
    lines = []
    if "target" in token:
        lines.append(f"sequence {token['sequence']}: {token['target']} against {token['golden']}")
        if token["margin"] is not None:
            lines.append(f"chosen by a margin of {token['margin']:.2g}")
    return Tile("First other token", f"new token {token['index']}", [*lines, f"in {_place(token)}"])


def _place(outcome: Mapping[str, Any]) -> str:
    return f"step {outcome['step']}, rank {outcome['rank']}"
