import importlib.metadata
import importlib.util
import math
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy.accounting import events, pld, rdp, spending
from tff_clientdp.privacy.accounting.spending import delta_at, epsilon_by_round, spent
from tff_clientdp.privacy.clipping import FixedClipping, MedianClipping, NoClipping
from tff_clientdp.privacy.mechanisms.gaussian import IndependentNoise
from tff_clientdp.privacy.participation import PARTICIPATIONS, Participation
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.schedules import MAX_ROUNDS

# Later versions bound fractional orders less tightly.
EXACT_RDP = importlib.metadata.version("dp-accounting") == "0.4.3"
HAS_TF_PRIVACY = importlib.util.find_spec("tensorflow_privacy") is not None


def plan_of(rate, noise, rounds, delta=1e-5, sampling="poisson", **options):
    cohorts, noises = np.broadcast_to(rate, rounds) * 1000, np.broadcast_to(noise, rounds)
    return Plan(1000, cohorts.tolist(), noises.tolist(), delta, PARTICIPATIONS[sampling], **options)


def event_of(rate, noise, sampling="poisson"):
    return IndependentNoise().event(noise, PARTICIPATIONS[sampling], 1000, rate * 1000)


def rdp_figure(value):
    return pytest.approx(value, abs=6e-4) if EXACT_RDP else pytest.approx(value, rel=0.02)


def gaussian_delta(noise, epsilon):
    """The exact δ of one Gaussian release (Balle and Wang, 2018)."""
    upper = special.ndtr(0.5 / noise - epsilon * noise)
    return upper - math.exp(epsilon + special.log_ndtr(-0.5 / noise - epsilon * noise))


def gaussian_epsilon(noise, delta):
    return optimize.brentq(lambda epsilon: gaussian_delta(noise, epsilon) - delta, 0, 1e4)


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "delta", "by_rdp", "by_pld"),
    [
        (120 / 3383, 1.2, 100, 1e-5, 1.9861, 1.7075),
        (0.3, 1, 11, 1e-3, 5.7138, 4.7699),
        (0.22, 1, 54, 1e-5, 12.8384, 11.5801),
        (0.0508, 1, 412, 1e-6, 8.5693, 7.8373),
        (1, 1, 1, 1e-5, 4.7285, 4.3772),
        (0.001, 0.8, 10_000, 1e-7, 2.0234, 1.1709),
        (np.repeat([0.2, 0.3, 0.5], 5), np.repeat([1, 1.1, 1.3], 5), 15, 1e-3, 5.8343, 4.9644),
    ],
)
def test_reference_figures(rate, noise, rounds, delta, by_rdp, by_pld):
    plan = plan_of(rate, noise, rounds, delta)
    assert spent(plan) == (pytest.approx(by_pld, abs=2e-4), "pld")
    assert spent(replace(plan, accountant="rdp")) == (rdp_figure(by_rdp), "rdp")


def test_the_moments_accountant_is_the_papers():
    plan = plan_of(0.3, 1, 11, 1e-3, accountant="moments")
    assert spent(plan) == (pytest.approx(6.81, abs=0.005), "moments")


@pytest.mark.parametrize(("noise", "rounds"), [(0.3, 1), (1, 1), (2, 30), (50, 10), (300, 50_000)])
def test_without_sampling_pld_is_just_above_the_exact_gaussian_formula(noise, rounds):
    plan, together = plan_of(1, noise, rounds), noise / math.sqrt(rounds)
    exact = gaussian_epsilon(together, plan.delta)
    assert exact <= spent(plan).epsilon <= exact * 1.0005
    assert plan.delta * 0.999999 <= delta_at(plan, exact) <= plan.delta * 1.01
    for accountant in ("rdp", "moments"):
        assert spent(replace(plan, accountant=accountant)).epsilon > exact


