"""`msprobe anomalies` in the terminal."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from probe.cli import main
from tests.monitor.models import batch, mlp, run, train
from tests.monitor.outputs import ALERT, ALL, anomalies, monitor
from tests.support.forked import run_forked

MINDSTUDIO = Path(__file__).parent / "mindstudio"


@pytest.fixture
def analyse(tmp_path, capsys):
    def call(folder, *options, status=0):
        assert main(["anomalies", "-d", str(folder), "-o", str(tmp_path / "result"), *map(str, options)]) == status
        call.out, call.err = capsys.readouterr()
        return status == 2 or json.loads((tmp_path / "result/anomaly_analyse.json").read_text())

    return call


def test_mindstudios_anomalies_come_in_its_order_and_form(analyse):
    """`order.json` holds the keys of mindstudio-probe's own analysis."""
    order = json.loads((MINDSTUDIO / "order.json").read_text())
    entries = {k: v for path in MINDSTUDIO.glob("*/*/anomaly.json") for k, v in json.loads(path.read_text()).items()}
    found = analyse(MINDSTUDIO / "anomaly_detected", "-k", 100)
    assert found == entries and list(found) == order
    assert list(analyse(MINDSTUDIO)) == order[:8] and "has no gradient, which is no fault" in analyse.out
    assert analyse(MINDSTUDIO, "-s", 9) == {} and "in the chosen steps (9)" in analyse.out
    assert list(analyse(MINDSTUDIO, "-s", "[2, 3]", "--topk", 3)) == [k for k in order if entries[k]["step"] == 2][:3]
    assert analyse.out.startswith("First anomaly: step 2, rank 1") and len(analyse.out.splitlines()) == 7


def test_causes_come_first(tmp_path, analyse):
    fields = ("step", "micro_step", "kind", "vpp_stage", "pp_stage", "call_id")
    order = [
        (1, 0, "actv", 0, 0, 5),
        (1, 0, "actv", 0, 0, 9),
        (1, 0, "actv", 0, 1, 0),
        (1, 0, "actv", 1, 0, 0),
        (1, 0, "actv_grad", 1, 0, 7),
        (1, 0, "acc_grad", 0, 1, 3),
        (1, 0, "actv_grad", 0, 0, 1),
        (1, 1, "actv", 0, 0, 0),
        (1, 1, "post_grad", 0, 0, 4),
        (1, 1, "exp_avg", 0, 0, 0),
        (10, 0, "actv", 0, 0, 0),
    ]
    for rank in range(2):
        own = [(str(index), dict(zip(fields, place, strict=True))) for index, place in enumerate(order)]
        random.Random(rank).shuffle(own)
        rest = {"rank": rank, "group_mates": [0, 1]}
        entries = {
            k: v | rest | {"tag_name": f"{k}/{v['kind']}", "message": k} for k, v in own if v["pp_stage"] == rank
        }
        (tmp_path / f"rank{rank}").mkdir()
        (tmp_path / f"rank{rank}/anomaly.json").write_text(json.dumps(entries))
    assert [int(entry["message"]) for entry in analyse(tmp_path, "-k", 20).values()] == list(range(len(order)))


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda text: text[:800], 2),
        (lambda text: text.replace('"step": 0', '"step": "x"', 1), 15),
        (lambda text: "[]", 0),
        (lambda text: "", 0),
        (lambda text: "[" * 100_000, 0),
    ],
)
def test_a_damaged_file_is_reported_and_the_rest_kept(tmp_path, analyse, damage, kept):
    shutil.copytree(MINDSTUDIO / "anomaly_detected", folder := tmp_path / "in")
    (path := folder / "rank0/anomaly.json").write_text(damage(path.read_text()))
    ranks = [entry["rank"] for entry in analyse(folder, "-k", 100).values()]
    assert (ranks.count(0), ranks.count(1)) == (kept, 37) and f"Damaged: {path}" in analyse.out
    if not kept:
        analyse(path.parent, "--json", status=3)
        assert json.loads(analyse.out)["damaged"][0]["path"] == str(path)


