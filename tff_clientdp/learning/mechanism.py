"""The Gaussian mechanism on clipped updates, as pure TensorFlow functions.

The TFF factory places these functions and the fast engine calls them, so there is one mechanism
to get right. An update is one vector. Norms, clip norms and noise are float64.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping import (
    MAX_CLIP_NORM,
    MIN_CLIP_NORM,
    AdaptiveClipping,
    Clipping,
    FixedClipping,
    MedianClipping,
    split_noise,
)


class MechanismState(NamedTuple):
    """What the server carries between rounds. Whoever has `key` can subtract the noise."""

    rounds_done: tf.Tensor
    clip_norm: tf.Tensor
    key: tf.Tensor


class Noise(NamedTuple):
    """One round's standard normal draws."""

    update: tf.Tensor
    vote: tf.Tensor


class Release(NamedTuple):
    """All that a round makes public, and the state for the next one."""

    state: MechanismState
    mean: tf.Tensor
    measurements: dict[str, tf.Tensor]


def update_norm(update: tf.Tensor) -> tf.Tensor:
    """Returns the norm along the last axis. No float32 square overflows or vanishes in float64."""
    return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(update, tf.float64)), axis=-1))


def finite_or_zero(values: tf.Tensor, norms: tf.Tensor) -> tf.Tensor:
    """Zeroes the updates whose norm isn't finite. A product wouldn't: NaN × 0 is NaN."""
    new_axes = [tf.newaxis] * (values.shape.rank - norms.shape.rank)
    return tf.where(tf.math.is_finite(norms)[..., *new_axes], values, tf.zeros([], values.dtype))


def clip_scale(norms: tf.Tensor, clip_norm: tf.Tensor) -> tf.Tensor:
    """Returns the factor that brings each update within `clip_norm`."""
    return 1 / tf.maximum(finite_or_zero(norms, norms) / clip_norm, 1)


