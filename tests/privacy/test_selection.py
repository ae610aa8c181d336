"""The ε of a search, and of publishing every run."""

import math

import dp_accounting as dp
import numpy as np
import pytest
from scipy import stats

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.privacy.accounting.spending import spent, spent_together
from tff_clientdp.privacy.clipping import MedianClipping


def plan(**changes):
    usual = {"clients": 1000, "sampling_rate": 0.1, "rounds": 20, "noise_multiplier": 2.0}
    return make_plan(**usual | {"delta": 1e-5} | changes)


def by_library(event, mean):
    search = dp.dp_event.RepeatAndSelectDpEvent(event, mean, 0)
    return dp.rdp.RdpAccountant().compose(search).get_epsilon(1e-5)


def test_the_best_of_ten_runs_costs_between_one_and_all():
    one = plan(sampling_rate=0.01, rounds=1000, noise_multiplier=1.0)
    assert Selection(10).epsilon([one]) == pytest.approx(3.5226, abs=1e-4)
    assert spent(one).epsilon == pytest.approx(1.83, abs=5e-3)
    assert spent_together([one] * 10)[0].epsilon == pytest.approx(6.19, abs=5e-3)


@pytest.mark.parametrize("mean", [1.5, 10, 1000])
def test_turns_cost_what_dp_accounting_finds(mean):
    nine_turns = plan(sampling="min-separation", rounds=90, noise_multiplier=3.0)
    expected = by_library(dp.GaussianDpEvent(1.0), mean)
    assert Selection(mean).epsilon([nine_turns]) == pytest.approx(expected, rel=1e-5)


def test_correlated_noise_is_searched_at_its_own_sensitivity():
    blt = plan(correlation="blt")
    moved = blt.noise.applied((np.arange(20) % 10 == 0).astype(float))
    expected = by_library(dp.GaussianDpEvent(float(2 / np.linalg.norm(moved))), 10)
    assert Selection().epsilon([blt]) == pytest.approx(expected, rel=1e-5)
    banded = plan(correlation="banded", bands=4)
    assert Selection().epsilon([banded]) == Selection().epsilon([plan(sampling_rate=0.4, rounds=5)])


def test_a_grid_is_bounded_at_every_order_and_not_by_its_dearest_setting():
    # One is the dearer at low orders, and the other at high ones.
    plans = (
        plan(sampling_rate=1, rounds=1, noise_multiplier=2.0),
        plan(sampling_rate=0.01, noise_multiplier=0.8),
    )
    assert Selection().epsilon(plans) > 1.02 * max(Selection().epsilon([each]) for each in plans)


def test_the_draws_are_logarithmic_uncapped_and_with_replacement():
    rng = np.random.default_rng(0)
    draws = [Selection(10).draw(3, rng) for _ in range(4000)]
    counts, edges = [len(each) for each in draws], np.array([0, 1, 2, 4, 10, 30, 100, 10**6])
    seen = np.histogram(counts, edges + 0.5)[0]

    def fit(law):
        return stats.chisquare(seen, len(draws) * np.diff(law.cdf(edges))).pvalue

    law = stats.logser(0.97308)
    assert law.mean() == pytest.approx(10, abs=0.01)
    assert (round(law.pmf(1), 2), law.median()) == (0.27, 4)
    assert fit(law) > 0.01
    assert max(fit(stats.logser(0.96)), fit(stats.geom(0.1))) < 1e-6
    pairs = [each for each in draws if len(each) == 2]
    assert np.mean([first == second for first, second in pairs]) == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize("free", ["noise_multiplier", "rounds"])
def test_a_budget_is_met_and_nearly_used(free):
    def plans_at(epsilon):
        return [plan(epsilon=epsilon, sampling="min-separation", **{free: None})]

    total = Selection().epsilon(plans_at(Selection().allowance(plans_at, 12)))
    assert (11.9 if free == "noise_multiplier" else 11) < total <= 12


def test_a_budget_that_allows_a_run_but_no_search_is_refused():
    def plans_at(epsilon):
        return [plan(epsilon=epsilon, sampling="min-separation", rounds=None)]

    with pytest.raises(InputError, match=r"epsilon = 2\.5 is too small for a search"):
        Selection().allowance(plans_at, 2.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trust": "local"}, "Use trust central"),
        ({"trust": "distributed"}, "Use trust central"),
        ({"clipping": MedianClipping()}, "needs a guarantee"),
        ({"noise_multiplier": 0}, "needs a guarantee"),
        ({"delta": 1e-6}, "one delta"),
        ({"sampling": "fixed"}, "can't mix"),
    ],
)
def test_a_search_without_a_proof_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        Selection().epsilon([plan(), plan(**changes)])


@pytest.mark.parametrize("mean", [1, 1001, math.nan, "ten"])
def test_a_bad_mean_is_refused(mean):
    with pytest.raises(InputError, match="expected_runs"):
        Selection(mean)


def test_sampled_and_unsampled_runs_compose_as_dp_accounting_finds():
    plans = [plan(), plan(sampling="min-separation"), plan(trust="local", rounds=30)]
    gaussian = dp.GaussianDpEvent(2.0)
    library = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    library.compose(dp.PoissonSampledDpEvent(0.1, gaussian), 20).compose(gaussian, 2 + 3)
    assert spent_together(plans)[0].epsilon == pytest.approx(library.get_epsilon(1e-5), rel=1e-3)


@pytest.mark.parametrize(
    "changes", [{"trust": "distributed"}, {"sampling": "fixed"}, {"accountant": "moments"}]
)
def test_two_runs_cost_what_one_of_twice_the_rounds_does(changes):
    both = spent_together([plan(**changes)] * 2)[0].epsilon
    whole = spent(plan(rounds=40, **changes)).epsilon
    assert whole * (1 - 1e-9) <= both <= whole * 1.02