def test_rules_on_mindstudios_statistics(analyse):
    first, *_ = analyse(MINDSTUDIO / "monitor_v2", "--rule", "AnomalyTurbulence:threshold=5,warmup=1").values()
    assert (first["step"], first["rank"], first["tag_name"]) == (2, 1, ".input.0/rank1/actv")
    assert analyse(MINDSTUDIO / "monitor_v2", "-s", "0-1") == {} and "still warming up" in analyse.out
    assert next(iter(analyse(MINDSTUDIO / "monitor_v2").values()))["step"] == 2 and "gross jumps" in analyse.out


@pytest.mark.parametrize("kind", ["csv", "hdf5"])
def test_rules_find_afterwards_what_they_find_live(tmp_path, analyse, kind):
    run(monitor(out := tmp_path / "out", *ALL, alert=ALERT, format=kind), 16, spike_at=13)
    (tmp_path / "config.json").write_text(json.dumps({"alert": ALERT}))
    live, later = anomalies(out), analyse(out, "-c", tmp_path / "config.json", "-k", 1000).values()
    assert len(live) > 20 and next(iter(later)) == live[0]
    assert {(a["step"], a["tag_name"], a["message"]) for a in later} == {
        (a["step"], a["tag_name"], a["message"]) for a in live
    }


def test_damaged_statistics(tmp_path, analyse):
    run(monitor(out := tmp_path / "out", "weight_grad", options={"ops": ["norm"]}), 13, spike_at=12)
    (out / "rank_0/weight_grad_step0-0.csv").write_text("vpp_stage,step,module_name,scope,norm\n-1,zero\n")
    (out / "rank_1").mkdir()
    (out / "rank_1/monitor.h5").write_bytes((MINDSTUDIO.parent / "version1/rank_0/monitor.h5").read_bytes()[:3000])
    assert {entry["step"] for entry in analyse(out).values()} == {12}
    assert analyse.out.count("Damaged: ") == 2


@pytest.mark.parametrize("kind", ["csv", "hdf5"])
@pytest.mark.parametrize(
    ("factor", "rules"),
    [(1, ALERT["rules"]), (1e4, ALERT["rules"]), (torch.nan, ALERT["rules"][1:])],
    ids=["healthy", "a jump during warm-up", "NaN without its rule"],
)
def test_an_empty_file_is_not_trusted_over_the_statistics(tmp_path, analyse, kind, factor, rules):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(out := tmp_path / "out", *ALL, alert={"rules": rules}, format=kind).start(model, optimizer):
        for step in range(5):
            optimizer.zero_grad()
            model(batch(step) * (factor if step == 4 else 1)).square().mean().backward()
            optimizer.step()
    assert anomalies(out) == []
    assert {entry["step"] for entry in analyse(out).values()} == (set() if factor == 1 else {4})


@pytest.mark.parametrize("kind", ["csv", "hdf5"])
def test_the_overflows_of_a_loss_scale_stay_quiet(tmp_path, analyse, kind):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = torch.optim.Adam(model.parameters())
    with monitor(out := tmp_path / "out", *ALL, alert=ALERT, format=kind).start(model, optimizer):
        for step in range(9):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(step)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**22 and analyse(out) == {}


def test_a_run_in_which_nothing_was_judged(tmp_path, analyse):
    run(monitor(tmp_path / "nothing", alert=ALERT), 3)
    analyse(tmp_path / "nothing", status=3)
    assert analyse.out.startswith("Nothing was judged")
    run(monitor(out := tmp_path / "out", "module", alert=ALERT), 3)
    assert analyse(out) == {}
    analyse(out, "-s", 9, status=3)
    analyse(out, "--rule", "AnomalyTurbulence:threshold=5", status=3)
    run(monitor(tmp_path / "events", "module", alert=ALERT, format="tensorboard"), 3)
    assert analyse(tmp_path / "events") == {}


def test_bad_usage(tmp_path, analyse):
    for folder, options, message in [
        (tmp_path / "absent", [], "does not exist"),
        (tmp_path, [], "no anomaly.json and no statistics"),
        (MINDSTUDIO, ["-k", 0], "at least 1"),
        (MINDSTUDIO, ["-s", "[one]"], "--step must be"),
        (MINDSTUDIO, ["--rule", "AnomalyNan"], "no statistics"),
        (MINDSTUDIO / "monitor_v2", ["--rule", "AnomalyNan:5"], "must be written like"),
        (MINDSTUDIO / "monitor_v2", ["--rule", "Nope"], "Unknown rule"),
    ]:
        analyse(folder, *options, status=2)
        assert message in analyse.err


