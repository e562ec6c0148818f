"""`check`, `overflow_check` and `compare` name the rank and the op, and are quiet about each healthy twin."""

import shutil

import pytest

from probe import compare_dumps
from probe.analysis.check import check_dump
from probe.analysis.overflow import check_overflow
from tests.ranks.scenarios import COLLECTIVES, SCENARIOS, SIZE, TASKS, WRAPPERS
from tests.support.ranks import launch


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    runs = launch(tmp_path_factory, SIZE, SCENARIOS)
    return lambda name, *inside: runs[name].folder.joinpath(*inside)


def first(result):
    assert result.verdict == "diverged", result
    return result.suspects[0].op, result.suspects[0].rank


def assert_quiet(result):
    assert (result.verdict, result.suspects) == ("agrees", []), result


def without_rank(folder, rank, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(f"rank{rank}.h5"))


def test_a_bad_kernel_on_one_rank(dumps):
    result = check_dump(dumps("bad_kernel faulty"))
    assert first(result) == ("Functional.gelu", 2) and len(result.suspects) == 1
    assert_quiet(check_dump(dumps("bad_kernel healthy")))


def test_a_bad_kernel_beneath_dtensor(dumps):
    result = check_dump(dumps("bad_kernel_on_a_shard faulty"))
    assert first(result) == ("Functional.linear", 1) and result.suspects[0].module == "up"
    assert_quiet(check_dump(dumps("bad_kernel_on_a_shard healthy")))


def test_several_processes_give_the_same_result(dumps):
    folder = dumps("nan_in_a_shard faulty")
    assert vars(check_overflow(folder, jobs=2)) == vars(check_overflow(folder))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("step", "name"), [*enumerate(COLLECTIVES)], ids=COLLECTIVES)
def test_a_result_is_verified_from_all_ranks_inputs(dumps, task, step, name):
    [suspect] = check_dump(dumps("damaged_result faulty", task), step=step).suspects
    assert suspect.op == f"Distributed.{name.split()[0]}"
    is_shared = task == "statistics" and name in ("reduce_scatter_tensor", "all_to_all_single")  # one total for all
    assert suspect.evidence["ranks"] == ([0, 1, 2] if is_shared else [1])
    twin = check_dump(dumps("damaged_result healthy", task), step=step)
    assert_quiet(twin)
    assert not [reason for reason in twin.details["not_checked"] if "collective" in reason]


@pytest.mark.parametrize("task", TASKS)
def test_a_sum_that_is_equally_wrong_on_every_rank(dumps, task):
    [suspect] = check_dump(dumps("equally_wrong_sum faulty", task)).suspects
    assert suspect.op == "Distributed.all_reduce" and suspect.evidence["ranks"] == [0, 1, 2]
    assert 1e-3 < suspect.evidence["error"] < 3e-3  # that of rounding to bfloat16
    assert_quiet(check_dump(dumps("equally_wrong_sum healthy", task)))


def test_the_finite_elements_of_a_sum_are_verified_beside_a_nan(dumps):
    result = check_dump(dumps("sum_of_a_nan"))
    assert not result.suspects and result.coverage.compared == SIZE


@pytest.mark.parametrize(
    ("name", "op", "rank", "reason"),
    [
        ("bad_kernel", "Functional.gelu", 2, "replay confirms it"),
        ("undivided_sum", "Distributed.all_reduce", 0, "a sum where a mean was meant"),
        ("unreduced_input_gradient", "Function.Copy", 0, ""),
        ("skipped_in_a_loop", "Distributed.all_reduce", 1, "skipped a collective"),
    ],
)
def test_compare_tells_a_fault_from_its_twin(dumps, name, op, rank, reason):
    result = compare_dumps(dumps(f"{name} faulty"), dumps(f"{name} healthy"))
    assert first(result) == (op, rank) and reason in result.suspects[0].reason, result.suspects
    assert len(result.suspects) == 1, result.suspects


def test_what_fsdps_buffers_held_before_is_no_difference(dumps):
    """Only the first has them filled with NaN."""
    assert not compare_dumps(dumps("fully_sharded", "statistics"), dumps("fsdp", "all")).suspects


def test_results_are_compared_even_if_a_rank_is_missing(dumps, tmp_path):
    result = check_dump(without_rank(dumps("damaged_result faulty", "statistics", "step0"), 2, tmp_path))
    assert result.suspects[0].op == "Distributed.all_reduce" and "not the same as on rank" in result.suspects[0].reason


@pytest.mark.parametrize("command", [check_dump, check_overflow])
def test_a_missing_rank_is_no_agreement(dumps, tmp_path, command):
    result = command(without_rank(dumps("changed_weight healthy"), 1, tmp_path))
    assert result.verdict == "inconclusive" and "rank 1 of step 0-1 is missing" in result.notes[0]


def test_a_skipped_collective_is_found_among_others_of_its_shape(dumps):
    [suspect] = check_dump(dumps("skipped_among_equals faulty")).suspects
    assert (suspect.name, suspect.rank) == ("Distributed.all_reduce.1.forward", 1) and "second" in suspect.code
    assert_quiet(check_dump(dumps("skipped_among_equals healthy")))


