"""`TrainerMon` takes mindstudio-probe's calls and config, and its figures are those of the tensors themselves."""

import copy
import json
import logging
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from probe import ProbeError
from probe.monitor import TrainerMon
from tests.monitor.outputs import OPS, anomalies, assert_rows, rows, steps


class Attention(nn.Module):
    def forward(self, query, key, value):
        return query + key.repeat(1, 1, 2, 1) + value


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.fc2, self.attention = nn.Linear(4, 4), nn.Linear(4, 4), Attention()
        self.head, self.idle = nn.Sequential(nn.Linear(4, 3)), nn.Linear(2, 2)

    def forward(self, x):
        query, key = self.fc(x), self.fc2(x)[:, :, :1]
        return self.head(self.attention(query, key, x))


BATCH = torch.randn(5, 3, 2, 4, generator=torch.Generator().manual_seed(1))


class Job:
    def __init__(self, folder, config, **arguments):
        self.file, self.folder = folder / "monitor_config.json", folder / "out"
        self.file.write_text(json.dumps(config))
        torch.manual_seed(0)
        self.model = Model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.monitor = TrainerMon(config_file_path=str(self.file), params_have_main_grad=False)
        self.monitor.set_monitor(self.model, optimizer=self.optimizer, **arguments)

    def backward(self, scale=1.0):
        self.optimizer.zero_grad()
        self.model(BATCH * scale).square().mean().backward()

    def train(self, count=1, scale=1.0):
        for _ in range(count):
            self.backward(scale)
            self.optimizer.step()


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("MONITOR_OUTPUT_DIR", str(tmp_path / "out"))
    monkeypatch.delenv("DYNAMIC_MONITOR", raising=False)
    return lambda config, **arguments: Job(tmp_path, config, **arguments)


def test_the_targets_are_read_and_nothing_else(job):
    switches = dict.fromkeys(("xy_distribution", "wg_distribution", "mv_distribution", "param_distribution"), True)
    run = job({"targets": {"0:fc": {}, "head": {}, "fc2.bias": {}}, "ops": OPS, "ndigits": 16, **switches})
    run.train()
    run.monitor.stop()
    wanted = {
        name: p for name, p in run.model.named_parameters() if name not in ("fc2.weight", "idle.weight", "idle.bias")
    }
    assert_rows(rows(run.folder, "param", scope="param_updated"), wanted)
    for scope in ("unreduced", "reduced"):
        assert_rows(rows(run.folder, "weight_grad", scope=scope), {name: p.grad for name, p in wanted.items()})
    assert not rows(run.folder, "weight_grad", scope="unused")
    moments = {f"{name}.exp_avg": run.optimizer.state[p]["exp_avg"] for name, p in wanted.items()}
    assert_rows(rows(run.folder, "optimizer", scope="exp_avg"), moments)
    assert {row["module_name"].partition(".")[0] for row in rows(run.folder, "module")} == {"fc", "head"}


@pytest.mark.parametrize(("switch", "scope"), [("forward_only", "forward"), ("backward_only", "backward")])
def test_one_phase_of_all_modules(job, switch, scope):
    run = job({"targets": {"fc": {}}, "xy_distribution": True, "all_xy": True, switch: True})
    run.train()
    found = rows(run.folder, "module")
    assert {row["scope"] for row in found} == {scope} and any("head.0." in row["module_name"] for row in found)
    assert list(found[0])[4:] == ["norm"]


def test_steps_count_from_the_start_iteration_and_each_run_has_its_folder(job):
    config = {"wg_distribution": True, "start_step": 11, "step_interval": 2, "collect_times": 2}
    for changes, first in (({}, 10), ({}, 10), ({"append_output": ["Dec03_21-34-40", "Dec03_21-34-41"]}, 17)):
        run = job(config | changes, start_iteration=first)
        run.train(6)
        run.monitor.stop()
    assert (steps(run.folder, "weight_grad"), steps(run.folder / "run2", "weight_grad")) == ([11, 13], [11, 13, 17, 19])


