"""The C code that writes a CSV's numbers gives the very text that Python would."""

import numpy as np
import pytest

digits = pytest.importorskip("probe.monitor.outputs._digits", reason="the C extensions are not built")


def test_floats_of_every_size_and_those_on_a_tie():
    rng = np.random.default_rng(0)
    powers = 10.0 ** np.arange(-70, 70)
    numbers = np.concatenate(
        [
            rng.integers(0, 2**64, 20_000, np.uint64).view(np.float64),
            rng.normal(size=50_000) * 10.0 ** rng.integers(-62, 62, 50_000),
            (rng.integers(10**8, 10**9, 5_000) + 0.5) * 10.0 ** rng.integers(-15, 5, 5_000),
            rng.integers(-2_000, 2_000, 5_000) * 10.0 ** rng.integers(-8, 12, 5_000),
            *(powers * factor for factor in (1, 1 - 2**-52, 1 + 2**-52, 0.9999999994, 0.9999999996)),
            [0.0, -0.0, np.inf, -np.inf, np.nan],
        ]
    )
    template = b"%.9g," * len(numbers)
    assert digits.fill(template, numbers).split(b",") == (template % tuple(numbers.tolist())).split(b",")


def test_counts_and_percent_signs():
    assert digits.fill(b"a%%b,%d.0,%d.0\n", np.array([0.0, 3e12])) == b"a%b,0.0,3000000000000.0\n"


@pytest.mark.parametrize("template", [b"", b"%d%d", b"%s", b"%"])
def test_a_template_that_does_not_fit_is_refused(template):
    with pytest.raises(ValueError, match="do not fit"):
        digits.fill(template, np.ones(1))
