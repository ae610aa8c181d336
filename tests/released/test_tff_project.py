"""A TFF project written against release 0.1.0's factory."""

import numpy as np
import pytest

import tff_clientdp as cdp

tff = pytest.importorskip("tensorflow_federated")
tf = pytest.importorskip("tensorflow")

pytestmark = [pytest.mark.tff, pytest.mark.filterwarnings("ignore::UserWarning")]

ROWS = np.float32(np.arange(24).reshape(8, 3) / 24)
MEASUREMENTS = {
    "clip_norm",
    "noise_stddev",
    "signal_to_noise",
    "update_noise_multiplier",
    "count_noise_stddev",
    "unclipped_share",
}


def network():
    return tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(1)])


def test_the_factory_its_state_and_its_epsilon():
    factory = cdp.ClientDPFactory(
        noise_multiplier=[2.0, 1.0],
        clients_per_round=[2, 4],
        clipping=cdp.AdaptiveClipping(initial_clip_norm=0.5),
        seed=None,
        sum_factory=tff.aggregators.SumFactory(),
    )
    assert isinstance(factory, tff.aggregators.UnweightedAggregationFactory)
    process = factory.create(value_type=tff.TensorType(np.float32, [3]))
    with cdp.tff_worker():
        first = process.next(state=process.initialize(), values=list(ROWS[:2]))
        state = process.next(first.state, []).state
    assert first.result.shape == (3,) and first.measurements.keys() >= MEASUREMENTS
    assert first.measurements["clip_norm"] == 0.5
    assert state.mechanism.rounds_done == 2 and state.mechanism.clip_norm > 0
    assert state.mechanism.key.shape == (2,) and len(state.sum) == 0
    schedules = [2.0, 1.0], [0.1, 0.2]
    assert factory.epsilon(state, 20, 1e-3) == pytest.approx(cdp.epsilon(*schedules, delta=1e-3))
    options = {"clients": 20, "delta": 1e-3, "sampling": "poisson", "accountant": "moments"}
    assert factory.epsilon(state=state, **options) == cdp.epsilon(*schedules, **options)


def test_a_learning_process_from_a_keras_model():
    clients = [tf.data.Dataset.from_tensors((ROWS, ROWS[:, :1]))] * 20
    factory = cdp.dp_aggregator(noise_multiplier=1.0, clients_per_round=2, zeroing=True)
    process = cdp.build_learning_process(
        network,
        clients[0].element_spec,
        tf.keras.losses.MeanSquaredError(),
        factory,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.05),
        server_optimizer=tff.learning.optimizers.build_sgdm(0.5),
        not_private_metrics=lambda: [tf.keras.metrics.MeanAbsoluteError()],
    )
    with cdp.tff_worker():
        state, metrics = process.next(process.initialize(), clients[:2])
    assert metrics["aggregator"]["clip_norm"] == pytest.approx(0.1)
    assert metrics["client_work"]["train"]["not_private"]["num_examples"] == 16
    assert [weights.shape for weights in state.global_model_weights.trainable] == [(3, 1), (1,)]
    spent = factory.epsilon(state, clients=20, delta=1e-4)
    assert spent == pytest.approx(cdp.epsilon(1.0, 0.1, 1, 1e-4))


def test_an_audit_refutes_a_factory_that_adds_no_noise():
    audit = cdp.audit_factory(
        cdp.ClientDPFactory(0.0, 50, cdp.FixedClipping(1.0)),
        0.5,
        1e-5,
        rounds=1,
        sampling_rate=1.0,
        canaries=50,
        canary_norm=10.0,
        confidence=0.9,
        seed=0,
    )
    assert audit.refuted and audit.lower_bound > audit.summary["epsilon"] == 0.5


def test_client_data():
    def clients(*ids):
        examples = {"pixels": ROWS, "label": np.arange(8) % 2, "other": ROWS}
        return tff.simulation.datasets.TestClientData(dict.fromkeys(ids, examples))

    keys = {"feature_key": "pixels", "label_key": "label"}
    data = cdp.from_client_data(clients("a", "b"), test=clients("c"), classes=[1, 0], **keys)
    assert (data.clients, data.classes, data.features.shape) == (2, ("1", "0"), (16, 3))
    data = cdp.from_client_data(
        clients("a", "b"), test_fraction=0.5, task="regression", protect_everyone=False, **keys
    )
    assert (data.clients, data.classes) == (1, None)
