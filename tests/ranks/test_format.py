"""A dump of two ranks in format version 1 must stay readable: its collectives, and the marks of a gradient scaler."""

from pathlib import Path

from probe import open_dump
from probe.analysis.check import check_dump
from probe.analysis.collectives import collectives_of
from probe.store.scaling import Stage, read_marks

# Each rank takes one step of DDP over Linear(2, 1) under a loss scale of 8. Then rank 1 sends its loss to rank 0,
# which receives it from any rank, and rank 0 alone enters a barrier.
SAMPLE = Path(__file__).parent / "version1"


def test_its_collectives_pair_across_ranks():
    first, second = (collectives_of(trace) for trace in open_dump(SAMPLE).traces())
    assert [(call.op, call.is_bucket, call.is_finished) for call in first] == [
        ("all_reduce", True, True),
        ("reduce_gradients", False, True),
        ("recv", False, True),
        ("barrier", False, False),
    ]
    assert [call.key for call in first[:-1]] == [call.key for call in second]
    assert (first[0].reduce, list(first[0].group), list(first[2].senders)) == ("sum", [0, 1], [1])


def test_check_verifies_its_results_and_names_the_rank_that_stayed_away():
    result = check_dump(SAMPLE)
    assert [(suspect.op, suspect.rank) for suspect in result.suspects] == [("Distributed.barrier", 1)]
    assert (
        result.details["across_ranks"]["replicas"] == 2 and result.coverage.compared == 3
    )  # two sums, and the message


def test_its_marks_give_the_loss_scale():
    for trace in open_dump(SAMPLE).traces():
        marks = read_marks(trace.reader)
        assert {(Stage.BACKWARD, 8), (Stage.UNSCALING, 8)} <= {(mark.stage, mark.scale) for mark in marks}
        backward = next(mark.record for mark in marks if mark.stage is Stage.BACKWARD)
        assert trace.record(backward).phase == "backward"
