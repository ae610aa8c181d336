import math
from dataclasses import replace

import numpy as np
import pytest

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping import FixedClipping, MedianClipping, NoClipping
from tff_clientdp.privacy.participation import FixedCohorts
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.schedules import MAX_ROUNDS, as_schedule

PLAN = Plan(100, (10, 20, 30), (1, 2, 3), delta=1e-5)


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.int64(2), np.array(2.0), [2], (2.0,)])
def test_any_single_number_is_a_schedule_of_one_python_float(value):
    (number,) = as_schedule("noise", value)
    assert type(number) is float
    assert number == 2


@pytest.mark.parametrize("value", [[1, 2], range(1, 3), np.array([1, 2], np.float32)])
def test_any_sequence_is_a_schedule(value):
    assert as_schedule("noise", value) == (1.0, 2.0)


@pytest.mark.parametrize(
    "value",
    [math.nan, math.inf, -1.0, [], [1.0, math.nan], "1", b"1", None, True, [[1.0]], {1.0, 2.0}],
)
def test_a_bad_schedule_is_refused_by_name(value):
    with pytest.raises(InputError, match="noise"):
        as_schedule("noise", value)


def test_a_schedule_has_a_stated_limit():
    assert len(as_schedule("noise", [1.0] * MAX_ROUNDS)) == MAX_ROUNDS
    with pytest.raises(InputError, match="limit is 100,000"):
        as_schedule("noise", [1.0] * (MAX_ROUNDS + 1))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"clients": 29}, "clients_per_round must be at most"),
        ({"clients": 100.5}, "clients"),
        ({"clients_per_round": (10, 0, 30)}, "clients_per_round"),
        ({"clients_per_round": (10, 20)}, "one value for each round"),
        ({"clients_per_round": (10, 20.5, 30), "participation": FixedCohorts()}, "whole number"),
        ({"noise_multipliers": (1, math.nan, 1)}, "noise_multiplier"),
        ({"noise_multipliers": (1, -1.0, 1)}, "noise_multiplier"),
        *[({"delta": delta}, "delta") for delta in (math.nan, -1e-5, 0, 1, 2)],
        ({"accountant": "prv"}, "accountant"),
    ],
)
def test_a_bad_plan_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=named):
        replace(PLAN, **changes)


def test_equal_plans_hash_alike_whatever_types_they_were_given():
    other = Plan(np.int64(100), [10, 20, 30], np.array([1, 2, 3], np.float32), delta=1e-5)
    assert {PLAN, other} == {PLAN}


def test_first_cuts_both_schedules():
    assert PLAN.first(2) == Plan(100, (10, 20), (1, 2), delta=1e-5)
    assert PLAN.first(0).rounds == 0
    for rounds in (-1, 4):
        with pytest.raises(InputError, match="rounds"):
            PLAN.first(rounds)


def test_a_plan_says_why_it_has_no_guarantee():
    assert PLAN.no_guarantee is None
    assert replace(PLAN, clipping=FixedClipping(1)).no_guarantee is None
    assert "neither clipped" in replace(PLAN, clipping=NoClipping()).no_guarantee
    assert "no noise" in replace(PLAN, noise_multipliers=(1, 0, 1)).no_guarantee
    assert "nominal" in replace(PLAN, clipping=MedianClipping()).no_guarantee
