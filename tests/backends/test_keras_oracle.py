"""Generated models: one client without clipping or noise trains and scores as Keras itself does.

A seed chooses the input, the layers and their options, the labels, the loss, the metrics, the
optimiser and the weights. None of them may be refused.
"""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp

keras, layers, losses = tf.keras, tf.keras.layers, tf.keras.losses
pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, STEPS, EPOCHS, RATE = 24, 4, 2, 0.05
WORDS = ["red", "green", "blue", "grün"]


def dense(pick, units, activation=None, **fixed):
    options = pick(
        [{}] * 4
        + [{"use_bias": False}, {"kernel_regularizer": "l2"}, {"activity_regularizer": "l1"}]
        + [{"kernel_constraint": name} for name in ("non_neg", "unit_norm")]
        + [{"bias_constraint": keras.constraints.MaxNorm(0.01)}]
    )
    return layers.Dense(units, activation, **options | fixed)


def flat(pick):
    more = [
        list,
        list,
        lambda: [dense(pick, 4, pick(["relu", "tanh", "gelu"]))],
        lambda: [layers.Dense(4, "tanh", trainable=False)],
        lambda: [dense(pick, 4), layers.BatchNormalization(momentum=pick([0.99, 0.6]))],
        lambda: [dense(pick, 4), layers.LayerNormalization(**pick([{}, {"center": False}]))],
        lambda: [dense(pick, 4), layers.PReLU(), layers.Dropout(0.0)],
    ]
    return pick(more)()


def image(pick):
    middle = pick([layers.BatchNormalization, layers.MaxPooling2D, layers.ReLU])
    end = pick([layers.Flatten, layers.GlobalAveragePooling2D])
    return [layers.Conv2D(2, 2, padding="same"), middle(), end()]


def recurrent(pick, by_step):
    options = pick(
        [{}] * 2
        + [{"go_backwards": not by_step}, {"use_bias": False}, {"activation": "relu"}]
        + [{"recurrent_regularizer": "l2"}, {"recurrent_constraint": "non_neg"}]
    )
    layer = pick([layers.GRU, layers.LSTM, layers.SimpleRNN])(
        3, return_sequences=by_step, **options
    )
    is_both_ways = pick([False, False, True]) and not layer.go_backwards
    return [layers.Bidirectional(layer) if is_both_ways else layer]


def inputs(kind, rng):
    """Returns the features, and a function from the choices to the layers that read them."""
    numbers, words = (
        rng.normal(size=(ROWS, STEPS, STEPS, 1)),
        rng.choice([*WORDS, "new"], (ROWS, 3)),
    )
    tokens = rng.integers(1, 9, size=(ROWS, STEPS))
    # A table of this size is trained by the rows that are read.
    table = lambda pick, **how: layers.Embedding(pick([9, 6000]), 3, **how)  # noqa: E731
    return {
        "flat": (numbers[:, 0, :, 0], lambda pick, _: flat(pick)),
        "image": (numbers, lambda pick, _: image(pick)),
        "series": (numbers[..., 0], recurrent),
        "tokens": (tokens, lambda pick, by_step: [table(pick), *recurrent(pick, by_step)]),
        "masked tokens": (
            tokens * (np.arange(STEPS) <= rng.integers(1, STEPS, size=(ROWS, 1))),
            lambda pick, _: [table(pick, mask_zero=True), *recurrent(pick, False)],
        ),
        "categories": (
            words,
            lambda pick, _: [layers.StringLookup(vocabulary=WORDS), table(pick), layers.Flatten()],
        ),
        "text": (
            np.array([[" ".join(row)] for row in words]),
            lambda pick, _: [
                layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4),
                table(pick),
                layers.GlobalAveragePooling1D(),
            ],
        ),
    }[kind]


