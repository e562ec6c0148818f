"""A job whose ranks hold shards, against a golden that holds every tensor whole."""

import json
import shutil

import pytest

from probe import ProbeError, compare_dumps, open_dump
from probe.cli import main
from tests.analysis.compare.shards.jobs import blamed

GELU = "Functional.gelu.1.forward"
RANKS = {"ddp": 1, "by_hand": 1, "dtensor": 1, "fsdp": 1, "two_d": 3, "hybrid": 3}  # that have the bad kernel
MAPPING = """
blocks.*.qkv.weight: shard(0, blocks=3)
blocks.*.up.weight: shard(0)
blocks.*.up.output: Shard(dim=-1)
blocks.*.down.weight: shard(1)
blocks.*.down.output: replicate
"""


@pytest.mark.parametrize(
    ("style", "task"),
    [*((style, "tensor") for style in RANKS), *((s, "statistics") for s in ("by_hand", "fsdp", "two_d"))],
)
def test_a_healthy_job_agrees(dump, single, style, task):
    result = compare_dumps(dump(style), single(task))
    assert result.verdict == "agrees", result
    assert len(result.details["unmatched"]["golden"]) < 0.1 * result.coverage.compared
    assert "goes on to" not in result.summary
    assert any("only their max, min, mean and norm" in note for note in result.notes) == (task == "statistics")


@pytest.mark.parametrize(("style", "task"), [("by_hand", "tensor"), ("ddp", "statistics")])
def test_a_healthy_job_in_another_precision_agrees(dump, single, style, task):
    assert compare_dumps(dump(style, dtype="bfloat16"), single(task)).verdict == "agrees"


@pytest.mark.parametrize("style", RANKS)
def test_the_goldens_tensors_name_the_rank_of_a_bad_kernel(dump, single, style):
    assert blamed(compare_dumps(dump(style, "gelu") / "step0", single())) == [(GELU, RANKS[style])]


@pytest.mark.parametrize("style", ["dtensor", "two_d"])
def test_statistics_name_the_op_and_admit_to_not_knowing_the_rank(dump, single, style):
    (suspect,) = compare_dumps(dump(style, "gelu"), single("statistics")).suspects
    assert suspect.name == GELU and "may lie on any" in suspect.reason and RANKS[style] in suspect.evidence["ranks"]


def test_the_worst_element_is_found_within_the_shard(dump, single):
    target, golden = dump("fsdp", "gelu") / "step0", single()
    ours, theirs = (
        next(r for r in open_dump(path).records(0, rank) if r.name == GELU).outputs["0"].load()
        for path, rank in ((target, 1), (golden, 0))
    )
    gaps = (ours - theirs.chunk(2)[1]).abs()
    assert gaps[tuple(compare_dumps(target, golden).suspects[0].evidence["worst_index"])] == gaps.max()


@pytest.mark.parametrize("style", ["by_hand", "dtensor"])
def test_a_replay_names_the_rank_behind_a_wrong_partial_sum(dump, single, style):
    assert blamed(compare_dumps(dump(style, "down"), single())) == [("Functional.linear.3.forward", 1)]


def test_sketches_show_a_wrong_partial_sum_without_any_tensor(dump, single):
    (suspect,) = compare_dumps(dump("dtensor", "down"), single("statistics"), replay=False).suspects
    assert (suspect.name, suspect.evidence["method"]) == ("Functional.linear.3.forward", "sketch of the sum")


@pytest.mark.parametrize(
    ("task", "fault", "module", "phase"),
    [
        ("tensor", "no_reduce", "blocks.0.down", "forward"),  # with tensors on both sides, where every replay passes
        ("statistics", "no_reduce", "blocks.0.down", "forward"),
        ("tensor", "no_reduce_backward", "blocks.1.up", "backward"),
    ],
)
def test_a_missing_all_reduce(dump, single, task, fault, module, phase):
    (suspect,) = compare_dumps(dump("by_hand", fault), single(task)).suspects
    assert (suspect.op, suspect.module, suspect.phase) == ("Functional.linear", module, phase)
    assert "a missing all-reduce" in suspect.reason


def test_gradients_must_be_averaged_once(dump, single):
    assert compare_dumps(dump("averaged") / "step0", single()).verdict == "agrees"
    (summed,) = compare_dumps(dump("averaged", "sum"), single()).suspects
    assert summed.op == "Distributed.all_reduce" and "a sum where a mean" in summed.reason
    (unreduced,) = compare_dumps(dump("averaged", "no_averaging"), single()).suspects
    assert "check zero_grad, accumulation and all-reduce" in unreduced.reason


@pytest.mark.parametrize("style", ["pipeline", "schedule"])
def test_a_healthy_pipeline_is_inconclusive(dump, single, style):
    result = compare_dumps(dump(style), single())
    assert result.verdict == "inconclusive" and "stages are not put together" in result.summary, result
    assert compare_dumps(single(), dump(style)).verdict == "inconclusive"


def test_a_stages_op_that_fails_on_the_goldens_inputs_is_named(dump, single):
    assert blamed(compare_dumps(dump("pipeline", "gelu"), single())) == [("Functional.gelu.0.forward", 1)]


def test_modules_alone_are_enough(dump, single):
    assert compare_dumps(dump("ddp", level="L0"), single(level="L0")).verdict == "agrees"
    (suspect,) = compare_dumps(dump("ddp", "gelu", level="L0"), single(level="L0")).suspects
    assert (suspect.module, suspect.rank) == ("module.blocks.1", 1)


def test_a_missing_rank_is_reported(dump, single, tmp_path):
    shutil.copytree(dump("dtensor") / "step0", tmp_path / "step0")
    (tmp_path / "step0/rank1.h5").unlink()
    result = compare_dumps(tmp_path, single())
    assert result.verdict == "inconclusive" and "rank 1 of step 0 is missing from the target" in result.summary


def test_a_mapping_file_declares_the_splits(dump, single, tmp_path, capsys):
    (tmp_path / "shards.yaml").write_text(MAPPING + "blocks.7.*: partial\n")
    words = [dump("by_hand", "gelu") / "step0", single(), "--shard-mapping", tmp_path / "shards.yaml", "--json"]
    assert main(["compare", *map(str, words)]) == 1
    result = json.loads(capsys.readouterr().out)
    assert [(suspect["name"], suspect["rank"]) for suspect in result["suspects"]] == [(GELU, 1)]
    assert "the shard mapping names what no step has: blocks.7.*" in result["notes"]


def test_a_declared_split_is_held_to(dump, single):
    """The ranks hold a part of each of Q, K and V, and so not what this mapping says that they should."""
    result = compare_dumps(dump("by_hand") / "step0", single(), shard_mapping={"*.qkv.weight": "shard(0)"})
    assert (result.suspects[0].module, result.suspects[0].cause) == ("blocks.0.qkv", "weights")


@pytest.mark.parametrize(
    ("mapping", "message"),
    [({"*.up.weight": "shard(1)"}, "is no such part of the golden's"), ({"*": "columns"}, r"Write shard\(DIM\)")],
)
def test_a_wrong_mapping_is_refused(dump, single, mapping, message):
    with pytest.raises(ProbeError, match=message):
        compare_dumps(dump("by_hand") / "step0", single(), shard_mapping=mapping)


def test_a_mapping_needs_a_golden_of_one_process(dump):
    with pytest.raises(ProbeError, match="golden of one process"):
        compare_dumps(dump("by_hand"), dump("by_hand"), shard_mapping={"*.up.weight": "shard(0)"})
