import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_clientdp as cdp

LOSS = tf.keras.losses.MeanSquaredError()
CLIENT = tf.data.Dataset.from_tensors((np.ones([4, 1], "float32"), np.full([4, 1], 9, "float32")))
SGD = tff.learning.optimizers.build_sgdm(1.0)
ALGORITHMS = tff.learning.algorithms


def line():
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", input_shape=[1])
    return tf.keras.Sequential([layer])


def tff_line():
    return tff.learning.models.from_keras_model(line(), LOSS, CLIENT.element_spec)


BUILDERS = {
    "ours": lambda f: cdp.build_learning_process(line, CLIENT.element_spec, LOSS, f),
    "fed_avg": lambda f: ALGORITHMS.build_unweighted_fed_avg(
        tff_line, SGD, SGD, model_aggregator=f
    ),
    "fed_prox": lambda f: ALGORITHMS.build_unweighted_fed_prox(
        tff_line, 0.1, SGD, SGD, model_aggregator=f
    ),
    "fed_sgd": lambda f: ALGORITHMS.build_fed_sgd(
        tff_line, SGD, model_aggregator=tff.aggregators.as_weighted_aggregator(f)
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_the_factory_drops_into_a_learning_process(name):
    factory = cdp.ClientDPFactory(0.5, 1e6, cdp.FixedClipping(0.5), seed=0)
    process = BUILDERS[name](factory)
    output = process.next(process.initialize(), [CLIENT] * 100)
    (weight,) = process.get_model_weights(output.state).trainable
    assert weight.item() == pytest.approx(100 * 0.5 / 1e6, rel=0.02)
    assert factory.epsilon(output.state, 10**7, 1e-8, sampling="poisson") == cdp.epsilon(
        0.5, 0.1, 1, 1e-8
    )


@pytest.mark.slow
def test_exact_metrics_are_off_unless_asked_for_and_then_labelled():
    def client_metrics(**options):
        factory = cdp.dp_aggregator(1, 1)
        process = cdp.build_learning_process(line, CLIENT.element_spec, LOSS, factory, **options)
        return process.next(process.initialize(), [CLIENT]).metrics["client_work"]["train"]

    assert client_metrics() == ()
    assert client_metrics(not_private_metrics=list)["not_private"]["num_examples"] == 4


def test_batch_normalisation_is_refused_by_name():
    def model():
        return tf.keras.Sequential([line(), tf.keras.layers.BatchNormalization(name="norm")])

    with pytest.raises(cdp.InputError, match=r"'norm' \(BatchNormalization\)"):
        cdp.build_learning_process(model, CLIENT.element_spec, LOSS, cdp.dp_aggregator(1, 1))


def test_real_client_data_is_read_batched_or_not():
    rng = np.random.default_rng(0)
    source = tff.simulation.datasets.TestClientData(
        {
            f"client {size}": collections.OrderedDict(
                pixels=rng.random((size, 4, 4), np.float32), label=np.arange(size) % 3
            )
            for size in (3, 5, 7)
        }
    )
    with pytest.warns(cdp.PrivacyWarning):
        plain = cdp.from_client_data(source, test=source)
        batched = cdp.from_client_data(source.preprocess(lambda d: d.batch(2)), test=source)
    assert plain.partition.sizes().tolist() == [3, 5, 7]
    assert plain.fingerprint() == batched.fingerprint()


def weights_after(process, *cohorts):
    state = process.initialize()
    for cohort in cohorts:
        state, metrics = process.next(state, cohort)
    return process.get_model_weights(state).trainable[0], metrics["client_work"]["train"]


def unclipped(clients=1):
    return cdp.ClientDPFactory(0, clients, cdp.FixedClipping(1e3))


@pytest.mark.slow
def test_a_plain_loss_metric_objects_and_keras_optimisers_train_as_in_keras():
    def client_optimizer():
        return tf.keras.optimizers.Adam(0.5)

    process = cdp.build_learning_process(
        line,
        CLIENT.element_spec,
        lambda labels, outputs: tf.square(labels - outputs),
        unclipped(2),
        client_optimizer=client_optimizer,
        server_optimizer=tf.keras.optimizers.legacy.SGD(1.0, momentum=0.5),
        not_private_metrics=[tf.keras.metrics.MeanAbsoluteError()],
    )
    weight, metrics = weights_after(process, *[[CLIENT.repeat(3)] * 2] * 2)

    def trained(start):
        variable, optimizer = tf.Variable(start), client_optimizer()
        for _ in range(3):
            optimizer.apply_gradients([(2 * (variable - 9), variable)])
        return float(variable)

    first = trained(0.0)
    assert weight.item() == pytest.approx(trained(first) + 0.5 * first, rel=1e-5)
    assert 6 < metrics["not_private"]["mean_absolute_error"] < 9 - first


@pytest.mark.slow
def test_a_tff_model_trains_with_its_own_loss():
    process = cdp.build_learning_process(tff_line, aggregator=unclipped(), not_private_metrics=True)
    weight, metrics = weights_after(process, [CLIENT])
    assert weight.item() == pytest.approx(1.8)
    assert metrics["not_private"]["loss"] == 81


def compiled_line():
    model = line()
    model.compile(loss=LOSS)
    return model


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"model_fn": "text"}, "model_fn must be a function"),
        ({"model_fn": lambda: None}, "must return a Keras model or a TFF model"),
        ({"model_fn": compiled_line}, "must not compile"),
        ({"loss": None}, "needs a loss"),
        ({"loss": tf.keras.losses.MeanSquaredError}, "loss must be"),
        ({"aggregator": tff.aggregators.MeanFactory()}, "aggregator must be an unweighted"),
        ({"client_optimizer": "sgd"}, "client_optimizer must be"),
        ({"not_private_metrics": ["accuracy"]}, "not_private_metrics must be"),
    ],
)
def test_what_it_cannot_train_is_refused_by_name(wrong, cause):
    right = {"model_fn": line, "input_spec": CLIENT.element_spec, "loss": LOSS}
    with pytest.raises(cdp.InputError, match=cause):
        cdp.build_learning_process(**right | {"aggregator": unclipped()} | wrong)


