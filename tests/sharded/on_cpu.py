"""Lets the real DeepSpeed and Megatron run on gloo and a CPU. Call these in a rank's own process: they undo nothing."""

import functools
import os
import sys

import torch
import torch.distributed as dist

os.environ.setdefault("DS_ACCELERATOR", "cpu")


def deepspeed():
    """Returns the package, which is kept from compiling its shared-memory collectives."""
    import deepspeed
    import deepspeed.comm.torch
    from deepspeed.utils import groups

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # as an attribute, that name is torch itself
    # It remembers the groups of an earlier `init_process_group`.
    deepspeed.comm.comm.cdb = groups._WORLD_GROUP = None
    # It asks whether the processor is fast at these, not whether torch can compute with them.
    accelerator = type(deepspeed.get_accelerator())
    accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda _: True
    accelerator.supported_dtypes = lambda _: [torch.float32, torch.bfloat16, torch.float16]
    return deepspeed


@functools.cache
def _send_cuda_to_the_cpu():
    """Megatron names the device, and tells dtypes apart by names such as "torch.cuda.FloatTensor"."""

    def on_cpu(make):
        @functools.wraps(make)
        def made(*args, **kwargs):
            return make(*args, **kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs)

        return made

    def type_name(tensor, *args, own=torch.Tensor.type, **kwargs):
        return own(tensor, *args, **kwargs) if args or kwargs else own(tensor).replace("torch.", "torch.cuda.")

    for name in ("tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.type = type_name
    torch.cuda.current_device = lambda: "cpu"


def megatron(**sizes):
    """Sets up its groups. `sizes` are those of `initialize_model_parallel`."""
    from megatron.core import parallel_state

    _send_cuda_to_the_cpu()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **sizes)
    assert dist.get_backend() == "gloo"
