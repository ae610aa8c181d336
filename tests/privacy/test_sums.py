"""The noise, the bounds and the budget of releases other than training."""

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import sparse, stats
from tff_clientdp.privacy.curator import Curator
from tff_clientdp.privacy.ledger import EVERYONE, HELD_OUT, TRAINING, Entry, Ledger

from tff_clientdp.privacy.secret import Secret


def curator(allowance=1e20):
    return Curator(Secret.from_seed(0), "a test", allowance)


def test_each_release_has_fresh_noise_of_the_stated_size():
    door = curator()
    first, second = (door.total("sums", 0.25, np.zeros((1, 20_000)), 3) for _ in range(2))
    assert first.deviation == 6 and door.costs == {"sums": 0.5}
    fits, too_wide = (stats.kstest(first.values / size, "norm").pvalue for size in (6, 6.6))
    assert fits > 0.01 > 1e-4 > too_wide
    assert abs(np.corrcoef(first.values, second.values)[0, 1]) < 0.03


@pytest.mark.parametrize("value", [1e300, np.inf, -np.inf, np.nan, 5])
def test_no_client_passes_the_bound(value):
    rows = np.array([[value, 5.0]])
    assert np.linalg.norm(curator().total("sums", 1e20, rows, 2).values) == pytest.approx(2)
    found = curator().products("products", 1e20, [(rows.repeat(3, 0), np.full(3, 3))], 2, 2)
    assert np.linalg.norm(found.values) == pytest.approx(4)


def test_a_name_of_one_client_is_published_within_its_delta_and_a_common_one_always():
    votes = sparse.bmat([[np.ones((1, 5000)), None], [None, np.ones((900, 1))]])
    door, keys = curator(), range(5001)
    found = [door.common("names", 1e-4, votes, keys, 10, delta=0.1) for _ in range(400)]
    assert all(5000 in each for each in found) and door.deltas["names"] == pytest.approx(40)
    assert 0.05 < np.mean([len(each) > 1 for each in found]) < 0.13


def test_an_allowance_cannot_be_overdrawn():
    door = curator(1)
    door.total("sums", 0.7, np.ones((1, 1)))
    for cost in (0.31, 0, np.nan):
        with pytest.raises(RuntimeError, match="allowance"):
            door.total("sums", cost, np.ones((1, 1)))


def test_disjoint_groups_each_get_the_rest_of_a_budget_that_dp_accounting_confirms():
    ledger = Ledger(3, 1e-5).plus(Entry("names", EVERYONE, 0.1, 1e-6))
    noise = ledger.noise_for(rounds=50)
    ledger = ledger.plus(
        Entry("training", TRAINING, 50 / noise**2), Entry("scores", HELD_OUT, ledger.left(HELD_OUT))
    )
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(GaussianDpEvent(0.1**-0.5)).compose(GaussianDpEvent(noise), 50)
    assert 2.995 < accountant.get_epsilon(9e-6) < 3.001
    for more in (Entry("more", EVERYONE, 1e-3), Entry("names", TRAINING, 1e-9, 1e-9)):
        with pytest.raises(ValueError, match="passes its budget"):
            ledger.plus(more)
