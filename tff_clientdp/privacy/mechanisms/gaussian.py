"""The Gaussian mechanism under a trusted server. The other mechanisms say how they differ from it.

Each has two halves. Its `Noise` says what a round costs, and needs no TensorFlow. Its `Mechanism`
clips, sums and noises, as pure TensorFlow functions that both engines run. Norms, clip norms and
noise are float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from tff_clientdp.errors import InputError, check_number
from tff_clientdp.privacy.clipping import (
    MAX_CLIP_NORM,
    MIN_CLIP_NORM,
    ClientHalf,
    Clipping,
    Released,
)
from tff_clientdp.privacy.participation import Participation
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.sums import NoisedSums
from tff_clientdp.runtime import tf

if TYPE_CHECKING:
    from dp_accounting import DpEvent

# The statistics take at most this share of a round's sensitivity, and the updates the rest.
STATISTICS_SHARE = 1 / 5


class NoiseSplit(NamedTuple):
    """How a round's noise multiplier is shared between the updates and the rule's statistics."""

    update_multiplier: float
    count_stddev: float


@dataclass(frozen=True)
class Noise:
    """Who adds which noise.

    Attributes:
        correlation: With `trust`, the kind's name in the settings.
        sentence: For the statement, with the fields of `facts`.
        samplings: Those with which it has a proof, the usual one first.
        fields: The settings that it takes.
        is_steady: Whether the proof needs one multiplier and one cohort size for all rounds.
        by_clients: Whether clients add it, so that it matters who is present.
        trusted: Who must be trusted, for a sentence.
        unaudited: What an audit's canaries can't test of it.
    """

    correlation: ClassVar[str] = "none"
    trust: ClassVar[str] = "central"
    sentence: ClassVar[str]
    samplings: ClassVar[tuple[str, ...]] = ()
    fields: ClassVar[tuple[str, ...]] = ()
    is_steady: ClassVar[bool] = False
    by_clients: ClassVar[bool] = False
    trusted: ClassVar[str] = "the server"
    unaudited: ClassVar[str] = ""

    @property
    def mechanism(self) -> type[Mechanism]:
        """The half that runs in each round."""
        return Mechanism

    @classmethod
    def defaults(cls, choices: Mapping[str, Any], cohort: float, dropout: float) -> dict[str, Any]:
        """Returns its settings that follow from the cohort and from the share that drops out."""
        return {}

    @classmethod
    def chosen(cls, choices: Mapping[str, Any]) -> Noise:
        return cls(**{name: choices[name] for name in cls.fields if name in choices})

    @property
    def is_plain(self) -> bool:
        """Whether a trusted server adds it afresh in each round."""
        return (self.correlation, self.trust) == (Noise.correlation, Noise.trust)

    @property
    def title(self) -> str:
        return f"trust {self.trust}" if self.by_clients else f"correlation {self.correlation}"

    @property
    def is_fitted(self) -> bool:
        """If not, it stands in as independent noise until one of its `fittings` is taken."""
        return True

    @property
    def planned_turns(self) -> dict[str, int]:
        """The participation's settings that it was made for."""
        return {}

    @property
    def last_round(self) -> int | None:
        """The number of rounds that it was made for, if that matters."""
        return None

    def fittings(
        self, participation: Participation, rounds: int, rate: float
    ) -> Iterator[tuple[Participation, Noise]]:
        """Yields the forms that could suit a run, the cheapest first."""
        yield participation, self

    def sampling_for(self, name: str) -> str:
        return name

    def check(
        self, clipping: Clipping, multipliers: Sequence[float], cohorts: Sequence[float]
    ) -> None:
        """Refuses a rule or a schedule with which it has no proof."""
        if self.is_steady and any(len(set(schedule)) > 1 for schedule in (multipliers, cohorts)):
            raise InputError(
                f"With {self.title}, ε is proved only for one noise_multiplier and one cohort "
                "size in all rounds, an extension's too. For a schedule, use correlation none "
                "with trust central or local."
            )
        if clipping.no_guarantee and not self.is_plain:
            raise InputError(
                f"With clipping {clipping.name} there is no guarantee, so {self.title} would "
                "protect nothing. Use adaptive or fixed clipping."
            )

    def check_sampling(self, participation: Participation) -> None:
        if participation.name not in self.samplings:
            raise InputError(
                f"No ε is proved for {participation.name} sampling with {self.title}. The nearest "
                f"that has one is {self.title} with {self.samplings[0]} sampling."
            )

    def split(self, multiplier: float, cohort: float, statistic_bound: float) -> NoiseSplit:
        """Returns noise for the updates and the statistics that together costs `multiplier`.

        A server gives the statistics Andrew et al.'s deviation of m/20, but at least 5 z times
        their bound. So every cohort has a split, and the updates' extra noise is at most 2.1%.

        >>> IndependentNoise().split(1.0, 10, 0.5)
        NoiseSplit(update_multiplier=1.02062..., count_stddev=2.5)
        """
        if multiplier == 0 or statistic_bound == 0:
            return NoiseSplit(multiplier, 0.0)
        least = 1 / STATISTICS_SHARE * statistic_bound * multiplier
        stddev = least if self.by_clients else max(cohort / 20, least)
        share = (multiplier * statistic_bound / stddev) ** 2
        return NoiseSplit(multiplier / math.sqrt(1 - share), stddev)

    def event(
        self, multiplier: float, participation: Participation, clients: int, cohort: float
    ) -> DpEvent:
        """Returns all that a round releases, as one event."""
        from dp_accounting import GaussianDpEvent  # too slow an import for `--help`

        gaussian = GaussianDpEvent(multiplier / participation.shift)
        return participation.sampled(gaussian, clients, cohort)

    def charges(self, participation: Participation, multipliers: np.ndarray) -> np.ndarray:
        """Returns how often each round's event counts."""
        return participation.charges(multipliers)

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        """Returns what each round adds to the running sum's variance, over the multiplier's."""
        return np.ones(len(cohorts))

    @property
    def most_empty_slots(self) -> float:
        """How many public slots may lack a client."""
        return math.inf

    def clients_worth(self, clients: int) -> int:
        """Returns how many clients under a trusted server would give about as good a model."""
        return clients

    def weighed(self, joined: np.ndarray) -> np.ndarray:
        """Multiplies by the inverse of the noise's covariance across rounds, the last axis."""
        return joined

    def bytes_sent(self, parameters: int, updates: int, rounds: int) -> int:
        """Returns the size of what all clients send in training."""
        return 4 * parameters * updates

    def facts(self) -> dict[str, Any]:
        """Returns JSON values for the summary, and for `sentence`."""
        named = {"correlation": self.correlation, "trust": self.trust}
        return named | {name: getattr(self, name) for name in self.fields}

    def as_settings(self) -> dict[str, Any]:
        """Returns the choices that give this very noise again."""
        return {name: getattr(self, name) for name in self.fields}


