"""What a recording on the simulated NPU holds, and what it costs the device."""

import math
import threading
from unittest import mock

import pytest
import torch

from probe import PrecisionDebugger, compare_dumps
from probe.capture import reading
from tests.capture.models import Mlp
from tests.devices.runs import TASKS, assert_same_summaries, missing, summarise_on, train_on
from tests.monitor.models import batch, loss_of, mlp
from tests.monitor.outputs import ALL, OPS, monitor, rows
from tests.support.fake_npu import FAULTS, TRAFFIC, aten
from tests.support.npu_runtime import MEMORY, state
from tests.support.observing import record
from tests.support.on_npu import on_npu


@pytest.mark.parametrize("task", TASKS)
@on_npu
def test_an_npu_run_agrees_with_a_cpu_run(tmp_path, task):
    on_device, on_host = (train_on(tmp_path / where, where, task=task) for where in ("npu", "cpu"))
    assert not on_device.notes and on_device["Functional.softmax.1.backward"].outputs["0"].device == "npu:0"
    assert not missing(on_device) and on_device.names == on_host.names
    assert compare_dumps(on_device.folder, on_host.folder).verdict in ("identical", "agrees")


@on_npu
def test_a_faulty_npu_kernel_is_blamed(tmp_path):
    FAULTS[aten._softmax.out] = lambda result: result.mul_(1.02)
    result = compare_dumps(*(train_on(tmp_path / where, where, task="statistics").folder for where in ("npu", "cpu")))
    assert result.verdict == "diverged" and result.suspects[0].name == "Functional.softmax.0.forward"


@pytest.mark.parametrize("task", TASKS)
@on_npu
def test_summaries_on_an_npu_are_those_of_the_host(tmp_path, task):
    on_device = summarise_on(tmp_path / "npu", "npu", task)
    assert_same_summaries(on_device, summarise_on(tmp_path / "cpu", "cpu", task))
    assert not on_device.notes


def unsupported(result):
    raise RuntimeError(f"call aclnnAmax failed at {threading.get_ident()}: this dtype is not supported")


@pytest.mark.parametrize("op", ["sum", "amax", "mul", "missing"])
@on_npu
def test_a_faulty_device_op_does_not_corrupt_summaries(tmp_path, op):
    kernel, fault = {
        "sum": (aten.sum.IntList_out, lambda result: result.mul_(2)),
        "amax": (aten.amax.out, lambda result: result.mul_(0)),
        "mul": (aten.mul.out, lambda result: result.mul_(3)),
        "missing": (aten.amax.out, unsupported),
    }[op]
    FAULTS[kernel] = fault
    on_device = summarise_on(tmp_path / "npu", "npu")
    assert_same_summaries(on_device, summarise_on(tmp_path / "cpu", "cpu"))
    assert "summarised on the host" in on_device.notes[0]


@on_npu
def test_the_recorder_does_not_record_its_own_questions(tmp_path):
    import torch_npu

    model, x = Mlp(), torch.randn(2, 4)
    expected = record(tmp_path / "cpu", lambda model: model(x).sum().backward(), model).names
    model, x = model.npu(), x.npu()
    PrecisionDebugger.register_custom_api(torch.npu, "current_stream")
    with monitor(tmp_path / "monitor", "module").start(model):
        assert record(tmp_path / "npu", lambda model: model(x).sum().backward(), model).names == expected
    PrecisionDebugger.restore_custom_api(torch.npu, "current_stream")
    assert record(tmp_path / "asked", lambda: torch_npu.get_npu_format(x)).names == ["NPU.get_npu_format.0.forward"]


def added_traffic(folder, calls, elements, task="statistics"):
    """Each call has one input and one output. Also returns how often the program had to wait."""

    def program():
        for _ in range(calls):
            x.neg()
        return state.waits

    x = torch.ones(elements).to("npu")
    TRAFFIC.clear()
    waits = program()
    plain = TRAFFIC.copy()
    TRAFFIC.clear()
    with mock.patch.object(reading, "_SEND_SECONDS", 600):  # so that the counts do not depend on the machine's speed
        recording = record(folder / f"{task}-{calls}-{elements}", program, task=task)
    assert not missing(recording)
    return TRAFFIC - plain, recording.result - waits


@on_npu
def test_launches_grow_with_tensors_and_transfers_with_neither(tmp_path):
    (few, few_waits), (many, many_waits) = (added_traffic(tmp_path, calls, 5000) for calls in (10, 250))
    assert (many["to host"], many["to device"], many_waits) == (few["to host"], few["to device"], few_waits)
    assert many["launches"] - few["launches"] == 2 * (250 - 10)  # one for each tensor
    small, waits = added_traffic(tmp_path, 250, 100)
    assert (small["to host"], small["to device"], waits) == (2, 0, 0)


@on_npu
def test_a_full_buffer_costs_a_few_dozen_launches_no_transfer_to_the_host_and_bounded_memory(tmp_path):
    one, waits = added_traffic(tmp_path, 1, 4_000_000)
    state.peak_memory = before = MEMORY["in use"]
    three, more_waits = added_traffic(tmp_path, 4, 4_000_000)
    assert (three["to host"], more_waits) == (one["to host"], waits)
    assert three["launches"] - one["launches"] <= 2 * 3 + 2 * 42
    assert state.peak_memory - before < 320 << 20


