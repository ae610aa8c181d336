import importlib.metadata
import importlib.util
import math
from dataclasses import replace

import pytest

import tff_clientdp as cdp
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting import calibration
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import spent
from tff_clientdp.privacy.clipping import MedianClipping, NoClipping
from tff_clientdp.privacy.participation import FixedCohorts

EXACT_RDP = importlib.metadata.version("dp-accounting") == "0.4.3"


def plan_for(**options):
    return make_plan(**{"clients": 100, "clients_per_round": 30, "delta": 1e-3} | options)


@pytest.mark.skipif(not EXACT_RDP, reason="the figures are those of dp-accounting 0.4.3")
def test_a_run_stops_before_the_round_that_would_pass_the_budget():
    plan = plan_for(noise_multiplier=1, epsilon=8, accountant="rdp")
    assert (plan.rounds, round(spent(plan).epsilon, 3)) == (21, 7.890)
    longer = plan_for(noise_multiplier=1, rounds=22, accountant="rdp")
    assert round(spent(longer).epsilon, 3) == 8.086


def test_with_all_three_the_first_limit_wins():
    allowed = plan_for(noise_multiplier=1, epsilon=8).rounds
    assert plan_for(noise_multiplier=1, epsilon=8, rounds=allowed - 5).rounds == allowed - 5
    assert plan_for(noise_multiplier=1, epsilon=8, rounds=allowed + 5).rounds == allowed


def test_the_rounds_for_a_blt_are_within_the_budget_when_asked_for_again():
    rounds = cdp.calibrate_rounds(8, 2, 0.2, correlation="blt")
    last, further = (cdp.epsilon(2, 0.2, rounds + more, correlation="blt") for more in (0, 1))
    assert last <= 8 < further


@pytest.mark.parametrize("limit", [None, 28, 200])
@pytest.mark.parametrize(
    "choices",
    [
        {"correlation": "blt"},
        {"correlation": "blt", "min_separation": 3},
        {"correlation": "banded", "bands": 3},
        {"correlation": "banded", "min_separation": 2},
    ],
    ids=str,
)
def test_a_plan_that_the_budget_ends_has_the_matrix_of_its_own_rounds(choices, limit):
    usual = {"clients_per_round": 20, "noise_multiplier": 2, "accountant": "moments"} | choices
    plan = plan_for(**usual, epsilon=5, rounds=limit)
    assert plan == plan_for(**usual, rounds=plan.rounds) and spent(plan).epsilon <= 5
    assert plan.rounds == limit or spent(plan_for(**usual, rounds=plan.rounds + 1)).epsilon > 5


def test_a_blt_ends_where_independent_noise_would_last_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(calibration, "MAX_ROUNDS", 40)
    with pytest.raises(InputError, match="beyond the limit"):
        cdp.calibrate_rounds(8, 2, 0.2, sampling="min-separation")
    assert cdp.calibrate_rounds(8, 2, 0.2, correlation="blt") == 25


@pytest.mark.parametrize("limit", [None, 50])
def test_correlated_noise_is_refused_a_budget_that_allows_no_round(limit):
    with pytest.raises(InputError, match="not even one round"):
        plan_for(noise_multiplier=1, epsilon=0.1, rounds=limit, correlation="blt")


def test_a_schedule_gives_the_rounds_and_can_be_cut():
    growing = {"clients_per_round": [20, 30, 40], "noise_multiplier": 1}
    assert plan_for(**growing).clients_per_round == (20, 30, 40)
    assert plan_for(**growing, rounds=2).clients_per_round == (20, 30)
    budget = spent(plan_for(**growing, rounds=2)).epsilon
    assert plan_for(**growing, epsilon=budget).clients_per_round == (20, 30)


def test_noise_is_calibrated_for_a_schedule_of_cohorts():
    plan = plan_for(clients_per_round=[20, 30, 40], epsilon=3)
    assert plan.rounds == 3
    assert 2.99 < spent(plan).epsilon <= 3


def test_a_rate_becomes_a_cohort():
    by_rate = {"clients_per_round": None, "rounds": 1, "noise_multiplier": 1}
    assert plan_for(**by_rate, sampling_rate=0.07).clients_per_round == (7,)
    assert plan_for(**by_rate, sampling_rate=0.126).clients_per_round == (12.6,)
    assert plan_for(**by_rate, sampling_rate=0.126, sampling="fixed").clients_per_round == (13,)
    assert plan_for(**by_rate, sampling_rate=0.001, sampling="fixed").clients_per_round == (1,)


def test_poisson_sampling_needs_no_population():
    unknown = make_plan(sampling_rate=0.3, rounds=11, noise_multiplier=1, delta=1e-3)
    assert spent(unknown) == spent(plan_for(rounds=11, noise_multiplier=1))


def test_without_clipping_there_is_no_noise_and_no_budget():
    plan = plan_for(clipping=NoClipping(), rounds=3, noise_multiplier=2, epsilon=0.001)
    assert plan.noise_multipliers == (0, 0, 0)


