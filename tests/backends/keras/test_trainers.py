"""Every way of training a cohort gives the sums of plain, one-by-one SGD."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.backends.keras import trainers
from tff_clientdp.backends.keras.preparation import PreparedModel
from tff_clientdp.backends.keras.task import dense_layers
from tff_clientdp.backends.keras.trainers import KerasTrainer
from tff_clientdp.backends.optimizers import ServerOptimizer
from tff_clientdp.backends.protocol import Algorithm, Cohort, Work
from tff_clientdp.models import spec_of
from tff_clientdp.privacy.clipping import NoClipping, Released
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation
from tff_clientdp.runtime import Cores, flatten

from_arrays = functools.partial(cdp.from_arrays, protect_everyone=False)

layers = tf.keras.layers


def set_up(data, model, cores, hidden=(), epochs=2, rate=0.05):
    settings = SimpleNamespace(model=model, hidden=hidden, loss="standard", client_loss="mean")
    settings.class_weight, plan = None, Plan(1, (1,), (0,), 0.1, clipping=NoClipping())
    prepared = PreparedModel(data, spec_of(model).network(settings, None), cores, settings, plan)
    task = prepared.task
    mechanism = Mechanism(cdp.FixedClipping(), (0.0,), (1.0,), len(task.shapes))
    pool = KerasTrainer(task, Algorithm(mechanism, ServerOptimizer(), 16, epochs, rate), cores)
    cohort = Cohort.of(data.partition, np.arange(data.clients), np.random.default_rng(0))
    return task, pool, Work(prepared.first_weights, rate, cohort)


def at(clip_norm):
    return Released(np.int64(0), np.float64(clip_norm))


def plain_sgd(task, work):
    model, updates = task.new_model(), []
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for rows in work.cohort.rows_by_client():
        task.assign(model, work.weights)
        for start in [*range(0, len(rows), 16)] * 2:
            batch = rows[start : start + 16]
            with tf.GradientTape() as tape:
                value = loss(task.labels[batch], model(task.features[batch]))
            variables = model.trainable_weights
            for variable, gradient in zip(variables, tape.gradient(value, variables), strict=True):
                variable.assign_sub(0.05 * gradient)
        updates.append(work.weights - flatten(model.trainable_weights))
    return np.array(updates)


def functional(shape, outputs):
    inputs = tf.keras.Input(shape)
    return tf.keras.Model(inputs, layers.Dense(outputs)(layers.Dense(8, "tanh")(inputs)))


@pytest.fixture(scope="module")
def cores():
    with Cores(2) as pool:
        yield pool


@pytest.mark.parametrize(
    ("model", "features", "sizes"),
    [
        ("mlp", 200, [0, 1, 7, 16, 33, 0, 150]),  # factored, together and alone
        ("linear", 4, [5, 40, 300, 129, 0]),  # formed, together and alone
        ("linear", 200, [2, 3]),
        (functional, 4, [0, 5, 40, 17]),
    ],
)
def test_sums_equal_those_of_plain_sgd(population, cores, model, features, sizes):
    hidden = (150, 8) if model == "mlp" else ()
    task, pool, work = set_up(population(sizes, (features,)), model, cores, hidden)
    updates = plain_sgd(task, work)
    norms = np.linalg.norm(updates, axis=1)
    bound = float(np.mean(norms))
    sums = pool.totals(work, at(bound))
    np.testing.assert_allclose(np.sort(sums.norms), np.sort(norms), rtol=1e-3, atol=1e-9)
    expected = (bound / np.maximum(norms, bound)) @ updates
    np.testing.assert_allclose(sums.updates[0], expected, atol=1e-4)


def test_median_clipping_keeps_no_more_than_its_bound(population, cores, monkeypatch):
    _, pool, work = set_up(population([200] * 6), "mlp", cores, (8,))
    expected = pool.totals(work, at(0.1))
    monkeypatch.setattr(trainers, "MAX_KEPT_BYTES", 1000)
    norms, kept = pool.norms(work)
    np.testing.assert_allclose(norms, expected.norms)
    assert 0 < sum(updates.bytes() for updates in kept.values()) <= 1000
    np.testing.assert_allclose(
        pool.totals(work, at(0.1), kept).updates, expected.updates, atol=1e-7
    )


@pytest.mark.parametrize("model", ["mlp", functional])
def test_a_client_that_diverges_counts_as_zero(population, cores, model):
    data = population([4, 4], (30,))
    data.features[:4] = 3e38
    _, pool, work = set_up(data, model, cores, (8,) if model == "mlp" else ())
    alone = work._replace(cohort=work.cohort.take(np.arange(2) > 0))
    moved = pool.totals(work, at(1.0)).updates - pool.totals(alone, at(1.0)).updates
    assert np.linalg.norm(moved) <= 1.0001


def test_new_cohort_sizes_cause_no_retracing(population):
    traces = []

    class Counting(layers.Dense):
        def call(self, inputs):
            traces.append(1)
            return super().call(inputs)

    data = population(range(30))
    with Cores(1) as core:
        _, pool, work = set_up(data, lambda: tf.keras.Sequential([Counting(3)]), core)
        pool.totals(work, at(1.0))
        traces.clear()
        for size in (0, 1, 7, 19):
            cohort = Cohort.of(data.partition, np.arange(size), np.random.default_rng(0))
            assert len(pool.totals(work._replace(cohort=cohort), at(1.0)).norms) == size
    assert not traces


def test_nothing_passes_between_clients_in_untrained_weights(population):
    class Remembering(layers.Layer):
        def build(self, shape):
            self.seen = self.add_weight(name="seen", shape=(), initializer="ones", trainable=False)

        def call(self, inputs, training=False):
            if training:
                self.seen.assign_add(tf.reduce_sum(tf.abs(inputs)))
            return inputs * self.seen

    def model():
        return tf.keras.Sequential([Remembering(), layers.Dense(3, kernel_initializer="zeros")])

    with Cores(1) as core:
        _, pool, work = set_up(population([3, 3]), model, core)
        alone = work._replace(cohort=work.cohort.take(np.arange(2) > 0))
        assert pool.totals(work, at(1.0)).norms[1] == pool.totals(alone, at(1.0)).norms[0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: layers.Dense(3, kernel_regularizer="l2"),
        lambda: layers.Dense(3, activation=lambda x: x - tf.reduce_mean(x)),
        lambda: layers.Dense(3, trainable=False),
        lambda: layers.Dropout(0.5),
    ],
)
def test_only_plain_dense_stacks_train_clients_together(layer):
    assert dense_layers(tf.keras.Sequential([tf.keras.Input([4]), layers.Dense(3)]))
    assert not dense_layers(tf.keras.Sequential([tf.keras.Input([4]), layers.Dense(3), layer()]))


@pytest.mark.parametrize("features", [7, 200])
def test_nobodys_rounding_depends_on_who_else_trains(population, cores, features):
    # Long steps magnify any difference in the last bit.
    data = population([3] * 43 + [20, 200], (features,))
    _, pool, work = set_up(data, "mlp", cores, (13,), epochs=50, rate=1.0)
    everyone = set(pool.totals(work, at(1.0)).norms)
    for gone in (1, 2, 5, 12, 42):
        others = work._replace(cohort=work.cohort.take(np.arange(45) >= gone))
        assert set(pool.totals(others, at(1.0)).norms) < everyone


@pytest.mark.parametrize(("classes", "hidden", "inputs"), [(10, [50], 12), (3, [7, 13], 300)])
def test_a_clients_update_is_the_same_to_the_bit_at_any_place(classes, hidden, inputs):
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(40 * 21, inputs)), rng.integers(classes, size=40 * 21)
    data = from_arrays(features, labels, np.arange(len(labels)) // 40, test=(features, labels))
    options = {"batch_size": 17, "local_epochs": 20, "client_learning_rate": 3}
    settings = cdp.Settings(model="mlp", hidden=hidden, noise_multiplier=2, **options)
    with Simulation(data, identify(data, settings), cdp.Execution()) as run, Cores(1) as cores:
        pool = KerasTrainer(run.model.task, run.algorithm, cores)

        def norms(clients):
            cohort = Cohort.of(data.partition, clients, rng)
            return pool.norms(Work(run.model.first_weights, 3, cohort))[0]

        together = norms(np.arange(21))
        for first in (1, 2, 3, 14):
            np.testing.assert_array_equal(norms(np.arange(first, 21)), together[first:])
