"""Clients who take turns, and the ε of correlated noise and of noise that clients add."""

import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.mechanisms.distributed import SkellamEvent
from tff_clientdp.privacy.participation import TakingTurns, turns_in

pytestmark = pytest.mark.filterwarnings("ignore::tff_clientdp.PrivacyWarning")
GBOARD = {
    "decays": [0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778],
    "weights": [0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734],
}


def matrix(column):
    return linalg.toeplitz(column, np.zeros(len(column)))


def schedules(rounds, separation, turns):
    for count in range(1, turns + 1):
        for joined in itertools.combinations(range(rounds), count):
            if all(later - first >= separation for first, later in itertools.pairwise(joined)):
                yield list(joined)


def test_reference_values():
    squared = cdp.BLT(100, 50, 2, **GBOARD).charges(TakingTurns(50, 2), np.ones(100)).sum()
    assert squared / 2 == pytest.approx(3.17226586, abs=1e-7)
    blt = cdp.BLT(1280, 300, 4, **GBOARD)
    assert cdp.epsilon(7.379, 1e-3, 1280, 1e-10, correlation=blt) == pytest.approx(3.458, abs=1e-3)
    assert cdp.epsilon(3, 0.1, 90, sampling="min-separation") == pytest.approx(4.3772, abs=1e-4)


@pytest.mark.parametrize("limits", [(9, 1, 3), (12, 3, 4), (12, 5, 2), (11, 4, 9), (7, 9, 1)])
def test_the_sensitivity_is_that_of_the_worst_schedule(limits):
    rounds, blt = limits[0], cdp.BLT(*limits)
    columns = matrix(blt.column(rounds))
    # No two columns point against each other, so the worst updates all point one way.
    assert (columns.T @ columns).min() >= 0
    worst = max(np.linalg.norm(columns[:, each].sum(1)) for each in schedules(*limits))
    printed = cdp.epsilon(2.0, 0.01, rounds, correlation=blt)
    assert printed == pytest.approx(epsilon_between(worst / 2, 1e-5), rel=1e-9)
    np.testing.assert_allclose(columns @ blt.inverse_column(rounds), np.eye(rounds)[0], atol=1e-9)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.floats(0.5, 5), min_size=2, max_size=8), st.integers(1, 4), st.integers(1, 4))
def test_under_a_schedule_of_noise_no_client_pays_more_than_is_printed(noise, separation, turns):
    costs = np.array(noise) ** -2
    worst = max(costs[each].sum() for each in schedules(len(noise), separation, turns))
    limits = {"min_separation": separation, "max_participations": turns}
    assert cdp.epsilon(noise, 0.01, **limits) >= epsilon_between(worst**0.5, 1e-5) * (1 - 1e-9)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=30), st.integers(1, 6), st.integers(1, 6))
def test_the_sampler_keeps_both_limits_across_a_restart(cohorts, separation, turns):
    first = cdp.TurnSampler(12, cohorts, separation, turns, order=np.random.default_rng(0))
    second = cdp.TurnSampler(12, cohorts, separation, turns, order=first.order)
    log = [(first if n < len(cohorts) / 2 else second).cohort(n) for n in range(len(cohorts))]
    kept = turns_in(log, 12)
    assert kept["max_participations"] <= turns
    assert kept["min_separation"] >= min(separation, len(log))
    assert all(len(joined) <= planned for joined, planned in zip(log, cohorts, strict=True))


