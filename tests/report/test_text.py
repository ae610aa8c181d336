import math
from decimal import Decimal

import numpy as np
import pytest

from tff_clientdp.report.text import format_delta, format_epsilon


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        (0, "0.000"),
        (5e-324, "0.001"),
        (0.1, "0.100"),
        (2.007, "2.007"),
        (7.9991, "8.000"),
        (np.float64(8), "8.000"),
        (math.nextafter(8, 9), "8.001"),
        (1e30, f"1{'0' * 30}.000"),
        (math.inf, "inf"),
        (math.nan, "none"),
        (None, "none"),
    ],
)
def test_epsilon_is_rounded_up(value, printed):
    assert format_epsilon(value) == printed


def test_what_is_printed_is_never_smaller_and_barely_larger():
    for value in 10 ** np.random.default_rng(0).uniform(-12, 3, 2000):
        assert 0 <= Decimal(format_epsilon(value)) - Decimal(value) < Decimal("0.001")
        assert value <= float(format_delta(value)) <= 1.01 * value