def labels(form, rng):
    """Returns the labels, and the last layer's width with each activation and loss that fits."""
    classes, values = np.arange(ROWS) % 3, rng.normal(size=(ROWS, 2))
    sparse = [(None, losses.SparseCategoricalCrossentropy(from_logits=True))]
    sparse += [("softmax", "sparse_categorical_crossentropy")]
    binary = [
        (None, losses.BinaryCrossentropy(from_logits=True)),
        ("sigmoid", "binary_crossentropy"),
    ]
    is_real = np.arange(STEPS) <= rng.integers(1, STEPS, size=(ROWS, 1))
    return {
        "classes": (classes, 3, sparse),
        "classes from 1": (classes + 1, 4, sparse),
        "ratings": (classes + 1, 1, [(None, "mse")]),
        "two classes": (classes % 2, 1, binary),
        "value": (values[:, 0] + 3, 1, [(None, "mse"), ("softplus", "mse")]),
        "one-hot": (np.eye(3)[classes], 3, [("softmax", "categorical_crossentropy")]),
        "flags": ((values > 0).astype(int), 2, binary),
        "values": (values, 2, [(None, "mse")]),
        "step flags": (np.where(is_real, rng.integers(2, size=is_real.shape), -1), 1, binary),
        "step classes": (np.where(is_real, rng.integers(3, size=is_real.shape), -1), 3, sparse),
    }[form]


KINDS = ["flat"] * 5 + ["image", "series", "tokens", "masked tokens", "categories", "text"]
FORMS = ["classes", "classes from 1", "ratings", "two classes", "value", "one-hot", "flags"]
FORMS += ["values", "step flags", "step classes"]
OPTIMIZERS = [
    *[lambda: keras.optimizers.SGD(RATE)] * 4,
    lambda: keras.optimizers.SGD(RATE, 0.5, nesterov=True),
    lambda: keras.optimizers.Adagrad(RATE),
    lambda: keras.optimizers.RMSprop(0.002, momentum=0.3),
    lambda: keras.optimizers.Adam(0.002),
]


class Penalised(layers.Layer):
    def call(self, inputs):
        self.add_loss(0.1 * tf.reduce_mean(tf.square(inputs)))
        return inputs


def generated(seed):
    pick, rng, case = random.Random(seed).choice, np.random.default_rng(seed), SimpleNamespace()
    case.form = FORMS[seed % len(FORMS)]
    case.by_step = case.form.startswith("step")
    case.kind = pick(["series", "tokens"] if case.by_step else KINDS)
    case.x, body = inputs(case.kind, rng)
    case.y, width, endings = labels(case.form, rng)
    activation, case.loss = pick(endings)
    case.is_compiled = case.form in ("classes from 1", "ratings") or pick([False, True])
    case.extra = pick([None] * 3 + ["penalty", "penalising layer", "saturated", "half precision"])
    case.weights = pick([None, None, rng.uniform(0, 2, ROWS).astype(np.float32)])
    has_classes = case.form in ("classes", "two classes", "one-hot") and case.weights is None
    case.class_weight = pick([None, {0: 0.5, 1: 3.0, 2: 1.0}]) if has_classes else None
    if case.class_weight and case.form == "two classes":
        del case.class_weight[2]
    optimizer = pick(OPTIMIZERS) if case.is_compiled else OPTIMIZERS[0]
    metrics = {}
    if case.is_compiled and not case.by_step:
        is_mse = case.loss == "mse"
        case.loss = pick(["mse", "huber", losses.LogCosh(reduction="sum")]) if is_mse else case.loss
        metrics = {pick(["metrics", "weighted_metrics"]): ["mae" if is_mse else "accuracy"]}

    def build(compiles=case.is_compiled):
        pick, last = random.Random(seed).choice, {}
        parts = body(pick, case.by_step) + [Penalised()] * (case.extra == "penalising layer")
        if case.extra == "saturated" and activation in ("sigmoid", "softmax"):
            last = {"bias_initializer": keras.initializers.Constant([20.0, 0, 0, 0][:width])}
            last |= {"use_bias": True, "bias_constraint": None}
        if case.extra == "half precision" and optimizer is OPTIMIZERS[0]:
            last = {"dtype": "mixed_float16", "activity_regularizer": None}
        dtype = "string" if case.x.dtype.kind == "U" else "float32"
        head = dense(pick, width, activation, **last)
        model = keras.Sequential([keras.Input(case.x.shape[1:], dtype=dtype), *parts, head])
        if case.extra == "penalty" and not hasattr(keras, "ops"):
            model.add_loss(lambda: tf.reduce_sum(tf.abs(head.kernel)))
        if tf.executing_eagerly():
            draws = np.random.default_rng(seed)
            for weight in (each for each in model.weights if len(each.shape) > 1):
                weight.assign(draws.uniform(-0.5, 0.7, weight.shape).astype(np.float32))
        if compiles:
            model.compile(optimizer(), case.loss, **metrics)
        return model

    return case, build