def test_a_skipped_collective_is_found_in_the_step_that_lacks_it(dumps):
    [suspect] = check_dump(dumps("skipped_in_one_step faulty")).suspects
    assert (suspect.op, suspect.step, suspect.rank) == ("Distributed.all_reduce", 1, 0)
    assert_quiet(check_dump(dumps("skipped_in_one_step healthy")))


@pytest.mark.parametrize(
    ("name", "op", "ranks", "parameter"),
    [
        ("changed_weight", "Linear", [1], "module.down.weight"),
        ("clipped_on_one_rank", "Optimizer.SGD.step", [2], "module.up.weight"),
        ("accumulation", "Optimizer.SGD.step", [1, 2], "module.up.weight"),
        ("forgotten_gradient", "Optimizer.SGD.step", [1, 2], "norm.weight"),
        ("one_odd_gradient", "Optimizer.SGD.step", [1], "norm.weight"),
        ("replicated_dtensor", "Linear", [2], "down.bias"),
    ],
)
def test_replicas_that_differ(dumps, name, op, ranks, parameter):
    [suspect] = check_dump(dumps(f"{name} faulty")).suspects
    assert (suspect.op, suspect.step, suspect.rank, suspect.evidence["ranks"]) == (op, 0, ranks[0], ranks)
    assert parameter in suspect.reason
    twin = check_dump(dumps(f"{name} healthy"))
    assert_quiet(twin)
    assert twin.details["across_ranks"]["replicas"]


@pytest.mark.parametrize("command", [check_dump, check_overflow])
@pytest.mark.parametrize(
    "path",
    ["fully_sharded/statistics", "fully_sharded/tensor", "hand_written_shards", "stages_that_start_alike"],
)
def test_shards_and_stages_are_no_replicas(dumps, command, path):
    assert_quiet(command(dumps(*path.split("/"))))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("step", [0, 1])
def test_ranks_that_share_no_gradient_do_not_agree(dumps, task, step):
    result = check_dump(dumps("past_the_wrapper faulty", task), step=step)
    assert result.verdict == "inconclusive" and "No replica was compared" in result.summary
    assert_quiet(check_dump(dumps("past_the_wrapper healthy", task), step=step))


def test_ranks_are_said_to_agree_only_if_replicas_were_compared(dumps):
    assert "the ranks agree" in check_dump(dumps("past_the_wrapper healthy", "statistics")).summary
    assert "the collectives are right" in check_dump(dumps("fully_sharded", "statistics")).summary


def test_ranks_that_all_end_in_nan_do_not_agree(dumps):
    result = check_dump(dumps("nan_past_a_mask faulty", "ddp"))
    assert result.verdict == "inconclusive" and "gives NaN" in result.summary


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_nan_spread_past_a_harmless_mask(dumps, wrapper):
    result = check_overflow(dumps("nan_past_a_mask faulty", wrapper))
    assert {(suspect.op, suspect.rank) for suspect in result.suspects} == {("Torch.sqrt", 2)}
    assert "spreads to rank 0-1 through Distributed." in result.suspects[0].reason
    for command in (check_overflow, check_dump):
        assert_quiet(command(dumps("nan_past_a_mask healthy", wrapper)))


@pytest.mark.parametrize(("name", "op"), [("nan_in_a_shard", "Torch.log"), ("nan_in_a_stage", "Torch.acos")])
def test_a_nan_is_followed_through_tensor_and_pipeline_parallelism(dumps, name, op):
    result = check_overflow(dumps(f"{name} faulty"))
    assert first(result) == (op, 1) and len(result.suspects) == 1, result.suspects
    assert "spreads to rank 0, 2" in result.suspects[0].reason
    assert_quiet(check_overflow(dumps(f"{name} healthy")))


def test_the_live_task_copes_with_results_that_come_later(dumps):
    result = check_overflow(dumps("other_tasks", "live"))
    assert first(result) == ("Torch.sqrt", 2) and not [note for note in result.notes if "probe failed" in note]


def test_ranks_without_statistics_do_not_agree(dumps):
    assert check_dump(dumps("other_tasks", "structure")).verdict == "inconclusive"


def test_a_nan_from_a_rank_that_was_not_recorded(dumps, tmp_path):
    result = check_overflow(without_rank(dumps("nan_past_a_mask faulty", "ddp"), 2, tmp_path))
    [suspect] = result.suspects
    assert suspect.op == "Distributed.all_reduce" and "may have come from rank 2" in suspect.reason


def test_a_sum_that_overflows_is_itself_the_suspect(dumps):
    [suspect] = check_overflow(dumps("overflowing_sum faulty")).suspects
    assert suspect.op == "Distributed.all_reduce" and "what every rank gave it is finite" in suspect.reason
    assert_quiet(check_overflow(dumps("overflowing_sum healthy")))
    assert check_dump(dumps("overflowing_sum faulty")).verdict == "inconclusive"  # a sketch leaves out Inf