def test_an_alert_names_the_step(job):
    alert = {"rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 50}}], "dump": True}
    run = job({"wg_distribution": True, "alert": alert})
    run.train(12)
    run.train(scale=1e3)
    assert {anomaly["step"] for anomaly in anomalies(run.folder)} == {12}


def test_the_figures_that_only_this_monitor_has(job):
    features = {"attention_hook": ["0:attention"], "linear_hook": []}
    switches = dict.fromkeys(("ur_distribution", "mg_direction", "recording_l2_features"), True)
    run = job({"l2_targets": features, "sa_order": "b, s, h, d", "ops": OPS, **switches})
    run.train()
    before, state = copy.deepcopy(run.model), torch.get_rng_state()
    momentum = run.optimizer.state[run.model.fc.weight]["exp_avg"].clone()
    scale = torch.tensor([1.0, -2.0, 0.1, -3.0])
    run.train(scale=scale)
    run.monitor.stop()
    assert torch.equal(state, torch.get_rng_state())

    def figure(monitor, name, scope, op="mean"):
        (row,) = rows(run.folder, monitor, step=1, module_name=name, scope=scope)
        return pytest.approx(float(row[op]), rel=2e-3)

    weight = before.fc.weight.detach()
    assert (
        figure("update_ratio", "fc.weight", "update", "norm") == ((weight - run.model.fc.weight) / 0.01).norm().item()
    )
    agreeing = (momentum * run.model.fc.weight.grad > 0).float().mean().item()
    assert 0 < agreeing < 1 and figure("mg_direction", "fc.weight", "mg_direction") == agreeing
    singular = torch.linalg.svdvals(weight)
    assert figure("linear_hook", "fc", "kernel_norm") == singular[0].item()
    assert figure("linear_hook", "fc", "sr") == (singular.norm() / singular[0]).item()
    query, key = (layer(BATCH * scale)[0].transpose(0, 1).detach() for layer in (before.fc, before.fc2))
    weights = F.scaled_dot_product_attention(
        query, key[:1].expand_as(query), torch.eye(3).expand(2, 3, 3), is_causal=True
    )
    assert figure("attention_hook", "attention", "softmax_max") == weights.amax(-1).mean().item()
    entropy = -sum(p * math.log(p) for p in weights.flatten().tolist() if p) / 6
    assert figure("attention_hook", "attention", "entropy") == entropy


def test_the_program_asks_for_figures_and_changes_what_is_taken(job):
    run = job({"targets": {"fc": {}}, "wg_distribution": True, "format": "api"})
    run.monitor.reload_xy(xy_distribution=True)
    run.monitor.ops = ["max"]
    run.train()
    run.backward()
    reduced, unreduced = run.monitor.generate_wgrad_metrics()
    largest = run.model.fc.weight.grad.max().item()
    assert reduced["0:fc.weight/rank0/post_grad"] == unreduced["0:fc.weight/rank0/acc_grad"] == {"max": largest}
    activations, gradients = run.monitor.generate_xy_metrics()
    assert activations["0:fc.input:0/rank0/actv"]["max"] == BATCH.max() and "0:fc.output:0/rank0/actv_grad" in gradients
    run.optimizer.step()
    assert steps(run.folder, "module") == [1]
    assert [(row["scope"], "max" in row) for row in rows(run.folder, "weight_grad", module_name="fc.bias")] == [
        (scope, step == 1) for step in (0, 1) for scope in ("unreduced", "reduced")
    ]


def test_a_dynamic_monitor_follows_its_file(job, monkeypatch, caplog):
    monkeypatch.setenv("DYNAMIC_MONITOR", "True")
    run = job({"wg_distribution": True})
    texts = [
        {"param_distribution": True, "dynamic_on": True, "collect_times": 2},
        "{",
        {"wg_distribution": True, "dynamic_on": True},
    ]
    for text, count in zip(texts, (2, 3, 2), strict=True):
        run.file.write_text(text if text == "{" else json.dumps(text))
        run.train(count)
    assert (steps(run.folder, "param"), steps(run.folder, "weight_grad")) == ([1, 2], [6])
    assert "last good settings stay in force" in caplog.text


def test_the_older_calls_and_a_line_of_collectives(job, tmp_path, caplog):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    collectives = {"enable": True, "cc_codeline": ["train.py\\[23\\]"], "cc_pre_hook": True}
    with caplog.at_level(logging.WARNING):
        monitor = TrainerMon({"param_distribution": True, "cc_distribution": collectives, "ops": ["id", "max"]})
    assert "no statistic 'id'" in caplog.text
    with pytest.raises(ProbeError, match="its optimizer"):
        monitor.monitor_gnorm_with_ad(model)
    monitor.set_wrapped_optimizer(optimizer)
    monitor.monitor_gnorm_with_ad([model], grad_acc_steps=2)
    optimizer.step()
    assert rows(tmp_path / "out", "param", module_name="0:fc.weight")
    with pytest.raises(AttributeError, match=r"no adhoc_check.*save"):
        monitor.adhoc_check(BATCH, "fc", "input", [0], ["max"])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"print_struct": True}, "'print_struct' is not offered.*msprobe show"),
        ({"stack_info": True}, "'stack_info' is not offered.*msprobe dump"),
        ({"wg_distributon": True}, "Did you mean 'wg_distribution'"),
        ({"monitors": {}}, "TrainerMonitorV2"),
        ({"targets": ["fc"]}, "'targets' must be a block"),
    ],
)
def test_what_is_refused_says_what_to_use(config, message):
    with pytest.raises(ProbeError, match=message):
        TrainerMon(config)
