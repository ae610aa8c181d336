"""Finds the least noise, or the most rounds, that a budget allows.

A rough ε gives the first guess. The answer is always checked by `spent`, so it never overshoots.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from scipy.optimize import brentq

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.spending import rough_epsilon, spent
from tff_clientdp.privacy.plan import Plan

# Noise multipliers of four significant digits are numbered in order, with 1.000 as step 0.
_STEPS_PER_DECADE = 9000
_NOISE_STEPS = range(-2 * _STEPS_PER_DECADE, 5 * _STEPS_PER_DECADE + 1)  # 0.01 to 100,000


def most_rounds(plan: Plan, epsilon: float) -> int:
    """Returns how many of the plan's rounds stay within `epsilon`, which may be none."""
    rounds = range(plan.rounds + 1)
    guess = _first_true(lambda count: rough_epsilon(plan.first(count)) > epsilon, rounds, 1)
    return _first_true(lambda count: spent(plan.first(count)).epsilon > epsilon, rounds, guess) - 1


def with_least_noise(plan: Plan, epsilon: float, kept_rounds: int = 0) -> Plan:
    """Gives the rounds after `kept_rounds` the least noise at which all of them meet `epsilon`."""
    kept = plan.noise_multipliers[:kept_rounds]

    def noised(noise: float) -> Plan:
        return replace(plan, noise_multipliers=kept + (noise,) * (plan.rounds - kept_rounds))

    @cache
    def rough(noise: float) -> float:
        return rough_epsilon(noised(noise))

    def exact(step: int) -> float:
        return spent(noised(_noise_at(step))).epsilon

    guess = _step_of(_rough_noise(rough, epsilon))
    if 0 < exact(guess) < epsilon * 0.999:
        # The rough ε was too high, by a factor that hardly depends on the noise.
        bias = rough(_noise_at(guess)) / exact(guess)
        guess = _step_of(_rough_noise(rough, epsilon * bias))
    step = _first_true(lambda step: exact(step) <= epsilon, _NOISE_STEPS, guess)
    if step not in _NOISE_STEPS:
        raise InputError(
            f"No noise multiplier up to {_noise_at(_NOISE_STEPS[-1]):,.0f} reaches epsilon = "
            f"{epsilon:g} by the {plan.accountant} accountant. Raise epsilon or delta."
        )
    return noised(_noise_at(step))


def has_least_noise(plan: Plan, epsilon: float) -> bool:
    """Tells whether a plan of constant noise is what `with_least_noise` would make of it."""
    less = (_noise_at(_step_of(plan.noise_multipliers[0]) - 1),) * plan.rounds
    return spent(plan).epsilon <= epsilon < spent(replace(plan, noise_multipliers=less)).epsilon


def _noise_at(step: int) -> float:
    decade, digits = divmod(step, _STEPS_PER_DECADE)
    return float(f"{1000 + digits}e{decade - 3}")


def _step_of(noise: float) -> int:
    digits, decade = f"{noise:.3e}".replace(".", "").split("e")
    return int(decade) * _STEPS_PER_DECADE + int(digits) - 1000


def _rough_noise(epsilon_at: Callable[[float], float], epsilon: float) -> float:
    """Solves on logarithmic axes, where ε against noise is nearly a straight line."""

    def excess(octave: float) -> float:
        return math.log(max(epsilon_at(2.0**octave), epsilon / 1000) / epsilon)

    octaves = range(-6, 17)
    enough = _first_true(lambda octave: excess(octave) <= 0, octaves, 0)
    if enough in (octaves.start, octaves.stop):
        return 2.0**enough
    return 2 ** brentq(excess, enough - 1, enough, xtol=1e-4)


def _first_true(holds: Callable[[int], bool], candidates: range, guess: int) -> int:
    """Returns the candidate from which `holds` is true, or `candidates.stop` if there is none.

    The search widens from `guess`, so a good guess costs two calls.
    """
    false_at, true_at = candidates.start - 1, candidates.stop
    probe, stride = guess, 1
    while true_at - false_at > 1:
        probe = min(max(probe, false_at + 1), true_at - 1)
        if holds(probe):
            true_at, probe = probe, probe - stride
        else:
            false_at, probe = probe, probe + stride
        stride *= 2
        if false_at in candidates and true_at in candidates:
            break
    return false_at + 1 + bisect_left(range(false_at + 1, true_at), True, key=holds)
