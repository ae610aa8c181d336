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
    assert factory.epsilon(output.state, 10**7, 1e-8) == cdp.epsilon(0.5, 0.1, 1, 1e-8)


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
