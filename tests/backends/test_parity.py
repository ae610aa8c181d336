"""With one seed, the fast engine and TFF end in the same place."""

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.backends.optimizers import ServerOptimizer

pytestmark = pytest.mark.tff

# The second round expects so few clients that, with this seed, it is empty.
COMMON = {
    "clients_per_round": [4, 0.5, 5, 4],
    "noise_multiplier": [1.0, 0.6, 0.8, 1.0],
    "batch_size": 4,
    "local_epochs": 2,
    "client_learning_rate_decay": 0.9,
    "seed": 2,
}


class Normalising(cdp.ClippingRule):
    """Scales every update to the clip norm, which follows the updates' mean norm."""

    def statistic_bound(self, clip_norms):
        return 1.0

    def at_client(self, norms, released, xp):
        whole = xp.sqrt(xp.sum(norms**2))
        return released.clip_norm / whole, xp.minimum(whole, 1.0)

    def at_server(self, means, released, xp):
        return xp.maximum(means[0], 0.1)


def unusual():
    """A functional model with frozen weights, dropout, a regulariser and softmax outputs."""
    inputs = tf.keras.Input((8, 8, 1))
    hidden = tf.keras.layers.Conv2D(2, 3, trainable=False)(inputs)
    hidden = tf.keras.layers.LayerNormalization()(tf.keras.layers.Flatten()(hidden))
    hidden = tf.keras.layers.Dropout(0.3, seed=1)(hidden)
    outputs = tf.keras.layers.Dense(3, "softmax", kernel_regularizer="l2")(hidden)
    return tf.keras.Model(inputs, outputs)


def reading_words():
    layers = tf.keras.layers
    tokens = [layers.Flatten(), layers.Lambda(lambda x: tf.floor(9 * tf.abs(x[:, :7])))]
    words = [layers.Embedding(5000, 4, mask_zero=True), layers.LSTM(4)]
    return tf.keras.Sequential([*tokens, *words, layers.Dense(3)])


@pytest.mark.parametrize(
    "settings",
    [
        {"clipping": "adaptive", "model": "mlp", "hidden": [32, 8]},
        {"clipping": "fixed", "clip_norm": 0.3, "model": "cnn", "server_optimizer": "adam"},
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                {"clipping": "median", "model": unusual},
                {"clipping": "none", "model": "linear"},
                {"clipping": "per-layer-adaptive"},
                {"clipping": "adaptive", "model": reading_words},
                {"clipping": "scheduled", "clip_norm": [0.3, 0.1, 0.2]},
                {"clipping": Normalising},
            )
        ),
    ],
    ids=lambda settings: getattr(settings["clipping"], "__name__", settings["clipping"]),
)
def test_engines_agree_on_unequal_clients_and_an_empty_round(population, train, settings):
    data = population([0, 1, 3, 4, 9, 14, 0, 30], shape=(8, 8, 1))
    fast, fast_weights = train(data, diagnostics=True, **COMMON, **settings)
    tff, tff_weights = train(data, execution={"engine": "tff"}, **COMMON, **settings)
    assert fast.rounds["not_private_cohort_size"].gt(0).tolist() == [True, False, True, True]
    np.testing.assert_allclose(fast_weights, tff_weights, atol=1e-4)
    for column in ("clip_norm", "epsilon", "nominal_epsilon", "accuracy"):
        np.testing.assert_allclose(fast.rounds[column], tff.rounds[column], rtol=1e-4)
    if "model" not in settings:
        _, other_weights = train(data, **COMMON | {"seed": 4}, **settings)
        assert np.abs(other_weights - fast_weights).max() > 1e-2


@pytest.mark.parametrize(
    "mechanism",
    [
        {"correlation": "blt"},
        {"correlation": "banded", "bands": 2},
        {"correlation": "banded", "min_separation": 2},
        # On TFF each client draws its share without a seed, so only the rest can agree.
        {"trust": "local", "noise_multiplier": 0},
        {"trust": "distributed", "bits": 32, "noise_multiplier": 0},
    ],
    ids=["blt", "banded", "banded turns", "local", "distributed"],
)
@pytest.mark.slow
def test_engines_agree_on_each_kind_of_noise(population, train, mechanism):
    data = population([0, 1, 3, 4, 9, 14, 0, 30])
    settings = {"clients_per_round": 4, "noise_multiplier": 1, "rounds": 3, "seed": 0} | mechanism
    fast, tff = (train(data, None, {"engine": name}, **settings) for name in ("fast", "tff"))
    assert np.abs(fast[1]).max() > 1e-2
    np.testing.assert_allclose(fast[1], tff[1], atol=1e-5)
    np.testing.assert_allclose(fast[0].rounds["clip_norm"], tff[0].rounds["clip_norm"], rtol=1e-4)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_the_server_optimiser_is_that_of_tff(name):
    from tensorflow_federated import learning

    build = learning.optimizers.build_sgdm if name == "sgd" else learning.optimizers.build_adam
    stock, ours = build(0.1, 0.8), ServerOptimizer(name, 0.1, 0.8)
    expected = weights = tf.zeros([3])
    stock_state, state = stock.initialize(tf.TensorSpec([3])), ours.initial_state(3)
    for update in tf.random.stateless_normal([5, 3], [0, 0]):
        stock_state, expected = stock.next(stock_state, expected, update)
        state, weights = ours.step(state, weights, update)
    np.testing.assert_allclose(weights, expected, rtol=1e-4)


def test_diagnostics_need_the_fast_engine(blobs, train):
    with pytest.raises(cdp.InputError, match="fast engine"):
        train(blobs, execution={"engine": "tff"}, rounds=1, diagnostics=True)


@pytest.mark.parametrize("label", ["liked", "stars"])
@pytest.mark.slow
def test_engines_agree_on_a_tables_sparse_rows_and_defaults(train, label):
    rng = np.random.default_rng(0)
    users, films = rng.integers(12, size=300), rng.integers(30, size=300)
    table = pd.DataFrame({"user": users, "film": [f"f{film}" for film in films], "age": users / 2})
    table[label] = films % 2 if label == "liked" else films % 5 + rng.random(300)
    data = cdp.from_table(table, client_column="user", label_column=label, protect_everyone=False)
    settings = {"rounds": 3, "noise_multiplier": 0.1, "test_tuning": "none", "seed": 0}
    fast, tff = (train(data, None, {"engine": name}, **settings)[1] for name in ("fast", "tff"))
    assert not isinstance(data.features, np.ndarray) and np.abs(fast).max() > 1e-2
    np.testing.assert_allclose(fast, tff, atol=1e-5)
