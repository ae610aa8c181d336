"""Keeps one client's random draws apart from another's, in a worker that serves them all."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.learning.isolation import TracedStep, refuse_leaky_layers
from tff_clientdp.learning.randomness import ClientStream

_Model: TypeAlias = tff.learning.models.VariableModel


def isolated(build: Callable[[], _Model]) -> Callable[[], _Model]:
    """Returns `build` with each batch's draws keyed by that batch and the weights, or refuses."""
    is_random = None

    def build_isolated() -> _Model:
        nonlocal is_random
        # Built before the one that is inspected, so a seeded script gets the same first weights.
        model = build()
        if is_random is None:
            is_random = _inspected(build).traits.is_random
        if is_random:
            _key_draws_by_batch(model)
        return model

    return build_isolated


def _inspected(build: Callable[[], _Model]) -> TracedStep:
    with tf.Graph().as_default():
        model = build()
        # Without their own functions around them, operations bear the names of their layers.
        for name in ("forward_pass", "predict_on_batch"):
            method = getattr(model, name)
            setattr(model, name, getattr(method, "python_function", method))
        parts = _as_keras(model)
        refuse_leaky_layers(parts)
        step = TracedStep(parts, lambda _: model.forward_pass(_any_batch(model), True).loss)
        step.refuse_shared_state()
        return step


def _as_keras(model: _Model) -> tf.keras.layers.Layer:
    """Returns a layer that holds a TFF model's variables and Keras layers, and computes nothing."""
    holder = tf.keras.layers.Layer()
    holder.held = [
        *(each for each in vars(model).values() if isinstance(each, tf.keras.layers.Layer)),
        *tf.nest.flatten([model.trainable_variables, model.non_trainable_variables]),
        *tf.nest.flatten(model.local_variables),
    ]
    return holder


def _any_batch(model: _Model) -> Any:
    specs = model.input_spec
    if isinstance(specs, tff.Type):
        specs = tff.types.type_to_tf_tensor_specs(specs)
    return tf.nest.map_structure(
        lambda spec: tf.compat.v1.placeholder(spec.dtype, spec.shape), specs, expand_composites=True
    )


def _key_draws_by_batch(model: _Model) -> None:
    stream, forward_pass = ClientStream(_as_keras(model)), model.forward_pass

    def keyed_forward_pass(batch_input: Any, training: bool = True) -> Any:
        # The weights make the draws differ when a batch comes again, in a later epoch or round.
        sums = map(tf.reduce_sum, tf.nest.flatten(model.trainable_variables))
        batch = tf.nest.flatten(batch_input, expand_composites=True)
        stream.start(tf.stack([_fingerprint(batch), _fingerprint(sums)]))
        with stream.capturing():
            return forward_pass(batch_input, training)

    model.forward_pass = keyed_forward_pass


def _fingerprint(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    each = [tf.fingerprint(tf.reshape(tf.stop_gradient(tensor), [1, -1])) for tensor in tensors]
    return tf.bitcast(tf.fingerprint(tf.concat(each, axis=1))[0], tf.int64)
