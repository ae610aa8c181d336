"""The built-in language models. They are small, since every weight gets its share of the noise."""

from __future__ import annotations

import functools
from typing import Any

from tff_clientdp.backends.protocol import Network
from tff_clientdp.data.population import FederatedData
from tff_clientdp.models.cnn import Normalising
from tff_clientdp.runtime import Shape, tf

_EMBEDDING, _HEADS = 16, 2

# By a context's length: its table's rows, and its weight.
_CONTEXTS = {1: (256, 0.7), 2: (2048, 1.0), 3: (8192, 0.7)}


def ngram(input_shape: Shape, outputs: int) -> tf.keras.Model:
    """Adds up learnt scores for the last one, two and three tokens.

    Its tables are large, but a prediction reads only three rows, and so only their noise.
    """
    from tff_clientdp.backends.keras.layers import HashedContext

    layers = tf.keras.layers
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
            *(tf.keras.layers.GRU(width, return_sequences=True) for width in hidden),
            tf.keras.layers.Dense(outputs, kernel_initializer="zeros"),
        ]
    )


def transformer(input_shape: Shape, outputs: int, hidden: tuple[int, ...]) -> tf.keras.Model:
    """A causal block for each entry of `hidden`, all as wide as the first."""
    from tff_clientdp.backends.keras.layers import RecentTokens

    layers = tf.keras.layers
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


def _embedding(tokens: int, width: int) -> Any:
    return tf.keras.layers.Embedding(
        tokens, width, embeddings_initializer=tf.keras.initializers.RandomNormal(0, 1)
    )


class Ngram(Normalising):
    # A mean over many tokens has a short gradient.
    name, reads_tokens, plain_client_rate, long_rate = "ngram", True, 30.0, 1000.0
    rounds, distance, examples, updates = 50, 900, 256, 30_000

    def network(self, settings: Any, data: FederatedData) -> Network:
        return Network(ngram, is_dense=False)


class Rnn(Ngram):
    name, hidden, plain_client_rate, long_rate = "rnn", (64,), 1.0, 100.0
    rounds, distance, examples, updates = 150, 300, 32, 60_000

    def network(self, settings: Any, data: FederatedData) -> Network:
        return Network(functools.partial(rnn, hidden=settings.hidden), is_dense=False)


class Transformer(Rnn):
    name, plain_client_rate = "transformer", 0.3

    def network(self, settings: Any, data: FederatedData) -> Network:
        return Network(functools.partial(transformer, hidden=settings.hidden), is_dense=False)


class NextCharacter(Ngram):
    """For a window of text with one label, it keeps only the last place of an `ngram`."""

    name, reads_tokens, reads_windows = "next-character", False, True

    def network(self, settings: Any, data: FederatedData) -> Network:
        return Network(_last_of_ngram, is_dense=False)


def _last_of_ngram(input_shape: Shape, outputs: int) -> tf.keras.Model:
    layers, kept = tf.keras.layers, min(input_shape[0], len(_CONTEXTS))
    last = [
        layers.Reshape((-1, 1)),
        layers.Cropping1D((input_shape[0] - kept, 0)),
        layers.Flatten(),
    ]
    scores = [ngram((kept,), outputs), layers.Cropping1D((kept - 1, 0)), layers.Flatten()]
    return tf.keras.Sequential([tf.keras.Input(input_shape), *last, *scores])
