"""The intervals of noised scores."""

import numpy as np
import pytest
from scipy import special
from tff_clientdp.privacy.curator import Curator
from tff_clientdp.runs.everyone import curves
from tff_clientdp.runs.everyone.estimates import Means
from tff_clientdp.runs.everyone.holdings import Holdings

from tff_clientdp.privacy.secret import Secret


def means_of(owners, seed, allowance):
    return Means(Curator(Secret.from_seed(seed), "scores", allowance), Holdings(owners), cap=4)


def share_covered(estimates, truth, narrowed=1):
    value, low, high = np.transpose(estimates)
    return np.mean(np.abs(value - truth) <= narrowed * (high - low) / 2)


@pytest.mark.parametrize("allowance", [0.02, 100], ids=["mostly noise", "mostly sampling"])
def test_an_interval_covers_the_true_mean_and_one_half_as_wide_does_not(allowance):
    rng, estimates = np.random.default_rng(0), []
    for seed in range(300):
        owners = np.arange(500).repeat(rng.integers(1, 9, 500))
        # A client's rows agree, so there are only as many draws as clients.
        values = (rng.random(500) < 0.3)[owners] * 1.0
        estimates.append(means_of(owners, seed, allowance).of(1, values, 0, 1))
    assert share_covered(estimates, 0.3) > 0.92 > 0.85 > share_covered(estimates, 0.3, 0.5)


def test_the_area_under_the_roc_curve_is_covered():
    rng, estimates = np.random.default_rng(0), []
    for seed in range(40):
        happened = rng.random(4000) < 0.5
        chances = special.expit(rng.normal(happened - 0.5))
        means = means_of(np.arange(4000) // 4, seed, 0.1)
        estimates.append(curves.of_chances(means, 1, chances, happened, 0.5)[1])
    truth = special.ndtr(0.5**0.5)
    assert share_covered(estimates, truth) > 0.85 > share_covered(estimates, truth + 0.05)
