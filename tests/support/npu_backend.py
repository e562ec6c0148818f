"""Builds and loads npu_backend.cpp, which registers a device named "npu" with torch. It needs `c++`."""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_suffix(".cpp")


def register(device_module):
    torch.utils.rename_privateuse1_backend("npu")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("npu", device_module)
    library().register_device()


def empty_like(host, card):
    return library().empty_like(ctypes.c_void_p(host._cdata), card)


@functools.cache
def library():
    key = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    path = _SOURCE.parent / "__pycache__" / f"npu_backend-{key}.so"
    if not path.exists():
        _build(path)
    loaded = ctypes.PyDLL(str(path))
    loaded.empty_like.restype = ctypes.py_object
    return loaded


def _build(path):
    home, unfinished = Path(torch.__file__).parent, path.with_suffix(f".{os.getpid()}")
    path.parent.mkdir(exist_ok=True)
    options = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    libraries = [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(["c++", *options, f"-I{home / 'include'}", _SOURCE, *libraries, "-o", unfinished], check=True)
    unfinished.replace(path)
