"""What users' own Keras models bring, beyond what the generated ones show."""

import gc

import numpy as np
import psutil
import pytest
import tensorflow as tf

import tff_clientdp as cdp

keras, layers = tf.keras, tf.keras.layers
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(2400, 4)).astype(np.float32)
IDS, FLAGS = np.arange(2400) // 8, (X[:, 0] > 0).astype(int)
ENGINES = ["fast", pytest.param("tff", marks=[pytest.mark.tff, pytest.mark.slow])]


def fit(data, model, engine="fast", out=None, **settings):
    settings = cdp.Settings(model=model, **{"rounds": 20, "seed": 0, "epsilon": 8} | settings)
    return cdp.train(
        data, settings, out=out, execution=cdp.Execution(engine=engine, progress=False)
    )


def beside_tests(features, labels, **options):
    return cdp.from_arrays(features, labels, IDS, test=(features, labels), **options)


def stack(*parts, **compiling):
    def build():
        model = keras.Sequential([keras.Input([4]), *(part() for part in parts)])
        if compiling:
            model.compile("sgd", **compiling)
        return model

    return build


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("clip_norm", [1e-3, 0.3])
def test_moving_statistics_are_those_of_the_data_however_hard_updates_are_clipped(
    engine, clip_norm
):
    means, deviations = np.float32([20, -3, 0, 1]), np.float32([5, 0.2, 1, 2])
    data = beside_tests(means + deviations * X, FLAGS)
    model = stack(layers.BatchNormalization, lambda: layers.Dense(2))
    steps = {"clipping": "fixed", "clip_norm": clip_norm, "server_learning_rate": 0.1 / clip_norm}
    results = fit(
        data, model, engine, rounds=40, sampling_rate=1 if engine == "fast" else 0.3, **steps
    )
    *_, mean, variance = results.model.keras.layers[0].get_weights()
    assert np.abs((mean - means) / deviations).max() < 0.25
    np.testing.assert_allclose(variance, deviations**2 * 7 / 8, rtol=0.35)
    assert results.summary["accuracy"] > 0.85 and "moving statistics" in results.statement


@pytest.mark.slow
def test_under_heavy_noise_a_variance_stays_positive_and_a_run_resumes(tmp_path, blank_pictures):
    data, model = (
        beside_tests(X, FLAGS, protect_everyone=False),
        stack(layers.BatchNormalization, lambda: layers.Dense(2)),
    )
    noise = {"epsilon": None, "noise_multiplier": 300, "server_momentum": 0}
    fit(data, model, out=tmp_path, rounds=4, **noise)
    weights = fit(data, model, out=tmp_path, rounds=8, **noise).model.keras.get_weights()
    assert (weights[3] > 0).all() and (weights[3] != 1).all()
    for resumed, whole in zip(
        weights, fit(data, model, rounds=8, **noise).model.keras.get_weights(), strict=True
    ):
        np.testing.assert_allclose(resumed, whole, rtol=1e-5)


def test_a_constraint_holds_in_the_saved_model_under_noise():
    model = stack(lambda: layers.Dense(2, kernel_constraint="non_neg"))
    results = fit(beside_tests(X, FLAGS), model, epsilon=1, averaging=0.5, rounds=5)
    assert results.model.keras.get_weights()[0].min() >= 0


@pytest.mark.parametrize(("width", "loss"), [(1, "mse"), (6, "sparse_categorical_crossentropy")])
@pytest.mark.slow
def test_protected_labels_from_1_to_5_reach_a_compiled_loss_as_given(width, loss):
    ratings = 1 + np.digitize(X[:, 0], [-0.8, -0.25, 0.25, 0.8])
    model = stack(lambda: layers.Dense(width, "softmax" if width > 1 else None), loss=loss)
    data = cdp.from_arrays(X, ratings, IDS, classes=range(1, 6))
    results = fit(
        data, model, epsilon=50, rounds=40, client_learning_rate=0.5 if width > 1 else 0.1
    )
    assert np.abs(results.model.predict(X) - ratings).mean() < 0.6


def test_a_positive_target_is_learnt_under_a_last_relu():
    prices = 500 + 100 * X[:, 0]
    model = stack(
        lambda: layers.Dense(1, "relu", bias_initializer="ones", kernel_initializer="zeros")
    )
    results = fit(beside_tests(X, prices), model)
    error = np.sqrt(np.mean((results.model.predict(X) - prices) ** 2))
    assert error < 30 and results.summary["rmse"] == pytest.approx(error, rel=1e-3)


