"""The TFF aggregation factory. It places a mechanism's functions at the clients and the server."""

import collections
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.backends.tff.states import Drawn, Rules, epsilon_of, state_class
from tff_clientdp.backends.tff.summing import Summing
from tff_clientdp.backends.tff.worker import take_over_workers
from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping, Released, as_rule
from tff_clientdp.privacy.mechanisms import USUAL_SAMPLING, parts_of
from tff_clientdp.privacy.mechanisms.gaussian import (
    Mechanism,
    MechanismState,
    Noise,
    Release,
    RoundSums,
    norm,
    philox_draws,
    run_round,
    whole,
)
from tff_clientdp.privacy.schedules import Schedule, as_schedule
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runtime import flatten, unflatten


class Layout:
    """Where each tensor of a TFF type lies in the vector."""

    def __init__(self, value_type: tff.Type) -> None:
        self._type = value_type
        self._specs = list(_leaves(value_type, "value"))
        if not self._specs:
            raise TypeError("ClientDPFactory needs at least one tensor to aggregate.")
        # Half precision would round a clipped update past its bound, so it is summed in float32.
        has_float64 = any(spec.dtype == tf.float64 for spec in self._specs)
        self.dtype = tf.float64 if has_float64 else tf.float32
        self.shapes = [tuple(spec.shape) for spec in self._specs]
        self.size = sum(spec.shape.num_elements() for spec in self._specs)

    def to_layers(self, value: Any) -> list[tf.Tensor]:
        """Returns each tensor as a float64 vector."""
        if isinstance(self._type, tff.StructType):
            value = tff.structure.from_container(value, recursive=True)
        return [flatten([layer], tf.float64) for layer in tff.structure.flatten(value)]

    def from_vector(self, vector: tf.Tensor) -> Any:
        parts = unflatten(vector, self.shapes)
        tensors = [tf.cast(part, spec.dtype) for part, spec in zip(parts, self._specs, strict=True)]
        packed = tff.structure.pack_sequence_as(self._type, tensors)
        return tff.types.type_to_py_container(packed, self._type)


def _leaves(value_type: tff.Type, path: str) -> Iterator[tf.TensorSpec]:
    if isinstance(value_type, tff.StructType):
        for index, (name, member) in enumerate(tff.structure.iter_elements(value_type)):
            yield from _leaves(member, f"{path}[{index if name is None else repr(name)}]")
    elif not (
        isinstance(value_type, tff.TensorType)
        and tf.as_dtype(value_type.dtype).is_floating
        and tff.types.is_shape_fully_defined(value_type.shape)
    ):
        raise TypeError(
            f"ClientDPFactory aggregates float tensors of known shape, but {path} is {value_type}. "
            "Cast it to float32 with a fixed shape, or leave it out."
        )
    else:
        yield tf.TensorSpec(value_type.shape, value_type.dtype)


_NORMS = tff.TensorType(np.float64, [None])


@dataclass
class InTff:
    """One round's placement. `sums` moves `sum_state`, the state of `summation`, on.

    `client_key` gives a fresh key at each call, where clients draw noise of their own.
    """

    mechanism: Mechanism
    layout: Layout
    summing: Summing
    summation: tff.templates.AggregationProcess
    draw: Callable[..., tf.Tensor]
    client_key: Callable[[], tf.Tensor] | None
    values: tff.Value
    sum_state: tff.Value

    def norms(self) -> tff.Value:
        @tff.tensorflow.computation(self.values.type_signature.member)
        def norm_list(value: Any) -> tf.Tensor:
            return norm(
                flatten(self.layout.to_layers(value)[: self.mechanism.rule_layers], tf.float64),
                True,
            )

        return tff.federated_aggregate(
            tff.federated_map(norm_list, self.values),
            zero=tff.tensorflow.computation(lambda: tf.zeros([0], tf.float64))(),
            accumulate=merge_norms,
            merge=merge_norms,
            report=tff.tensorflow.computation(lambda norms: tf.identity(norms), _NORMS),
        )

    def sums(self, state: tff.Value) -> tff.Value:
        @tff.tensorflow.computation
        def contribution(value: Any, rounds_done: tf.Tensor, clip_norm: tf.Tensor) -> Any:
            layers, released = self.layout.to_layers(value), Released(rounds_done, clip_norm)
            norms = tf.stack([norm(layer) for layer in layers])
            scales, statistics = self.mechanism.weigh(released, norms)
            scaled = map(tf.math.multiply_no_nan, layers, tf.unstack(scales))
            vector = self.summing.leave_room(flatten(scaled, self.layout.dtype), whole(clip_norm))
            message = self.mechanism.message(released, RoundSums(vector, statistics))
            if self.client_key is not None:
                message = self.mechanism.with_share(released, message, self.client_key())
            return tuple(message)

        released = map(tff.federated_broadcast, (state.rounds_done, state.clip_norm))
        updates, statistics = tff.federated_map(contribution, (self.values, *released))
        if modulus := self.mechanism.modulus:
            total = tff.backends.mapreduce.federated_secure_modular_sum(updates, np.int64(modulus))
            return tff.federated_zip(RoundSums(total, tff.federated_value((), tff.SERVER)))
        summed = self.summation.next(self.sum_state, updates)
        self.sum_state = summed.state
        return tff.federated_zip(RoundSums(summed.result, self.summing.sum_statistics(statistics)))

    def draws(self, state: tff.Value) -> tff.Value:
        return self.at_server(self.draw, state)

    def at_server(self, function: Callable[..., Any], *values: tff.Value) -> tff.Value:
        together = tff.federated_zip(values)
        computation = tff.tensorflow.computation(
            lambda given: function(*given), together.type_signature.member
        )
        return tff.federated_map(computation, together)