@pytest.mark.parametrize(("rate", "noise"), [(0.01, 0.8), (0.3, 1.0), (0.9, 4.0)])
def test_renyi_divergences_match_numerical_integration(rate, noise):
    def integrated(order):
        def integrand(x):
            ratio = 1 - rate + rate * math.exp((2 * x - 1) / (2 * noise**2))
            return math.exp(order * math.log(ratio) + stats.norm.logpdf(x, scale=noise))

        return math.log(integrate.quad(integrand, -12 * noise, order + 12 * noise)[0]) / (order - 1)

    orders = (2, 3, 8, 2.5) if EXACT_RDP else (2, 3, 8)
    found = rdp.divergences(event_of(rate, noise), orders)
    assert found == pytest.approx([integrated(order) for order in orders], rel=1e-6)


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(
    rate=st.floats(0.03, 0.8),
    noise=st.floats(0.6, 3),
    rounds=st.integers(1, 200),
    accountant=st.sampled_from(["pld", "rdp", "moments"]),
)
def test_epsilon_rises_with_rounds_and_rate_and_falls_with_noise(rate, noise, rounds, accountant):
    def epsilon(rate, noise, rounds):
        return spent(plan_of(rate, noise, rounds, accountant=accountant)).epsilon

    base = epsilon(rate, noise, rounds)
    assert epsilon(rate, noise, rounds + 1) > base
    assert epsilon(rate * 1.05, noise, rounds) > base
    assert epsilon(rate, noise * 1.05, rounds) < base


@pytest.mark.parametrize("accountant", ["pld", "rdp"])
def test_fixed_cohorts_are_accounted_as_drawn(accountant):
    plan = plan_of(0.3, 1, 11, 1e-3, sampling="fixed", accountant=accountant)
    assert spent(plan) == (pytest.approx(31.7, abs=0.05), "rdp")
    assert spent(replace(plan, accountant="moments")).epsilon > 31.7


@pytest.mark.parametrize("noise", [1, 20, 2000])
def test_a_fixed_cohort_of_everyone_is_a_gaussian_of_twice_the_sensitivity(noise):
    everyone = spent(plan_of(1, noise, 9, sampling="fixed")).epsilon
    assert everyone == spent(plan_of(1, noise / 2, 9, accountant="rdp")).epsilon
    assert everyone > gaussian_epsilon(noise / 2 / 3, 1e-5)


@pytest.mark.parametrize(("rate", "noise"), [(0.1, 2), (0.1, 1000), (0.999, 30)])
def test_the_fixed_size_bound_covers_a_real_pair_of_populations(rate, noise):
    # All send -C but one, who sends +C or is replaced: a Poisson round of half the noise.
    orders = rdp.WHOLE_ORDERS
    bound = rdp.divergences(event_of(rate, noise, "fixed"), orders)
    real = rdp.divergences(event_of(rate, noise / 2), orders)
    assert np.all(bound >= real)
    assert np.all(bound <= np.array(orders) * 2 / noise**2 * (1 + 1e-12))


def test_epsilon_does_not_depend_on_the_clipping_rule():
    plan = plan_of(0.3, 1, 11)
    assert spent(replace(plan, clipping=FixedClipping(7.0))) == spent(plan)


def test_the_nominal_epsilon_of_median_clipping_treats_cohorts_as_poisson():
    plan = plan_of(0.3, 1, 11)
    assert spent(plan_of(0.3, 1, 11, sampling="fixed", clipping=MedianClipping())) == spent(plan)


def test_a_participation_without_a_proof_gets_no_other_kinds_epsilon():
    class Turns(Participation):
        name, shift, exact_cohorts = "round-robin", 1, True

        def draw(self, clients, cohort, rng):
            return np.arange(int(cohort))

    plan = plan_of(0.3, 1, 11)
    assert spent(plan).epsilon < 10
    with pytest.raises(InputError, match="No ε is proved for round-robin sampling"):
        spent(replace(plan, participation=Turns()))


def test_numbers_that_are_not_python_floats_are_charged_in_full():
    plan = Plan(np.int32(100), np.full(11, 30), np.ones(11, np.float32), 1e-3, accountant="rdp")
    assert spent(plan).epsilon == rdp_figure(5.7138)


@pytest.mark.parametrize(
    "plan", [plan_of(0.1, [1, 0, 1], 3), plan_of(0.1, 1, 3, clipping=NoClipping())]
)
def test_without_noise_or_clipping_nothing_is_bounded(plan):
    assert spent(plan).epsilon == math.inf
    assert delta_at(plan, 100) == 1
    assert spending.tf_privacy_epsilon(plan) is None


def test_no_rounds_spend_nothing():
    plan = plan_of(0.1, 1, 3).first(0)
    assert (spent(plan).epsilon, delta_at(plan, 0), epsilon_by_round(plan).size) == (0, 0, 0)


