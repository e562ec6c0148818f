"""Steps pair by content. That finds a resumed run's place and passes over warm-ups, and never hides a fault.

A run is written as words, one for each step. "t2" trains on batch 2, "b2" stops after the backward pass and clears the
gradients, "f2" only calls the model, "log" calls no module, and "-" does nothing. Batch "z" is all zeros.
"""

import contextlib
import functools
import itertools
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.faults.kernels import Kernel, Swapped, aten, scaled
from probe import PrecisionDebugger, ProbeError, compare_dumps, open_dump
from probe.cli import main
from tests.support.ranks import launch

WHOLE = "t0 t1 t2 t3"
BATCHES = {str(n): torch.randn(8, 16, generator=torch.Generator().manual_seed(n)) for n in range(10)}
BATCHES["z"] = torch.zeros(8, 16)
OPTIMIZERS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def perform(word, model, optimizer):
    if word == "log":
        next(model.parameters()).detach().norm()
    elif word != "-":
        x = BATCHES[word[1]]
        with torch.set_grad_enabled(word[0] != "f"):
            loss = model(x.to(next(model.parameters()).dtype)).float().square().mean()
        if word[0] != "f":
            loss.backward()
        if word[0] == "t":
            optimizer.step()
        optimizer.zero_grad()


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def record_run(path, words, *, before="", loses=None, faulty=None, dtype=None, kind="adam", lr=0.01, **config):
    """`before` is what the run did up to its checkpoint, in float32. `faulty` is a step with a wrong kernel."""
    model = new_model()
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=lr, foreach=True)
    for word in before.split():
        perform(word, model, optimizer)
    weights, state = model.state_dict(), optimizer.state_dict()
    model = new_model().to(dtype)
    optimizer = OPTIMIZERS[kind](model.parameters(), lr=lr, foreach=True)
    if loses != "weights":
        model.load_state_dict(weights)
    if loses != "state":
        optimizer.load_state_dict(state)
    if loses == "a matrix":
        nn.init.normal_(model[2].weight)
    if loses == "precision":
        model[0].weight.data *= 1.0001
        model[2].weight.data *= 1.0001
    debugger = PrecisionDebugger(dump_path=path, **config)
    for step, word in enumerate(words.split()):
        kernel = Swapped(Kernel((aten.gelu,), scaled(1.01), "1"), model) if step == faulty else contextlib.nullcontext()
        with debugger.record(model), kernel:
            perform(word, model, optimizer)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("steps"), itertools.count()
    return functools.cache(lambda words, **how: record_run(folder / str(next(numbers)), words, **how))


def slow(*case):
    """A further case of a kind that the quick ones cover."""
    return pytest.param(*case, marks=pytest.mark.slow)


def paired(result):
    return [(pair["target"], pair["golden"]) for pair in result.details["steps"]]


def assert_agree_both_ways(ours, theirs, steps):
    for result, wanted in (
        (compare_dumps(ours, theirs), steps),
        (compare_dumps(theirs, ours), [s[::-1] for s in steps]),
    ):
        assert (result.verdict, paired(result)) == ("agrees", wanted), str(result)


# ---- a resumed run ----


@pytest.mark.parametrize("how", [{}, slow({"kind": "sgd"}), slow({"level": "L0"}), slow({"level": "L1"})], ids=str)
def test_a_resumed_run_finds_its_place(run, how):
    assert_agree_both_ways(run("t2 t3", before="t0 t1", **how), run(WHOLE, **how), [(0, 2), (1, 3)])


def test_the_verdict_says_which_steps_were_paired(run):
    assert "Note: step 0-1 of the target was paired with step 2-3 of the golden" in str(
        compare_dumps(run("t2 t3", before="t0 t1"), run(WHOLE))
    )
    same = compare_dumps(run(WHOLE), run(WHOLE))
    assert paired(same) == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert ["the same recording" in note for note in same.notes] == [True]


@pytest.mark.slow
def test_a_run_resumed_near_the_end_and_one_step_of_a_resumed_run(run):
    assert_agree_both_ways(run("t3", before="t0 t1 t2"), run(WHOLE), [(0, 3)])
    result = compare_dumps(run("t2 t3", before="t0 t1") / "step1", run(WHOLE))
    assert (result.verdict, paired(result)) == ("agrees", [(1, 3)])


