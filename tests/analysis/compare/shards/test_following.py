"""Two jobs of the same ranks: the suspect is where the error began, and nothing that merely received it."""

import shutil

import pytest

from probe import compare_dumps
from tests.analysis.compare.shards.jobs import blamed

GELU = "Functional.gelu.1.forward"


@pytest.mark.parametrize("style", ["ddp", "by_hand", "dtensor", "fsdp", "pipeline", "schedule"])
def test_a_job_in_another_precision_raises_no_alarm(dump, style):
    result = compare_dumps(dump(style, dtype="bfloat16"), dump(style))
    assert result.verdict == "agrees", result
    assert result.coverage.target_only == 0


@pytest.mark.parametrize(("style", "rank"), [("ddp", 1), ("by_hand", 1), ("dtensor", 1), ("fsdp", 1), ("two_d", 3)])
def test_a_bad_kernel_on_one_rank_is_the_only_suspect(dump, style, rank):
    result = compare_dumps(dump(style, "gelu"), dump(style))
    assert blamed(result) == [(GELU, rank)]
    assert result.suspects[0].module.endswith("blocks.1")


def test_what_a_fault_spoils_on_other_ranks_is_counted(dump):
    target, golden = dump("ddp", "gelu"), dump("ddp")
    alone = compare_dumps(target / "step0/rank1.h5", golden / "step0/rank1.h5")
    assert compare_dumps(target / "step0", golden / "step0").suspects[0].spoils > alone.suspects[0].spoils


@pytest.mark.parametrize(("fault", "phase"), [("gelu", "forward"), ("gelu_backward", "backward")])
def test_an_error_is_followed_both_ways_along_a_pipeline(dump, fault, phase):
    assert blamed(compare_dumps(dump("pipeline", fault), dump("pipeline"))) == [(f"Functional.gelu.0.{phase}", 1)]


def test_an_error_is_followed_through_torchs_own_schedule(dump):
    result = compare_dumps(dump("schedule", "gelu"), dump("schedule"))
    assert {(suspect.op, suspect.rank) for suspect in result.suspects} == {("Functional.gelu", 1)}


def test_a_flip_on_one_rank_is_no_fault_of_another(dump):
    result = compare_dumps(dump("experts", dtype="bfloat16"), dump("experts"))
    assert not result.suspects and [flip["rank"] for flip in result.details["flips"]] == [1]
    assert any("all_to_all_single" in name for name in result.details["unmatched"]["target"])


def test_a_bad_gradient_is_followed_through_all_reduce(dump):
    assert blamed(compare_dumps(dump("averaged", "gelu_backward"), dump("averaged"))) == [
        ("Functional.gelu.1.backward", 1)
    ]


def test_without_records_of_collectives_the_earliest_rank_is_blamed(dump):
    result = compare_dumps(dump("ddp", "gelu", level="L0"), dump("ddp", level="L0"))
    assert [(suspect.module, suspect.rank) for suspect in result.suspects] == [("module.blocks.1", 1)]


def test_a_sum_where_a_mean_was_meant(dump):
    result = compare_dumps(dump("averaged", "sum"), dump("averaged"))
    (first,) = result.suspects  # and not one for each parameter
    assert (first.name, first.step, first.cause) == ("Distributed.all_reduce.0.forward", 0, "argument")
    assert "reduce is 'sum', and in the golden 'avg'" in first.reason and first.evidence["ranks"] == [0, 1]


def test_a_collective_whose_inputs_agree_is_itself_the_suspect(dump):
    (suspect,) = compare_dumps(dump("ddp", "summing_hook"), dump("ddp")).suspects
    assert suspect.op == "Distributed.reduce_gradients" and "a sum where a mean" in suspect.reason


def test_a_result_that_is_damaged_on_one_rank(dump):
    result = compare_dumps(dump("averaged", "lossy_link"), dump("averaged"))
    assert {(suspect.op, suspect.rank) for suspect in result.suspects} == {("Distributed.all_reduce", 1)}


def test_a_missing_all_reduce(dump):
    (suspect,) = compare_dumps(dump("by_hand", "no_reduce"), dump("by_hand")).suspects
    assert suspect.module == "blocks.0.down" and suspect.evidence["ranks"] == [0, 1]
    assert "the golden runs Distributed.all_reduce" in suspect.reason


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_the_first_differing_bit_is_that_of_the_rank_that_made_it(dump, style):
    golden = dump(style) / "step0"
    assert blamed(compare_dumps(dump(style, "gelu") / "step0", golden, bitwise=True)) == [(GELU, 1)]
    assert compare_dumps(golden, golden, bitwise=True).verdict == "identical"


@pytest.fixture
def without(tmp_path):
    def copy(source, name, *lost):
        shutil.copytree(source, tmp_path / name)
        for pattern in lost:
            for file in (tmp_path / name).glob(pattern):
                file.unlink()
        return tmp_path / name

    return copy


@pytest.mark.parametrize(
    ("in_target", "in_golden", "message"),
    [
        (["*/rank1.h5"], [], "only the golden has rank 1"),
        ([], ["*/rank1.h5"], "only the target has rank 1"),
        (["step1/rank1.h5"], [], "only the golden has rank 1 of step 1"),
        (["*/rank1.h5"], ["*/rank1.h5"], "rank 1 of step 0-1 is missing from the target and the golden"),
    ],
)
def test_a_missing_rank_rules_out_agreement(dump, without, in_target, in_golden, message):
    result = compare_dumps(without(dump("averaged"), "a", *in_target), without(dump("averaged"), "b", *in_golden))
    assert result.verdict == "inconclusive" and message in result.summary and message in result.notes


def test_ranks_left_out_on_purpose_are_a_note(dump):
    result = compare_dumps(*(dump("ddp", dtype=dtype) / "step0/rank0.h5" for dtype in ("bfloat16", "float32")))
    assert result.verdict == "agrees" and any("rank 1 of step 0 was left out" in note for note in result.notes)


@pytest.mark.parametrize(("style", "op"), [("ddp", "Distributed.all_reduce"), ("pipeline", "Distributed.recv")])
def test_an_error_from_a_rank_that_was_not_recorded_says_so(dump, without, style, op):
    result = compare_dumps(without(dump(style, "gelu"), "a", "*/rank1.h5"), without(dump(style), "b", "*/rank1.h5"))
    first = result.suspects[0]
    assert (first.op, first.rank) == (op, 0) and "it came from rank 1" in first.reason
    assert all(suspect.op.startswith("Distributed.") for suspect in result.suspects)
