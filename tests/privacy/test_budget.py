import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy.budget import calibrate_noise, calibrate_rounds, delta, epsilon

FEW = settings(derandomize=True, database=None, deadline=None, max_examples=8)
ACCOUNTANTS = st.sampled_from(["pld", "moments"])


def test_calibrated_noise_is_rounded_up():
    noise = calibrate_noise(2, 120 / 3383, 100, accountant="rdp")
    assert noise == 1.196
    assert epsilon(noise, 120 / 3383, 100, accountant="rdp") <= 2


@FEW
@given(st.floats(0.5, 12), st.floats(0.05, 1), st.integers(1, 300), ACCOUNTANTS)
def test_calibrated_noise_is_the_least_that_does_not_overshoot(budget, rate, rounds, accountant):
    noise = calibrate_noise(budget, rate, rounds, accountant=accountant)
    assert epsilon(noise, rate, rounds, accountant=accountant) <= budget
    assert epsilon(noise / 1.001, rate, rounds, accountant=accountant) > budget


@FEW
@given(st.floats(6, 12), st.floats(0.05, 1), st.floats(1, 3), ACCOUNTANTS)
def test_calibrated_rounds_are_the_most_that_do_not_overshoot(budget, rate, noise, accountant):
    rounds = calibrate_rounds(budget, noise, rate, accountant=accountant)
    assert epsilon(noise, rate, rounds, accountant=accountant) <= budget
    assert epsilon(noise, rate, rounds + 1, accountant=accountant) > budget


def test_calibration_for_fixed_cohorts_uses_their_own_bound():
    options = {"delta": 1e-3, "accountant": "moments", "sampling": "fixed", "clients": 100}
    noise = calibrate_noise(8, 0.3, 11, **options)
    assert 7.98 < epsilon(noise, 0.3, 11, **options) <= 8
    assert noise > 2 * calibrate_noise(8, 0.3, 11, delta=1e-3, accountant="moments")


def test_schedules_need_no_rounds():
    noises, rates = [1] * 5 + [1.1] * 5 + [1.3] * 5, [0.2] * 5 + [0.3] * 5 + [0.5] * 5
    assert epsilon(noises, rates, delta=1e-3) == pytest.approx(4.9644, abs=2e-4)
    assert delta(noises, rates, None, epsilon=4.9644) == pytest.approx(1e-3, rel=1e-3)


def test_no_rounds_spend_nothing():
    assert epsilon(1, 0.1, rounds=0) == 0


def test_no_noise_is_no_guarantee_said_plainly():
    with pytest.warns(PrivacyWarning, match="no privacy guarantee"):
        assert epsilon(0, 0.1, 10) == math.inf
    with pytest.warns(PrivacyWarning, match="no privacy guarantee"):
        assert delta(0, 0.1, 10, epsilon=8) == 1


def test_a_warning_points_at_the_caller():
    with pytest.warns(PrivacyWarning, match="1/100") as caught:
        epsilon(1, 0.3, 11, delta=0.01, clients=100)
    assert caught.pop(PrivacyWarning).filename == __file__


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"noise_multiplier": math.nan}, "noise_multiplier"),
        ({"noise_multiplier": -1}, "noise_multiplier"),
        ({"noise_multiplier": None}, "noise_multiplier"),
        ({"delta": math.nan}, "delta"),
        ({"delta": 1}, "delta"),
        ({"sampling_rate": 30}, "sampling_rate"),
        ({"rounds": None}, "rounds"),
        ({"rounds": -1}, "rounds"),
        ({"sampling": "fixed"}, "needs clients"),
    ],
)
def test_bad_arguments_are_refused_by_name(options, named):
    with pytest.raises(InputError, match=named):
        epsilon(**{"noise_multiplier": 1, "sampling_rate": 0.1, "rounds": 10} | options)


def test_delta_refuses_a_bad_epsilon():
    with pytest.raises(InputError, match="epsilon"):
        delta(1, 0.1, 10, epsilon=math.nan)
