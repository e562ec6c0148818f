"""The five monitors on real MindSpore. `make test-mindspore` runs this in an environment that has no torch."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from probe import ProbeError
from tests.monitor.outputs import ALERT, ALL, anomalies, assert_rows, monitor, rows, steps

ms = pytest.importorskip("mindspore", reason="MindSpore has an environment of its own: run `make test-mindspore`")
nn = ms.nn


class Gate(nn.Cell):
    """Uses its input several times, as its caller does. A hook that added a node would regroup the sum."""

    def construct(self, x):
        return x.sin() * x + x.cos()


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.gate, self.down = nn.Dense(4, 6), nn.ReLU(), Gate(), nn.Dense(6, 2)
        for seed, parameter in enumerate(self.trainable_params()):
            parameter.set_data(ms.Tensor(numbers(seed, parameter.shape) / 2))

    def construct(self, x):
        hidden = self.up(x)
        return self.down(self.act(hidden) * self.gate(hidden) + hidden * 3 + self.gate(hidden * hidden))


def numbers(seed, shape=(5, 4)):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def gradients(net, x):
    return ms.grad(lambda x: (net(x) - 1).square().mean(), None, net.trainable_params())(ms.Tensor(x))


def by_name(net, tensors, suffix=""):
    return {name + suffix: t.asnumpy().copy() for (name, _), t in zip(net.parameters_and_names(), tensors, strict=True)}


def test_module_rows_against_numpy(tmp_path):
    net, x = nn.SequentialCell(Net().up, nn.ReLU()), numbers(9)
    weight, bias = (parameter.asnumpy() for parameter in net.trainable_params())
    with monitor(tmp_path, "module", framework="ms", options={"targets": ["0", "1"]}).start(net) as watching:
        ms.grad(lambda x: net(x).square().sum())(ms.Tensor(x))
        watching.step()
    values = [x, hidden := x @ weight.T + bias, np.maximum(hidden, 0)]
    grads = [2 * values[2] @ weight, 2 * values[2], 2 * values[2]]
    expected = {}
    for index in range(2):
        expected |= {f"{index}.input.0": values[index], f"{index}.output.0": values[index + 1]}
        expected |= {f"{index}.grad_input.0": grads[index], f"{index}.grad_output.0": grads[index + 1]}
    assert_rows(rows(tmp_path, "module"), expected)
    assert "torch" not in sys.modules


def test_an_input_that_is_used_inside_and_outside_a_cell(tmp_path):
    gate, x = Gate(), numbers(3)
    with monitor(tmp_path, "module", framework="ms").start(gate) as watching:
        ms.grad(lambda x: (gate(x) + 7 * x).sum())(ms.Tensor(x))
        watching.step()
    assert_rows(rows(tmp_path, "module", module_name=".grad_input.0"), {".grad_input.0": x * np.cos(x.astype(float))})


@pytest.mark.parametrize("kind", ["Adam", "AdamWeightDecay"])
def test_gradients_moments_and_parameters(tmp_path, kind):
    net = Net()
    optimizer, origin = getattr(nn, kind)(net.trainable_params(), 0.1), by_name(net, net.trainable_params())
    with monitor(tmp_path, *ALL, framework="mindspore").start(net, optimizer, grad_acc_steps=2):
        local = [a + b for a, b in zip(gradients(net, numbers(1)), gradients(net, numbers(2)), strict=True)]
        optimizer(reduced := tuple(gradient / 2 for gradient in local))
    assert_rows(rows(tmp_path, "weight_grad", scope="unreduced", micro_step=2), by_name(net, local))
    assert_rows(rows(tmp_path, "weight_grad", scope="reduced"), by_name(net, reduced))
    assert_rows(rows(tmp_path, "param", scope="param_origin"), origin)
    assert_rows(rows(tmp_path, "param", scope="param_updated"), by_name(net, net.trainable_params()))
    first = [gradient * np.float32(1 - np.float32(0.9)) for gradient in reduced]
    assert_rows(rows(tmp_path, "optimizer", scope="exp_avg"), by_name(net, first, ".exp_avg"))
    second = optimizer.moment2 if kind == "Adam" else optimizer.moments2
    assert_rows(rows(tmp_path, "optimizer", scope="exp_avg_sq"), by_name(net, second, ".exp_avg_sq"))


def test_training_is_unchanged_and_nothing_is_left(tmp_path):
    outcomes = []
    for is_monitored in (False, True):
        net = Net()
        optimizer = nn.Adam(net.trainable_params(), 0.1)
        watching = monitor(tmp_path, *ALL, framework="ms")
        with watching.start(net, optimizer) if is_monitored else contextlib.nullcontext():
            for step in range(3):
                optimizer(last := gradients(net, numbers(step)))
        optimizer(gradients(net, numbers(3)))
        outcomes.append([tensor.asnumpy().tobytes() for tensor in (*last, *net.trainable_params())])
    assert outcomes[0] == outcomes[1]
    assert all(steps(tmp_path, name) == [0, 1, 2] for name in ALL[:4])
    for cell in (optimizer, *(cell for _, cell in net.cells_and_names())):
        assert not (cell._forward_pre_hook or cell._forward_hook or cell._backward_pre_hook or cell._backward_hook)
    assert "__call__" not in vars(ms.ops.AllReduce)


@pytest.mark.parametrize("spike_at", [14, None])
def test_a_spike_under_train_one_step(tmp_path, spike_at):
    net = Net()
    optimizer = nn.Adam(net.trainable_params())
    train = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
    with monitor(tmp_path, *ALL, framework="ms", alert=ALERT, format="hdf5").start(net, optimizer):
        for step in range(16):
            train(ms.Tensor(numbers(step, (64, 4)) * (100 if step == spike_at else 1)), ms.ops.ones((64, 2)))
    found = [(entry["step"], entry["tag_name"]) for entry in anomalies(tmp_path)[:1]]
    assert found == ([] if spike_at is None else [(14, ".input.0/rank0/actv")])


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(ProbeError, match="mindspore Cell"):
        monitor(tmp_path, "param", framework="ms").start(object())
    with pytest.raises(ProbeError, match="needs PyTorch"):
        monitor(tmp_path, "param", framework="ms", alert=ALERT | {"debugger": True})


def communicate(folder):
    from mindspore.mint.distributed import all_reduce

    ms.communication.init()
    own = numbers(ms.communication.get_rank())
    with monitor(folder, "cc", framework="ms", options={"cc_pre_hook": True}).start() as watching:
        ms.ops.AllReduce()(ms.Tensor(own))
        all_reduce(ms.Tensor(own[0] * 3))
        ms.ops.AllGather()(ms.Tensor(own))
        ms.ops.Broadcast(0)((ms.Tensor(own),))
        watching.step()


def test_collectives_on_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    tools = Path(sys.executable).parent
    options = ["--worker_num=2", "--local_worker_num=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    environment = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [tools / "msrun", *options, "--join=True", __file__, tmp_path]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | environment, timeout=600)
    for rank in range(2):
        own, total = numbers(rank), numbers(0) + numbers(1)
        expected = {
            "all_reduce/{}/pre_0": np.vstack([own, own[0] * 3]),
            "all_reduce/{}/post_0": np.vstack([total, total[0] * 3]),
            "all_gather/{}/pre_0": own,
            "all_gather/{}/post_0": np.vstack([numbers(0), numbers(1)]),
            "broadcast/{}/pre_0": own,
            "broadcast/{}/post_0": numbers(0),
        }
        assert_rows(rows(tmp_path, "cc", rank), {name.format(f"rank{rank}"): v for name, v in expected.items()})


if __name__ == "__main__":
    communicate(Path(sys.argv[1]))
