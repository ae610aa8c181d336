"""The built-in language models. They are small, since every weight gets its share of the noise."""

from typing import Any

import tensorflow as tf

from tff_clientdp.learning.vectors import Shape

layers = tf.keras.layers

_EMBEDDING, _HEADS = 16, 2
# By a context's length: its table's rows, and its weight.
_CONTEXTS = {1: (256, 0.7), 2: (2048, 1.0), 3: (8192, 0.7)}
_PRIME = 2**31 - 1


def ngram(input_shape: Shape, outputs: int) -> tf.keras.Model:
    """Adds up learnt scores for the last one, two and three tokens.

    Its tables are large, but a prediction reads only three rows, and so only their noise.
    """
    tokens, scores = tf.keras.Input(input_shape), []
    for length, (rows, weight) in _CONTEXTS.items():
        table = layers.Embedding(rows, outputs, embeddings_initializer="zeros")
        scores.append(layers.Rescaling(weight)(table(HashedContext(length, rows)(tokens))))
    return tf.keras.Model(tokens, layers.Add()(scores))


def rnn(input_shape: Shape, outputs: int, hidden: tuple[int, ...]) -> tf.keras.Model:
    """A GRU of each width in `hidden`."""
    return tf.keras.Sequential(
        [
            tf.keras.Input(input_shape),
            _embedding(outputs, _EMBEDDING),
            *(layers.GRU(width, return_sequences=True) for width in hidden),
            layers.Dense(outputs, kernel_initializer="zeros"),
        ]
    )


def transformer(input_shape: Shape, outputs: int, hidden: tuple[int, ...]) -> tf.keras.Model:
    """A causal block for each entry of `hidden`, all as wide as the first."""
    tokens, width = tf.keras.Input(input_shape), hidden[0]
    x = RecentTokens()(_embedding(outputs, _EMBEDDING)(tokens))
    x = layers.Dense(width)(x)
    for inner in hidden:
        normal = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(_HEADS, max(width // _HEADS // 2, 1))
        x = layers.Add()([x, attention(normal, normal, use_causal_mask=True)])
        normal = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.Dense(width)(layers.Dense(2 * inner, "relu")(normal))])
    head = layers.Dense(outputs, kernel_initializer="zeros")
    return tf.keras.Model(tokens, head(layers.LayerNormalization()(x)))


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class RecentTokens(tf.keras.layers.Layer):
    """Joins each token to the three before it. That gives their order, with nothing to learn."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        padded, length = tf.pad(inputs, [[0, 0], [3, 0], [0, 0]]), inputs.shape[1]
        return tf.concat([padded[:, start : start + length] for start in range(4)], -1)


@tf.keras.utils.register_keras_serializable("tff_clientdp")
class HashedContext(tf.keras.layers.Layer):
    """Gives each place one of `rows` numbers, from its last `length` tokens."""

    def __init__(self, length: int, rows: int, **options: Any) -> None:
        super().__init__(**options)
        self.length, self.rows = length, rows

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(tf.cast(inputs, tf.int64), [[0, 0], [self.length - 1, 0]])
        code = tf.zeros_like(inputs, tf.int64)
        for start in range(self.length):
            code = (
                code * code + padded[:, start : start + inputs.shape[1]] + 48271 * code
            ) % _PRIME
        return tf.cast(code % self.rows, tf.int32)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"length": self.length, "rows": self.rows}


def _embedding(tokens: int, width: int) -> Any:
    return layers.Embedding(
        tokens, width, embeddings_initializer=tf.keras.initializers.RandomNormal(0, 1)
    )