def test_a_sampler_with_a_new_order_would_break_the_separation():
    samplers = [cdp.TurnSampler(100, 10, order=np.random.default_rng(seed)) for seed in (0, 1)]
    assert turns_in([samplers[0].cohort(n) for n in range(20)], 100)["min_separation"] == 10
    assert turns_in([samplers[n // 10].cohort(n) for n in range(20)], 100)["min_separation"] < 10


def test_banded_noise_is_charged_as_sampled_rounds_of_each_group():
    banded = cdp.Banded(50, 4)
    assert np.linalg.norm(matrix(banded.column(50)), axis=0).max() == pytest.approx(1)
    assert cdp.epsilon(1.5, 0.05, 50, correlation=banded) == cdp.epsilon(1.5, 0.2, 13)
    groups, rng = cdp.CyclicSampler(4000, 200, 4), np.random.default_rng(0)
    log = [groups.cohort(n, rng) for n in range(50)]
    assert turns_in(log, 4000)["min_separation"] == 4
    assert np.mean(list(map(len, log))) == pytest.approx(200, rel=0.03)


def gaussian_epsilon(shift, delta):
    """From the normal distribution alone, for a release that a client moves by `shift` σ."""

    def excess(epsilon):
        above, below = stats.norm.cdf(np.array([shift, -shift]) / 2 - epsilon / shift)
        return above - math.exp(epsilon) * below - delta

    return optimize.brentq(excess, 0, 100)


def test_banded_noise_under_turns_at_the_size_of_gboards_launch(capsys):
    turns = {"min_separation": 1132, "max_participations": 2, "bands": 1000}
    found = cdp.epsilon(8.35, 1 / 1132, 2000, 1e-10, correlation="banded", **turns)
    assert found == pytest.approx(0.99355, abs=1e-5)
    moved = matrix(cdp.Banded(2000, 1000).column(2000))[:, [0, 1132]].sum(1)
    # The second column is cut short by the end of the run.
    assert 0.99 * math.sqrt(2) < np.linalg.norm(moved) <= math.sqrt(2)
    assert found == pytest.approx(gaussian_epsilon(math.sqrt(2) / 8.35, 1e-10), rel=1e-6)
    line = "epsilon --noise-multiplier 8.35 --rounds 2000 --delta 1e-10 --correlation banded --json"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in turns.items()]
    assert main([*line.split(), *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["epsilon"] == found and printed.items() >= turns.items()


@pytest.mark.parametrize(("bands", "limits"), [(3, (12, 3, 4)), (2, (12, 5, 2)), (4, (12, 4, 9))])
def test_banded_noise_under_turns_pays_for_the_worst_schedule(bands, limits):
    rounds, separation, turns = limits

    def worst(bands):
        columns = matrix(cdp.Banded(rounds, bands).column(rounds))
        return max(np.linalg.norm(columns[:, each].sum(1)) for each in schedules(*limits))

    choices = {"min_separation": separation, "max_participations": turns, "bands": bands}
    printed = cdp.epsilon(2.0, 0.01, rounds, correlation="banded", **choices)
    assert printed == pytest.approx(gaussian_epsilon(worst(bands) / 2, 1e-5), rel=1e-6)
    # With one band more than the separation, the same figure would be too low.
    assert printed < gaussian_epsilon(worst(separation + 1) / 2, 1e-5) * 0.999


@pytest.mark.parametrize(
    ("choices", "sampling", "bands"),
    [
        ({"bands": 4}, "cyclic-poisson", 4),
        ({"bands": 4, "max_participations": 2}, "min-separation", 4),
        ({"min_separation": 5}, "min-separation", 5),
        ({"sampling": "min-separation"}, "min-separation", 32),
    ],
)
def test_banded_noise_takes_turns_only_if_asked_and_then_bands_that_fit(choices, sampling, bands):
    usual = {"sampling_rate": 0.01, "rounds": 200, "noise_multiplier": 4, "delta": 1e-5}
    plan = make_plan(**usual, correlation="banded", **choices)
    assert (plan.participation.name, plan.noise.bands) == (sampling, bands)


def test_under_turns_epsilon_needs_no_bands():
    turns = {"min_separation": 10}
    assert cdp.epsilon(3, 0.1, 90, correlation="banded", **turns) == cdp.epsilon(
        3, 0.1, 90, **turns
    )


@pytest.mark.parametrize(
    ("correlation", "least", "most"), [("none", 13, 13.2), ("blt", 7, 8.8), ("banded", 6, 7.4)]
)
@pytest.mark.slow
def test_the_noise_in_the_running_sum(correlation, least, most):
    plan = make_plan(
        sampling_rate=0.01, rounds=1000, epsilon=8, delta=1e-5, correlation=correlation
    )
    assert least < plan.running_sum_noise < most


@pytest.mark.parametrize(("variance", "shift"), [(4, 1), (25, 3), (400, 20), (400, 60)])
def test_the_skellam_bound_lies_just_above_the_true_divergence(variance, shift):
    values, orders = np.arange(-3000, 3000), np.array([2, 3, 5, 8])
    # A Skellam probability is e^−μ times a Bessel function, here summed as its series.
    terms = np.arange(2000)[:, None]
    pairs = stats.poisson.logpmf([terms + 0 * values, terms + abs(values)], variance / 2)
    log_p = special.logsumexp(pairs.sum(0), 0)
    moved = [order * log_p[shift:] + (1 - order) * log_p[:-shift] for order in orders]
    true = special.logsumexp(moved, 1) / (orders - 1)
    bound = SkellamEvent(variance, shift**2, shift).divergences(orders)
    assert np.all(true <= bound) and np.all(bound[:2] < 1.7 * true[:2])


@pytest.mark.parametrize("trust", ["local", "distributed"])
def test_without_a_trusted_server_only_the_turns_count(trust):
    limits = {"min_separation": 10, "max_participations": 9, "clients": 10_000, "trust": trust}
    few, many = (cdp.epsilon(3, rate, 1000, **limits) for rate in (0.001, 0.1))
    assert few == many and 4.377 < few < (4.378 if trust == "local" else 4.8)


def test_shares_are_sized_for_the_fewest_honest_clients():
    grid = cdp.DistributedNoise(16, max_dropouts=10, max_colluders=5).grid(2.0, 100, 10_000)
    assert 85 * grid.share_variance == pytest.approx(2.0**2 * grid.squared_norm)
    assert (
        grid.scale**2 + 10_000 / 4 + grid.scale + math.sqrt(10_000) / 2 <= grid.squared_norm + 1e-6
    )
    with pytest.raises(cdp.InputError, match="Raise bits"):
        cdp.DistributedNoise(8).grid(2.0, 100, 10_000)
    with pytest.warns(UserWarning, match="raises the noise by 3.%. Raise bits to 20"):
        cdp.DistributedNoise(16).grid(8.5, 100, 1_000_000)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"correlation": "blt", "sampling": "poisson"}, "nearest.*min-separation"),
        ({"correlation": "banded", "bands": 2, "sampling": "fixed"}, "nearest.*cyclic-poisson"),
        ({"correlation": "blt", "trust": "local"}, "nearest.*trust central"),
        ({"trust": "local", "sampling": "poisson"}, "nearest.*min-separation"),
        ({"trust": "distributed", "max_dropouts": 6, "max_colluders": 4}, "nobody is left"),
        ({"sampling": "cyclic-poisson"}, "nearest.*poisson"),
        ({"correlation": "banded", "bands": 11}, "at most 10"),
        ({"correlation": "banded", "bands": 11, "sampling": "min-separation"}, "at most 10 bands"),
        ({"correlation": "banded", "bands": 5, "min_separation": 4}, "at most 4 bands"),
        ({"correlation": cdp.Banded(20, 5), "min_separation": 4}, "at most 4 bands"),
        ({"correlation": "banded", "bands": 2049, "min_separation": 9999}, "at most 2,048"),
        ({"correlation": "blt", "noise_multiplier": [2] * 10 + [1] * 10}, "one noise_multiplier"),
        ({"bits": 12}, "doesn't apply"),
    ],
)
def test_what_has_no_proof_is_refused(choices, message):
    usual = {"noise_multiplier": 1, "sampling_rate": 0.1, "rounds": 20, "clients": 100}
    with pytest.raises(cdp.InputError, match=message):
        cdp.epsilon(**usual | choices)


def test_a_blt_whose_column_could_rise_is_refused():
    with pytest.raises(cdp.InputError, match="at most 1"):
        cdp.BLT(10, 2, 2, decays=[0.9, 0.9], weights=[0.6, 0.6])


def test_nothing_is_chosen_for_a_user_who_draws_the_cohorts():
    with pytest.raises(cdp.InputError, match="cyclic-poisson"):
        cdp.epsilon(2, 0.1, 100, sampling="poisson", correlation=cdp.Banded(100, 10))
    with pytest.raises(cdp.InputError, match="give bands"):
        cdp.calibrate_noise(8, 0.01, 100, correlation="banded")
    closer = {"correlation": cdp.BLT(16, 16, 1), "min_separation": 2}
    assert cdp.epsilon(4, 0.02, 16, **closer) == cdp.epsilon(
        4, 0.02, 16, **closer, max_participations=8
    )