def test_class_weights_raise_a_rare_classs_share_of_the_predictions():
    data = beside_tests(X, (X[:, 0] + RNG.normal(size=2400) > 2).astype(int))
    plain, balanced = (fit(data, "linear", class_weight=each) for each in (None, "balanced"))
    assert plain.summary["mean_prediction"] < 0.2 < 0.3 < balanced.summary["mean_prediction"]
    with pytest.raises(cdp.InputError, match="names 'rare', but the classes are '0', '1'"):
        fit(data, "linear", class_weight={"rare": 3})


@pytest.mark.slow
def test_a_list_of_datasets_with_text_and_weights_trains_protected_and_predicts(
    tmp_path, blank_pictures
):
    words = np.where(FLAGS, "good day", "bad day")

    def model():
        lookup = layers.TextVectorization(output_mode="multi_hot")
        lookup.adapt(["good bad day"])
        return keras.Sequential([keras.Input([1], dtype="string"), lookup, layers.Dense(2)])

    # Half of the examples have the wrong label, and no weight.
    labels, weights = FLAGS ^ (np.arange(2400) % 2), 2.0 * (1 - np.arange(2400) % 2)
    rows = zip(*(np.split(each, 100) for each in (words, labels, weights)), strict=True)
    clients = [tf.data.Dataset.from_tensor_slices(each) for each in rows]
    results = fit(clients, model, out=tmp_path, epsilon=50, client_learning_rate=1)
    assert "adapt()" in results.statement and results.summary["protects_everyone"]
    assert cdp.load_model(tmp_path).predict(["good", "bad"]).tolist() == [1, 0]


def test_unbatched_sequences_are_asked_about():
    dataset = tf.data.Dataset.from_tensor_slices((X.reshape(-1, 8, 4), FLAGS.reshape(-1, 8)))
    with pytest.raises(cdp.InputError, match="batched=True or batched=False"):
        cdp.from_client_data([dataset])
    for source, options in ((dataset, {"batched": False}), (dataset.batch(7).prefetch(1), {})):
        data = cdp.from_client_data([source], test=source, **options)
        assert data.features.shape == (300, 8, 4)


class Centring(layers.Layer):
    def build(self, shape):
        self.centre = self.add_weight(
            name="c", shape=shape[1:], initializer="zeros", trainable=False
        )

    def call(self, inputs, training=None):
        if training:
            self.centre.assign(tf.reduce_mean(inputs, 0))
        return inputs - self.centre


def penalised_without_a_loss():
    model = stack(lambda: layers.Dense(2, kernel_regularizer="l2"))()
    model.compile("sgd")
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (stack(lambda: layers.Reshape((2, 2)), lambda: layers.Dense(2)), "put Flatten"),
        (stack(Centring, lambda: layers.Dense(2)), "Centring.*isn't trainable"),
        (penalised_without_a_loss, "compiled without a loss"),
        (stack(lambda: layers.Dense(2), loss=lambda _, x: x.numpy()), "inside tf.function"),
    ],
)
def test_what_would_train_wrongly_is_refused_by_name(model, message):
    with pytest.raises(cdp.InputError, match=message):
        fit(beside_tests(X, FLAGS), model)


def test_unnamed_padding_under_a_sigmoid_is_refused():
    labels = np.where(X > 1, -1, X > 0)
    with pytest.raises(cdp.InputError, match="padding=-1"):
        fit(beside_tests(X, labels), stack(lambda: layers.Dense(4, "sigmoid")))


@pytest.mark.slow
def test_a_model_with_tensorflows_own_initialiser_loads(tmp_path, blank_pictures):
    model = stack(lambda: layers.Dense(2, kernel_initializer=tf.random_normal_initializer()))
    trained = fit(beside_tests(X, FLAGS), model, out=tmp_path, rounds=1).model
    np.testing.assert_array_equal(cdp.load_model(tmp_path).predict(X), trained.predict(X))


BODIES = {
    "recurrent": lambda: [layers.GRU(2)],
    "Keras's own recurrence": lambda: [layers.LSTM(2, dropout=0.1)],
    "convolution": lambda: [layers.Conv1D(2, 3), layers.BatchNormalization(), layers.Flatten()],
    "dense": lambda: [layers.Flatten()],
}


@pytest.mark.slow
@pytest.mark.parametrize("body", BODIES)
def test_repeated_runs_keep_no_copy_of_the_examples(body):
    def memory_after_a_run():
        series = np.ones((2400, 10, 1000), np.float32)  # 96 MB
        data = cdp.from_arrays(
            series, FLAGS, IDS, test=(series[:9], FLAGS[:9]), protect_everyone=False
        )
        fit(data, lambda: keras.Sequential([*BODIES[body](), layers.Dense(2)]), rounds=1)
        del data, series
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    used = [memory_after_a_run() for _ in range(5)]
    assert np.median(np.diff(used[1:])) < 50
