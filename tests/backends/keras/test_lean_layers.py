"""The lean forms compute what Keras's own layers do."""

import numpy as np
import pytest
import tensorflow as tf

from tff_clientdp.backends.keras.isolation import rewriting
from tff_clientdp.backends.keras.lean_layers import einsum_as_product, make_lean

layers = tf.keras.layers
BODIES = {
    "gru": lambda x: layers.GRU(4)(x),
    "lstm, both ways": lambda x: layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x),
    "zeros for gaps": lambda x: layers.GRU(4, zero_output_for_mask=True)(x),
    "states": lambda x: layers.Concatenate()(layers.LSTM(4, return_state=True)(x)),
    "simple": lambda x: layers.SimpleRNN(
        4, "relu", use_bias=False, return_sequences=True, go_backwards=True
    )(x),
    "attention": lambda x: layers.LayerNormalization()(
        layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    ),
    "given state": lambda x: layers.GRU(3)(x, initial_state=layers.GRU(3, use_bias=False)(x)),
}


def results(model, tokens):
    with tf.GradientTape() as tape, rewriting(einsum_as_product):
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
    make_lean(model)
    traced = tf.function(lambda x: results(model, x)).get_concrete_function(
        tf.TensorSpec([None, 6])
    )
    assert ("_XlaMustCompile" in str(traced.graph.as_graph_def())) == (name != "attention")
    for ours, theirs in zip(traced(tokens), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "equation",
    ["ab,bc->ac", "abc,cde->abde", "aecd,abcd->acbe", "acbe,aecd->abcd", "ab,ab->ba", "a,b->ba"],
)
def test_an_einsum_becomes_an_equal_product(equation):
    rng, operands = np.random.default_rng(0), equation.partition("->")[0].split(",")
    arrays = [rng.normal(size=[2 + "abcde".index(axis) for axis in axes]) for axes in operands]

    @tf.function(input_signature=[tf.TensorSpec([None, *a.shape[1:]], a.dtype) for a in arrays])
    def product(*tensors):
        with rewriting(einsum_as_product):
            result = tf.einsum(equation, *tensors)
        assert result.op.type != "Einsum"
        return result

    np.testing.assert_allclose(product(*arrays), np.einsum(equation, *arrays))
