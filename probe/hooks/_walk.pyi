from typing import Any

def find_ports(
    number_method: str,
    roots: dict[Any, Any],
    first: int,
    end: int,
    slots_at: dict[Any, Any],
    bases: dict[Any, Any],
    has_leaves: bool,
    /,
) -> tuple[dict[Any, list[Any]], dict[str, int]] | None:
    """A call's `leaving` ports and `term_counts`, or None if the call has changed a view in place."""
