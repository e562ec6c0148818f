"""Reads the dtype arguments that the vendor's schemas type as `int`.

A kernel is handed torch's own number for a dtype, or one of the vendor's, such as `torch_npu.float16`. Replay hands
it the `torch.dtype` that the program wrote.
"""

import torch

from probe.fallbacks.kernel import Unsettled

Dtype = torch.dtype | int

# The toolkit's `aclDataType`, plus 256.
VENDOR_CODES = {
    "float32": 256,
    "float16": 257,
    "int8": 258,
    "int32": 259,
    "uint8": 260,
    "int16": 262,
    "int64": 265,
    "float64": 267,
    "bool": 268,
    "bfloat16": 283,
}
# `c10::ScalarType`
_TORCH_CODES = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float16": 5,
    "float32": 6,
    "float64": 7,
    "complex64": 9,
    "bool": 11,
    "bfloat16": 15,
    "quint4x2": 16,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
}
_DTYPES: dict[int, torch.dtype] = {
    code: getattr(torch, name) for codes in (VENDOR_CODES, _TORCH_CODES) for name, code in codes.items()
}


def dtype_of(given: Dtype | None, default: torch.dtype) -> torch.dtype:
    if given is None:
        return default
    if isinstance(given, torch.dtype):
        return given
    if given not in _DTYPES:
        raise Unsettled(f"the dtype with the number {given}")
    return _DTYPES[given]
