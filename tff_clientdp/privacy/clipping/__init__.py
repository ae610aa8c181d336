"""The rules that choose each round's clip norm."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tff_clientdp.errors import check_number

# Inside these, neither a norm nor the noise can underflow or overflow in float32.
MIN_CLIP_NORM = 1e-10
MAX_CLIP_NORM = 1e10


def _check_clip_norm(name: str, value: float) -> None:
    check_number(name, value, at_least=MIN_CLIP_NORM, at_most=MAX_CLIP_NORM)


@dataclass(frozen=True)
class FixedClipping:
    """Clips every update to one norm, chosen before training."""

    clip_norm: float

    def __post_init__(self) -> None:
        _check_clip_norm("clip_norm", self.clip_norm)


@dataclass(frozen=True)
class AdaptiveClipping:
    """Moves the clip norm towards a quantile of the updates' norms (Andrew et al., 2021).

    The noised count that steers it is paid for out of `noise_multiplier`, so ε is the same as
    with fixed clipping.
    """

    initial_clip_norm: float = 0.1
    target_quantile: float = 0.5
    learning_rate: float = 0.2

    def __post_init__(self) -> None:
        _check_clip_norm("initial_clip_norm", self.initial_clip_norm)
        check_number("target_quantile", self.target_quantile, at_least=0, at_most=1)
        check_number("learning_rate", self.learning_rate, above=0)


@dataclass(frozen=True)
class MedianClipping:
    """Clips to the median of the round's norms (Geyer et al., 2017).

    The median is released without noise, so this rule gives no guarantee.
    """


Clipping = FixedClipping | AdaptiveClipping | MedianClipping


class NoiseSplit(NamedTuple):
    """How one round's noise multiplier is shared between the updates and the clipping count."""

    update_multiplier: float
    count_stddev: float


def split_noise(
    clipping: Clipping | None, noise_multiplier: float, clients_per_round: float
) -> NoiseSplit:
    """Returns noise for both releases that together costs exactly `noise_multiplier`.

    The count gets Andrew et al.'s deviation of m/20, but at least 5 z times the largest vote.
    That floor makes the split exist for every cohort, and caps the updates' extra noise at 2.1%.

    >>> split_noise(AdaptiveClipping(), 1.0, 10)
    NoiseSplit(update_multiplier=1.02062..., count_stddev=2.5)
    """
    if noise_multiplier == 0 or not isinstance(clipping, AdaptiveClipping):
        return NoiseSplit(noise_multiplier, 0.0)
    largest_vote = max(clipping.target_quantile, 1 - clipping.target_quantile)
    count_stddev = max(clients_per_round / 20, 5 * largest_vote * noise_multiplier)
    count_share = (noise_multiplier * largest_vote / count_stddev) ** 2
    return NoiseSplit(noise_multiplier / math.sqrt(1 - count_share), count_stddev)
