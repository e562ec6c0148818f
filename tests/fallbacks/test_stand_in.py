"""The stand-in against the vendor's public names, and under Transformers and Accelerate."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from probe import open_dump
from tests.fallbacks.test_without_npu import in_a_script
from tests.support import ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='these expect "npu" to mean the CPU')
needs_trainer = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("transformers", "accelerate"))), reason="Trainer is not installed"
)

# `torch_npu.npu.__all__`, of releases 2.7.1 and 2.13 together.
PUBLIC_NAMES = """
BFloat16Storage BFloat16Tensor BoolStorage BoolTensor ByteStorage ByteTensor CharStorage CharTensor CubeMathType
DoubleStorage DoubleTensor Event ExternalEvent ExternalStream FloatStorage FloatTensor HalfStorage HalfTensor IntStorage
IntTensor LongStorage LongTensor MemPool MemPoolContext NPUGraph NPUPluggableAllocator NpuGraphOpHandler ShortStorage
ShortTensor Stream StreamContext SyncLaunchStream are_compatible_impl_enabled caching_allocator_alloc
caching_allocator_delete can_device_access_peer change_current_allocator check_uce_in_memory clear_npu_overflow_flag
config conv current_blas_handle current_device current_stream default_stream device device_count device_of
disable_deterministic_with_backward empty_cache empty_virt_addr_cache enable_deterministic_with_backward finalize_dump
get_allocator_backend get_amp_supported_dtype get_autocast_dtype get_device_capability get_device_limit get_device_name
get_device_properties get_mm_bmm_format_nd get_npu_overflow_flag get_per_process_memory_fraction get_rng_state
get_rng_state_all get_stream_limit get_sync_debug_mode get_task_queue_enable graph graph_pool_handle
graph_task_group_begin graph_task_group_end graph_task_update_begin graph_task_update_end host_empty_cache
host_memory_stats host_memory_stats_as_nested_dict init init_dump initial_seed ipc_collect is_autocast_enabled
is_available is_bf16_supported is_current_stream_capturing is_initialized is_jit_compile_false make_graphed_callables
manual_seed manual_seed_all matmul max_memory_allocated max_memory_cached max_memory_reserved mem_get_info
memory_allocated memory_cached memory_reserved memory_snapshot memory_stats memory_stats_as_nested_dict memory_summary
mstx npurt obfuscation_calculate obfuscation_finalize obfuscation_initialize register_npu_graph_handler
reset_accumulated_host_memory_stats reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached
reset_peak_host_memory_stats reset_peak_memory_stats reset_stream_limit restart_device seed seed_all set_aoe
set_autocast_dtype set_autocast_enabled set_compile_mode set_deterministic_level set_device set_device_limit set_dump
set_mm_bmm_format_nd set_op_timeout_ms set_option set_per_process_memory_fraction set_rng_state set_rng_state_all
set_stream set_stream_limit set_sync_debug_mode set_task_queue_enable stop_device stream stress_detect
super_kernel_scope_begin super_kernel_scope_end synchronize use_compatible_impl use_mem_pool utilization
"""
TRAINER = """
import sys, torch, torch_npu, transformers as hf

