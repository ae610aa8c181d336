"""The TFF aggregation factory. It places the functions of `mechanism` at clients and server."""

import collections
import functools
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import check_count, check_number
from tff_clientdp.learning.draws import philox_draws
from tff_clientdp.learning.mechanism import Mechanism, MechanismState, Release
from tff_clientdp.learning.round import run_round
from tff_clientdp.learning.tff.calling import NextRound, add_remedy_to_type_errors
from tff_clientdp.learning.tff.orphans import end_workers_with_program
from tff_clientdp.learning.tff.placement import InTff
from tff_clientdp.learning.tff.spending import epsilon_of

# Pickled states look for their class in this module.
from tff_clientdp.learning.tff.states import FactoryState as FactoryState
from tff_clientdp.learning.tff.states import Rules, state_class
from tff_clientdp.learning.tff.summing import Summing
from tff_clientdp.learning.tff.value_types import Layout
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping, as_rule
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
    ) -> None:
        cohorts = as_schedule("clients_per_round", clients_per_round)
        check_number("clients_per_round", min(cohorts), above=0)
        noise = as_schedule("noise_multiplier", noise_multiplier)
        self._mechanism = Mechanism(as_rule(clipping), noise, cohorts)
        self._seed = None if seed is None else check_count("seed", seed, at_least=0)
        self._summing = Summing(sum_factory)
        self._rules = Rules(self._mechanism, seed is not None, self._summing.unchecked)
        end_workers_with_program()

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        layout = Layout(value_type := tff.to_type(value_type))
        mechanism = replace(self._mechanism, layers=len(layout.shapes))
        size = layout.size + mechanism.statistics
        summation = self._summing.create(tff.TensorType(layout.dtype.as_numpy_dtype, [layout.size]))
        described_state = state_class(self._rules)

        @tff.tensorflow.computation
        def first_state() -> MechanismState:
            first = tf.nest.map_structure(tf.constant, mechanism.initial_state)
            return first._replace(key=self._first_key(size))

        @tff.federated_computation
        def initialize() -> Any:
            own = tff.federated_eval(first_state, tff.SERVER)
            return tff.federated_zip(described_state(own, summation.initialize()))

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def next_round(state: Any, value: Any) -> tff.templates.MeasuredProcessOutput:
            draw = functools.partial(self._draws, size=size)
            there = InTff(mechanism, layout, self._summing, summation, draw, value, state.sum)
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
    ) -> float:
        """Returns the ε spent on reaching `state`; inf, with a warning, where nothing is promised.

        Args:
            state: The aggregator's state, or one that holds it, such as a learning process's.
                Several private aggregators in it share each cohort, and are counted together.
            clients: The population that the cohorts were drawn from.
            sampling: How you drew them: `poisson`, as `poisson_cohort` does, or `fixed`. The
                factory can't see this, and the ε is true only if you say it truly. Left
                out, it is taken as `poisson`, with a warning.
        """
        return epsilon_of(state, self._rules, clients, delta, sampling, accountant)

    def _first_key(self, size: int) -> tf.Tensor:
        return self._refreshed(tf.constant(Secret.from_seed(self._seed).noise_key()))

    def _draws(self, state: MechanismState, size: int) -> tf.Tensor:
        return philox_draws(self._refreshed(state.key), state.rounds_done, size)

    def _measurements(self, release: Release) -> Any:
        return collections.OrderedDict(release.measurements)

    def _refreshed(self, key: tf.Tensor) -> tf.Tensor:
        """Without a seed, returns another key at each call, so that no state replays its noise."""
        if self._seed is not None:
            return key
        # Seeds of 0 make the raw operation draw afresh, whatever global seed the user has set.
        fresh = tf.raw_ops.RandomUniformInt(
            shape=[2], minval=np.int64(0), maxval=tf.int64.max, seed=0, seed2=0
        )
        return tf.bitwise.bitwise_xor(key, fresh)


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
