from typing import Any

def read_tensor(
    shortcut: tuple[Any, ...], tensor: Any, with_values: bool, cache: dict[Any, tuple[int, int]], /
) -> tuple[str, int, int, Any, Any]: ...