def test_median_clipping_stops_at_its_nominal_budget():
    nominal = plan_for(noise_multiplier=1, epsilon=8, clipping=MedianClipping(), sampling="fixed")
    assert nominal.rounds == plan_for(noise_multiplier=1, epsilon=8).rounds
    assert nominal.no_guarantee


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow_privacy"), reason="needs Python 3.11")
def test_calibration_holds_against_tf_privacys_rounded_figure():
    plan = plan_for(noise_multiplier=1, epsilon=5.7139, accountant="tf-privacy")
    assert plan.rounds == 10  # 11 rounds spend 5.7138, which it states as 5.714


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": None}, "two of rounds"),
        ({"noise_multiplier": None}, "two of rounds"),
        ({"sampling_rate": 0.3}, "exactly one"),
        ({"clients_per_round": None}, "exactly one"),
        ({"clients_per_round": 101}, "clients_per_round"),
        ({"clients_per_round": None, "sampling_rate": 1.1}, "sampling_rate"),
        ({"clients_per_round": None, "sampling_rate": 0}, "sampling_rate"),
        ({"clients": None}, "needs clients"),
        ({"sampling": "uniform"}, "sampling must be one of"),
        ({"rounds": 0}, "rounds"),
        ({"rounds": 2.5}, "rounds"),
        ({"rounds": 10**9}, "at most 100,000"),
        ({"rounds": None, "clipping": NoClipping(), "epsilon": 8}, "Give rounds"),
        ({"noise_multiplier": [1, 1]}, "too few for 5 rounds"),
        ({"rounds": None, "noise_multiplier": [1, 1], "clients_per_round": [1] * 3}, "same number"),
        ({"epsilon": math.nan}, "epsilon"),
        ({"epsilon": 0}, "epsilon"),
        ({"epsilon": 0.1}, "not even one round"),
        ({"epsilon": 8, "noise_multiplier": 0}, "not even one round"),
        ({"epsilon": 8, "noise_multiplier": 500, "rounds": None}, "beyond the limit"),
        ({"epsilon": 0.1, "noise_multiplier": None, "accountant": "moments"}, "No noise"),
        ({"accountant": "tf-privacy", "sampling": "fixed"}, "only Poisson"),
    ],
)
def test_bad_requests_are_refused_with_their_cause(options, message):
    with pytest.raises(InputError, match=message):
        plan_for(**{"rounds": 5, "noise_multiplier": 1} | options)


class TestResuming:
    @pytest.fixture
    def done(self):
        return plan_for(rounds=11, noise_multiplier=1)

    def test_the_rounds_done_are_still_charged(self):
        options = {"clients_per_round": 10, "noise_multiplier": 1, "delta": 1e-5}
        done = plan_for(**options, rounds=50, accountant="rdp")
        resumed = plan_for(**options, rounds=100, accountant="rdp", done=done)
        figures = [spent(done).epsilon, spent(resumed).epsilon]
        assert figures == pytest.approx([5.881, 7.899], abs=6e-4 if EXACT_RDP else 0.05)

    def test_new_settings_do_not_rewrite_the_past(self, done):
        resumed = plan_for(rounds=13, noise_multiplier=5, clients_per_round=2, done=done)
        assert resumed.first(11) == done
        assert resumed.noise_multipliers[11:] == (5, 5)
        assert resumed.clients_per_round[11:] == (2, 2)

    def test_noise_is_calibrated_for_the_remaining_rounds(self, done):
        resumed = plan_for(rounds=30, epsilon=6, done=done)
        assert resumed.first(11) == done
        assert 5.99 < spent(resumed).epsilon <= 6

    def test_rounds_are_calibrated_on_top_of_those_done(self, done):
        resumed = plan_for(noise_multiplier=2, epsilon=6, done=done)
        longer = plan_for(noise_multiplier=2, rounds=resumed.rounds + 1, done=done)
        assert spent(resumed).epsilon <= 6 < spent(longer).epsilon

    @pytest.mark.parametrize("stopped_at", [0, 1, 19, 20])
    def test_the_same_settings_give_the_unbroken_plan(self, stopped_at):
        whole = plan_for(rounds=20, epsilon=4)
        assert plan_for(rounds=20, epsilon=4, done=whole.first(stopped_at)) == whole

    @pytest.mark.parametrize(
        "options",
        [
            {"rounds": 20},
            {"rounds": 11},
            {"noise_multiplier": 1},
            {"noise_multiplier": 9, "rounds": 20},
        ],
    )
    def test_a_spent_budget_is_refused(self, done, options):
        with pytest.raises(InputError, match="already spent"):
            plan_for(epsilon=4, done=done, **options)

    def test_fewer_rounds_than_are_done_is_refused(self, done):
        with pytest.raises(InputError, match="11 already done"):
            plan_for(rounds=10, noise_multiplier=1, done=done)

    @pytest.mark.parametrize(
        "past", [{"clients": 50}, {"participation": FixedCohorts()}, {"clipping": MedianClipping()}]
    )
    def test_the_past_cannot_be_charged_under_other_assumptions(self, done, past):
        with pytest.raises(InputError, match=f"must keep its {next(iter(past))}"):
            plan_for(rounds=20, noise_multiplier=1, done=replace(done, **past))
