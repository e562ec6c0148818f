"""Bad input is refused at once, with its remedy; and monitors of a user's own."""

import pytest
import torch

from probe import ProbeError
from probe.monitor import Monitor, MonitorFactory, TrainerMonitorV2
from tests.monitor.models import mlp, run
from tests.monitor.outputs import RULES, anomalies, assert_describes, monitor, rows, steps


def rule(name, **args):
    return {"alert": {"rules": [{"rule_name": name, "args": args}]}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"framework": "jax"}, r"pytorch \(pt, torch\) or mindspore"),
        ({"monitors": {"grads": {}}}, "module, weight_grad, optimizer, param, cc"),
        ({"monitors": {"param": True}}, "a block"),
        ({"monitors": {"param": {"ops": ["nrom"]}}}, "Did you mean 'norm'"),
        ({"monitors": {"module": {"target": []}}}, "Did you mean 'targets'"),
        ({"monitors": {"module": {"eps": -1}}}, "a number from 0"),
        ({"monitors": {"cc": {"cc_distribution": {"cc_codeline": ["train.py:23"]}}}}, r"train.py\[23\]"),
        ({"format": "xml"}, "csv"),
        ({"step_interval": 0}, "a whole number from 1"),
        ({"start_step": 5, "stop_step": 5}, "exclusive"),
        ({"outputdir": "x"}, "Did you mean 'output_dir'"),
        ({"alert": {"rules": ["AnomalyNan"]}}, "rule_name"),
        (rule("Spike"), "AnomalyNan, AnomalyTurbulence"),
        (rule("no_such_module.Spike"), "Cannot import"),
        (rule("AnomalyTurbulence"), "It takes: threshold, warmup"),
        (rule("AnomalyTurbulence", threshold="high"), "'threshold' must be a number"),
        ({"alert": {"debugger": True}}, "no 'rules'"),
        ({"alert": {"rules": RULES, "debugger": {"levle": "L0"}}}, "Did you mean 'level'"),
        ({"alert": {"rules": RULES, "debugger": {"step": 2}}}, "'steps' says how many"),
    ],
)
def test_a_bad_config(config, message):
    with pytest.raises(ProbeError, match=message):
        TrainerMonitorV2(config)


def test_bad_calls(tmp_path):
    for call, message in [
        (lambda: monitor(tmp_path, "module").start(), r"start\(model=...\)"),
        (lambda: monitor(tmp_path, "optimizer").start(mlp()), r"start\(optimizer=...\)"),
        (lambda: monitor(tmp_path, "param").start("model"), "torch Module"),
        (lambda: monitor(tmp_path, "param").start(mlp(), 3), r"step\(\) method"),
        (lambda: monitor(tmp_path, "param").start(mlp(), grad_acc_steps=0), "grad_acc_steps must"),
        (lambda: monitor(tmp_path, "param").step(), r"Call start\(\)"),
        (lambda: monitor(tmp_path, "param").set_init_step(-1), "from 0"),
        (lambda: monitor(tmp_path, "param").start(mlp()).start(mlp()), "running already"),
        (lambda: MonitorFactory.register("torch", "param", type("Mine", (Monitor,), {})), "already"),
        (lambda: MonitorFactory.register("torch", "../x", Monitor), "letters"),
        (lambda: MonitorFactory.register("torch", "mine", dict), "subclass"),
    ]:
        with pytest.raises(ProbeError, match=message):
            call()


def test_yaml_and_the_switches(tmp_path):
    (tmp_path / "monitor.yaml").write_text(
        f"output_dir: {tmp_path}\nstep_interval: 2\nmonitors:\n"
        "  module:\n"
        "  weight_grad: {enabled: true, micro_batch_number: 4, grad_acc_steps: 2, eps: 1e-3, ops: [zeros, norm]}\n"
        "  param: {enabled: true, param_distribution: false}\n"
        "  optimizer: {ops: [norm]}\n"
        "alert: {rules: [{rule_name: AnomalyTurbulence, args: {threshold: 5, warmup: 1}}]}\n"
    )
    run(TrainerMonitorV2(tmp_path / "monitor.yaml"), 3, spike_at=2)
    assert {path.name.partition("_step")[0] for path in tmp_path.glob("rank_0/*")} == {"module", "weight_grad"}
    assert list(rows(tmp_path, "weight_grad", micro_step=4)[0])[-3:] == ["micro_step", "zeros", "norm"]
    assert steps(tmp_path, "module") == [0, 2] and anomalies(tmp_path)[0]["step"] == 2


def test_a_users_monitor_belongs_to_its_framework(tmp_path):
    @MonitorFactory.register("pytorch", "lengths")
    class RowLengths(Monitor):
        defaults = {"layer": 0}  # noqa: RUF012

        def after_update(self, optimizer):
            self.record("rows", "length", self.model[self.options["layer"]].weight.norm(dim=1))

    model = mlp()
    with monitor(tmp_path, "lengths", options={"layer": 2}).start(model) as watching:
        watching.step()
    (row,) = rows(tmp_path, "lengths", module_name="rows", scope="length")
    assert_describes(row, torch.linalg.vector_norm(model[2].weight, dim=1))
    with pytest.raises(ProbeError, match="Unknown monitor 'lengths' for mindspore"):
        monitor(tmp_path, "lengths", framework="ms")
