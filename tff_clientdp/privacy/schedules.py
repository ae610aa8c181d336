"""One value for every round, or one for each."""

import math
from collections.abc import Sequence

import numpy as np

from tff_clientdp.errors import InputError, check_number

MAX_ROUNDS = 100_000

Schedule = float | Sequence[float]


def as_schedule(name: str, value: Schedule | np.ndarray) -> tuple[float, ...]:
    """Returns one number, or one for each round, as a tuple of finite floats of at least 0.

    >>> as_schedule("noise_multiplier", 1), as_schedule("noise_multiplier", [2, 1.5])
    ((1.0,), (2.0, 1.5))
    """
    given = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(given, str | bytes) or not isinstance(given, Sequence):
        given = [given]
    if len(given) == 0:
        raise InputError(f"{name} is empty. Give one number, or one for each round.")
    return checked_floats(name, given)


def checked_floats(name: str, values: Sequence[float]) -> tuple[float, ...]:
    if len(values) > MAX_ROUNDS:
        raise InputError(f"{name} has {len(values):,} rounds; the limit is {MAX_ROUNDS:,}.")
    # The first test only saves time: searches build many long plans.
    return tuple(
        value
        if type(value) is float and 0 <= value < math.inf
        else check_number(name, value, at_least=0)
        for value in values
    )


def compact(schedule: tuple[float, ...]) -> float | list[float]:
    return schedule[0] if len(set(schedule)) == 1 else list(schedule)