@pytest.mark.parametrize(
    "plan",
    [plan_of(0.1, 0.05, 10), plan_of(0.1, 1, 10, 1e-16), plan_of(1, 0.2, MAX_ROUNDS)],
    ids=["little noise", "tiny delta", "huge epsilon"],
)
def test_where_pld_fails_rdp_answers_under_its_own_name(plan):
    assert spent(plan) == spent(replace(plan, accountant="rdp"))
    assert math.isfinite(spent(plan).epsilon)


def test_the_smaller_bound_wins_where_the_grid_is_too_coarse():
    plan = plan_of(1e-4, 30, MAX_ROUNDS, 1e-9)
    assert spent(plan).epsilon <= spent(replace(plan, accountant="rdp")).epsilon


def test_extreme_noise_gives_an_answer():
    assert spent(plan_of(0.1, 1e-200, 5)).epsilon == math.inf
    assert spent(plan_of(0.1, 1e200, 5)).epsilon < 1e-3


def test_grouping_a_long_schedule_only_raises_epsilon(monkeypatch):
    rates, noises = np.linspace(0.02, 0.06, 24), np.linspace(2, 1, 24)
    plan = plan_of(rates, noises, 24, accountant="moments")
    exact = events.events_of(plan)
    monkeypatch.setattr(events, "MAX_KINDS", 12)
    grouped = events.events_of.__wrapped__(plan)
    assert len(grouped.kinds) <= 12 < len(exact.kinds)
    charged = [grouped.kinds[index] for index in grouped.by_round]
    assert np.all([kind.sampling_probability for kind in charged] >= rates * 1000 / 1000)
    assert np.all([kind.event.noise_multiplier for kind in charged] <= noises)


def test_the_longest_plan_may_differ_in_every_round():
    def epsilon(noise):
        return spent(plan_of(0.005, noise, MAX_ROUNDS, accountant="moments")).epsilon

    assert epsilon(2.02) < epsilon(np.linspace(2, 2.02, MAX_ROUNDS)) < epsilon(2)