def median_clip_norm(state: MechanismState, norms: tf.Tensor) -> tf.Tensor:
    """Returns the median norm, or the last round's clip norm if no client came."""
    count = tf.size(norms)
    ordered = tf.sort(finite_or_zero(norms, norms))
    middle = tf.reduce_mean(ordered[(count - 1) // 2 : count // 2 + 1])
    return _bounded(tf.where(count > 0, middle, state.clip_norm))


def draw_noise(state: MechanismState, size: int) -> Noise:
    """Returns this round's noise: one stream a round, of which each number is used once."""
    seed = tf.bitwise.bitwise_xor(state.key, tf.stack([tf.zeros([], tf.int64), state.rounds_done]))
    return as_noise(tf.random.stateless_uniform([size + 1], seed, dtype=tf.float64, alg="philox"))


def as_noise(uniform: tf.Tensor) -> Noise:
    """Turns multiples of 2⁻⁵² in [0, 1) into normal draws, the last of them for the votes."""
    # TensorFlow's own normal sampler stops at 5.68σ, which alone can exceed δ. This reaches 8.2σ.
    normal = tf.math.ndtri(uniform + 2.0**-53)
    return Noise(normal[:-1], normal[-1])


@dataclass(frozen=True)
class Mechanism:
    """A clipping rule and its schedules. A schedule of one value holds for every round."""

    clipping: Clipping | None
    noise_multipliers: tuple[float, ...]
    clients_per_round: tuple[float, ...]

    def __post_init__(self) -> None:
        lengths = len(self.noise_multipliers), len(self.clients_per_round)
        if min(lengths) > 1 and lengths[0] != lengths[1]:
            raise InputError(
                f"noise_multiplier has {lengths[0]} values and clients_per_round {lengths[1]}. "
                "Give each one value, or one for every round."
            )

    @property
    def needs_norms(self) -> bool:
        """Whether the round's norms must be known before any update can be clipped."""
        return isinstance(self.clipping, MedianClipping)

    def initial_state(self, key: tf.Tensor) -> MechanismState:
        match self.clipping:
            case FixedClipping(clip_norm) | AdaptiveClipping(clip_norm):
                first = float(clip_norm)
            case MedianClipping():
                first = 1.0  # used only until the first client comes
            case None:
                first = float("inf")
        return MechanismState(tf.zeros([], tf.int64), tf.constant(first, tf.float64), key)

    def vote(self, norms: tf.Tensor, clip_norm: tf.Tensor) -> tf.Tensor:
        """Returns 1 − γ for each update within `clip_norm` and −γ for a longer one.

        An update of zero abstains, so that a client without records moves nothing.
        """
        if not isinstance(self.clipping, AdaptiveClipping):
            return tf.zeros_like(norms)
        votes = tf.cast(norms <= clip_norm, tf.float64) - float(self.clipping.target_quantile)
        return tf.where(finite_or_zero(norms, norms) > 0, votes, 0)

    def contribution(self, update: tf.Tensor, clip_norm: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns one client's clipped update and its vote, whatever floats it holds."""
        norm = update_norm(update)
        clipped = tf.cast(finite_or_zero(update, norm), tf.float64) * clip_scale(norm, clip_norm)
        return tf.cast(clipped, update.dtype), self.vote(norm, clip_norm)

    def release(
        self, state: MechanismState, clipped_sum: tf.Tensor, vote_sum: tf.Tensor, noise: Noise
    ) -> Release:
        """Noises the sums of updates clipped to `state.clip_norm`, and moves on one round.

        The denominator is the expected cohort size, because the real one would reveal a client.
        """
        cohort, update_multiplier, count_stddev = self._scheduled(state.rounds_done)
        stddev = update_multiplier * state.clip_norm
        mean = (tf.cast(clipped_sum, tf.float64) + stddev * noise.update) / cohort
        measurements = {
            "clip_norm": state.clip_norm,
            "noise_stddev": stddev / cohort,
            "signal_to_noise": _signal_to_noise(mean, stddev / cohort),
            "update_noise_multiplier": update_multiplier,
            "count_noise_stddev": count_stddev,
        }
        clip_norm = state.clip_norm
        if isinstance(rule := self.clipping, AdaptiveClipping):
            noised_votes = vote_sum + count_stddev * noise.vote
            target = float(rule.target_quantile)
            unclipped_share = tf.clip_by_value(target + noised_votes / cohort, 0, 1)
            step = float(rule.learning_rate) * (target - unclipped_share)
            clip_norm = _bounded(clip_norm * tf.exp(step))
            measurements["unclipped_share"] = unclipped_share
        next_state = MechanismState(state.rounds_done + 1, clip_norm, state.key)
        return Release(next_state, mean, measurements)

    def _scheduled(self, rounds_done: tf.Tensor) -> list[tf.Tensor]:
        """Returns the round's expected cohort size and its split of the noise."""
        rounds = max(len(self.noise_multipliers), len(self.clients_per_round))
        noise, cohorts = (
            schedule * (rounds // len(schedule))
            for schedule in (self.noise_multipliers, self.clients_per_round)
        )
        table = [
            (m, *split_noise(self.clipping, z, m)) for z, m in zip(noise, cohorts, strict=True)
        ]
        if rounds == 1:
            return tf.unstack(tf.constant(table[0], tf.float64))
        # On a GPU, a gather past the end gives zeros, which would mean no noise.
        message = f"The schedule ends after {rounds} rounds. Give it a value for every round."
        with tf.control_dependencies([tf.debugging.Assert(rounds_done < rounds, [message])]):
            return tf.unstack(tf.gather(tf.constant(table, tf.float64), rounds_done))


def _signal_to_noise(mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
    """Estimates the clipped mean's norm over the noise's, from released values. 0 without noise."""
    power = tf.math.divide_no_nan(tf.reduce_mean(tf.square(mean)), tf.square(stddev))
    return tf.sqrt(tf.maximum(power - 1, 0))


def _bounded(clip_norm: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(clip_norm, MIN_CLIP_NORM, MAX_CLIP_NORM)
