"""Planted faults and healthy pairs, to score the verdicts. Run `python -m benchmarks.faults`."""
