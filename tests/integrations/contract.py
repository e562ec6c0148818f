"""What every integration must do, tested against whichever framework a subclass trains with."""

import csv
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch import nn

from probe import ProbeError, compare_dumps, open_dump
from tests.support.forked import run_forked
from tests.support.kernel_faults import Kernels, aten, scaled
from tests.support.observing import bits
from tests.support.ranks import fork_ranks

BATCH, VALIDATION_BATCH, BATCHES = 4, 3, 4  # the last in an epoch; there are two epochs
MAX_NORM = 0.01
SHORT_SCHEDULE = {"wait": 0, "warmup": 1, "active": 1, "skip_first": 0}


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 2))


def loss_of(network, x):
    return network(x).float().square().mean()


def samples(count):
    return list(torch.randn(count, 8, generator=torch.Generator().manual_seed(count)))


def loaders():
    load = torch.utils.data.DataLoader
    return load(samples(BATCH * BATCHES), BATCH), load(samples(VALIDATION_BATCH), VALIDATION_BATCH)


@dataclass
class Job:
    """Two epochs with AdamW and clipping. It validates often, and leaves a checkpoint after the first epoch."""

    folder: Path
    options: dict | None = None  # of the hook or callback; None for a run without
    accumulate: int = 1
    resume: bool = False
    scale: float | None = None
    distributed: bool = False
    more: dict = field(default_factory=dict)


def passes(dump):
    """The step and the batch size of each recorded forward pass."""
    calls = (r for r in open_dump(dump).records(rank=0) if (r.op, r.phase) == ("GELU", "forward"))
    return [(record.step, record.inputs["0"].shape[0]) for record in calls]


def monitor_config(folder):
    return {"output_dir": folder, "monitors": {"module": {"targets": ["layers.1"]}, "weight_grad": {"enabled": True}}}


