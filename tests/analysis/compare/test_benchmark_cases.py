"""The benchmark's faults and healthy pairs on real `transformers` models, from statistics alone."""

import pytest

from benchmarks.faults.cases import FAULTS, HEALTHY
from benchmarks.faults.runs import record
from probe import compare_dumps
from tests.support import older_torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    dumps = {}

    def compare(pair):
        if pair.golden not in dumps:
            dumps[pair.golden] = record(pair.golden, tmp_path_factory.mktemp("golden"))
        return compare_dumps(record(pair.target, tmp_path_factory.mktemp("target")), dumps[pair.golden])

    return compare


def label(pair):
    return f"{pair.target.model}: {pair.name}"


@pytest.mark.parametrize("pair", FAULTS, ids=label)
def test_the_first_suspect_is_the_planted_fault(compared, pair):
    if (pair.target.model, pair.target.attention) == ("llama", "sdpa") and not older_torch.fuses_grouped_attention():
        pytest.skip("this torch has no fused kernel for grouped-query attention on a CPU, so none can be made faulty")
    result = compared(pair)
    assert result.verdict == "diverged"
    assert pair.is_blamed_by(result.suspects[0]), result


@pytest.mark.parametrize("pair", HEALTHY, ids=label)
def test_a_healthy_pair_raises_no_alarm(compared, pair):
    result = compared(pair)
    assert result.verdict == ("identical" if pair.target == pair.golden else "agrees"), result
