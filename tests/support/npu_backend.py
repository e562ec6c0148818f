"""Registers a device named "npu" with torch, and makes its tensors. fake_npu.py supplies the kernels.

Recent releases allow that from Python. For the others, which are those that NPU users have, npu_backend.cpp is built.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

import torch
from torch.utils import backend_registration

_FROM_PYTHON = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
_SOURCE = Path(__file__).with_suffix(".cpp")


def register(device_module):
    if _FROM_PYTHON:
        backend_registration._setup_privateuseone_for_python_backend("npu", backend_module=device_module)
        return
    torch.utils.rename_privateuse1_backend("npu")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("npu", device_module)
    _library().register_device()


def empty_like(host):
    if _FROM_PYTHON:
        return torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _library().empty_like(ctypes.c_void_p(host._cdata))


@functools.cache
def _library():
    key = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    path = _SOURCE.parent / "__pycache__" / f"npu_backend-{key}.so"
    if not path.exists():
        _build(path)
    library = ctypes.PyDLL(str(path))
    library.empty_like.restype = ctypes.py_object
    return library


def _build(path):
    home, unfinished = Path(torch.__file__).parent, path.with_suffix(f".{os.getpid()}")
    path.parent.mkdir(exist_ok=True)
    options = ["-std=c++17", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    libraries = [f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    subprocess.run(["c++", *options, f"-I{home / 'include'}", _SOURCE, *libraries, "-o", unfinished], check=True)
    unfinished.replace(path)