@pytest.mark.slow
@on_npu
def test_a_step_of_a_small_llama_stays_within_its_budget(tmp_path):
    from benchmarks.gpu.traffic import measure

    with mock.patch.object(reading, "_SEND_SECONDS", 600):
        _, added = measure()
    assert added["launches"] <= 1500 and added["to host"] + added["to device"] <= 30 and added["megabytes"] <= 512


@on_npu
def test_kept_values_cross_in_batches_and_without_a_wait(tmp_path):
    traffic, waits = added_traffic(tmp_path, 100, 50_000, "tensor")  # 40 MB
    assert (traffic["to host"], waits) == (6, 0)


@on_npu
def test_many_streams_and_dtypes_share_a_bounded_amount_of_memory(tmp_path):
    tensors = [torch.ones(5000, dtype=dtype).npu() for dtype in (torch.float32, torch.bfloat16, torch.float16)]

    def program():
        for _ in range(6):
            with torch.npu.stream(torch.npu.Stream()):
                for tensor in tensors:
                    tensor.neg()

    state.peak_memory = before = MEMORY["in use"]
    recording = record(tmp_path, program, task="statistics")
    assert [record.outputs["0"].max for record in recording.records] == [-1] * 18
    assert state.peak_memory - before < 170 << 20


@on_npu
def test_a_few_streams_take_turns_without_a_wait(tmp_path):
    """As those of FSDP do."""
    streams = [torch.npu.Stream() for _ in range(3)]
    tensors = [torch.ones(5000, dtype=dtype).npu() for dtype in (torch.float32, torch.bfloat16)]

    def take_turns():
        for stream in streams:
            with torch.npu.stream(stream):
                for tensor in tensors:
                    tensor.neg()
        return state.waits

    first, second = record(tmp_path, lambda: (take_turns(), take_turns()), task="statistics").result
    assert first == second


def large_tensors():
    values = torch.randn(700, 1500, generator=torch.Generator().manual_seed(0))
    values[5, 7] = math.nan
    return [values, values.bfloat16(), values[:3] > 0, values[:2].double()]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("spare_bytes", [0, 100 << 10, 5 << 20, 18 << 20, 80 << 20])
@on_npu
def test_a_device_with_little_memory_left_gives_the_same_summaries(tmp_path, task, spare_bytes):
    state.memory_limit = MEMORY["in use"] + sum(tensor.nbytes for tensor in large_tensors()) + spare_bytes
    on_device = summarise_on(tmp_path / "npu", "npu", task, large_tensors)
    assert_same_summaries(on_device, summarise_on(tmp_path / "cpu", "cpu", task, large_tensors))


@pytest.mark.parametrize("task", TASKS)
@on_npu
def test_a_private_format_is_only_ever_copied_to_the_host(tmp_path, task):
    values = torch.randn(40, 600)
    private = values.npu()
    private.untyped_storage().format = 29
    private.untyped_storage().nbytes = lambda: 1  # its size tells nothing, and may be less than its shape asks for
    TRAFFIC.clear()
    info = record(tmp_path, lambda: private.data, task=task).records[0].inputs["0"]
    assert TRAFFIC == {"to host": 1}
    assert (info.device, info.missing, info.max) == ("npu:0", None, values.max())
    assert task == "statistics" or torch.equal(info.load(), values)


@on_npu
def test_in_saturation_mode_the_probe_raises_no_overflow_flag(tmp_path):
    state.saturates = True
    model, x = Mlp().npu(), torch.randn(3000, 4).npu()
    with monitor(tmp_path / "monitor", "module").start(model) as watching:
        recording = record(tmp_path / "dump", lambda model: model(x), model, task="statistics")
        watching.step()
    assert not state.overflow_flag and not recording.notes and not missing(recording)
    assert rows(tmp_path / "monitor", "module")
    x.div(0)
    assert state.overflow_flag


@pytest.mark.parametrize("rows_per_batch", [1, 600])
@on_npu
def test_a_monitor_gives_the_hosts_figures_without_a_transfer_for_each_tensor(tmp_path, rows_per_batch):
    for device in ("cpu", "npu"):
        model, batches = mlp().to(device), [torch.cat([batch(step)] * rows_per_batch).to(device) for step in range(2)]
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        with monitor(tmp_path / device, *ALL, options={"eps": 0.01}).start(model, optimizer):
            for x in batches:
                TRAFFIC.clear()
                loss_of(model, x).backward()
                optimizer.step()
            transfers = TRAFFIC["to host"]
            for odd in ([math.inf, 0, 2], [-math.inf, 0, 2], [math.nan, 0, 2], [math.inf], [math.inf, -math.inf]):
                model[1](torch.tensor(odd * rows_per_batch * 8).to(device))
            optimizer.step()
    for name in ("module", "weight_grad", "optimizer", "param"):
        on_host, on_device = rows(tmp_path / "cpu", name), rows(tmp_path / "npu", name)
        assert len(on_host) >= 20
        for expected, row in zip(on_host, on_device, strict=True):
            assert row["module_name"] == expected["module_name"]
            numbers, wanted = ([float(one[op]) for op in OPS] for one in (row, expected))
            assert numbers == pytest.approx(wanted, rel=1e-4, abs=1e-7, nan_ok=True)
    assert {"inf", "-inf"} <= {row[op] for row in rows(tmp_path / "npu", "module") for op in ("min", "max")}
    assert transfers <= 4 < len(rows(tmp_path / "npu", "module", step=1))
