"""How much of a call's stack a report shows."""

_OUTERMOST, _INNERMOST = 50, 150


def shown_frames(frames: tuple[str, ...]) -> tuple[str, ...]:
    """Under deep recursion, whole stacks would make a report grow with the square of the depth."""
    left_out = len(frames) - _OUTERMOST - _INNERMOST
    if left_out <= 1:
        return frames
    return *frames[:_OUTERMOST], f"... {left_out:,} more frames ...", *frames[-_INNERMOST:]
