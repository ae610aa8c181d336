"""Whatever Keras trains, one client without noise trains to the same weights."""

import collections
import functools

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp

from_arrays = functools.partial(cdp.from_arrays, protect_everyone=False)

layers, keras = tf.keras.layers, tf.keras
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 5)).astype(np.float32)
CLASSES, FLAGS = X[:, :3].argmax(axis=1), (X[:, :3] > 0).astype(int)
TOKENS = RNG.integers(1, 6, size=(24, 5)) * (np.arange(5) < RNG.integers(2, 6, size=(24, 1)))
IDS = 2**40 + CLASSES[:, None]


def dense(units, activation=None):
    return layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotNormal(1))


def head(units, activation=None):
    return lambda: keras.Sequential([keras.Input([5]), dense(units, activation)])


def tagger():
    table = layers.Embedding(6, 3, keras.initializers.GlorotNormal(1))
    return keras.Sequential([keras.Input([5]), table, dense(6)])


def two_ways():
    inputs = {"x": keras.Input([5], name="x"), "id": keras.Input([1], name="id", dtype="int64")}
    small = layers.Lambda(lambda ids: tf.cast(ids - 2**40, tf.float32))(inputs["id"])
    joined = layers.Concatenate()([inputs["x"], small])
    return keras.Model(inputs, {"kind": dense(3)(joined), "size": dense(1)(joined)})


def without_padding(labels, logits):
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    return tf.reduce_mean(tf.boolean_mask(losses, labels > 0))


def spread(labels, outputs):
    return tf.math.reduce_variance(outputs - labels)


def compiled(build, optimizer=lambda: "sgd", **options):
    def model():
        (built := build()).compile(optimizer(), **options)
        return built

    return model


SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
OPTIMIZERS = keras.optimizers
# Features, labels, our model, and the loss under which Keras trains it alike if it has none.
CASES = {
    "tokens": (TOKENS, TOKENS, tagger, without_padding),
    "flags": (X, FLAGS, head(3), keras.losses.BinaryCrossentropy(from_logits=True)),
    "values": (X, X[:, :2] * 3, head(2), "mse"),
    "one-hot": (X, np.eye(3)[CLASSES], head(3, "softmax"), "categorical_crossentropy"),
    "sigmoid": (X, FLAGS[:, 0], head(1, "sigmoid"), "binary_crossentropy"),
    "several": (
        {"x": X, "id": IDS},
        {"size": X[:, 0], "kind": CLASSES},
        two_ways,
        {"kind": SPARSE, "size": "mse"},
    ),
    "adam": (X, CLASSES, compiled(head(3), lambda: OPTIMIZERS.Adam(0.1), loss=SPARSE), None),
    "rmsprop": (X, 9 * X[:, 0] + 50, compiled(head(1), OPTIMIZERS.RMSprop, loss="huber"), None),
    "adagrad": (X, X[:, :2], compiled(head(2), lambda: OPTIMIZERS.Adagrad(0.1), loss=spread), None),
    "nesterov": (
        X,
        FLAGS[:, 0],
        compiled(head(1), lambda: OPTIMIZERS.SGD(0.1, 0.5, True), loss="hinge", metrics=["mae"]),
        None,
    ),
}
EXACT = {"clipping": "none", "sampling_rate": 1, "server_momentum": 0, "local_epochs": 3}


def fit(name, engine="fast", out=None):
    features, labels, model, _ = CASES[name]
    data = from_arrays(features, labels, ["one"] * 24, test=(features, labels))
    settings = cdp.Settings(model=model, rounds=1, **EXACT)
    return cdp.train(data, settings, execution=cdp.Execution(engine=engine, progress=False))


@pytest.mark.parametrize(
    ("name", "engine"),
    [(name, "fast") for name in CASES]
    + [pytest.param(name, "tff", marks=pytest.mark.tff) for name in ("several", "adam")],
)
@pytest.mark.slow
def test_one_client_trains_and_scores_as_in_keras(name, engine):
    features, labels, build, loss = CASES[name]
    results, reference = fit(name, engine), build()
    if loss is not None:
        reference.compile(OPTIMIZERS.SGD(0.1), loss)
    for _ in range(3):
        reference.train_on_batch(features, labels)
    ours = results.model.keras.get_weights()
    for found, wanted, first in zip(
        ours, reference.get_weights(), build().get_weights(), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=2e-5)
        assert name == "adagrad" or not np.allclose(found, first, atol=2e-4)
    summary, scores = results.summary, reference.test_on_batch(features, labels, return_dict=True)
    if loss is None:
        assert summary["metrics"]["loss"]["value"] == pytest.approx(scores["loss"], rel=1e-3)
        assert "a constant guess" in str(results) and summary["metrics"].keys() == scores.keys()
    elif name != "several":
        ours = summary["log_loss"] or summary["rmse"] ** 2
        assert ours == pytest.approx(scores["loss"], rel=1e-3)