@pytest.mark.parametrize(
    ("fault", "cause", "name"),
    [
        ({"loses": "state"}, "training state", "Optimizer.Adam.step.0.forward"),
        ({"loses": "weights"}, "weights", "Functional.linear.0.forward"),
        slow({"loses": "a matrix"}, "weights", "Functional.linear.1.forward"),
        slow({"loses": "precision"}, "weights", "Functional.linear.0.forward"),
        ({"faulty": 0}, "computation", "Functional.gelu.0.forward"),
    ],
    ids=str,
)
def test_a_fault_in_the_first_resumed_step(run, fault, cause, name):
    result = compare_dumps(run("t2 t3", before="t0 t1", **fault), run(WHOLE))
    first = result.suspects[0]
    assert (paired(result)[0], first.step, first.cause, first.name) == ((0, 2), 0, cause, name)


@pytest.mark.parametrize(("words", "batch"), [("t0 t1", 0), slow("t1 t2", 1), slow("t3 t4", 3)])
def test_a_resumed_run_whose_loader_is_in_the_wrong_place(run, words, batch):
    result = compare_dumps(run(words, before="t0 t1"), run(WHOLE))
    assert (paired(result)[0], result.suspects[0].cause) == ((0, 2), "input data")
    assert f"step 0 of the target has the data of the golden's step {batch}, and not that of its step 2" in result.notes


@pytest.mark.parametrize("kind", ["sgd", slow("adam")])
def test_where_every_batch_is_the_same_the_weights_tell(run, kind):
    whole = run("t0 t0 t0 t0", kind=kind)
    assert_agree_both_ways(run("t0 t0", before="t0 t0", kind=kind), whole, [(0, 2), (1, 3)])


@pytest.mark.parametrize(
    ("lr", "batches"), [(0.01, "0123"), slow(0.01, "0000"), slow(1e-5, "0123"), slow(1e-5, "0000")]
)
def test_a_run_resumed_in_bfloat16(run, lr, batches):
    """With the small rate, a step moves the weights by less than they are rounded."""
    words = [f"t{batch}" for batch in batches]
    resumed = run(" ".join(words[2:]), before=" ".join(words[:2]), dtype=torch.bfloat16, lr=lr)
    result = compare_dumps(resumed, run(" ".join(words), lr=lr))
    assert paired(result) == [(0, 2), (1, 3)]
    assert [suspect.cause for suspect in result.suspects[:1]] == ([] if lr == 0.01 else ["lost precision"])
    assert result.verdict != "inconclusive"


@pytest.mark.slow
def test_a_bfloat16_run_that_is_resumed_from_weights_of_its_own(tmp_path, run):
    model = new_model().bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach=True)
    debugger = PrecisionDebugger(dump_path=tmp_path)
    for word in ("t0", "t1", "t2", "t3", "t4", "t5"):
        perform(word, model, optimizer)
    with debugger.record(model):
        perform("t6", model, optimizer)
    assert_agree_both_ways(tmp_path, run("t0 t1 t2 t3 t4 t5 t6"), [(0, 6)])


