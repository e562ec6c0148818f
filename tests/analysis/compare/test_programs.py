"""The benchmark's faulty programs and their healthy twins."""

import pytest

from benchmarks.faults.programs import blind, known, programs_of
from probe import compare_dumps


@pytest.mark.parametrize("program", programs_of(known), ids=lambda program: program.name)
def test_the_fault_is_named_and_its_twin_is_quiet(program, tmp_path):
    golden = program.record("golden", tmp_path / "golden")
    twin = compare_dumps(program.record("twin", tmp_path / "twin"), golden)
    assert twin.verdict in ("identical", "agrees"), twin
    if program.blame:
        faulty = compare_dumps(program.record("faulty", tmp_path / "faulty"), golden)
        assert faulty.verdict == "diverged" and program.is_blamed_by(faulty.suspects[0]), faulty


@pytest.mark.parametrize("program", programs_of(blind), ids=lambda program: program.name)
def test_no_fault_of_the_blind_set_passes(program, tmp_path):
    golden = program.record("golden", tmp_path / "golden")
    twin, faulty = (compare_dumps(program.record(name, tmp_path / name), golden) for name in ("twin", "faulty"))
    assert twin.verdict in ("identical", "agrees") and faulty.verdict == "diverged", (twin, faulty)
