"""Tasks, optimisers and nested values, between the fast engine's forms and TFF's."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.learning.optimizer import ClientOptimizer, OptimizerState, ServerOptimizer
from tff_clientdp.learning.randomness import ClientStream
from tff_clientdp.learning.task import Task, spec_of
from tff_clientdp.learning.vectors import flatten, unflatten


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


class TaskModel(tff.learning.models.VariableModel):
    """The task's model and loss, with no metrics."""

    def __init__(self, task: Task, batch: Any) -> None:
        self._task, self._batch, self._keras = task, batch, task.build()
        if not self._keras.built:
            self._keras(tf.nest.map_structure(_as_input, spec_of(task.trial)))
        self._stream = ClientStream(self._keras)

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return self._keras.trainable_weights

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        return self._keras.non_trainable_weights

    @property
    def local_variables(self) -> list[tf.Variable]:
        return [self._stream.position]

    @property
    def input_spec(self) -> Any:
        return self._batch

    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        if self._task.traits.is_random:
            batch_input, key = batch_input
            self._stream.start(key)
        with self._stream.capturing():
            loss = self._task.batch_loss(self._keras, *batch_input)
        return tff.learning.models.BatchOutput(
            loss, None, tf.size(tf.nest.flatten(batch_input)[-1])
        )

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> tf.Tensor:
        return self._keras(batch_input, training=training)

    def report_local_unfinalized_metrics(self) -> collections.OrderedDict:
        return collections.OrderedDict()

    def metric_finalizers(self) -> collections.OrderedDict:
        return collections.OrderedDict()

    def reset_metrics(self) -> None:
        pass


class AtServer(tff.learning.optimizers.Optimizer):
    """Gives TFF the fast engine's optimiser, so that both keep the same state."""

    def __init__(self, optimizer: ServerOptimizer, task: Task) -> None:
        self._optimizer, self._task = optimizer, task

    def initialize(self, specs: Any) -> OptimizerState:
        return self._optimizer.initial_state(self._task.size)

    def next(self, state: OptimizerState, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, moved = self._optimizer.step(state, flatten(weights), flatten(gradients))
        return state, unflatten(moved, self._task.shapes)


class AtClient(tff.learning.optimizers.Optimizer):
    """TFF makes the state anew for each client, and sets the round's learning rate in it."""

    def __init__(self, optimizer: ClientOptimizer) -> None:
        self._optimizer = optimizer

    def initialize(self, specs: Any) -> Any:
        shapes = [spec.shape for spec in tf.nest.flatten(specs)]
        return np.float32(0), self._optimizer.initial_state(shapes)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        rate, own = state
        slopes = [
            tf.zeros_like(w) if g is None else g for w, g in zip(weights, gradients, strict=True)
        ]
        own, falls = self._optimizer.falls(own, slopes, rate)
        return (rate, own), tuple(map(tf.subtract, weights, falls))

    def get_hparams(self, state: Any) -> collections.OrderedDict:
        return collections.OrderedDict(learning_rate=state[0])

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return hparams["learning_rate"], state[1]


def _as_input(spec: tf.TensorSpec) -> Any:
    return tf.keras.Input(spec.shape[1:], dtype=spec.dtype)
