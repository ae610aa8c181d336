"""Privacy arithmetic on plain numbers, for planning a run or for a training loop of your own.

The functions share their arguments, which `epsilon` describes.
"""

import warnings
from typing import Any, Unpack

from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import delta_at, spent, warn_if_weak
from tff_clientdp.privacy.mechanisms import CHOICES, USUAL_SAMPLING, Choices, check_as_drawn
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.schedules import Schedule, as_schedule


def epsilon(
    noise_multiplier: Schedule,
    sampling_rate: Schedule,
    rounds: int | None = None,
    delta: float = 1e-5,
    accountant: str = "pld",
    sampling: str = USUAL_SAMPLING,
    clients: int | None = None,
    **choices: Unpack[Choices],
) -> float:
    """Returns an upper bound on the ε that the rounds spend; inf, with a warning, without noise.

    The guarantee hides whether one client gave its records or none. It holds only if the cohorts
    are drawn as `sampling` says. `delta` and the calibrations take the same arguments.

    Args:
        noise_multiplier: The noise's standard deviation over the clip norm.
        sampling_rate: The expected cohort over the population. It and the noise multiplier also
            take one value for each round, and `rounds` may then be None.
        accountant: `pld` (the tightest), `rdp`, `moments` (the paper's) or `tf-privacy`.
        sampling: `poisson`; `fixed` for cohorts of one exact size, which cost far more; or
            `min-separation` for clients who take turns. By default, what the noise needs.
        clients: The population. Only fixed sampling needs it.
        choices: `correlation`, `trust` and their fields of `Settings`, such as `min_separation`.

    >>> epsilon(noise_multiplier=1.0, sampling_rate=0.22, rounds=54, delta=1e-5)
    11.58...
    """
    how: Any = {"accountant": accountant, "sampling": sampling, "clients": clients, **choices}
    plan = _given(noise_multiplier, sampling_rate, rounds, delta=delta, **how)
    warn_if_weak(plan)
    return spent(plan).epsilon


def delta(
    noise_multiplier: Schedule,
    sampling_rate: Schedule,
    rounds: int | None,
    epsilon: float,
    accountant: str = "pld",
    sampling: str = USUAL_SAMPLING,
    clients: int | None = None,
    **choices: Unpack[Choices],
) -> float:
    """Returns an upper bound on δ at `epsilon`; 1, with a warning, without noise.

    >>> delta(noise_multiplier=1.0, sampling_rate=0.22, rounds=54, epsilon=8)
    0.00...
    """
    how: Any = {"accountant": accountant, "sampling": sampling, "clients": clients, **choices}
    plan = _given(noise_multiplier, sampling_rate, rounds, delta=0.5, **how)  # That δ is unused.
    return delta_at(plan, epsilon)


def calibrate_noise(
    epsilon: float,
    sampling_rate: Schedule,
    rounds: int | None,
    delta: float = 1e-5,
    accountant: str = "pld",
    sampling: str = USUAL_SAMPLING,
    clients: int | None = None,
    **choices: Unpack[Choices],
) -> float:
    """Returns the least noise multiplier of four significant digits that meets `epsilon`.

    >>> calibrate_noise(epsilon=2, sampling_rate=120 / 3383, rounds=100, accountant="rdp")
    1.196
    """
    how: Any = {"accountant": accountant, "sampling": sampling, "clients": clients, **choices}
    plan = _planned(sampling_rate, rounds=rounds, epsilon=epsilon, delta=delta, **how)
    warn_if_weak(plan)
    return plan.noise_multipliers[0]


def calibrate_rounds(
    epsilon: float,
    noise_multiplier: Schedule,
    sampling_rate: Schedule,
    delta: float = 1e-5,
    accountant: str = "pld",
    sampling: str = USUAL_SAMPLING,
    clients: int | None = None,
    **choices: Unpack[Choices],
) -> int:
    """Returns the most rounds that stay within `epsilon`, and refuses a budget that allows none.

    >>> calibrate_rounds(8, noise_multiplier=1.0, sampling_rate=0.3, delta=1e-3, accountant="rdp")
    21
    """
    how: Any = {"accountant": accountant, "sampling": sampling, "clients": clients, **choices}
    how |= {"noise_multiplier": noise_multiplier}
    plan = _planned(sampling_rate, epsilon=epsilon, delta=delta, **how)
    warn_if_weak(plan)
    return plan.rounds


def _planned(sampling_rate: Schedule, **asked: Any) -> Plan:
    check_as_drawn(asked["sampling"], {name: asked.get(name) for name in CHOICES})
    return make_plan(sampling_rate=sampling_rate, **asked)


def _given(noise: Schedule, sampling_rate: Schedule, rounds: int | None, **asked: Any) -> Plan:
    """Returns the plan for settings that leave nothing to calibrate."""
    noises = as_schedule("noise_multiplier", noise)
    rates = as_schedule("sampling_rate", sampling_rate)
    if rounds is None and len(noises) == len(rates) == 1:
        raise InputError("Give rounds, or a noise_multiplier or sampling_rate for each round.")
    # No rounds at all is a fair question for a loop that hasn't started.
    plan = _planned(rates, rounds=1 if rounds == 0 else rounds, noise_multiplier=noises, **asked)
    if rounds == 0:
        return plan.first(0)
    if plan.no_guarantee:
        warnings.warn(plan.no_guarantee, PrivacyWarning, stacklevel=3)
    return plan
