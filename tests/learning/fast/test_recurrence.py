"""The compiled recurrences compute what Keras's own layers do."""

import numpy as np
import pytest
import tensorflow as tf

from tff_clientdp.learning.fast.recurrence import compile_recurrences

layers = tf.keras.layers
BODIES = {
    "gru": lambda x: layers.GRU(4)(x),
    "lstm, both ways": lambda x: layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x),
    "states": lambda x: layers.Concatenate()(layers.LSTM(4, return_state=True)(x)),
    "simple": lambda x: layers.SimpleRNN(
        4, "relu", use_bias=False, return_sequences=True, go_backwards=True
    )(x),
    "given state": lambda x: layers.GRU(3)(x, initial_state=layers.GRU(3, use_bias=False)(x)),
}


def results(model, tokens):
    with tf.GradientTape() as tape:
        outputs = model(tokens, training=True)
        loss = tf.reduce_sum(tf.sin(outputs + 1))
    return [outputs, *map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))]


@pytest.mark.parametrize("name", BODIES)
def test_outputs_and_gradients_are_those_of_keras(name):
    rng, inputs = np.random.default_rng(0), tf.keras.Input([6])
    embedded = layers.Embedding(4, 3, mask_zero=name != "gru")(inputs)
    model = tf.keras.Model(inputs, BODIES[name](embedded))
    model.set_weights([rng.normal(size=each.shape) / 2 for each in model.get_weights()])
    tokens = tf.constant(rng.integers(4, size=(9, 6)), tf.float32)
    expected = results(model, tokens)
    compile_recurrences(model)
    traced = tf.function(lambda x: results(model, x)).get_concrete_function(
        tf.TensorSpec([None, 6])
    )
    assert "_XlaMustCompile" in str(traced.graph.as_graph_def())
    for ours, theirs in zip(traced(tokens), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)
