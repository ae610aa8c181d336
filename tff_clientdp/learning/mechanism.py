"""The Gaussian mechanism on clipped updates, as pure TensorFlow functions.

A clipping rule proposes scales, statistics and the next clip norm. This module holds them to the
bounds that ε assumes, whatever the rule is. Norms, clip norms and noise are float64.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tff_clientdp.errors import InputError, check_number
from tff_clientdp.learning.client_half import ClientHalf
from tff_clientdp.learning.draws import draws_for
from tff_clientdp.privacy.clipping.rule import MAX_CLIP_NORM, MIN_CLIP_NORM, Clipping, Released
from tff_clientdp.privacy.noise import IndependentNoise, Noise
from tff_clientdp.privacy.secret import Secret

_XP = tf.experimental.numpy
# Outside float32's normal range, a scale could round far upwards.
_LEAST_SCALE, _MOST_SCALE = 1e-37, 1e37


class MechanismState(NamedTuple):
    """What the server carries between rounds. `key` is whatever a placement draws noise from."""

    rounds_done: Any
    clip_norm: Any
    key: Any = ()

    @property
    def released(self) -> Released:
        return Released(self.rounds_done, self.clip_norm)


class Sums(NamedTuple):
    """A cohort's scaled updates as one vector, and its statistics in units of their bound."""

    updates: Any
    statistics: Any


class Release(NamedTuple):
    """All that a round makes public: the noised means, and what follows from them."""

    mean: Any
    statistics: Any
    measurements: dict[str, Any]


def norm(values: tf.Tensor, keepdims: bool = False) -> tf.Tensor:
    """Returns the norm along the last axis. No float32 square overflows or vanishes in float64."""
    return tf.sqrt(tf.reduce_sum(tf.square(tf.cast(values, tf.float64)), -1, keepdims))


