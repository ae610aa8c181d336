"""Users' own models."""

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp

layers = tf.keras.layers
KERAS_2 = tf.__version__.startswith("2.14")  # Keras 3 allows no branch on a tensor


def stack(*parts):
    return lambda: tf.keras.Sequential([part() for part in parts])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (stack(lambda: layers.Dense(7)), r"Dense\(3\)"),
        (stack(lambda: tf.keras.Input([9]), lambda: layers.Dense(3)), r"shape \(6,\)"),
        (lambda: "a model", "must return a Keras model"),
        (lambda: 1 / 0, "ZeroDivisionError"),
        ("missing.py:build", "doesn't exist"),
        ("cnn", "needs images"),
    ],
)
def test_an_unfit_model_is_refused_with_the_cause(blobs, train, model, message):
    with pytest.raises(cdp.InputError, match=message):
        train(blobs, model=model, rounds=1)


class Tokens(tf.keras.Model):
    """Subclassed, with sparse gradients, dropout, a recurrent layer and a branch on a tensor."""

    def __init__(self):
        super().__init__()
        self.embed, self.read = layers.Embedding(2, 4), layers.GRU(8)
        self.drop, self.head = layers.Dropout(0.1), layers.Dense(3)

    def call(self, inputs, training=False):
        tokens = tf.cast(inputs > 0, tf.int32)
        if KERAS_2 and tf.reduce_sum(tokens) < 0:
            tokens = tokens * 0
        return self.head(self.drop(self.read(self.embed(tokens)), training=training))


@pytest.mark.slow
def test_an_elaborate_model_learns(blobs, train):
    options = {"server_optimizer": "adam", "sampling_rate": 0.3, "clipping": "none"}
    record, _ = train(blobs, model=Tokens, rounds=25, seed=0, **options)
    assert record.summary["accuracy"] > 0.7


def test_a_model_file_may_take_the_shapes(blobs, train, tmp_path):
    file = tmp_path / "net.py"
    file.write_text(
        "import tensorflow as tf\n"
        "def build(shape, outputs):\n"
        "    return tf.keras.Sequential([tf.keras.Input(shape), tf.keras.layers.Dense(outputs)])\n"
    )
    record, weights = train(blobs, tmp_path / "run", model=f"{file}:build", rounds=1)
    assert (record.summary["settings"]["model"], weights.shape) == ("net.py:build", (21,))
    with pytest.raises(cdp.InputError, match="It has: build"):
        train(blobs, model=f"{file}:make", rounds=1)
    file.write_text(file.read_text().replace("(outputs)", "(outputs, kernel_regularizer='l2')"))
    with pytest.raises(cdp.InputError, match="model_file_hash: was"):
        train(blobs, tmp_path / "run", model=f"{file}:build", rounds=1)


@pytest.mark.slow
def test_the_saved_scatter_model_takes_raw_images(tmp_path):
    data = cdp.load_data("digits", clients=200)
    results = cdp.train(data, cdp.Settings(model="scatter", rounds=15, seed=0), out=tmp_path)
    predicted = cdp.load_model(tmp_path).predict(data.test_features)
    accuracy = np.mean(predicted == data.test_labels.astype(str))
    assert accuracy == pytest.approx(results.summary["accuracy"], abs=0.003)
    assert accuracy > 0.8


def test_a_function_that_shares_its_weights_is_refused(blobs, train):
    model = tf.keras.Sequential([layers.Dense(3)])
    with pytest.raises(cdp.InputError, match="same weights"):
        train(blobs, model=lambda: model, rounds=1)