def test_saved_models_predict_in_the_form_of_their_labels(tmp_path):
    for name, shape in {"tokens": (24, 5), "flags": (24, 3), "sigmoid": (24,)}.items():
        results = fit(name)
        results.model.save(tmp_path / name)
        features, labels, *_ = CASES[name]
        predicted = cdp.load_model(tmp_path / name).predict(features).astype(int)
        counted = labels > 0 if name == "tokens" else np.ones(shape, bool)
        assert np.mean((predicted == labels)[counted]) == pytest.approx(results.summary["accuracy"])


class Stepping(keras.Sequential):
    def train_step(self, data):
        return {}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Stepping([dense(3)]), "own train_step.*--loss standard"),
        (compiled(head(3), OPTIMIZERS.Ftrl, loss=SPARSE), "Ftrl"),
        (
            compiled(head(3), lambda: OPTIMIZERS.Adam(clipnorm=1), loss=SPARSE),
            "Adam with its clipnorm",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(train, model, message):
    data = from_arrays(X, CLASSES, range(24), test=(X, CLASSES))
    with pytest.raises(cdp.InputError, match=message):
        train(data, model=model, rounds=1, noise_multiplier=2)
    train(data, model=model, rounds=1, noise_multiplier=2, loss="standard")


def test_a_base_with_batch_normalisation_trains_if_it_is_not_training(blobs, train):
    def model():
        base = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
        inputs = keras.Input([6])
        return keras.Model(inputs, layers.Dense(3)(base(inputs, training=False)))

    assert train(blobs, model=model, clipping="none", rounds=20)[0].summary["accuracy"] > 0.8


def test_fedprox_and_the_caps_are_those_worked_by_hand(train):
    # With equal rows, a step on the bias b is b ← b − 0.1·(2(b − 1) + μb).
    data = from_arrays(
        np.zeros(8), np.full(8, 1.0), [0] * 8, test=([0, 0], [-1.0, 1.0]), task="regression"
    )
    common = EXACT | {"rounds": 1, "batch_size": 2, "local_epochs": 2}
    for options, steps, mu in [
        ({"fedprox": 3}, 8, 3),
        ({"max_steps": 5}, 5, 0),
        ({"max_examples": 3}, 4, 0),
    ]:
        bias = train(data, **common, **options)[1][-1]
        assert bias == pytest.approx(2 / (2 + mu) * (1 - (0.8 - mu / 10) ** steps), rel=1e-5)


def test_dropouts_count_as_empty_and_earn_no_smaller_epsilon(train):
    data = from_arrays(
        np.zeros(999), np.full(999, 1.0), range(999), test=([0, 0], [-1.0, 1.0]), task="regression"
    )
    common = {
        "rounds": 1,
        "noise_multiplier": 1,
        "sampling_rate": 1,
        "clipping": "fixed",
        "seed": 0,
    }
    (whole, weights), (some, fewer) = (
        train(data, client_dropout=rate, **common) for rate in (0, 0.3)
    )
    assert fewer[-1] / weights[-1] == pytest.approx(0.7, abs=0.04)
    assert some.summary["epsilon"] == whole.summary["epsilon"]


class Clients(collections.namedtuple("Clients", "dataset")):
    client_ids = ("a", "b")

    def create_tf_dataset_for_client(self, name):
        return self.dataset


FIELDS = tf.data.Dataset.from_tensor_slices({"a": X, "b": IDS, "c": X, "y": TOKENS})


@pytest.mark.parametrize("dataset", [FIELDS, FIELDS.batch(7), FIELDS.batch(8, True)])
def test_listed_inputs_are_read_batched_or_not_beside_a_pooled_test_set(dataset):
    data = cdp.from_client_data(Clients(dataset), test=FIELDS.batch(5), feature_key=["a", "b"])
    assert (data.partition.sizes().tolist(), data.padding, data.test_owners) == ([24, 24], 0, None)
    np.testing.assert_array_equal(data.features["b"][:24], IDS)
    np.testing.assert_array_equal(data.labels[24:], TOKENS)


def test_unlisted_fields_and_endless_datasets_are_refused():
    with pytest.raises(cdp.InputError, match="feature_key"):
        cdp.from_client_data(Clients(FIELDS))
    with pytest.raises(cdp.InputError, match="never ends"):
        cdp.from_client_data(Clients(FIELDS.repeat()), feature_key="a")


@pytest.mark.slow
def test_bytes_with_no_channel_axis_train_with_a_warning(train):
    digits = cdp.load_data()
    data = from_arrays(
        255 * digits.features[..., 0], digits.labels, np.arange(len(digits.labels)) % 100
    )
    with pytest.warns(UserWarning, match="divide bytes by 255"):
        assert train(data, model="cnn", epsilon=19, rounds=25)[0].summary["accuracy"] > 0.5
