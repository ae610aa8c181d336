"""Either kind of optimiser as the kind that TFF's builders take."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.errors import InputError

_KERAS_OPTIMIZERS = (tf.keras.optimizers.Optimizer, tf.keras.optimizers.legacy.Optimizer)


def as_tff_optimizer(name: str, given: Any) -> tff.learning.optimizers.Optimizer | None:
    """Takes TFF's optimisers, Keras's, and functions that return either. None stays None."""
    optimizer = given() if callable(given) else given
    if given is None or isinstance(optimizer, tff.learning.optimizers.Optimizer):
        return optimizer
    if not isinstance(optimizer, _KERAS_OPTIMIZERS):
        raise InputError(
            f"{name} must be one of tff.learning.optimizers, a Keras optimiser, or a function "
            f"that returns one, not {optimizer!r}."
        )
    config = optimizer.get_config()
    return _KerasOptimizer(lambda: type(optimizer).from_config(dict(config)))


class _KerasOptimizer(tff.learning.optimizers.Optimizer):
    """Each step loads all of Keras's variables from TFF's state, so none outlasts a client."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build

    def initialize(self, specs: Any) -> list[tf.Tensor]:
        _, _, slots = self._new_variables(specs)
        return [slot.read_value() for slot in slots]

    def next(self, state: list[tf.Tensor], weights: Any, gradients: Any) -> tuple[Any, Any]:
        optimizer, copies, slots = self._new_variables(weights)
        for variable, value in zip(slots + copies, tf.nest.flatten([state, weights]), strict=True):
            variable.assign(value)
        optimizer.apply_gradients(zip(tf.nest.flatten(gradients), copies, strict=True))
        moved = tf.nest.pack_sequence_as(weights, [copy.read_value() for copy in copies])
        return [slot.read_value() for slot in slots], moved

    def _new_variables(self, weights: Any) -> tuple[Any, list[tf.Variable], list[tf.Variable]]:
        # TFF calls from inside functions and loops, where no variable can be made.
        with tf.init_scope():
            copies = [tf.Variable(tf.zeros(w.shape, w.dtype)) for w in tf.nest.flatten(weights)]
            optimizer = self._build()
            if isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer):
                optimizer._create_all_weights(copies)
                return optimizer, copies, list(optimizer.weights)
            optimizer.build(copies)
            return optimizer, copies, list(optimizer.variables)
