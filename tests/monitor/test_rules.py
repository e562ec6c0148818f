"""What the rules fire on, and what they leave alone."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from probe.monitor import Rule, register_rule
from tests.monitor.models import batch, loss_of, mlp, run
from tests.monitor.outputs import ALERT, ALL, RULES, anomalies, monitor


def fired(folder, tensors, name="AnomalyTurbulence", **args):
    """The steps in which a module that is given these tensors raises an anomaly."""
    model = nn.Identity()
    with monitor(folder, "module", alert={"rules": [{"rule_name": name, "args": args}]}).start(model) as watching:
        for tensor in tensors:
            model(torch.as_tensor(tensor, dtype=torch.float32))
            watching.step()
    return sorted({entry["step"] for entry in anomalies(folder)})


@pytest.mark.parametrize(("share", "expected"), [(1.001, [12]), (0.999, [])])
def test_the_limit_is_the_bias_corrected_average(tmp_path, share, expected):
    past = [2.0, 1.0, 1.5] * 4
    average = np.average(past, weights=0.99 ** np.arange(12)[::-1])
    assert fired(tmp_path, [*past, 6 * average * share], threshold=5) == expected


@pytest.mark.parametrize(("at", "args", "expected"), [(9, {}, []), (10, {}, [10]), (2, {"warmup": 2}, [2])])
def test_the_warm_up(tmp_path, at, args, expected):
    assert fired(tmp_path, [1] * at + [100], threshold=5, **args) == expected


def test_a_nan_or_a_spike_does_not_blind_the_average(tmp_path):
    assert fired(tmp_path, [1] * 50 + [math.nan, 1, 20, 20, 1, 30], threshold=5) == [52, 53, 55]


def test_a_slow_explosion_is_found(tmp_path):
    values = [1.1 ** max(step - 100, 0) for step in range(140)]
    averages = {n: np.average(values[:n], weights=0.99 ** np.arange(n)[::-1]) for n in range(1, 140)}
    first_above = next(step for step, average in averages.items() if values[step] > 6 * average)
    assert fired(tmp_path, values, threshold=5)[0] == first_above


@pytest.mark.parametrize("threshold", [0.2, 1, 5])
def test_any_series_fires_just_where_the_formula_does(tmp_path, threshold):
    values = np.random.default_rng(0).lognormal(sigma=1.5, size=60)
    averages = {n: np.average(values[:n], weights=0.99 ** np.arange(n)[::-1]) for n in range(10, 60)}
    expected = [step for step, average in averages.items() if values[step] > (1 + threshold) * average]
    assert expected and fired(tmp_path, values, threshold=threshold) == expected


def test_a_mean_fires_when_it_is_more_than_noise(tmp_path):
    noise = [batch(step) - batch(step).mean() + 1e-6 for step in range(20)]
    assert fired(tmp_path / "noise", [*noise, noise[0] + 0.1], threshold=5) == []
    assert fired(tmp_path / "shift", [*noise, noise[0] + 4], threshold=5) == [20]
    assert anomalies(tmp_path / "shift")[0]["message"].startswith("AnomalyTurbulence: mean is 4")
    assert fired(tmp_path / "steady", [x + 0.4 for x in noise] + [noise[0] + 1.6], threshold=2) == [20]


def test_nan_inf_and_magnitude_but_no_mask(tmp_path):
    lowest = torch.finfo(torch.float32).min
    tensors = [[1, 2], [1, math.nan], [1, math.inf], [1, -math.inf], [1, -60], [0, -math.inf], [0, lowest]]
    assert fired(tmp_path / "plain", tensors, "AnomalyNan") == [1, 2, 3]
    assert fired(tmp_path / "limited", tensors, "AnomalyNan", threshold=50) == [1, 2, 3, 4]


def test_a_mask_that_bfloat16_has_rounded_is_still_a_mask(tmp_path):
    fill = torch.tensor(-10000, dtype=torch.bfloat16).item()
    assert fired(tmp_path, [[0, fill], [0, -9000]], "AnomalyNan", threshold=50) == [1]


def test_one_entry_for_each_metric_and_in_the_end_one_for_each_step(tmp_path, monkeypatch):
    monkeypatch.setattr("probe.monitor.anomalies._MAX_REPEATS", 40)
    model = nn.Identity()
    alert = {"rules": [*RULES, {"rule_name": "AnomalyNan", "args": {"threshold": 9}}]}
    with monitor(tmp_path, "module", alert=alert).start(model) as watching:
        for _ in range(30):
            model(model(torch.tensor(math.nan)))
            watching.step()
    found = [(entry["step"], entry["tag_name"]) for entry in anomalies(tmp_path)]
    sides = {step: ["input", "output"] if step <= 20 else ["input"] for step in range(30)}
    assert found == [(step, f".{side}.0/rank0/actv") for step in sides for side in sides[step]]


def test_the_first_anomaly_is_in_the_micro_batch_and_layer_of_the_fault(tmp_path):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(tmp_path, *ALL, alert=ALERT).start(model, optimizer, pp_stage=3):
        for micro in range(3):
            fault = model[1].register_forward_hook(lambda *call, on=micro == 1: call[2] / 0 if on else None)
            loss_of(model, batch(micro)).backward()
            fault.remove()
        optimizer.step()
    first = anomalies(tmp_path)[0]
    assert (first["tag_name"], first["micro_step"], first["pp_stage"]) == ("1.output.0/rank0/actv", 1, 3)


def test_an_overflow_that_no_scale_cures_is_an_anomaly(tmp_path):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(tmp_path, "weight_grad", alert=ALERT).start(model, optimizer):
        for step in range(5):
            scaler.scale((loss_of(model, batch(step)) * 0).sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert anomalies(tmp_path)[0]["step"] == 3


@register_rule
class NormAbove(Rule):
    def __init__(self, limit):
        self.limit = limit

    def check(self, reading):
        return f"{reading.name} is large" if reading.scope == "reduced" and reading.norm > self.limit else None


@pytest.mark.parametrize("name", ["NormAbove", f"{__name__}.NormAbove"])
def test_a_users_rule(tmp_path, name):
    run(monitor(tmp_path, "weight_grad", alert={"rules": [{"rule_name": name, "args": {"limit": 50}}]}), 4, spike_at=2)
    assert {entry["step"] for entry in anomalies(tmp_path)} == {2}
    assert anomalies(tmp_path)[0]["message"] == "NormAbove: 0.weight is large"


def test_without_dump_anomalies_are_only_logged(tmp_path, caplog):
    run(monitor(tmp_path, "weight_grad", alert=ALERT | {"dump": False}), 13, spike_at=12)
    assert "anomaly at step 12" in caplog.text and not (tmp_path / "anomaly_detected").exists()


def convnet():
    """The bias before the batch norm has a gradient of pure rounding error."""
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(8, 3))
    return model, lambda: F.cross_entropy(model(x := torch.randn(16, 3, 6, 6)).float(), x.mean((2, 3)).argmax(1))


def adapter():
    """Its last layer starts at zero, so the gradients before it do."""
    model, target = nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 16)), torch.randn(16, 16) / 4
    nn.init.zeros_(model[1].weight)
    return model, lambda: F.mse_loss(model(x := torch.randn(16, 16)).float(), x @ target)


def padded_gpt2():
    """Now and then a batch is padded, and its mask holds the lowest float."""
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, use_cache=False, attn_implementation="eager", **sizes))

    def loss():
        tokens = (torch.randint(20, (16, 1)) + torch.arange(8)) % 20
        mask = torch.arange(8) < torch.where(torch.rand(16, 1) < 0.02, 3, 8)
        return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss

    return model, loss


@pytest.mark.parametrize("way", ["adam with warm-up", "sgd", "grad scaler"])
@pytest.mark.parametrize("make", [convnet, adapter, padded_gpt2])
def test_a_healthy_run_is_quiet_until_its_spike(tmp_path, make, way):
    torch.manual_seed(0)
    model, loss = make()
    optimizer = (
        torch.optim.SGD(model.parameters(), 0.02, 0.9) if way == "sgd" else torch.optim.AdamW(model.parameters(), 3e-3)
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 30, 1) if "warm" in way else 1)
    scaler = torch.amp.GradScaler("cpu", 2.0**125, enabled=way == "grad scaler", growth_interval=2)
    with monitor(tmp_path, *ALL, alert=ALERT, format="hdf5").start(model, optimizer):
        for step in range(60):
            optimizer.zero_grad()
            if step == 59 and scaler.is_enabled():
                scaler.update(1024.0)
            scaler.scale(loss() * (50 if step == 59 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if not scaler.is_enabled():
                schedule.step()
    assert {entry["step"] for entry in anomalies(tmp_path)} == {59}