def train(folder, resume=None, **settings):
    hf.set_seed(0)
    config = hf.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)  # with dropout
    model, tokens = hf.GPT2LMHeadModel(config), torch.randint(16, (16, 8))
    arguments = hf.TrainingArguments(
        folder, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=0.01, report_to=[],
        disable_tqdm=True, **settings,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
    trainer.train(resume)
    assert trainer.state.global_step == 4
    return torch.nn.utils.parameters_to_vector(model.parameters()), arguments

assert hf.is_torch_npu_available()
"""


def test_every_public_name_is_there_and_works_or_says_why_not(tmp_path):
    in_a_script(
        f"""
        from probe import ProbeError
        found = {{name: getattr(torch.npu, name) for name in {PUBLIC_NAMES.split()!r}}}
        for name in found:
            if name.startswith(("get_", "is_", "memory_", "max_", "reset_", "current_", "host_", "are_")):
                if name != "get_npu_overflow_flag":
                    found[name]()
        for name in ("NPUGraph", "graph", "get_npu_overflow_flag", "restart_device"):
            with pytest.raises(ProbeError, match=f"torch.npu.{{name}} cannot run under npu_fallback"):
                found[name]()
        with pytest.raises(AttributeError, match="not in the stand-in"):
            torch.npu.unheard_of
        """,
        tmp_path,
    )


def test_what_the_names_give(tmp_path):
    in_a_script(
        """
        from torch.npu.random import get_rng_state, set_rng_state
        from torch_npu.npu.utils import npu_check_overflow
        npu, x = torch.npu, torch.tensor([1.5, 2.5])
        state, drawn = get_rng_state(), torch.rand(3, device="npu")
        set_rng_state(state)
        set_rng_state(torch.zeros(16, dtype=torch.uint8))  # from a checkpoint of a real NPU
        assert torch.equal(torch.rand(3, generator=npu.default_generators[0]), drawn)
        free, total = npu.mem_get_info("npu:0")
        assert 0 < free <= total == npu.get_device_properties().total_memory
        assert npu.memory_stats()["allocated_bytes.all.peak"] == 0 and isinstance(npu.memory_summary(), str)
        assert npu.get_device_capability() is None and npu.get_soc_version() == 220
        assert npu.conv.allow_hf32 and not npu.matmul.allow_hf32 and not npu.is_current_stream_capturing()
        assert torch.distributed.is_hccl_available() and torch.get_device_module("npu") is npu
        assert npu_check_overflow(x / 0) and not npu_check_overflow(x)
        npu.set_stream(npu.Stream()), x.record_stream(npu.current_stream())
        assert torch.equal(x.pin_memory(), x) and torch.ones(1, pin_memory=True) == 1
        npu.set_compile_mode(jit_compile=True), npu.set_per_process_memory_fraction(0.5, 0)
        assert not npu.is_jit_compile_false() and npu.get_per_process_memory_fraction() == 0.5
        with npu.amp.autocast(dtype=torch.bfloat16):
            assert npu.is_autocast_enabled() and npu.get_autocast_dtype() is torch.bfloat16
        assert not npu.is_autocast_enabled()

        for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64,
                      torch.complex64, torch.bool, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn):
            assert torch_npu.npu_dtype_cast(x, dtype).dtype is dtype
        with debugger.record():
            assert torch_npu.npu_dtype_cast(x, torch_npu.float16).dtype is torch.float16
            assert torch.equal(torch_npu.npu_format_cast(x, torch_npu.Format.FRACTAL_NZ), x)
            assert torch_npu.npu_format_cast_(x, 29) is x
        assert torch.equal(torch_npu.npu_format_cast_(torch.zeros(2), x), x)
        """,
        tmp_path,
    )
    ops = [record.op for record in open_dump(tmp_path / "dump").records() if record.op.startswith("NPU.")]
    assert ops == ["NPU.npu_dtype_cast", "NPU.npu_format_cast", "NPU.npu_format_cast_"]


def test_a_static_scale_never_changes_and_skips_no_step(tmp_path):
    in_a_script(
        """
        for dynamic, weights, scales in [(True, [-1, -1], [8, 4]), (False, [-1, -torch.inf], [4, 4])]:
            weight = torch.zeros((), requires_grad=True)
            optimizer = torch_npu.optim.NpuFusedSGD([weight], lr=1)
            scaler = torch.npu.amp.GradScaler(4.0, 2.0, 0.5, 1, dynamic)
            for gradient, wanted in zip((1, torch.inf), zip(weights, scales)):
                optimizer.zero_grad()
                scaler.scale(weight * gradient).backward()
                scaler.step(optimizer), scaler.update()
                assert (weight.item(), scaler.get_scale()) == wanted
            resumed = torch.npu.amp.GradScaler()
            resumed.load_state_dict(scaler.state_dict())
            assert resumed.state_dict()["dynamic"] is dynamic
        weight.grad = torch.tensor(-3.0)
        assert optimizer.clip_grad_norm_fused_(1.5) == 3 and weight.grad.item() == pytest.approx(-1.5)
        """,
        tmp_path,
    )


@pytest.mark.slow
@needs_trainer
def test_a_trainer_script_saves_and_resumes(tmp_path):
    (tmp_path / "train.py").write_text(
        TRAINER
        + """
for index, settings in enumerate([{}, {"bf16": True, "optim": "adamw_torch_npu_fused", "skip_memory_metrics": False}]):
    whole, _ = train(f"whole{index}", **settings)
    resumed, _ = train(f"resumed{index}", f"whole{index}/checkpoint-2", **settings)
    assert torch.equal(whole, resumed)
"""
    )
    command = [sys.executable, "-m", "probe", "dump", "--npu-fallback", "--step", "1", "train.py"]
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    ending = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert ending.returncode == 0 and "RNG states" not in ending.stderr, ending.stderr
    assert open_dump(tmp_path / "dump").steps == [1]


@pytest.mark.slow
@needs_trainer
def test_the_ranks_of_a_trainer_script_train_together(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "train.py").write_text(
        TRAINER
        + """
weights, arguments = train("whole", ddp_backend="hccl")
assert arguments.world_size == 2
both = [torch.empty_like(weights) for _ in range(2)]
torch.distributed.all_gather(both, weights.detach())
assert torch.equal(*both)
torch.distributed.destroy_process_group()
"""
    )
    ending = ranks.torchrun(2, "-m", "probe", "dump", "--npu-fallback", "--step", "1", "train.py", cwd=tmp_path)
    assert ending.returncode == 0, ending.stderr
    assert len(list(tmp_path.glob("whole/checkpoint-2/rng_state_*.pth"))) == 2