@dataclass(frozen=True)
class Mechanism:
    """A plan's parts and schedules, for updates of `layers` tensors and `size` values.

    A schedule of one value holds for every round. This class has a trusted server add fresh noise,
    and those in `noising` do otherwise.
    """

    clipping: Clipping
    noise_multipliers: tuple[float, ...]
    clients_per_round: tuple[float, ...]
    layers: int = 1
    noise: Noise = field(default_factory=IndependentNoise)
    size: int = 0

    def __post_init__(self) -> None:
        lengths = len(self.noise_multipliers), len(self.clients_per_round)
        if min(lengths) > 1 and lengths[0] != lengths[1]:
            raise InputError(
                f"noise_multiplier has {lengths[0]} values and clients_per_round {lengths[1]}. "
                "Give each one value, or one for every round."
            )

    @functools.cached_property
    def initial_state(self) -> MechanismState:
        first = np.array(self.clipping.first_clip_norm(self.layers), np.float64)
        return MechanismState(np.zeros([], np.int64), first)

    def first_state(self) -> Any:
        """Returns `initial_state` as tensors, with whatever else the noise keeps."""
        return tf.nest.map_structure(tf.constant, self.initial_state)

    @functools.cached_property
    def statistic_bound(self) -> float:
        bound = self.clipping.statistic_bound(self.initial_state.clip_norm.size)
        return check_number("The clipping rule's statistic_bound", bound, at_least=0, at_most=1e10)

    @property
    def statistics(self) -> int:
        """How many the rule asks for."""
        return self._client_half.statistics

    @property
    def modulus(self) -> int | None:
        """That of the sum, where each client's `message` is integers."""
        return None

    @property
    def draw_size(self) -> int:
        return self.size + self.statistics

    @functools.cached_property
    def _client_half(self) -> ClientHalf:
        return ClientHalf(self.clipping, self.initial_state.released, self.layers)

    def weigh(self, released: Released, norms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the layers' scales and the statistics, for one client or for each of many.

        The scaled update is within the clip norm, and the statistics within 1. An update that
        is zero or not finite gets zeros for both, so a client without records moves nothing.
        """
        norms = finite_or_zero(norms)
        proposal = functools.partial(self._client_half, released)
        if norms.shape.rank == 1:
            scales, statistics = proposal(norms)
        else:
            # The rule is traced on one client, so it can't look across them.
            scales, statistics = tf.vectorized_map(proposal, norms, warn=False)
        scales = tf.where(tf.abs(scales) < _MOST_SCALE, scales, 0)
        scales /= tf.maximum(norm(scales * norms, True) / whole(released.clip_norm), 1)
        scales = tf.where((tf.abs(scales) > _LEAST_SCALE) & (norms > 0), scales, 0)
        statistics = finite_or_zero(statistics)
        # The floor keeps out statistics whose squares vanish.
        room = tf.maximum(norm(statistics, True), max(self.statistic_bound, MIN_CLIP_NORM))
        takes_part = (norm(norms, True) > 0) | (not self.clipping.bounds_updates)
        return scales, tf.where(takes_part, statistics / room, 0)

    def message(self, released: Released, own: Sums) -> Sums:
        """Returns what one client sends for its scaled update and statistics, but for noise."""
        return own

    def with_share(self, released: Released, message: Sums, key: tf.Tensor) -> Sums:
        """Adds one client's own noise, from a fresh key of two int64 values."""
        raise NotImplementedError

    def draws(self, secret: Secret, round_index: int, present: int) -> tf.Tensor:
        """Returns a simulated round's randomness. Any clients' shares are drawn as their sum."""
        return draws_for(secret, round_index, self.draw_size)

    def shift(self, one: Release, other: Release) -> float:
        """Returns how far two rounds' sums lie apart, over the bound that ε assumes."""
        return float(np.max(self._moves(one, other)))

    def _moves(self, one: Release, other: Release) -> np.ndarray:
        moves = map(np.linalg.norm, (one.mean - other.mean, one.statistics - other.statistics))
        bounds = one.measurements["clip_norm"], self.statistic_bound or 1
        return self.clients_per_round[0] * np.divide(list(moves), bounds)

    def read_norms(self, state: MechanismState, norms: tf.Tensor) -> MechanismState:
        norms = tf.where(tf.math.is_finite(norms), norms, 0)
        proposed = self.clipping.from_norms(norms, state.released, _XP)
        return state._replace(clip_norm=self._bounded(proposed, state))

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> Any:
        """Returns the deviation of the sum's noise, over the one that ε rests on."""
        return 1.0

    def release(
        self, state: MechanismState, sums: Sums, draws: tf.Tensor
    ) -> tuple[MechanismState, Release]:
        """Noises the sums, and moves on one round."""
        cohort, update_multiplier, count_stddev = self._scheduled(state.rounds_done)
        cohort = self.clipping.denominator(cohort, sums.statistics)
        clip_norm = whole(state.clip_norm)
        stddev = tf.math.multiply_no_nan(clip_norm, update_multiplier)
        for_updates, for_statistics = tf.split(draws, [-1, self.statistics])
        mean = (tf.cast(sums.updates, tf.float64) + stddev * for_updates) / cohort
        means = (self.statistic_bound * sums.statistics + count_stddev * for_statistics) / cohort
        seen = stddev * self.stddev_factor(state.rounds_done, cohort) / cohort
        measurements = {
            "clip_norm": clip_norm,
            "noise_stddev": seen,
            "signal_to_noise": _signal_to_noise(mean, seen),
            "update_noise_multiplier": update_multiplier,
            "count_noise_stddev": count_stddev,
            **self.clipping.measurements(means, _XP),
        }
        next_norm = self._bounded(self.clipping.at_server(means, state.released, _XP), state)
        next_state = state._replace(rounds_done=state.rounds_done + 1, clip_norm=next_norm)
        return next_state, Release(mean, means, measurements)

    def _bounded(self, proposed: Any, state: MechanismState) -> tf.Tensor:
        proposed = tf.reshape(_XP.asarray(proposed, tf.float64), self.initial_state.clip_norm.shape)
        proposed = tf.where(tf.math.is_nan(proposed), state.clip_norm, proposed)
        ceiling = MAX_CLIP_NORM if self.clipping.bounds_updates else np.inf
        return tf.clip_by_value(proposed, MIN_CLIP_NORM, ceiling)

    def _scheduled(self, rounds_done: tf.Tensor) -> list[tf.Tensor]:
        """Returns the round's expected cohort size and its split of the noise."""
        pairs = np.transpose(np.broadcast_arrays(self.noise_multipliers, self.clients_per_round))
        table = [(m, *self.noise.split(z, m, self.statistic_bound)) for z, m in pairs.tolist()]
        if len(table) == 1:
            return tf.unstack(tf.constant(table[0], tf.float64))
        # On a GPU, a gather past the end gives zeros, which would mean no noise.
        message = f"The schedule ends after {len(table)} rounds. Give it a value for every round."
        with tf.control_dependencies([tf.debugging.Assert(rounds_done < len(table), [message])]):
            return tf.unstack(tf.gather(tf.constant(table, tf.float64), rounds_done))


def finite_or_zero(rows: tf.Tensor) -> tf.Tensor:
    """Zeroes each row whose norm isn't finite. A product wouldn't: NaN × 0 is NaN."""
    return tf.where(tf.math.is_finite(norm(rows, True)), rows, 0)


def whole(clip_norm: tf.Tensor) -> tf.Tensor:
    return norm(tf.reshape(clip_norm, [-1]))


def _signal_to_noise(mean: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
    """Estimates the clipped mean's norm over the noise's, from released values. 0 without noise."""
    power = tf.math.divide_no_nan(tf.reduce_mean(tf.square(mean)), tf.square(stddev))
    return tf.sqrt(tf.maximum(power - 1, 0))


class Placement(Protocol):
    """Where one round's clients and server compute. Each method returns values at the server."""

    def norms(self) -> Any:
        """Returns the norm of each client's update."""

    def sums(self, state: Any) -> Any:
        """Returns the `Sums` of what `Mechanism.weigh` makes of each client's update."""

    def draws(self, state: Any) -> Any:
        """Returns a fresh draw for each value of the sums, or zeros if clients added theirs."""

    def at_server(self, function: Callable[..., Any], *values: Any) -> Any: ...


def run_round(mechanism: Mechanism, placement: Placement, state: Any) -> Any:
    """Returns the mechanism's next state, and the round's `Release`."""
    if mechanism.clipping.reads_norms:
        state = placement.at_server(mechanism.read_norms, state, placement.norms())
    sums = placement.sums(state)
    return placement.at_server(mechanism.release, state, sums, placement.draws(state))
