"""Changes one client's raw records, and checks all that a run publishes.

Before the noise, each sum may move only within the bound that ε assumes. Nothing else may move.
Every mechanism, kind of model and loader belongs here.
"""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tff_clientdp as cdp
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation

layers = tf.keras.layers
pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDING = 1e-3
NOISE_MULTIPLIER = 2.0


class Greedy(cdp.ClippingRule):
    """Asks for more than any bound allows, and speaks up even for an empty client."""

    def statistic_bound(self, clip_norms):
        return 0.5

    def at_client(self, norms, released, xp):
        return -1000 / norms, xp.concatenate([1000 * norms, xp.ones(1)])


class Counting(cdp.ClippingRule):
    """Tries to learn of the clients from how often it is called."""

    calls = 0

    def at_client(self, norms, released, xp):
        self.calls += 1
        return 0.5**self.calls, 0.0


class Remembering(tf.keras.Model):
    """Centres every example on the first ones that it sees."""

    def __init__(self):
        super().__init__()
        self.centre, self.head = None, layers.Dense(2)

    def call(self, inputs):
        self.centre = tf.reduce_mean(inputs, 0) if self.centre is None else self.centre
        return self.head(inputs - self.centre)


def reading_words():
    """Makes a token of each value, for a large table and a recurrence to read."""
    tokens = layers.Lambda(lambda x: tf.math.floormod(tf.floor(3 * x[:, :8]), 9000.0))
    return tf.keras.Sequential([tokens, layers.Embedding(9001, 2), layers.GRU(4), layers.Dense(2)])


def counting_words():
    """Vectorised over clients, a negative segment would land in another client's bag."""

    def bag(rows):
        tokens = tf.cast(tf.clip_by_value(rows[0] / 30, -200, 5), tf.int32)
        return tf.math.unsorted_segment_sum(tf.ones_like(rows[0]), tokens, 6) + 0 * rows[:, :1]

    return tf.keras.Sequential([layers.Lambda(bag), layers.Dense(2)])


def with_own_loss():
    """Its loss mixes a batch's examples, and its optimiser has a state."""
    model = tf.keras.Sequential([layers.Dense(2)])
    model.compile(tf.keras.optimizers.Adam(1.0), lambda _, outputs: -tf.math.reduce_std(outputs))
    return model


def looking_up():
    lookup = layers.StringLookup(vocabulary=["0", "1", "-1"], num_oov_indices=2)
    body = [lookup, layers.Embedding(5, 2), layers.Flatten(), layers.Dense(2)]
    return tf.keras.Sequential([tf.keras.Input([16], dtype="string"), *body])


CLIPPINGS = {
    "the default": None,
    "fixed": cdp.FixedClipping(1.0),
    "adaptive": cdp.AdaptiveClipping(1.0),
    "adaptive, high": cdp.AdaptiveClipping(1.0, target_quantile=0.9),
    "per layer": cdp.PerLayerFixedClipping(1.0),
    "per layer, adaptive": cdp.PerLayerAdaptiveClipping(1.0, target_quantile=0.8),
    "scheduled": cdp.ScheduledClipping([0.5, 5.0]),
    "the user's": Greedy,
    "counting": Counting,
}


NOISES = {
    "independent": {},
    "turns": {"sampling": "min-separation"},
    "blt": {"correlation": "blt"},
    "banded": {"correlation": "banded"},
    "banded turns": {"correlation": "banded", "sampling": "min-separation"},
    "local": {"trust": "local"},
    "distributed": {"trust": "distributed", "bits": 24},
}


def stack(*parts):
    return lambda: tf.keras.Sequential([layers.Flatten(), *(p() for p in parts), layers.Dense(2)])


MODELS = {
    "linear": {"model": "linear"},
    "mlp, many epochs": {"model": "mlp", "local_epochs": 50, "client_learning_rate": 1},
    "dropout": {"model": stack(lambda: layers.Dropout(0.5, seed=1)), "client_learning_rate": 100},
    "noise": {"model": stack(lambda: layers.GaussianNoise(1.0)), "client_learning_rate": 100},
    "remembering": {"model": Remembering, "client_learning_rate": 100},
    "words": {"model": reading_words, "client_learning_rate": 100, "local_epochs": 3},
    "bags": {"model": counting_words, "client_learning_rate": 100},
    "rnn": {"model": "rnn", "hidden": [5], "client_learning_rate": 100, "max_examples": 5},
    "transformer": {"model": "transformer", "hidden": [4], "client_learning_rate": 100},
    "ngram": {"model": "ngram", "client_learning_rate": 1000},
    "own steps": {
        "model": with_own_loss,
        **{"local_epochs": 9, "max_steps": 5, "fedprox": 0.1, "client_dropout": 0.2},
    },
    "batch norm": {"model": stack(layers.BatchNormalization), "client_learning_rate": 100},
    "class weights": {"class_weight": {1: 1000}},
    "lookup": {"model": looking_up, "client_learning_rate": 100},
    "whole clients": {},
    "curves": {"model": "curves", "hidden": [40]},
    "scatter": {"model": "scatter", "client_learning_rate": 100},
}


