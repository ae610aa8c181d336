"""Gives a model's random layers a stream that belongs to one client.

A seeded operation keeps its place in its stream from call to call. One client's size would then
decide which masks the next ones get, and move their updates too.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

# From an operation's kind, inputs and first output, to what stands in for that output, if anything.
Rewrite = Callable[[str, Sequence[tf.Tensor], tf.Tensor], tf.Tensor | None]


@contextlib.contextmanager
def rewriting(*rewrites: Rewrite) -> Iterator[None]:
    """Applies to this thread. Don't nest it: TensorFlow would drop the outer block's results."""

    def swap(kind: str, inputs: Any, _: Any, outputs: Any, *more: Any, **where: Any) -> Any:
        # Outside a function, the operation is a new weight's initialiser.
        for rewrite in rewrites if outputs and tf.inside_function() else ():
            if (other := rewrite(kind, inputs, outputs[0])) is not None:
                other.set_shape(outputs[0].shape)
                return [other]
        return None

    op_callbacks.add_op_callback(swap)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(swap)


SCOPE = "client_stream"

# Each stateful operation's twin, from a seed, the result's type and the operation's own inputs.
_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(
        shape, seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(
        logits, count, seed, dtype
    ),
    "RandomShuffle": lambda seed, dtype, values: tf.random.experimental.stateless_shuffle(
        values, seed
    ),
    # A `tf.random.Generator` reads its key and counter through this one.
    "RngReadAndSkip": lambda seed, dtype, *generator: tf.random.stateless_uniform(
        [3], seed, None, None, dtype
    ),
}
REPLACED_OPERATIONS = frozenset(_STATELESS)


class ClientStream:
    """Serves one copy of a model.

    Attributes:
        used: Whether the model has been seen to draw from it.
    """

    def __init__(self, model: tf.keras.Model) -> None:
        self.position = tf.Variable(lambda: tf.zeros([2], tf.int64), trainable=False, name=SCOPE)
        # Keras 3's layers draw from seeds that they keep in variables beside their weights.
        self._seeds = [each for each in model.variables if "seed_generator" in each.name]
        self.used = bool(self._seeds)

    def start(self, key: tf.Tensor) -> None:
        """Makes all that follows depend on `key`, two int64 values, and on nothing before it."""
        with tf.name_scope(SCOPE):
            self.position.assign(key)
            for seed in self._seeds:
                draw = tf.random.stateless_uniform([2], self._next_seed(), 0, 2**30, tf.int32)
                seed.assign(tf.cast(draw, seed.dtype))

    def capturing(self, *others: Rewrite) -> contextlib.AbstractContextManager[None]:
        """Makes the random operations that this thread traces in the block draw from the stream."""
        return rewriting(self._replace, *others)

    def _replace(self, kind: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> Any:
        if kind not in _STATELESS:
            return None
        self.used = True
        with tf.name_scope(SCOPE):
            return _STATELESS[kind](self._next_seed(), output.dtype, *inputs)

    def _next_seed(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.position.assign_add([0, 1]))


def step_key(key: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """Returns the key for one of a client's steps, or a key for each of several."""
    return key + tf.cast(step, tf.int64)[..., tf.newaxis] * tf.constant([0, 2**32], tf.int64)
