"""Random layers draw from each client's own stream, and what can't be isolated is refused."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.backends.keras.isolation import ClientStream

layers = tf.keras.layers


class Drawing(layers.Layer):
    def __init__(self, draw):
        super().__init__(name="odd")
        self.draw = draw

    def call(self, inputs, training=False):
        return self.draw(inputs) if training else inputs


def around(draw):
    return lambda: tf.keras.Sequential([layers.Dense(4), Drawing(draw), layers.Dense(3)])


def from_a_generator():
    generator = tf.random.Generator.from_seed(1)
    return Drawing(lambda x: x + generator.normal(tf.shape(x)))


RANDOM_LAYERS = {
    "dropout": lambda: layers.Dropout(0.5, seed=1),
    "noise": lambda: layers.GaussianNoise(1.0, seed=1),
    "flip": lambda: layers.RandomFlip(seed=1),
    "recurrent": lambda: tf.keras.Sequential(
        [layers.Reshape((4, 4)), layers.GRU(8, dropout=0.5, recurrent_dropout=0.5)]
    ),
    "raw": lambda: Drawing(lambda x: x + tf.random.truncated_normal(tf.shape(x), seed=1)),
    "shuffle": lambda: Drawing(lambda x: tf.random.shuffle(x, seed=1)),
    "generator": from_a_generator,
}


@pytest.mark.parametrize("name", RANDOM_LAYERS)
def test_draws_follow_the_key_alone(name):
    model = tf.keras.Sequential([tf.keras.Input((4, 4, 1)), RANDOM_LAYERS[name]()])
    stream, images = ClientStream(model), tf.random.stateless_normal([32, 4, 4, 1], [0, 0])

    @tf.function
    def twice(key):
        stream.start(key)
        with stream.capturing():
            return model(images, training=True), model(images, training=True)

    first, other, again = (np.array(twice(tf.constant([key, 0], tf.int64))) for key in (1, 2, 1))
    assert stream.used
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert not np.array_equal(*first)


@pytest.mark.slow
def test_a_seeded_run_with_dropout_repeats_across_resumes_and_cores(population, train, tmp_path):
    def model():
        return tf.keras.Sequential([layers.Dense(8), layers.Dropout(0.5), layers.Dense(3)])

    data, settings = population(range(12)), {"model": model, "batch_size": 4, "seed": 0}
    settings |= {"noise_multiplier": 1, "server_momentum": 0}
    train(data, tmp_path, rounds=1, **settings)
    _, resumed = train(data, tmp_path, rounds=3, **settings)
    assert np.array_equal(resumed, train(data, None, {"workers": 1}, rounds=3, **settings)[1])


def from_numpy(inputs):
    noise = tf.numpy_function(lambda: np.random.rand(4).astype("float32"), [], tf.float32)
    return inputs + tf.reshape(noise, [4])


def traced_before():
    draw = tf.function(lambda: tf.random.normal([4], seed=1)).get_concrete_function()
    return lambda inputs: inputs + draw()


def counting_outside():
    seen = tf.Variable(0.0, trainable=False)
    return lambda inputs: inputs + seen.assign_add(tf.reduce_sum(inputs))


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: from_numpy, "runs PyFunc"),
        (traced_before, "runs RandomStandardNormal"),
        (lambda: lambda x: x + tf.random.gamma([4], 1.0, seed=1), "runs RandomGamma"),
        (counting_outside, "writes to a variable"),
        (lambda: lambda x: x + np.random.default_rng().random(4, np.float32), "computes different"),
    ],
)
def test_a_layer_that_cannot_be_isolated_is_refused_by_name(blobs, train, draw, cause):
    with pytest.raises(cdp.InputError, match=rf"Layer 'odd' \(Drawing\) {cause}"):
        train(blobs, model=around(draw()), rounds=1)


def test_without_privacy_any_layer_trains(blobs, train):
    record, _ = train(blobs, model=around(from_numpy), rounds=1, clipping="none")
    assert record.summary["rounds"] == 1


def test_products_keep_their_precision(blobs, train, monkeypatch):
    tf.config.experimental.enable_tensor_float_32_execution(True)
    train(blobs, rounds=1)
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    with pytest.raises(cdp.InputError, match="ONEDNN_DEFAULT_FPMATH_MODE"):
        train(blobs, rounds=1)


def test_a_random_function_that_copies_share_is_refused(blobs, train):
    drop = tf.function(lambda x: tf.nn.dropout(x, 0.5), [tf.TensorSpec([None, 6])])

    def model():
        return tf.keras.Sequential([Drawing(drop), layers.Dense(3, kernel_initializer="zeros")])

    with pytest.raises(cdp.InputError, match="function that all its copies share"):
        train(blobs, model=model, rounds=1)


@pytest.mark.parametrize(("chosen", "found"), [(None, "1"), ("0", "0")])
def test_importing_the_package_turns_on_onednn_unless_the_user_has_chosen(
    chosen, found, monkeypatch
):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS")
    if chosen:
        monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", chosen)
    code = "import os, tff_clientdp; print(os.environ['TF_ENABLE_ONEDNN_OPTS'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == found
