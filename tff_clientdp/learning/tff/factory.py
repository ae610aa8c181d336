"""The TFF aggregation factory. It places the functions of `mechanism` at clients and server."""

import collections
from typing import Any, get_args

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.learning import mechanism
from tff_clientdp.learning.tff.calling import NextRound, add_remedy_to_type_errors
from tff_clientdp.learning.tff.orphans import end_workers_with_program
from tff_clientdp.learning.tff.spending import epsilon_of

# Pickled states look for their class in this module.
from tff_clientdp.learning.tff.states import FactoryState as FactoryState
from tff_clientdp.learning.tff.states import Rules, state_class
from tff_clientdp.learning.tff.summing import Summing
from tff_clientdp.learning.tff.value_types import Layout
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping
from tff_clientdp.privacy.plan import Schedule, as_schedule
from tff_clientdp.privacy.secret import Secret

_NORMS = tff.TensorType(np.float64, [None])
_DEFAULT_CLIPPING = AdaptiveClipping()


class ClientDPFactory(tff.aggregators.UnweightedAggregationFactory):
    """Clips each client's value as one vector, noises the sum, and divides by the expected cohort.

    A value that holds NaN or infinity counts as zero. A round without clients is noised and
    charged like any other. The measurements are covered by the guarantee; they hold `clip_norm`,
    `noise_stddev`, `signal_to_noise`, the split of the noise and, if adaptive, `unclipped_share`.

    Args:
        noise_multiplier: The noise's deviation over the clip norm, or one for each round.
        clients_per_round: The expected cohort size, or one for each round.
        clipping: `AdaptiveClipping`, `FixedClipping`, or `MedianClipping`, which isn't private.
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
        if not isinstance(clipping, get_args(Clipping)):
            raise InputError(
                "clipping must be AdaptiveClipping(), FixedClipping(clip_norm) or "
                f"MedianClipping(), not {clipping!r}."
            )
        cohorts = as_schedule("clients_per_round", clients_per_round)
        check_number("clients_per_round", min(cohorts), above=0)
        noise = as_schedule("noise_multiplier", noise_multiplier)
        self._mechanism = mechanism.Mechanism(clipping, noise, cohorts)
        self._seed = None if seed is None else check_count("seed", seed, at_least=0)
        self._summing = Summing(sum_factory)
        self._rules = Rules(self._mechanism, seed is not None, self._summing.unchecked)
        end_workers_with_program()

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        layout = Layout(value_type := tff.to_type(value_type))
        summation = self._summing.create(tff.TensorType(layout.dtype.as_numpy_dtype, [layout.size]))
        first_state = tff.tensorflow.computation(lambda: self._first_state(layout.size))
        described_state = state_class(self._rules)

        @tff.federated_computation
        def initialize() -> Any:
            own = tff.federated_eval(first_state, tff.SERVER)
            return tff.federated_zip(described_state(own, summation.initialize()))

        @tff.tensorflow.computation
        def contribution(update: tf.Tensor, clip_norm: tf.Tensor) -> Any:
            clipped, vote = self._mechanism.contribution(update, clip_norm)
            return self._summing.leave_room(clipped, clip_norm), vote

        @tff.tensorflow.computation
        def release(state: Any, clipped_sum: tf.Tensor, vote_sum: tf.Tensor) -> Any:
            noise = self._noise(state, layout.size)
            state, mean, measured = self._mechanism.release(state, clipped_sum, vote_sum, noise)
            return state, layout.from_vector(mean), collections.OrderedDict(measured)

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def next_round(state: Any, value: Any) -> tff.templates.MeasuredProcessOutput:
            to_vector = tff.tensorflow.computation(lambda v: layout.to_vector(v), value_type)
            updates, own = tff.federated_map(to_vector, value), state.mechanism
            if self._mechanism.needs_norms:
                own = _with_median_clip_norm(own, updates)
            clipped, votes = tff.federated_map(
                contribution, (updates, tff.federated_broadcast(own.clip_norm))
            )
            summed = summation.next(state.sum, clipped)
            own, mean, measurements = tff.federated_map(
                release, (own, summed.result, self._summing.sum_votes(votes))
            )
            state = tff.federated_zip(described_state(own, summed.state))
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

    def _first_state(self, size: int) -> mechanism.MechanismState:
        key = tf.constant(Secret.from_seed(self._seed).noise_key())
        return self._mechanism.initial_state(self._refreshed(key))

    def _noise(self, state: mechanism.MechanismState, size: int) -> mechanism.Noise:
        return mechanism.draw_noise(state._replace(key=self._refreshed(state.key)), size)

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


@tff.tensorflow.computation(_NORMS, _NORMS)
def merge_norms(some: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.concat([some, others], axis=0)


def _with_median_clip_norm(state: Any, updates: Any) -> Any:
    @tff.tensorflow.computation
    def norm_list(update: tf.Tensor) -> tf.Tensor:
        return mechanism.update_norm(update)[tf.newaxis]

    @tff.tensorflow.computation(state.type_signature.member, _NORMS)
    def with_median(state: mechanism.MechanismState, norms: tf.Tensor) -> Any:
        return state._replace(clip_norm=mechanism.median_clip_norm(state, norms))

    norms = tff.federated_aggregate(
        tff.federated_map(norm_list, updates),
        zero=tff.tensorflow.computation(lambda: tf.zeros([0], tf.float64))(),
        accumulate=merge_norms,
        merge=merge_norms,
        report=tff.tensorflow.computation(lambda norms: tf.identity(norms), _NORMS),
    )
    return tff.federated_map(with_median, (state, norms))