def ours(case, build, engine):
    fields = {"x": case.x, "y": case.y}
    fields |= {} if case.weights is None else {"sample_weight": case.weights}
    dataset = tf.data.Dataset.from_tensor_slices(fields)
    source = SimpleNamespace(client_ids=["a"], create_tf_dataset_for_client=lambda _: dataset)
    options = {"padding": -1} if case.by_step else {}
    data = cdp.from_client_data(
        source, test=dataset, batched=False, protect_everyone=False, **options
    )
    settings = {"clipping": "none", "rounds": 1, "sampling_rate": 1, "server_momentum": 0}
    settings |= {} if case.is_compiled else {"client_learning_rate": RATE}
    settings |= {"class_weight": case.class_weight} if case.class_weight else {}
    settings = cdp.Settings(model=lambda: build(), local_epochs=EPOCHS, **settings)
    return cdp.train(data, settings, execution=cdp.Execution(engine=engine, progress=False))


def check(seed, engine):
    case, build = generated(seed)
    results, reference = ours(case, build, engine), build(True)
    x, y, weights, (mean, scale) = case.x, case.y, case.weights, results.model.target_scale
    x = tf.constant(x) if x.dtype.kind == "U" else x.astype(np.float32)
    y, unweighted = (y - mean) / scale if case.form == "value" else y, None
    if case.by_step:
        # Keras is told of the padding by weights, whose mean is 1.
        unweighted = ((y >= 0) / np.mean(y >= 0)).astype(np.float32)
        weights = unweighted * (1 if weights is None else weights[:, None])
        y = y.clip(0)[..., None] if case.form == "step flags" else y.clip(0)
    for _ in range(EPOCHS):
        reference.train_on_batch(x, y, weights, case.class_weight)

    tolerance = 5e-3 if case.extra == "half precision" else 1e-4
    trained = results.model.keras.weights
    for found, wanted in zip(trained, reference.weights, strict=True):
        if hasattr(wanted, "numpy"):
            np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance)
    assert not np.allclose(
        reference.trainable_weights[-1], build().trainable_weights[-1], atol=1e-6
    )

    summary, close = results.summary, {"rel": 10 * tolerance, "abs": tolerance}
    reference.reset_metrics()
    if case.is_compiled:
        scores = reference.test_on_batch(x, y, weights, return_dict=True)
        found = {name: each["value"] for name, each in summary["metrics"].items()}
        assert found == pytest.approx({n: float(v) for n, v in scores.items()}, **close)
    else:
        loss = float(reference.test_on_batch(x, y, unweighted))
        reference(tf.constant(x))
        loss -= sum(float(tf.reduce_sum(each)) for each in reference.losses)
        assert (summary["log_loss"] or (summary["rmse"] / scale) ** 2) == pytest.approx(
            loss, **close
        )
    if case.form in ("classes", "classes from 1"):
        predicted = np.argmax(reference(tf.constant(x)), -1)
        assert results.model.predict(case.x).tolist() == predicted.tolist()


def seeds(quick, count):
    return [
        seed if seed in quick else pytest.param(seed, marks=pytest.mark.slow)
        for seed in range(count)
    ]


@pytest.mark.parametrize("seed", seeds(range(8), 100))
def test_the_fast_engine_matches_keras(seed):
    check(seed, "fast")


@pytest.mark.tff
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_the_tff_engine_matches_keras(seed):
    check(seed, "tff")