@pytest.mark.parametrize(
    "plan",
    [
        plan_of(0.0508, 1, 412, 1e-6),
        plan_of(1, 20, 60),
        plan_of(np.repeat([0.5, 0.05, 0.3], 10), np.repeat([1, 3, 1.3], 10), 30),
        plan_of(0.3, 1, 11, accountant="rdp"),
        plan_of(0.3, 1, 11, accountant="moments"),
        plan_of(0.3, 1, 11, sampling="fixed"),
    ],
)
def test_epsilon_by_round_is_a_close_upper_bound(plan):
    bounds = epsilon_by_round(plan)
    assert bounds.shape == (plan.rounds,)
    assert bounds[-1] == spent(plan).epsilon
    assert np.all(np.diff(bounds) > 0)
    for rounds in (1, plan.rounds // 2, plan.rounds - 1):
        assert 0.9999 <= bounds[rounds - 1] / spent(plan.first(rounds)).epsilon <= 1.01


def test_epsilon_by_round_is_true_after_every_round_of_the_longest_plan():
    bounds = epsilon_by_round(plan_of(1, 100, MAX_ROUNDS))
    assert np.all(np.diff(bounds) >= 0)
    for rounds in (1, 77, 1234, 54_321, MAX_ROUNDS - 1):
        assert 1 <= bounds[rounds - 1] / gaussian_epsilon(100 / math.sqrt(rounds), 1e-5) < 1.03


def test_epsilon_by_round_is_finite_until_a_round_has_no_noise():
    bounds = epsilon_by_round(plan_of(0.3, [1, 1, 0, 1], 4))
    assert np.isfinite(bounds).tolist() == [True, True, False, False]


def test_the_cached_bounds_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        epsilon_by_round(plan_of(0.3, 1, 2))[0] = 0


@pytest.mark.parametrize("accountant", ["pld", "rdp", "moments"])
@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_delta_at_inverts_epsilon(accountant, sampling):
    plan = plan_of(0.3, 1, 11, 1e-3, accountant=accountant, sampling=sampling)
    assert delta_at(plan, spent(plan).epsilon) == pytest.approx(1e-3, rel=1e-4)
    assert 0 < delta_at(plan, 1e6) < 1e-30


def test_a_weak_guarantee_warns_and_says_why():
    with pytest.warns(PrivacyWarning, match="one random client's data"):
        spending.warn_if_weak(plan_of(0.3, 1, 11, 1e-3))
    with pytest.warns(PrivacyWarning, match="odds"):
        spending.warn_if_weak(plan_of(0.3, 0.4, 11))


def test_the_papers_budget_does_not_warn():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        spending.warn_if_weak(plan_of(0.0508, 1, 412, 1e-6, accountant="rdp"))
    assert PrivacyWarning not in [warning.category for warning in caught]


def test_the_default_delta_stays_well_below_one_over_the_population():
    assert spending.default_delta(100) == 1e-5
    assert spending.default_delta(10**6) == pytest.approx(1e-7)


@pytest.mark.skipif(not HAS_TF_PRIVACY, reason="tensorflow-privacy needs Python 3.11")
class TestTensorFlowPrivacy:
    def test_the_noise_is_not_halved(self):
        assert spending.tf_privacy_epsilon(plan_of(0.3, 1, 11, 1e-3)) == 5.714

    def test_no_extra_round_is_charged(self):
        assert math.ceil(3 * 0.1 / 0.1) == 4
        plan = plan_of(0.1, 1, 3, accountant="rdp")
        assert spending.tf_privacy_epsilon(plan) == round(spent(plan).epsilon, 3)

    def test_a_figure_that_it_rounds_down_is_not_the_bound(self):
        plan = plan_of(0.0508, 1, 412, 1e-6, accountant="tf-privacy")
        assert spending.tf_privacy_epsilon(plan) == 8.569
        assert spent(plan) == (pytest.approx(8.5693, abs=1e-4), "tf-privacy")
        assert epsilon_by_round(plan)[-1] == spent(plan).epsilon


@pytest.mark.parametrize(
    ("plan", "cause"),
    [(plan_of(0.3, 1, 2, sampling="fixed"), "Poisson"), (plan_of(0.3, [1, 2], 2), "schedule")],
)
def test_tf_privacy_is_refused_where_it_does_not_apply(plan, cause):
    assert spending.tf_privacy_epsilon(plan) is None
    with pytest.raises(InputError, match=cause):
        spent(replace(plan, accountant="tf-privacy"))


def test_a_missing_tf_privacy_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_privacy", None)
    plan = plan_of(0.123, 1, 2, accountant="tf-privacy")
    assert spending.tf_privacy_epsilon(plan) is None
    with pytest.raises(InputError, match=r"Python 3\.11"):
        spent(plan)


def test_accounting_is_silent_and_imports_no_tensorflow():
    script = (
        "import sys; from tff_clientdp.privacy import budget, participation;"
        "budget.epsilon(10, 0.5, 10); budget.epsilon(10, 0.5, 10, accountant='rdp');"
        "sys.exit('tensorflow' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("noise", "rate"), [(0.3, 1e-3), (1, 0.05), (0.7, 1), (9, 0.9), (50, 0.01)]
)
def test_a_rounds_distribution_is_that_of_dp_accounting(noise, rate):
    interval = 0.01 * min(1 / noise, 1) ** 2
    event = PoissonSampledDpEvent(rate, GaussianDpEvent(noise))
    options = {"sampling_prob": rate, "value_discretization_interval": interval}
    ours, theirs = pld._once(event, interval), from_gaussian_mechanism(noise, **options)
    for count, delta in [(1, 1e-3), (1, 1e-10), (40, 1e-5)]:
        found = [each.self_compose(count).get_epsilon_for_delta(delta) for each in (ours, theirs)]
        assert found[0] == pytest.approx(found[1], rel=1e-5, abs=1e-9)


@pytest.mark.parametrize(
    ("noise", "rate"), [(0.3, 1e-3), (1, 0.05), (0.7, 0.99), (9, 0.3), (80, 1e-4)]
)
def test_quadrature_gives_dp_accountings_divergences(noise, rate):
    event, orders = (
        PoissonSampledDpEvent(rate, GaussianDpEvent(noise)),
        (1.5, 2, 3.7, 10.9, 63, 1024),
    )
    expected = rdp.divergences(event, orders)
    np.testing.assert_allclose(rdp.by_quadrature(event, orders), expected, rtol=1e-7, atol=3e-12)