def monitored(folder, monitor, scope):
    """For each step, the norms in one scope."""
    norms = {}
    for path in sorted(folder.glob(f"rank_0/{monitor}_*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            if row["scope"] == scope:
                norms.setdefault(int(row["step"]), []).append(float(row["norm"]))
    return norms


class Contract:
    counts_micro_batches = False  # whether the framework's step count does
    resumes_at = BATCHES  # in micro-batches

    def make(self, **options):
        """The hook or callback."""
        raise NotImplementedError

    def train(self, job):
        """Returns the model."""
        raise NotImplementedError

    def record(self, folder, name, config=None, **job):
        config = {"dump_path": folder / name, **(config or {})}
        self.train(Job(folder, {"config": config, "monitor": monitor_config(folder / f"{name}-monitor")}, **job))
        return folder / name

    def test_steps_follow_the_framework_through_accumulation_validation_and_resume(self, tmp_path):
        steps = [batch if self.counts_micro_batches else batch // 2 for batch in range(2 * BATCHES)]
        whole = self.record(tmp_path, "whole", accumulate=2)
        assert passes(whole) == [(step, BATCH) for step in steps]
        updates = [r for r in open_dump(whole).records() if r.op == "Optimizer.AdamW.step"]
        assert [record.step for record in updates] == steps[1::2]
        assert all("grad.layers.0.weight" in record.inputs for record in updates)
        resumed = self.record(tmp_path, "resumed", {"step": [0, steps[-1]]}, accumulate=2, resume=True)
        assert passes(resumed) == [(step, BATCH) for step in steps if step == steps[-1]]
        assert list(monitored(tmp_path / "whole-monitor", "module", "forward")) == sorted(set(steps))
        seen = list(monitored(tmp_path / "resumed-monitor", "module", "forward"))
        assert seen == sorted(set(steps[self.resumes_at :]))

    def test_training_stays_bit_identical(self, tmp_path):
        def outcome(options):
            model = self.train(Job(tmp_path, options, accumulate=2, scale=1000.0))
            return bits([list(model.parameters()), torch.get_rng_state()])

        options = {
            "config": {"dump_path": tmp_path / "dump"},
            "monitor": monitor_config(tmp_path / "monitor"),
            "profiling": {"path": tmp_path / "traces", "level": 1, "schedule": SHORT_SCHEDULE},
        }
        assert outcome(options) == outcome(None)
        assert open_dump(tmp_path / "dump").complete
        (trace,) = (tmp_path / "traces").iterdir()
        assert "aten::gelu" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}

    def test_runs_with_different_loss_scales_agree_until_a_kernel_is_wrong(self, tmp_path):
        options = {"config": {"step": "0-1"}, "accumulate": 2}
        golden, target = self.record(tmp_path, "golden", **options), self.record(tmp_path, "a", scale=1000.0, **options)
        assert any("loss scale of 1000" in note for note in open_dump(target).notes)
        with Kernels({aten.gelu_backward: scaled(1.1)}):
            faulty = self.record(tmp_path, "faulty", scale=64.0, **options)
        for result in (compare_dumps(target, golden), compare_dumps(golden, target)):
            assert result.verdict == "agrees", (result, result.notes)
        assert compare_dumps(faulty, target).suspects[0].name == "Functional.gelu.0.backward"

        before, after = (monitored(tmp_path / "a-monitor", "weight_grad", scope) for scope in ("unclipped", "reduced"))
        without_scale = monitored(tmp_path / "golden-monitor", "weight_grad", "unclipped")
        assert len(before) == len(after) == BATCHES
        for step, norms in before.items():
            assert norms == pytest.approx(without_scale[step], rel=2**-7)  # AmpOptimWrapper brings bfloat16
            assert math.hypot(*norms) > 2 * MAX_NORM
            assert math.hypot(*after[step]) == pytest.approx(MAX_NORM, rel=1e-3)

    @pytest.mark.parametrize("ranks", [1, 2])
    def test_the_brake_ends_with_status_0_and_everything_written(self, tmp_path, ranks):
        options = {
            "config": {"dump_path": tmp_path / "dump"},
            "profiling": {"path": tmp_path / "traces", **SHORT_SCHEDULE, "active": 5},
            "monitor": monitor_config(tmp_path / "monitor"),
            "brake_step": 3,
        }
        for ending in on_ranks(ranks, lambda: self.train(Job(tmp_path, options, distributed=ranks > 1)), tmp_path):
            assert ending.status == 0, ending.err
        dump = open_dump(tmp_path / "dump")
        assert dump.complete and passes(tmp_path / "dump") == [(0, BATCH), (1, BATCH), (2, BATCH)]
        assert len(list((tmp_path / "dump").glob("step*/*.h5"))) == 3 * ranks
        assert {r.module for r in dump.records() if r.op == "GELU"} == {"layers.1"}
        assert list(monitored(tmp_path / "monitor", "weight_grad", "reduced")) == [0, 1, 2]
        traces = sorted(path.name.partition(".")[0] for path in (tmp_path / "traces").iterdir())
        assert traces == [f"rank{rank}" for rank in range(ranks)]

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"config": {"tsak": "tensor"}}, "Did you mean 'task'"),
            ({"monitor": {"monitors": {"wieght_grad": {}}}}, "weight_grad"),
            ({"profiling": {"level": 3}}, "no level 3"),
            ({"brake_step": 0}, "brake_step must be"),
        ],
        ids=["config", "monitor", "profiling", "brake_step"],
    )
    def test_a_bad_option_is_refused_at_set_up(self, options, message):
        with pytest.raises(ProbeError, match=message):
            self.make(**options)


def on_ranks(count, function, folder):
    """Runs it as a whole program on each rank, in the environment that torchrun would give."""
    if count == 1:
        return [run_forked(lambda: function() and 0, folder)]

    def program():
        os.environ["LOCAL_WORLD_SIZE"] = str(count)
        torch.distributed.init_process_group("gloo")
        function()

    return fork_ranks(count, program, folder)
