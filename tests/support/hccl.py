"""Imports a torch_npu that has only its changes to torch.distributed. It needs no simulated device."""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path

ROUTES = ("direct", "custom op", "coalesced")

_PACKAGE = """
import torch.distributed
from torch_npu.distributed import distributed_c10d as _own

for _name in ("batch_isend_irecv", "gather", "gather_object"):
    for _home in (torch.distributed, torch.distributed.distributed_c10d):
        setattr(_home, _name, getattr(_own, "_" + _name))
"""
_DISTRIBUTED = """
from .distributed_c10d import _all_gather_into_tensor_uneven as all_gather_into_tensor_uneven
from .distributed_c10d import _all_to_all_vc as all_to_all_vc
from .distributed_c10d import _reduce_scatter_tensor_uneven as reduce_scatter_tensor_uneven
"""


def import_torch_npu(route):
    """Returns `torch_npu.distributed`. It cannot be undone, so call it only in a rank's own process."""
    if "torch_npu.distributed.distributed_c10d" not in sys.modules:
        with tempfile.TemporaryDirectory() as folder:
            inner = Path(folder, "torch_npu", "distributed")
            inner.mkdir(parents=True)
            (inner.parent / "__init__.py").write_text(_PACKAGE)
            (inner / "__init__.py").write_text(_DISTRIBUTED)
            shutil.copy(Path(__file__).with_name("hccl_c10d.py"), inner / "distributed_c10d.py")
            for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
                del sys.modules[name]  # another test's, from before the fork
            sys.path.insert(0, folder)
            importlib.import_module("torch_npu")
            sys.path.remove(folder)
    distributed = sys.modules["torch_npu.distributed"]
    distributed.distributed_c10d.ROUTE, distributed.distributed_c10d.DAMAGE = route, None
    return distributed
