import os

import pytest
import torch

# Read when cuBLAS starts. The tests compare bits, so they need its deterministic algorithms.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        if os.environ.get("PROBE_NEEDS_GPU"):
            pytest.fail("torch sees no CUDA GPU. Install a build of torch for CUDA, on a machine that has one.")
        pytest.skip("needs a CUDA GPU, and there is none")
