from typing import Any

def find_exits(
    roots: dict[Any, Any], first: int, end: int, slots_at: dict[Any, Any], bases: dict[Any, Any], has_leaves: bool, /
) -> list[tuple[Any, Any, int, Any]] | None:
    """None if the call has changed a view in place."""
