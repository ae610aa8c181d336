"""The noise, the bounds and the budget of releases other than training."""

from dataclasses import replace

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import sparse, stats

from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import capacity, spent
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, Allowance
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.sums import ExactSums, NoisedSums, pure_count


def noised(allowance=1e20):
    return NoisedSums(Secret.from_seed(0), "a test", allowance, names_delta=40)


def test_each_release_has_fresh_noise_of_the_stated_size():
    sums = noised()
    first, second = (sums.total("sums", 0.25, np.zeros((1, 20_000)), 3) for _ in range(2))
    assert first.deviation == 6 and sums.costs == {"sums": 0.5}
    fits, too_wide = (stats.kstest(first.values / size, "norm").pvalue for size in (6, 6.6))
    assert fits > 0.01 > 1e-4 > too_wide
    assert abs(np.corrcoef(first.values, second.values)[0, 1]) < 0.03


@pytest.mark.parametrize("value", [1e300, np.inf, -np.inf, np.nan, 5])
def test_no_client_passes_the_bound(value):
    rows = np.array([[value, 5.0]])
    assert np.linalg.norm(noised().total("sums", 1e20, rows, 2).values) == pytest.approx(2)
    found = noised().products("products", 1e20, [(rows.repeat(3, 0), np.full(3, 3))], 2, 2)
    assert np.linalg.norm(found.values) == pytest.approx(4)


def test_a_name_of_one_client_is_published_within_its_delta_and_a_common_one_always():
    votes = sparse.bmat([[np.ones((1, 5000)), None], [None, np.ones((900, 1))]])
    sums, keys = noised(), range(5001)
    found = [sums.names("names", 1e-4, votes, keys, 10, delta=0.1) for _ in range(400)]
    assert all(5000 in each for each in found)
    with pytest.raises(RuntimeError, match="allowance of δ"):
        sums.names("names", 1e-4, votes, keys, 10, delta=0.1)
    assert 0.05 < np.mean([len(each) > 1 for each in found]) < 0.13


def test_an_allowance_cannot_be_overdrawn():
    sums = noised(1)
    sums.total("sums", 0.7, np.ones((1, 1)))
    for cost in (0.31, 0, np.nan):
        with pytest.raises(RuntimeError, match="allowance"):
            sums.total("sums", cost, np.ones((1, 1)))


def test_disjoint_groups_each_get_the_rest_of_a_budget_that_dp_accounting_confirms():
    first = (Allowance("count", EVERYONE, epsilon=0.2), Allowance("names", EVERYONE, 0.1))
    asked = {"clients": 100, "sampling_rate": 1, "rounds": 50, "delta": 1e-5}
    plan = make_plan(**asked, epsilon=3, allowances=first, names_delta=1e-6)
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(GaussianDpEvent(0.1**-0.5))
    accountant.compose(GaussianDpEvent(plan.noise_multipliers[0]), 50)
    assert 2.795 < accountant.get_epsilon(9e-6) < 2.801

    def with_scores(group, cost):
        return spent(replace(plan, allowances=(*first, Allowance("scores", group, cost)))).epsilon

    rest = capacity(2.8, 9e-6) - 0.1
    assert with_scores(HELD_OUT, rest) <= 3 < with_scores(HELD_OUT, rest * 1.01)
    assert with_scores(EVERYONE, rest / 100) > 3


def test_the_pure_count_has_the_likelihood_ratio_of_its_epsilon():
    rng = np.random.default_rng(0)
    counts = np.bincount([pure_count(100, 0.5, rng) for _ in range(40_000)])
    ratios = np.log(counts[100:103] / counts[101:104]), np.log(counts[98:101] / counts[97:100])
    assert np.mean(ratios) == pytest.approx(0.5, abs=0.03) != 0.55


def test_exact_sums_are_neither_clipped_nor_noised():
    found = ExactSums().total("sums", 1, np.array([[30.0, 40], [1, 2]]), 1)
    assert (found.values.tolist(), found.deviation) == ([31, 42], 0)