@tff.tensorflow.computation(_NORMS, _NORMS)
def merge_norms(some: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.concat([some, others], axis=0)


class NextRound(tff.framework.ConcreteComputation):
    """An aggregator's `next`, which takes the clients' `value` under the name `values` too."""

    def __init__(self, computation: tff.framework.ConcreteComputation) -> None:
        super().__init__(
            computation_proto=tff.framework.ConcreteComputation.get_proto(computation),
            context_stack=tff.framework.get_context_stack(),
            annotated_type=computation.type_signature,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "values" in kwargs and "value" not in kwargs:
            kwargs["value"] = kwargs.pop("values")
        return super().__call__(*args, **kwargs)


def add_remedy_to_type_errors(refused: type, remedy: str) -> None:
    """Makes TFF follow the name of the class `refused` with `remedy`, where it rejects one.

    TFF's builders check a type before they call any of its methods, so none of those can speak.
    """
    checks: Any = sys.modules["tensorflow_federated.python.common_libs.py_typecheck"]
    name_of = checks.type_string

    def name_and_remedy(found: Any) -> str:
        is_refused = isinstance(found, type) and issubclass(found, refused)
        return f"{name_of(found)}. {remedy}" if is_refused else name_of(found)

    checks.type_string = name_and_remedy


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
        if "sites" in noise.fields:
            raise InputError("A factory has no sites. For trust sites, use the command site.")
        if noise.by_clients and (seed, sum_factory) != (None, None):
            raise InputError(
                f"With {noise.title}, each client draws noise of its own, and the sum is ours. "
                "Leave out seed and sum_factory."
            )
        noise.check(rule, multipliers, cohorts)
        self._mechanism = noise.mechanism(rule, multipliers, cohorts, noise=noise)
        self._last_round = noise.last_round
        self._seed = None if seed is None else check_count("seed", seed, at_least=0)
        self._summing = Summing(sum_factory)
        self.rules = Rules(self._mechanism, seed is not None, self._summing.unchecked)
        take_over_workers()

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        layout = Layout(value_type := tff.to_type(value_type))
        mechanism = replace(self._mechanism, layers=len(layout.shapes), size=layout.size)
        size = mechanism.draw_size
        summation = self._summing.create(tff.TensorType(layout.dtype.as_numpy_dtype, [layout.size]))
        described_state = state_class(self.rules)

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
            state, self.rules, Drawn(clients, sampling, turns, log), delta, accountant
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


Cohorts = Iterable[list[tuple[np.ndarray, ...]]]


def rounds_of(factory: Any, *shapes: list[int]) -> Callable[[Cohorts], Iterator[Any]]:
    """Returns a function that starts the aggregator afresh, and yields each cohort's result."""
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        factory = tff.aggregators.as_weighted_aggregator(factory)
    if not isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        raise InputError(f"factory must be a TFF aggregation factory, not {factory!r}.")
    value_type = tff.to_type(tuple(tff.TensorType(np.float32, shape) for shape in shapes))
    process = factory.create(value_type, tff.TensorType(np.float32))

    def results(cohorts: Cohorts) -> Iterator[Any]:
        state = process.initialize()
        for values in cohorts:
            output = process.next(state, values, [1.0] * len(values))
            state = output.state
            yield output.result

    return results