def test_a_weighted_builder_names_the_remedy():
    with pytest.raises(TypeError, match=r"as_weighted_aggregator\(factory\)"):
        ALGORITHMS.build_weighted_fed_avg(tff_line, SGD, model_aggregator=unclipped())


@pytest.mark.slow
def test_mime_lite_pays_for_both_of_its_aggregators():
    updates, gradients = cdp.ClientDPFactory(3, 30), cdp.ClientDPFactory(4, 30)
    process = ALGORITHMS.build_unweighted_mime_lite(
        tff_line, SGD, model_aggregator=updates, full_gradient_aggregator=gradients
    )
    state = process.next(process.initialize(), [CLIENT]).state
    spent = updates.epsilon(state, 100, 1e-3, sampling="poisson")
    assert spent == pytest.approx(cdp.epsilon(2.4, 0.3, 1, 1e-3))


WIDE = tf.data.Dataset.from_tensors((np.ones([1, 64], "float32"), np.ones([1, 1], "float32")))


def wide_line(random_layer):
    dense = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input([64]), random_layer, dense])


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.slow
def test_a_seeded_dropout_gives_no_client_a_hold_on_anothers_masks(functional):
    def model():
        return wide_line(tf.keras.layers.Dropout(0.5, seed=1))

    given = (model, WIDE.element_spec, LOSS)
    if functional:
        given = [tff.learning.models.functional_model_from_keras(model, LOSS, WIDE.element_spec)]
    slow = tff.learning.optimizers.build_sgdm(1e-3)
    process = cdp.build_learning_process(*given, aggregator=unclipped(), client_optimizer=slow)
    alone, _ = weights_after(process, [WIDE])
    assert 20 < np.count_nonzero(alone) < 44
    among_others, _ = weights_after(process, [WIDE.take(0), WIDE, WIDE, WIDE])
    np.testing.assert_allclose(among_others, 3 * alone, rtol=1e-6)
    for cohorts in ([[WIDE.repeat(2)]], [[WIDE], [WIDE]]):
        twice, _ = weights_after(process, *cohorts)
        assert np.count_nonzero(twice) > np.count_nonzero(alone)


def test_a_draw_that_cannot_be_kept_apart_is_refused_by_name():
    def model():
        return wide_line(
            tf.keras.layers.Lambda(lambda x: x * tf.random.gamma([64], 1.0, seed=1), name="shaky")
        )

    with pytest.raises(cdp.InputError, match=r"'shaky'.*RandomGamma"):
        cdp.build_learning_process(model, WIDE.element_spec, LOSS, unclipped())


@pytest.mark.slow
def test_a_servers_schedule_starts_every_time_and_takes_its_steps():
    def model():
        head = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input([1]), head])

    # A client's update is always 1.
    data = tf.data.Dataset.from_tensors(([[1.0]], [[0.0]]))
    schedule = tf.keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    for _ in range(12):
        process = cdp.build_learning_process(
            model,
            data.element_spec,
            lambda _, outputs: 10 * outputs,
            cdp.ClientDPFactory(0, 1, cdp.FixedClipping(9.0)),
            server_optimizer=tf.keras.optimizers.SGD(schedule),
        )
        state, weights = process.initialize(), []
        for _ in range(2):
            state = process.next(state, [data]).state
            weights.append(state.global_model_weights.trainable[0].item())
        assert weights == pytest.approx([-1, -1.5])
