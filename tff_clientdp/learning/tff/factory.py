"""The TFF aggregation factory. It places the functions of `mechanism` at clients and server."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.learning.draws import philox_draws
from tff_clientdp.learning.mechanism import MechanismState, Release, run_round
from tff_clientdp.learning.noising import mechanism_for
from tff_clientdp.learning.tff.adapters import Layout
from tff_clientdp.learning.tff.calling import NextRound, add_remedy_to_type_errors
from tff_clientdp.learning.tff.placement import InTff
from tff_clientdp.learning.tff.spending import Drawn, epsilon_of

# Pickled states look for their class in this module.
from tff_clientdp.learning.tff.states import FactoryState as FactoryState
from tff_clientdp.learning.tff.states import Rules, state_class
from tff_clientdp.learning.tff.summing import Summing
from tff_clientdp.learning.tff.worker import take_over_workers
from tff_clientdp.privacy.choices import USUAL_SAMPLING, parts_of
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping, as_rule
from tff_clientdp.privacy.noise import Noise
from tff_clientdp.privacy.schedules import Schedule, as_schedule
from tff_clientdp.privacy.secret import Secret

_DEFAULT_CLIPPING = AdaptiveClipping()


class ClientDPFactory(tff.aggregators.UnweightedAggregationFactory):
    """Clips each client's value as one vector, noises the sum, and divides by the expected cohort.

    A value that holds NaN or infinity counts as zero. A round without clients is noised and
    charged like any other. The measurements are covered by the guarantee; they hold `clip_norm`,
    `noise_stddev`, `signal_to_noise`, the split of the noise and, if adaptive, `unclipped_share`.

    Args:
        noise_multiplier: The noise's deviation over the clip norm, or one for each round.
        clients_per_round: The expected cohort size, or one for each round.
        clipping: A rule, such as `FixedClipping(1.0)`. To a rule, each tensor is a layer.
        seed: Only for experiments: whoever knows it can subtract the noise.
        sum_factory: Sums the clipped vectors, in place of `tff.aggregators.SumFactory`. With
            `SecureSumFactory` the votes are summed securely too. One of TFF's that could enlarge
            a vector is refused. Its measurements have no noise, so they are dropped.
        correlation: A `BLT` or `Banded`. The state then holds buffers of past noise, which are as
            secret as the data. They may take 1.6 GB, at 8 bytes a weight each. Draw the cohorts
            with a `TurnSampler`, or for `Banded` also with a `CyclicSampler`.
        trust: Who adds the noise: `central`, `local`, or `distributed` under a secure sum, which
            may also be a `DistributedNoise`. For the last two, clients take turns. TFF runs a
            secure sum only inside `tff_worker()`.

    >>> factory = ClientDPFactory(noise_multiplier=1.0, clients_per_round=100)
    >>> factory.create(tff.TensorType(np.float32, [3])).next.type_signature.result.result
    FederatedType(TensorType(np.float32, (3,)), PlacementLiteral('server'), True)
    """

    def __init__(
        self,
        noise_multiplier: Schedule,
        clients_per_round: Schedule,
        clipping: Clipping = _DEFAULT_CLIPPING,
        seed: int | None = None,
        sum_factory: tff.aggregators.UnweightedAggregationFactory | None = None,
        *,
        correlation: Noise | None = None,
        trust: str | Noise = "central",
    ) -> None:
        cohorts = as_schedule("clients_per_round", clients_per_round)
        check_number("clients_per_round", min(cohorts), above=0)
        multipliers, rule = as_schedule("noise_multiplier", noise_multiplier), as_rule(clipping)
        noise = parts_of(USUAL_SAMPLING, {"correlation": correlation, "trust": trust}).noise
        if not noise.is_fitted:
            raise InputError(
                "correlation must be made for the run, as BLT(rounds, min_separation, "
                "max_participations) or Banded(rounds, bands)."
            )
        if noise.by_clients and (seed, sum_factory) != (None, None):
            raise InputError(
                f"With {noise.title}, each client draws noise of its own, and the sum is ours. "
                "Leave out seed and sum_factory."
            )
        noise.check(rule, multipliers, cohorts)
        self._mechanism = mechanism_for(noise)(rule, multipliers, cohorts, noise=noise)
        self._last_round = getattr(noise, "rounds", None)
        self._seed = None if seed is None else check_count("seed", seed, at_least=0)
        self._summing = Summing(sum_factory)
        self._rules = Rules(self._mechanism, seed is not None, self._summing.unchecked)
        take_over_workers()

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        layout = Layout(value_type := tff.to_type(value_type))
        mechanism = replace(self._mechanism, layers=len(layout.shapes), size=layout.size)
        size = mechanism.draw_size
        summation = self._summing.create(tff.TensorType(layout.dtype.as_numpy_dtype, [layout.size]))
        described_state = state_class(self._rules)

        @tff.tensorflow.computation
        def first_state() -> MechanismState:
            return mechanism.first_state()._replace(key=self._first_key(size))

        @tff.federated_computation
        def initialize() -> Any:
            own = tff.federated_eval(first_state, tff.SERVER)
            return tff.federated_zip(described_state(own, summation.initialize()))

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def next_round(state: Any, value: Any) -> tff.templates.MeasuredProcessOutput:
            draw = functools.partial(self._draws, size=size)
            key = _client_keys() if self._clients_draw else None
            there = InTff(mechanism, layout, self._summing, summation, draw, key, value, state.sum)
            own, release = run_round(mechanism, there, state.mechanism)
            mean, measurements = there.at_server(
                lambda found: (layout.from_vector(found.mean), self._measurements(found)), release
            )
            state = tff.federated_zip(described_state(own, there.sum_state))
            return tff.templates.MeasuredProcessOutput(state, mean, measurements)

        return tff.templates.AggregationProcess(initialize, NextRound(next_round))

    def epsilon(
        self,
        state: Any,
        clients: int,
        delta: float,
        *,
        sampling: str | None = None,
        accountant: str = "pld",
        min_separation: int | None = None,
        max_participations: int | None = None,
        log: Sequence[Iterable[Hashable]] | None = None,
    ) -> float:
        """Returns the ε spent on reaching `state`; inf, with a warning, where nothing is promised.

        Args:
            state: The aggregator's state, or one that holds it, such as a learning process's.
                Several private aggregators in it share each cohort, and are counted together.
            clients: The population that the cohorts were drawn from.
            sampling: How you drew them: `poisson`, `fixed`, `min-separation` or `cyclic-poisson`.
                The factory can't see this, and the ε is true only if you say it truly. Left
                out, it is taken as the noise's usual one, with a warning.
            min_separation: With `max_participations`, the limits that the turns kept. By default
                those of the `BLT`, or else those of a `TurnSampler`.
            log: Instead, the ids of the clients who really joined each round.
        """
        turns = {"min_separation": min_separation, "max_participations": max_participations}
        return epsilon_of(
            state, self._rules, Drawn(clients, sampling, turns, log), delta, accountant
        )

    @property
    def _clients_draw(self) -> bool:
        return self._mechanism.noise.by_clients

    def _first_key(self, size: int) -> tf.Tensor:
        return self._refreshed(tf.constant(Secret.from_seed(self._seed).noise_key()))

    def _draws(self, state: MechanismState, size: int) -> tf.Tensor:
        if self._clients_draw:
            return tf.zeros([size], tf.float64)
        index = state.rounds_done
        if last := self._last_round:
            message = f"The correlated noise was made for {last} rounds, and this is one more."
            with tf.control_dependencies([tf.debugging.Assert(index < last, [message])]):
                index = tf.identity(index)
        return philox_draws(self._refreshed(state.key), index, size)

    def _measurements(self, release: Release) -> Any:
        return collections.OrderedDict(release.measurements)

    def _refreshed(self, key: tf.Tensor) -> tf.Tensor:
        """Without a seed, returns another key at each call, so that no state replays its noise."""
        return key if self._seed is not None else tf.bitwise.bitwise_xor(key, _fresh_key())


def _client_keys() -> Callable[[], tf.Tensor]:
    """TensorFlow seeds its generator with only 32 bits, so 128 more come from outside."""
    secret = Secret.from_seed(None).noise_key()
    return lambda: tf.bitwise.bitwise_xor(secret, _fresh_key())


def _fresh_key() -> tf.Tensor:
    # Seeds of 0 make the raw operation draw afresh, whatever global seed the user has set.
    return tf.raw_ops.RandomUniformInt(
        shape=[2], minval=np.int64(0), maxval=tf.int64.max, seed=0, seed2=0
    )


add_remedy_to_type_errors(
    ClientDPFactory,
    "Where TFF wants a weighted factory, pass tff.aggregators.as_weighted_aggregator(factory), "
    "which ignores the weights, or use the unweighted builder, such as build_unweighted_fed_avg",
)


def dp_aggregator(
    noise_multiplier: Schedule, clients_per_round: Schedule, zeroing: bool = True
) -> ClientDPFactory:
    """Stands in for `tff.learning.dp_aggregator`: adaptive clipping with the same defaults.

    `zeroing` changes nothing. Updates that aren't finite are always zeroed and large ones are
    clipped, because TFF's zeroing threshold has no noise and no ε covers it.
    """
    return ClientDPFactory(noise_multiplier, clients_per_round)