def test_it_needs_no_torch_and_writes_beside_its_input(tmp_path):
    shutil.copytree(MINDSTUDIO / "monitor_v2", tmp_path / "in")
    code = "import sys; from probe.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "anomalies", tmp_path / "in", "--html"]
    subprocess.run(command, check=True, cwd=MINDSTUDIO.parents[2])
    assert (tmp_path / "in/anomalies.html").exists() and (tmp_path / "in/anomaly_analyse.json").exists()


def test_the_text_explains_its_names(tmp_path, analyse, caplog):
    run(monitor(out := tmp_path / "out", *ALL, alert=ALERT), 13, spike_at=12)
    analyse(out, "-k", 1000)
    assert analyse.out.startswith("First anomaly: step 12, rank 0, the model's input.0 (forward)\n")
    assert "anomaly at step 12 on rank 0 in the model's input.0 (activation): " in caplog.text
    for meaning in ("activation's gradient", "gradient before reduction", "gradient at the optimizer", "first moment"):
        assert meaning in analyse.out
    assert not re.search(r"actv|_grad\b|\bcall\b|reduced|\s\.\w|\brun\b", analyse.out)


def program(folder, steps, spike_at=None, *, first_step=None, **config):
    """In a process of its own, as a second run of a script is."""

    def script():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        with monitor(folder, "module", alert=ALERT, **config).start(model, optimizer) as watching:
            if first_step is not None:
                watching.set_init_step(first_step)
            train(model, optimizer, steps, spike_at)

    assert not run_forked(script).status


@pytest.mark.parametrize("kind", ["csv", "hdf5", "tensorboard"])
def test_a_later_run_in_one_folder_is_told_by_its_own_steps(tmp_path, analyse, kind):
    for steps, spike_at in ((5, None), (3, None), (13, 12)):
        program(out := tmp_path / "out", steps, spike_at, format=kind)
    for folder in (out, out / "anomaly_detected", out / "anomaly_detected/rank0/anomaly.json"):
        assert next(iter(analyse(folder).values()))["step"] == 20
        assert analyse.out.startswith("First anomaly: step 20 (step 12 of run 3), rank 0")
        assert "3 runs: run 2 begins at step 5 (its own step 0), run 3 begins at step 8 (its" in analyse.out
        assert analyse.out.endswith("Find the op: msprobe dump --step 11-12 --rank 0 SCRIPT\n")
    analyse(out, "--json")
    assert "holds 3 runs" in json.loads(analyse.out)["notes"][-1]


@pytest.mark.parametrize("earlier_steps", [10, 30])
def test_a_run_that_numbers_its_own_steps_keeps_them(tmp_path, analyse, earlier_steps):
    program(out := tmp_path / "out", earlier_steps)
    program(out, 13, 12, first_step=10)
    analyse(out)
    repeats = earlier_steps > 22
    assert analyse.out.startswith(f"First anomaly: step 22 ({'in run 1 or ' if repeats else ''}in run 2), rank 0")
    assert ("A later run repeated steps" in analyse.out) == repeats
    assert analyse.out.endswith("--step 21-22 --rank 0 SCRIPT  # if it resumes at step 10, give --step 11-12\n")


def test_one_program_that_monitors_twice_counts_on(tmp_path, analyse):
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 1e-4)
    watching = monitor(out := tmp_path / "out", "module", alert=ALERT)
    for _ in range(2):
        with watching.start(model, optimizer):
            train(model, optimizer, 2)
    assert analyse(out) == {} and "runs" not in analyse.out
    with monitor(out, "module", alert=ALERT).start(model, optimizer):
        train(model, optimizer, 13, spike_at=12)
    analyse(out)
    assert analyse.out.startswith("First anomaly: step 16 (in run 2)") and "dump --step 15-16 " in analyse.out


def test_a_damaged_list_of_runs_is_named(tmp_path, analyse):
    run(monitor(out := tmp_path / "out", "module", alert=ALERT), 13, spike_at=12)
    (out / "rank_0/runs.jsonl").write_text('[]\n{"first_step": "x", "earlier_end": 1, "offset": 0}\n{"first_st')
    analyse(out)
    assert "runs.jsonl has lines that cannot be read" in analyse.out and "dump --step 11-12 " in analyse.out