def records(kind, width, rng):
    """Returns one client's features and labels."""
    if kind == "cancelling":
        rows = 2.0**20 * np.array([[1, *[sign * 1.7e-4] * (width - 1)] for sign in (1, -1)])
        return rows, [0, 1]
    count = {"empty": 0, "one row": 1, "huge": 700}.get(kind, 7)
    rows = rng.normal(size=(count, width)) * {"tiny": 1e-30, "large": 1e3}.get(kind, 1)
    if kind == "extreme":
        rows[:, : width // 2] = 9.97e36
    return rows, rng.integers(2, size=count).tolist()


def as_rows(clients, width):
    """An empty client keeps its place on the list by a row that has no label."""
    filled = [(x, y) if len(y) else (np.zeros((1, width)), [None]) for x, y in clients]
    ids = [f"client {number:03}" for number, (_, y) in enumerate(filled) for _ in y]
    return np.concatenate([x for x, _ in filled]), [each for _, y in filled for each in y], ids


def from_arrays(clients, test, shape):
    features, labels, ids = as_rows(clients, np.prod(shape))
    test = test[0].reshape(-1, *shape), test[1]
    return cdp.from_arrays(
        features.reshape(-1, *shape), labels, ids, test=test, protect_everyone=False
    )


def with_weights(clients, test, shape):
    features, labels, ids = as_rows(clients, shape[0])
    weights = np.abs(features[:, 0])
    return cdp.from_arrays(
        features, labels, ids, sample_weight=weights, test=test, protect_everyone=False
    )


def from_datasets_of_text(clients, test, shape):
    def dataset(rows, labels):
        words = np.char.mod("%.0f", rows).astype(str)
        return tf.data.Dataset.from_tensor_slices((words, np.array(labels, int)))

    datasets = [dataset(*client) for client in clients]
    return cdp.from_client_data(datasets, test=dataset(*test), protect_everyone=False)


def from_json_lines(clients, test, shape, **columns):
    with tempfile.TemporaryDirectory() as folder:
        tested = [([row], [label]) for row, label in zip(*test, strict=True)]
        for name, some in (("train", clients), ("test", tested)):
            features, labels, ids = as_rows(some, shape[0])
            table = pd.DataFrame({"id": ids, "label": labels, "array": features.tolist()})
            table = table.assign(**{key: features[:, place] for key, place in columns.items()})
            table.to_json(Path(folder, f"{name}.jsonl"), orient="records", lines=True)
        options = {"client_column": "id", "label_column": "label", "protect_everyone": False}
        return cdp.from_table(f"{folder}/train.jsonl", test=f"{folder}/test.jsonl", **options)


def from_client_data(clients, test, shape):
    class Source(NamedTuple):
        clients: list
        client_ids = property(lambda self: [f"{n:03}" for n in range(len(self.clients))])

        def create_tf_dataset_for_client(self, name):
            return list(zip(*self.clients[int(name)], strict=True))

    return cdp.from_client_data(Source(clients), test=Source([test]), protect_everyone=False)


def from_table(clients, test, shape, read=Path, **options):
    def table(some):
        features, labels, ids = as_rows(some, shape[0])
        # A large first value comes with a word of its own, and a tiny one is typed as a gap.
        words = [f"word {x}" if abs(x) > 100 else "ab"[int(x > 0)] for x in features[:, 0]]
        cells = pd.DataFrame(features[:, :8]).astype(object)
        cells[0] = cells[0].mask(np.abs(features[:, 0]) < 1e-20, "?")
        texts = [f"a note on {x:.1f} and {y:.0f}" for x, y in features[:, :2]]
        return cells.add_prefix("x").assign(word=words, text=texts, label=labels, id=ids)

    with tempfile.TemporaryDirectory() as folder:
        table(clients).to_csv(path := Path(folder, "table.csv"), index=False)
        tests = table([([row], [label]) for row, label in zip(*test, strict=True)])
        columns = {"client_column": "id", "label_column": "label", "text_columns": "text"}
        return cdp.from_table(read(path), **columns, test=tests, protect_everyone=False, **options)


def as_parquet(path):
    pd.read_csv(path, dtype=str).to_parquet(path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def as_folder(path):
    (folder := path.with_suffix("")).mkdir()
    for name, rows in pd.read_csv(path, dtype=str).groupby("id"):
        rows.to_csv(folder / f"{name}.csv.gz", index=False)
    return folder


def from_texts(clients, test, shape):
    def table(some):
        features, labels, ids = as_rows(some, shape[0])
        texts = [" ".join(f"{x:.2g}" for x in row[:9]) for row in features]
        return pd.DataFrame({"id": ids, "text": np.where(pd.isna(labels), "", texts)})

    tests = table([([row], [label]) for row, label in zip(*test, strict=True)])
    options = {"client_column": "id", "label_column": "text", "task": "next-token"}
    return cdp.from_table(table(clients), test=tests, protect_everyone=False, **options)


ENCODER = {}


@pytest.fixture(scope="module", autouse=True)
def _encoder(make_encoder):
    ENCODER["text_encoder"] = make_encoder(width=80)


LOADERS = {
    "parquet": lambda *given: from_table(*given, read=as_parquet),
    "folder": lambda *given: from_table(*given, read=as_folder),
    "arrays": from_arrays,
    "weights": with_weights,
    "arrays in cells": from_json_lines,
    "vectors": lambda *given: from_json_lines(*given, first=0),
    "client data": from_client_data,
    "file": from_table,
    "data frame": lambda *given: from_table(*given, read=pd.read_csv),
    "text encoder": lambda *given: from_table(*given, **ENCODER),
}


class Case(NamedTuple):
    """The client at `place` holds records of the kind `before`, and then of the kind `after`."""

    before: str
    after: str = "empty"  # or "gone" from the list, among public slots
    model: str = "linear"
    clipping: str = "fixed"
    loader: str = "arrays"
    others: tuple = ("ordinary",)
    width: int = 16
    place: int = 0
    engine: str = "fast"
    seed: int = 0
    noise: str = "independent"


def publish(case, kind):
    """Returns the first round's release, and all else that the run would share."""
    rng = np.random.default_rng(case.seed)
    test = rng.normal(size=(30, case.width)), [0, 1] * 15
    count = 40 if case.engine == "fast" else 6
    clients = [records(case.others[n % len(case.others)], case.width, rng) for n in range(count)]
    clients.append(records("one row", case.width, rng))
    slots, own_rng = len(clients) + 1, np.random.default_rng(case.seed + (kind != case.before))
    if kind != "gone":
        clients.insert(case.place, records(kind, case.width, own_rng))
    shape = (4, 4, 1) if case.model == "scatter" else (case.width,)
    own_loaders = dict.fromkeys(("ngram", "rnn", "transformer"), from_texts)
    own_loaders["lookup"] = from_datasets_of_text
    data = own_loaders.get(case.model, LOADERS[case.loader])(clients, test, shape)
    options = cdp.Settings(
        rounds=2,
        sampling_rate=1,
        noise_multiplier=NOISE_MULTIPLIER,
        accountant="moments",
        clipping=CLIPPINGS[case.clipping],
        # A table's own defaults apply only while no step is set.
        batch_size=None if case.model == "whole clients" else 4 if case.seed % 2 else 1000,
        population=slots if case.after == "gone" else None,
        # The server may play the slot that the client has left.
        max_colluders=1 if (case.noise, case.after) == ("distributed", "gone") else None,
        **MODELS[case.model] | NOISES[case.noise],
    )
    tf.keras.utils.set_random_seed(0)
    # Both runs go the way of unseeded ones, but on one secret, so that their noise cancels.
    run_spec = replace(identify(data, options), secret=Secret(bytes(32)))
    with Simulation(data, run_spec, cdp.Execution(engine=case.engine, workers=1)) as run:
        release, summary, model = run.run_round(), run.record("").summary, run.trained_model()
    del summary["accuracy"], summary["log_loss"]
    return release, (summary, model.classes, model.encoding, model.target_scale, model.vocabulary)


KINDS = st.sampled_from(["ordinary", "one row", "huge", "tiny", "large", "extreme", "cancelling"])
CASES = st.builds(
    Case,
    before=KINDS,
    after=st.just("empty") | KINDS,
    model=st.sampled_from(["linear", "mlp, many epochs", "dropout", "noise", "whole clients"]),
    clipping=st.sampled_from(list(CLIPPINGS)),
    loader=st.sampled_from(list(LOADERS)),
    others=st.lists(
        KINDS.filter(lambda kind: kind != "huge") | st.just("empty"), min_size=1, max_size=3
    ).map(tuple),
    width=st.sampled_from([3, 16, 384, 5000]),
    place=st.integers(0, 40),
    engine=st.just("fast"),
    seed=st.integers(0, 99),
    noise=st.sampled_from(list(NOISES)),
)
KNOWN_CASES = [
    Case("cancelling", width=384),
    Case("one row", model="dropout", others=("one row",)),
    Case("huge", model="noise", loader="client data", seed=1),
    Case("extreme", model="scatter"),
    Case("ordinary", model="mlp, many epochs", others=("ordinary", "large")),
    Case("large", clipping="adaptive", loader="file"),
    Case("tiny", clipping="adaptive, high", loader="data frame"),
    Case("cancelling", clipping="per layer", width=5000),
    Case("large", model="mlp, many epochs", clipping="per layer, adaptive"),
    Case("large", clipping="scheduled"),
    Case("ordinary", clipping="the user's", others=("tiny", "empty", "extreme")),
    Case("huge", clipping="counting"),
    Case("huge", model="rnn", others=("ordinary", "empty", "large"), seed=1),
    Case("huge", model="transformer", others=("ordinary", "empty", "large"), seed=1),
    Case("huge", model="ngram", clipping="per layer", noise="turns"),
    Case("large", clipping="adaptive", noise="blt"),
    Case("cancelling", clipping="per layer, adaptive", width=384, noise="banded"),
    Case("extreme", clipping="adaptive", noise="banded turns"),
    Case("large", "gone", clipping="adaptive, high", noise="local"),
    Case("large", "gone", model="mlp, many epochs", clipping="adaptive", noise="distributed"),
    Case("extreme", clipping="the user's", others=("large", "empty"), noise="distributed"),
    Case("huge", model="own steps", seed=1),
    Case("large", model="bags", place=40),
    Case("huge", model="words", clipping="per layer", others=("ordinary", "extreme"), seed=1),
    Case("large", model="remembering"),
    Case("large", model="batch norm", seed=1),
    Case("extreme", model="batch norm", clipping="per layer, adaptive", noise="blt"),
    Case("large", model="batch norm", clipping="the user's", noise="distributed"),
    Case("extreme", model="curves", loader="file"),
    Case("large", loader="weights"),
    Case("extreme", model="mlp, many epochs", loader="weights"),
    Case("huge", model="class weights", loader="file"),
    Case("huge", model="lookup", seed=1),
    Case("large", loader="arrays in cells"),
    Case("extreme", model="whole clients", loader="vectors"),
    Case("extreme", model="whole clients", loader="file", others=("large", "empty", "one row")),
    Case("huge", "gone", model="whole clients", clipping="the default", loader="parquet"),
    Case("large", "gone", clipping="adaptive", loader="file", place=7),
    Case("extreme", model="whole clients", clipping="the default", loader="text encoder"),
    Case("huge", model="mlp, many epochs", loader="text encoder", others=("one row", "large")),
]
ON_TFF = [
    pytest.param(case._replace(engine="tff"), marks=[pytest.mark.tff, pytest.mark.slow])
    for case in (
        Case("large", model="dropout", clipping="the user's"),
        Case("large", model="batch norm", loader="weights"),
        Case("huge", model="lookup"),
    )
]


def by_speed(case):
    is_quick = case.model in ("linear", "whole clients", "dropout")
    return case if is_quick else pytest.param(case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "case", [*map(by_speed, KNOWN_CASES), *ON_TFF], ids=lambda case: ", ".join(case[:5])
)
def test_one_client_moves_each_sum_within_its_bound_and_nothing_else(case):
    (before, shared), (after, still_shared) = (publish(case, k) for k in (case.before, case.after))
    assert shared == still_shared
    slots, measured = shared[0]["clients"], before.measurements
    updates = slots * np.linalg.norm(before.mean - after.mean) / measured["clip_norm"]
    statistics = slots * np.linalg.norm(before.statistics - after.statistics)
    allowed = (1 + ROUNDING) * (1 if case.after in ("empty", "gone") else 2)
    assert updates <= allowed
    # The statistics must fit into the part of the Gaussian event that the updates leave.
    left = max(NOISE_MULTIPLIER**-2 - measured["update_noise_multiplier"] ** -2, 0) ** 0.5
    assert statistics <= allowed * left * measured["count_noise_stddev"]


@pytest.mark.slow
@settings(derandomize=True, max_examples=10, deadline=None, database=None, phases=[Phase.generate])
@given(CASES)
def test_generated_neighbours(case):
    test_one_client_moves_each_sum_within_its_bound_and_nothing_else(case)
