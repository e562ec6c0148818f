"""Scripts written for torch_npu, on a machine without it. The stand-in is for good, so each has its own process."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from probe import ProbeError, open_dump
from probe.analysis.replay import replay
from probe.config.recording import load_config
from tests.support.forked import msprobe, run_forked

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='these expect "npu" to mean the CPU')

TRAINING = """
import os
os.environ["OMP_NUM_THREADS"] = "1"
import torch_npu
import torch
from torch_npu import npu_swiglu

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        y, _, total = torch_npu.npu_add_rms_norm(x * self.gamma, x.npu(), epsilon=1e-5, gamma=self.gamma)
        y = torch.ops.npu.npu_fusion_attention(y, y * 2, y + 1, 2, "BSH", keep_prob=0.5, scale=0.5)[0]
        return npu_swiglu(y).sum() + 3 * total.sum()

net = Net().to("npu:0")
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(3):
    net(torch.randn(2, 3, 8, device="npu")).backward()
    optimizer.step()
print(torch.get_num_threads(), torch_npu.__version__)
"""
OWN_OPS = """
import torch

def doubled(input, dim=-1):
    return input * 2

def cubed(x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
    return x**3 * gain
"""


def in_a_script(source, folder, **settings):
    """Runs source that asserts, after a debugger has been made."""

    def program():
        from probe import PrecisionDebugger

        sys.path.insert(0, str(folder))
        debugger = PrecisionDebugger(**{"npu_fallback": True, "task": "tensor", **settings})
        import torch_npu

        exec(textwrap.dedent(source), {"torch": torch, "torch_npu": torch_npu, "debugger": debugger, "pytest": pytest})

    ending = run_forked(program, folder)
    assert ending.status == 0, ending.err


def test_an_unedited_script_in_a_fresh_interpreter_beside_a_broken_torch_npu(tmp_path):
    site = tmp_path / "site"
    (site / "torch_npu-1.dist-info").mkdir(parents=True)
    (site / "torch_npu-1.dist-info/METADATA").write_text("Name: torch_npu\nVersion: 1\n")
    (site / "torch_npu-1.dist-info/entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    (site / "torch_npu.py").write_text("import torch\nraise ImportError('libhccl.so: cannot open shared object file')")
    (tmp_path / "train.py").write_text(TRAINING)
    variables = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    ending = subprocess.run(
        [sys.executable, "-m", "probe", "dump", "--npu-fallback", "--task", "tensor", "--step", "1", "train.py"],
        cwd=tmp_path,
        env=variables | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert ending.returncode == 0, ending.stderr
    threads, version = ending.stdout.split()
    assert threads == "1" and version.endswith("+fallback")

    dump = open_dump(tmp_path / "dump")
    records = {record.name: record for record in dump.records() if record.module == "" and record.kind == "op"}
    forward = [record.op for record in records.values() if record.phase == "forward" and record.source]
    assert forward[forward.index("Tensor.mul") :][:7] == [
        *("Tensor.mul", "Tensor.npu", "NPU.npu_add_rms_norm", "Tensor.mul", "Tensor.add"),
        *("NPU.npu_fusion_attention", "NPU.npu_swiglu"),
    ]
    assert list(records["NPU.npu_add_rms_norm.0.forward"].inputs) == ["0", "1", "2", "3"]
    assert list(records["NPU.npu_fusion_attention.0.forward"].outputs) == list("0123456")
    backward = records["NPU.npu_add_rms_norm.0.backward"]
    assert (set(backward.inputs), set(backward.outputs)) == ({"0", "2"}, {"0", "2"})
    assert backward.inputs["2"].min == backward.inputs["2"].max == 3  # nothing from inside the op is added to it
    assert records["Torch.randn.0.forward"].inputs["device"] == "npu"
    assert any("no NPU was used" in note for note in dump.notes)
    assert next(dump.traces()).header.settings["npu_fallback"] is True


def test_a_list_gives_the_stand_in_too_but_no_setting_does_not(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "config.yaml").write_text("npu_fallback: [npu_swiglu]")
    ending = msprobe("dump", "-c", "config.yaml", "train.py", cwd=tmp_path)
    assert ending.status == 0 and open_dump(tmp_path / "dump").steps == [0, 1, 2], ending.err
    ending = msprobe("dump", "-o", "plain", "train.py", cwd=tmp_path)
    assert ending.status == 1 and "No module named 'torch_npu'" in ending.err


@pytest.mark.parametrize("owner", ["torch_npu", "torch.ops.npu"])
def test_dropout_can_be_removed(tmp_path, owner):
    (tmp_path / "train.py").write_text(TRAINING.replace("torch.ops.npu", owner))
    ending = msprobe("dump", "--npu-fallback", "--rm-dropout", "train.py", cwd=tmp_path)
    assert ending.status == 0, ending.err
    calls = [r for r in open_dump(tmp_path / "dump").records(step=0) if r.name.startswith("NPU.npu_fusion_attention")]
    assert [call.phase for call in calls] == ["forward", "backward"] and calls[0].inputs["9"] == 1.0


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_dropout_can_be_removed_from_later_versions_of_attention(tmp_path, version):
    (tmp_path / "train.py").write_text(
        "import torch, torch_npu\nx = torch.randn(2, 8, 4)\n"
        f"attend = lambda **more: torch_npu.npu_fusion_attention_{version}(x, x, x, 2, 'BSH', **more)[0]\n"
        "print(torch.equal(attend(keep_prob=0.5), attend()))"
    )
    for flags, is_removed in [(["--rm-dropout"], True), ([], False)]:
        ending = msprobe("dump", "--npu-fallback", *flags, "--from-start", "-o", is_removed, "train.py", cwd=tmp_path)
        assert (ending.status, ending.out.strip()) == (0, str(is_removed)), ending.err


def test_every_way_to_name_the_device(tmp_path):
    in_a_script(
        """
        import io, threading, concurrent.futures
        x, cpu = torch.ones(2), torch.device("cpu")
        devices = [torch.device("npu"), torch.device("npu:1"), torch.device("npu", 0), torch.device(type="npu")]
        tensors = [
            x.npu(), x.npu(0), x.npu("npu:0", non_blocking=True), x.to("npu"), x.to(device="npu:0"), x.to(0),
            x.to("npu", torch.float16), x.new_zeros(1, device="npu"), torch.zeros_like(x, device="npu"),
            torch.tensor([1], device=torch.npu.current_device()), torch.nn.Linear(1, 1, device="npu").weight,
            torch.nn.Linear(1, 1).npu().weight, torch.nn.Linear(1, 1).to("npu:0").weight,
            torch.rand(1, generator=torch.Generator(device="npu"), device="npu"),
            concurrent.futures.ThreadPoolExecutor().submit(torch.ones, 1, device="npu").result(),
        ]
        with torch.device("npu"):
            tensors.append(torch.ones(1))
        torch.set_default_device("npu")
        with debugger.record():
            tensors.append(torch.ones(1).to("npu"))
        torch.set_default_device(None)
        file = io.BytesIO()
        torch.save(x, file), file.seek(0)
        tensors.append(torch.load(file, map_location="npu:0"))
        leaf = x.clone().requires_grad_()
        leaf.register_hook(lambda gradient: tensors.append(torch.ones(1, device="npu")))
        leaf.sum().backward()
        assert {*devices, *[t.device for t in tensors]} == {cpu} and len(tensors) == 19 and x.is_npu
        assert x.to("meta").is_meta and isinstance(torch.default_generator, torch.Generator)
        with pytest.raises(RuntimeError):
            torch.device("npu:x")
        """,
        tmp_path,
    )


def test_torch_npu_has_what_scripts_call(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as importing Lightning does
    in_a_script(
        """
        import importlib.util
        from torch_npu.npu.amp import GradScaler, autocast
        assert torch.npu is torch_npu.npu and torch.npu.is_available() and torch.npu.device_count() == 1
        assert importlib.util.find_spec("torch_npu") and torch_npu.npu_swiglu is torch.ops.npu.npu_swiglu
        torch.npu.set_device("npu:0"), torch.npu.set_compile_mode(jit_compile=False), torch.npu.empty_cache()
        state = torch.get_rng_state()
        torch.npu.manual_seed_all(5)
        assert torch.equal(state, torch.get_rng_state())
        start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
        with torch.npu.stream(torch.npu.Stream()):
            start.record(), end.record(), torch.npu.synchronize()
        assert start.elapsed_time(end) >= 0

        layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        for context, dtype in [
            (torch.autocast("npu"), torch.float16), (autocast(), torch.float16), (autocast(False), torch.float32),
            (torch.amp.autocast(device_type="npu", dtype=torch.bfloat16), torch.bfloat16),
            (torch.autocast("cpu"), torch.bfloat16),
        ]:
            with context:
                assert layer(x).dtype == dtype
        with torch.autocast("npu"):
            assert torch.is_autocast_enabled("npu") and torch.get_autocast_dtype("npu") == torch.float16
        with torch.random.fork_rng(device_type="npu"):
            state = torch.npu.get_rng_state()
            torch.rand(1, device="npu")
        assert torch.equal(state, torch.get_rng_state())
        assert torch.npu.get_device_properties(0).total_memory > 0 and torch.npu.LongTensor([1]).dtype == torch.int64
        for scaler in (GradScaler(init_scale=4.0), torch.amp.GradScaler("npu", 4.0)):
            assert scaler.scale(torch.ones(())) == 4

        torch.distributed.init_process_group("hccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.nn.parallel.DistributedDataParallel(layer, device_ids=[0])(x).sum().backward()
        assert layer.bias.grad.tolist() == [1, 1]

        with pytest.raises(AttributeError, match="npu_fallback_map"):
            torch_npu.npu_mish
        from torch_npu.contrib import transfer_to_npu
        torch.cuda.set_device(0), torch.cuda.synchronize()
        assert layer.cuda()(x.cuda() + torch.ones(2, device="cuda:0")).is_cpu
        """,
        tmp_path,
    )


def test_the_redirection_changes_no_result(tmp_path):
    def results():
        torch.manual_seed(0)
        layer, x = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
        with torch.no_grad():
            compiled = torch.compile(lambda x: x.to(device).sin(), backend="eager", fullgraph=True)
            return layer(x), torch.nn.functional.l1_loss(x, -x, weight=x.abs()), compiled(x)

    def program():
        nonlocal device
        from probe import PrecisionDebugger

        plain = results()
        PrecisionDebugger(npu_fallback=True)
        device = torch.device("npu")
        torch.testing.assert_close(results(), plain, atol=0, rtol=0)

    device = "cpu"
    ending = run_forked(program, tmp_path)
    assert ending.status == 0, ending.err


def test_overloads_and_changes_in_place(tmp_path):
    in_a_script(
        """
        from probe import ProbeError
        numbers, state = (0.9, 0.999, 0.1, 0.01, 0.9, 0.999, 1e-8), [torch.tensor([x]) for x in (1.0, 0.1, 0.01)]
        x, weight = torch.ones(3, 2), torch.ones(2, 2, 1)
        with debugger.record():
            torch_npu.npu_apply_adam_w(*numbers, torch.tensor([0.5]), None, False, False, out=tuple(state))
            by_list = torch_npu.npu_grouped_matmul([x], [weight], group_list=[1, 3])
            by_tensor = torch_npu.npu_grouped_matmul([x], [weight], group_list=torch.tensor([1, 3]), group_type=0)
        assert [len(y) for y in by_list + by_tensor] == [1, 2, 1, 2]
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch_npu.bfloat16):  # the kernel gets a number
            like = torch.bfloat16 if isinstance(dtype, int) else dtype
            operands, ends = ([x.to(like)], [weight.to(like)]), torch.tensor([1, 3])
            results = torch_npu.npu_grouped_matmul(*operands, group_list=ends, group_type=0, output_dtype=dtype)
            results += torch_npu.npu_grouped_matmul(*operands, group_list=[1, 3], output_dtype=like)
            assert [y.dtype for y in results] == [like] * 4
        out = [torch.zeros(1, 3, 2), torch.zeros(1, 1, 3, 1)]
        torch_npu.npu_fused_infer_attention_score.out(x[None], x[None], x[None], softmax_lse_flag=True, out=out)
        assert torch.allclose(out[0], x) and torch.allclose(out[1], 2 + torch.tensor(3.0).log())
        with pytest.raises(ProbeError, match="needs out="):
            torch_npu.npu_apply_adam_w(*numbers, torch.tensor([0.5]), None, False, False)
        """,
        tmp_path,
    )
    step = next(r for r in open_dump(tmp_path / "dump").records() if r.op == "NPU.npu_apply_adam_w")
    assert [step.inputs[f"out.{i}"].max for i in range(3)] == pytest.approx([1, 0.1, 0.01])
    assert [info.max for info in step.outputs.values()] == pytest.approx([0.966444, 0.14, 0.01024], abs=1e-6)


def test_users_extend_the_mapping(tmp_path):
    (tmp_path / "own_ops.py").write_text(OWN_OPS)
    (tmp_path / "map.yaml").write_text("npu_swiglu: own_ops.doubled\nnpu_cube: own_ops.cubed\n")
    (tmp_path / "config.yaml").write_text("npu_fallback: true\nnpu_fallback_map: map.yaml\n")
    (tmp_path / "train.py").write_text(
        "from torch_npu import npu_cube, npu_swiglu\nimport torch\nnpu_cube(npu_swiglu(torch.ones(2)), gain=0.5)\n"
    )
    ending = msprobe("dump", "-c", "config.yaml", "--from-start", "train.py", cwd=tmp_path)
    assert ending.status == 0, ending.err
    dump = open_dump(tmp_path / "dump")
    _, swiglu, cube = dump.records()
    assert (swiglu.op, cube.op, cube.inputs["1"], cube.outputs["0"].max) == ("NPU.npu_swiglu", "NPU.npu_cube", 0.5, 4)
    assert any("npu_swiglu ran as own_ops.doubled" in note for note in dump.notes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"npu_fallback": ["npu_swigloo"]}, "Did you mean 'npu_swiglu'"),
        ({"npu_fallback_map": {"npu_cube": "own_ops.absent"}}, "'own_ops.absent', was not found"),
        ({"npu_fallback_map": {"npu_cube": "own_ops.torch"}}, "is not a function"),
        ({"npu_fallback_map": {"npu_cube": "own_ops.doubled"}}, "Annotate the function's parameters"),
    ],
)
def test_bad_names_are_usage_errors(tmp_path, settings, message):
    (tmp_path / "own_ops.py").write_text(OWN_OPS)
    (tmp_path / "train.py").write_text("import torch")
    (tmp_path / "config.json").write_text(json.dumps({"npu_fallback": True} | settings))
    ending = msprobe("dump", "-c", "config.json", "train.py", cwd=tmp_path)
    assert ending.status == 2 and message in ending.err and "Traceback" not in ending.err


def test_forms_of_the_setting():
    given = [True, "false", [], "npu_swiglu", ["NPU.npu_swiglu"]]
    parsed = [load_config(npu_fallback=value).npu_fallback for value in given]
    assert parsed == [True, False, False, ("npu_swiglu",), ("npu_swiglu",)]
    for key, value in [("npu_fallback", 2.5), ("npu_fallback_map", ["a"]), ("npu_fallback_map", {"a b": "c.d"})]:
        with pytest.raises(ProbeError, match=key):
            load_config({key: value})


def test_check_replays_calls_with_lists_and_changes_in_place(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent(
            """
            import torch, torch_npu
            x, weight, state = torch.randn(3, 4).requires_grad_(), torch.randn(2, 4, 2), list(torch.rand(3, 3, 4))
            torch_npu.npu_grouped_matmul([x], [weight], group_list=[1, 3])[1].sum().backward()
            torch_npu.npu_apply_adam_w(0.9, 0.99, 0.1, 0.01, 0.9, 0.99, 1e-8, x.grad, None, False, False, out=state)
            """
        )
    )
    assert msprobe("dump", "--npu-fallback", "--task", "tensor", "--from-start", "train.py", cwd=tmp_path).status == 0
    forward, backward, step = (r for r in open_dump(tmp_path / "dump").records() if r.op.startswith("NPU."))
    assert [replay(*call).status for call in [(forward,), (backward, forward), (step,)]] == ["passed"] * 3
