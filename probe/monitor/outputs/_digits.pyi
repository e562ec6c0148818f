from probe.records import Array

def fill(template: bytes, numbers: Array, /) -> bytes:
    """`numbers` is contiguous float64."""