def with_a_total(path, first, *, numbered=False, trains_on_it=False, faulty=None):
    """As Transformers' Trainer adds up the loss for its log. The sum is in no checkpoint."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first):
        perform(f"t{step}", model, optimizer)
    debugger, total = PrecisionDebugger(dump_path=path), torch.zeros(())
    debugger.set_init_step(first if numbered else 0)
    for step in range(first, 3):
        kernel = (
            Swapped(Kernel((aten.gelu,), scaled(1.001), "1"), model) if step == faulty else contextlib.nullcontext()
        )
        with debugger.record(model), kernel:
            loss = model(BATCHES[str(step)]).square().mean()
            total += loss.detach()
            (total / 10).item()
            (loss + total if trains_on_it else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
    return path


@pytest.mark.parametrize("numbered", [False, slow(True)])
def test_a_total_for_the_log_starts_anew(tmp_path, numbered):
    whole, resumed = with_a_total(tmp_path / "whole", 0), with_a_total(tmp_path / "resumed", 1, numbered=numbered)
    assert_agree_both_ways(resumed, whole, [(step - 1 + numbered, step) for step in (1, 2)])
    assert "running total in Tensor.add_.0.forward" in str(compare_dumps(resumed, whole))
    faulty = compare_dumps(with_a_total(tmp_path / "faulty", 1, numbered=numbered, faulty=2), whole)
    assert [suspect.name for suspect in faulty.suspects] == ["Functional.gelu.0.forward"]


def test_a_total_that_the_loss_uses_must_be_restored(tmp_path):
    resumed, whole = (with_a_total(tmp_path / str(first), first, trains_on_it=True) for first in (1, 0))
    first = compare_dumps(resumed, whole).suspects[0]
    assert (first.name, first.cause) == ("Tensor.add_.0.forward", "input data")


def on_two_ranks(words, before, loses, folder):
    record_run(folder, words, before=before, loses=loses)


@pytest.mark.slow
def test_several_ranks(tmp_path_factory):
    jobs = {"whole": (WHOLE, "", None), "resumed": ("f9 t2 t3", "t0 t1", None), "faulty": ("t2 t3", "t0 t1", "state")}
    scenarios = {name: functools.partial(on_two_ranks, *job) for name, job in jobs.items()}
    whole, resumed, faulty = (ran.folder for ran in map(launch(tmp_path_factory, 2, scenarios, forked=True).get, jobs))
    assert open_dump(whole).ranks == [0, 1]
    assert_agree_both_ways(resumed, whole, [(1, 2), (2, 3)])
    assert compare_dumps(faulty, whole).suspects[0].cause == "training state"
    (resumed / "step2/rank1.h5").unlink()
    assert compare_dumps(resumed, whole).verdict == "inconclusive"


def test_files_of_format_1(tmp_path):
    """Release 0.1.0 recorded "t0 t1", and "t1" from a checkpoint."""
    with tarfile.open(Path(__file__).with_name("resumed_in_format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    assert_agree_both_ways(tmp_path / "resumed", tmp_path / "whole", [(0, 1)])


# ---- extra steps ----


@pytest.mark.parametrize(
    ("words", "plain", "steps"),
    [
        ("f9 t0 t1", "t0 t1", [1, 2]),
        slow("f9 f8 f0 t0 t1", "t0 t1", [3, 4]),
        slow("b9 t0 t1", "t0 t1", [1, 2]),
        slow("b0 t0 t1", "t0 t1", [1, 2]),
        slow("b0 t0 t0", "t0 t0", [1, 2]),
        slow("- t0 t1", "t0 t1", [1, 2]),
        slow("log t0 t1", "t0 t1", [1, 2]),
        slow("t0 - t1", "t0 t1", [0, 2]),
        slow("t0 - t0 t0", "t0 t0 t0", [0, 2, 3]),
        slow("t0 log t1", "t0 t1", [0, 2]),
        slow("t0 f9 f8 f7 t1", "t0 t1", [0, 4]),
        ("t0 t1 log", "t0 t1", [0, 1]),
        ("fz f0 f1", "f0 f1", [1, 2]),
        slow("f0 f0 f0 f1", "f0 f1", [2, 3]),
        slow("log f0 - f1", "f0 f1", [1, 3]),
    ],
    ids=str,
)
def test_an_extra_step_shifts_nothing(run, words, plain, steps):
    for target, golden in ((words, plain), (plain, words)):
        result = compare_dumps(run(target), run(golden))
        assert result.verdict in ("identical", "agrees"), str(result)
        assert [pair[target == plain] for pair in paired(result)] == steps


@pytest.mark.parametrize(("words", "plain"), [slow("f9 t0 t1", "t0 t1"), ("f0 f0 f1", "f0 f1"), ("f9 f0 f1", "f0 f1")])
def test_a_fault_just_after_a_warm_up(run, words, plain):
    assert compare_dumps(run(words), run(plain)).verdict == "agrees"
    first = compare_dumps(run(words, faulty=1), run(plain)).suspects[0]
    assert (first.name, first.step) == ("Functional.gelu.0.forward", 1)


@pytest.mark.slow
def test_a_warm_up_against_bfloat16_and_before_other_data(run):
    result = compare_dumps(run("f9 t0 t1", dtype=torch.bfloat16), run("t0 t1"))
    assert (result.verdict, paired(result)) == ("agrees", [(1, 0), (2, 1)])
    first = compare_dumps(run("f9 t5 t1"), run("t0 t1")).suspects[0]
    assert (first.cause, first.step) == ("input data", 1)


# ---- what pairing must not hide ----


@pytest.mark.parametrize(
    ("words", "golden", "step"),
    [
        ("t1 t2 t3", WHOLE, 0),
        slow("t0 t2 t3", WHOLE, 1),
        slow("t0 t0 t1 t2 t3", WHOLE, 1),
        slow("t0 t2 t1 t3", WHOLE, 1),
        slow("t0 f9 t1", "t0 f8 t1", 1),
        ("f1 f2 f3", "f0 f1 f2", 0),
        slow("f9 f0 f1", "f0 f1 f2", 0),
        slow("f0 f0 f1", "f0 f1 f2", 1),
        slow("f0 f2", "f0 f1 f2", 1),
        slow("f0 f9 f1", "f0 f1", 1),
    ],
    ids=str,
)
def test_a_skipped_or_repeated_batch_is_other_data(run, words, golden, step):
    first = compare_dumps(run(words), run(golden)).suspects[0]
    assert (first.cause, first.step) == ("input data", step)


@pytest.mark.parametrize(
    ("words", "how", "golden", "doubt"),
    [
        ("f1 f2", {}, "f0 f1 f2", "the target lacks the golden's first steps"),
        ("f0 - f2", {}, "f0 f1 f2", "the target has nothing in step 1"),
        ("f0", {}, "f0 f0 f0", "the target ends after step 0"),
        slow("f9 t0", {}, "t0 t1", "the target ends after step 1"),
        ("t2", {"before": "t0 t1"}, WHOLE, "the target ends after step 0"),
        slow("t0 t1", {}, "t0 t1 f9", "the target ends after step 1"),
    ],
    ids=str,
)
def test_work_that_the_target_lacks_rules_out_agreement(run, words, how, golden, doubt):
    result = compare_dumps(run(words, **how), run(golden))
    assert result.verdict == "inconclusive" and doubt in result.summary


def test_a_skipped_first_batch_where_rounding_hides_the_update(run):
    how = {"kind": "sgd", "lr": 1e-4}
    result = compare_dumps(run("t1 t2 t3", dtype=torch.bfloat16, level="L0", **how), run(WHOLE, level="L0", **how))
    assert result.verdict == "inconclusive" and "may have skipped a batch" in result.summary


def test_a_first_update_that_is_left_out_is_no_warm_up(run):
    first = compare_dumps(run("b0 t0 t0"), run("t0 t0 t0")).suspects[0]
    assert (first.cause, first.step) == ("training state", 0)


def test_inference_that_counts_its_steps_from_another_number(run):
    result = compare_dumps(run("- f0 f1 f2", step="1-3"), run("f0 f1 f2"))
    assert (result.verdict, paired(result)) == ("identical", [(1, 0), (2, 1), (3, 2)])


def test_steps_that_were_not_recorded_keep_their_numbers(run):
    result = compare_dumps(run(WHOLE, step=(0, 3)), run(WHOLE))
    assert (result.verdict, paired(result)) == ("agrees", [(0, 0), (3, 3)])


# ---- chosen steps and ranks ----


def test_a_chosen_step_finds_its_partner_among_all(run, capsys):
    resumed = run("t2 t3", before="t0 t1", faulty=0)
    assert main(["compare", str(resumed), str(run(WHOLE)), "--step", "0", "--rank", "0"]) == 1
    assert "the verdict speaks only for step 0 of rank 0" in capsys.readouterr().out
    result = compare_dumps(run("t2 t3", before="t0 t1"), run(WHOLE), step=1)
    assert (result.verdict, paired(result)) == ("identical", [(1, 3)])
    assert compare_dumps(run("f9 t0 t1"), run("t0 t1"), step="0-1").verdict == "inconclusive"
    for wrong, message in (({"step": "1,7"}, "has no step 7"), ({"rank": 1}, "has no rank 1"), ({"step": "x"}, "4-6")):
        with pytest.raises(ProbeError, match=message):
            compare_dumps(resumed, run(WHOLE), **wrong)


def test_a_chosen_rank(tmp_path):
    both = Path(__file__).parents[2] / "ranks/version1"
    shutil.copytree(both, tmp_path / "one", ignore=shutil.ignore_patterns("rank1.h5"))
    assert compare_dumps(both, tmp_path / "one", rank=0).verdict == compare_dumps(both, both).verdict == "identical"
    assert compare_dumps(both, tmp_path / "one", rank=1).verdict == "inconclusive"
    assert compare_dumps(tmp_path / "one", tmp_path / "one", step=0).verdict == "inconclusive"