class IndependentNoise(Noise):
    sentence = (
        "The server is trusted: it sees each client's update, and adds fresh Gaussian noise to "
        "each round's sums."
    )
    samplings = ("poisson", "fixed", "min-separation")

    def facts(self) -> dict[str, Any]:
        return {}


# Outside float32's normal range, a scale could round far upwards.
_LEAST_SCALE, _MOST_SCALE = 1e-37, 1e37
# The share of the clip norm that tracked values take, and the usual size of one that fills it.
_TRACKED_SHARE, _USUAL_TRACKED = 0.35, 0.5


class MechanismState(NamedTuple):
    """What the server carries between rounds. `key` is whatever a placement draws noise from."""

    rounds_done: Any
    clip_norm: Any
    key: Any = ()

    @property
    def released(self) -> Released:
        return Released(self.rounds_done, self.clip_norm)


class RoundSums(NamedTuple):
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
    and each other kind of `Noise` names a subclass. Whatever the clipping rule proposes, one
    client moves a round's sums by at most the bounds that the noise is scaled to.

    Attributes:
        tracked: If not 0, the last layer has this many values, which move a model's statistics.
            It takes a fixed share of the clip norm, and the rule sees only the other layers.
    """

    clipping: Clipping
    noise_multipliers: tuple[float, ...]
    clients_per_round: tuple[float, ...]
    layers: int = 1
    noise: Noise = field(default_factory=IndependentNoise)
    size: int = 0
    tracked: int = 0

    def __post_init__(self) -> None:
        lengths = len(self.noise_multipliers), len(self.clients_per_round)
        if min(lengths) > 1 and lengths[0] != lengths[1]:
            raise InputError(
                f"noise_multiplier has {lengths[0]} values and clients_per_round {lengths[1]}. "
                "Give each one value, or one for every round."
            )

    @property
    def rule_layers(self) -> int:
        return self.layers - bool(self.tracked)

    @functools.cached_property
    def initial_state(self) -> MechanismState:
        first = np.array(self.clipping.first_clip_norm(self.rule_layers), np.float64)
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
        return ClientHalf(self.clipping, self.initial_state.released, self.rule_layers)

    def weigh(self, released: Released, norms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the layers' scales and the statistics, for one client or for each of many.

        The scaled update is within the clip norm, and the statistics within 1. An update that
        is zero or not finite gets zeros for both, so a client without records moves nothing.
        """
        norms = finite_or_zero(norms)
        scales, statistics = self._by_rule(released, norms[..., : self.rule_layers])
        if not self.tracked:
            return scales, statistics
        own = tf.ones_like(last := norms[..., -1:]) * self.tracking_scale(released.clip_norm)
        if self.clipping.bounds_updates:
            scales *= math.sqrt(1 - _TRACKED_SHARE**2)
            own = tf.minimum(own, _TRACKED_SHARE * whole(released.clip_norm) / last)
        own = tf.where((own > _LEAST_SCALE) & (last > 0), own, 0)
        return tf.concat([scales, own], -1), statistics

    def tracking_scale(self, clip_norm: tf.Tensor) -> Any:
        """Returns the factor on tracked values that aren't clipped."""
        if not self.clipping.bounds_updates:
            return 1.0
        return _TRACKED_SHARE * whole(clip_norm) / (_USUAL_TRACKED * math.sqrt(self.tracked))

    def _by_rule(self, released: Released, norms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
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

    def message(self, released: Released, own: RoundSums) -> RoundSums:
        """Returns what one client sends for its scaled update and statistics, but for noise."""
        return own

    def with_share(self, released: Released, message: RoundSums, key: tf.Tensor) -> RoundSums:
        """Adds one client's own noise, from a fresh key of two int64 values."""
        raise NotImplementedError

    def draws(self, secret: Secret, round_index: int, present: int) -> tf.Tensor:
        """Returns a simulated round's randomness. Any clients' shares are drawn as their sum."""
        return tf.constant(secret.normal(f"noise {round_index}", self.draw_size))

    def shift(self, one: Release, other: Release) -> float:
        """Returns how far two rounds' sums lie apart, over the bound that ε assumes."""
        return float(np.max(self._moves(one, other)))

    def _moves(self, one: Release, other: Release) -> np.ndarray:
        moves = map(np.linalg.norm, (one.mean - other.mean, one.statistics - other.statistics))
        bounds = one.measurements["clip_norm"], self.statistic_bound or 1
        return self.clients_per_round[0] * np.divide(list(moves), bounds)

    def read_norms(self, state: MechanismState, norms: tf.Tensor) -> MechanismState:
        norms = tf.where(tf.math.is_finite(norms), norms, 0)
        proposed = self.clipping.from_norms(norms, state.released, tf.experimental.numpy)
        return state._replace(clip_norm=self._bounded(proposed, state))

    def stddev_factor(self, rounds_done: tf.Tensor, cohort: tf.Tensor) -> Any:
        """Returns the deviation of the sum's noise, over the one that ε rests on."""
        return 1.0

    def release(
        self, state: MechanismState, sums: RoundSums, draws: tf.Tensor
    ) -> tuple[MechanismState, Release]:
        """Noises the sums, and moves on one round. All that it returns is covered by ε.

        The denominator is the expected cohort, so a round without clients is noised like any other.
        Past the end of a schedule it fails, and never goes on without noise.
        """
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
            **self.clipping.measurements(means, tf.experimental.numpy),
        }
        next_norm = self._bounded(
            self.clipping.at_server(means, state.released, tf.experimental.numpy), state
        )
        next_state = state._replace(rounds_done=state.rounds_done + 1, clip_norm=next_norm)
        return next_state, Release(mean, means, measurements)

    def released_by(self, source: NoisedSums, state: MechanismState, sums: RoundSums) -> RoundSums:
        """Has `source` add the round's noise, so that `release` needs no draws.

        The updates and the statistics become one vector, which a client moves by at most 1.
        """
        index = int(state.rounds_done)
        multiplier, cohort = (
            each[index if len(each) > 1 else 0]
            for each in (self.noise_multipliers, self.clients_per_round)
        )
        split = self.noise.split(multiplier, cohort, self.statistic_bound)
        unit = float(np.linalg.norm(state.clip_norm)) * split.update_multiplier / multiplier
        weight = self.statistic_bound and self.statistic_bound * multiplier / split.count_stddev
        joined = np.append(sums.updates.astype(float) / unit, weight * sums.statistics)
        found = source.release("training", 1 / multiplier**2, joined, 1.0).values
        updates, statistics = np.split(found, [len(sums.updates)])
        return RoundSums(unit * updates, statistics / (weight or math.inf))

    def _bounded(self, proposed: Any, state: MechanismState) -> tf.Tensor:
        proposed = tf.reshape(
            tf.experimental.numpy.asarray(proposed, tf.float64), self.initial_state.clip_norm.shape
        )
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
        """Returns the `RoundSums` of what `Mechanism.weigh` makes of each client's update."""

    def draws(self, state: Any) -> Any:
        """Returns a fresh draw for each value of the sums, or zeros if clients added theirs."""

    def at_server(self, function: Callable[..., Any], *values: Any) -> Any: ...


def run_round(mechanism: Mechanism, placement: Placement, state: Any) -> Any:
    """Returns the mechanism's next state, and the round's `Release`."""
    if mechanism.clipping.reads_norms:
        state = placement.at_server(mechanism.read_norms, state, placement.norms())
    sums = placement.sums(state)
    return placement.at_server(mechanism.release, state, sums, placement.draws(state))


def philox_draws(key: tf.Tensor, round_index: tf.Tensor, size: int) -> tf.Tensor:
    """For TFF's runtime, which has no ChaCha. It takes one stream a round."""
    seed = tf.bitwise.bitwise_xor(key, tf.stack([tf.zeros([], tf.int64), round_index]))
    return standard_normal(
        tf.random.stateless_uniform([size], seed, dtype=tf.float64, alg="philox")
    )


def standard_normal(uniform: tf.Tensor) -> tf.Tensor:
    """Takes multiples of 2⁻⁵² in [0, 1)."""
    # TensorFlow's own normal sampler stops at 5.68σ, which alone can exceed δ. This reaches 8.2σ.
    return tf.math.ndtri(uniform + 2.0**-53)
