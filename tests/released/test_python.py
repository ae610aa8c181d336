"""A program written against release 0.1.0's manual. Later releases may add, but not take away."""

import dataclasses
import inspect
import math
import shutil
import struct

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tff_clientdp as cdp

from .cases import FORMAT_1, IMAGES, NEW_VISITS, QUIET, VISITS, digits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = cdp.Settings(rounds=2, noise_multiplier=1, seed=0)
SETTINGS = {
    "rounds": 2,
    "noise_multiplier": 2.0,
    "epsilon": 8,
    "delta": 1e-4,
    "accountant": "rdp",
    "clients_per_round": 10,
    "sampling_rate": None,
    "sampling": "poisson",
    "clipping": "adaptive",
    "clip_norm": 0.3,
    "target_quantile": 0.6,
    "clip_learning_rate": 0.1,
    "model": "mlp",
    "hidden": [5, 4],
    "batch_size": 10,
    "local_epochs": 2,
    "client_learning_rate": 0.05,
    "client_learning_rate_decay": 0.9,
    "server_optimizer": "adam",
    "server_learning_rate": 0.01,
    "server_momentum": 0.5,
    "averaging": 0.5,
    "eval_every": 1,
    "diagnostics": True,
}
SUMMARY_KEYS = """format epsilon no_guarantee nominal_epsilon tf_privacy_epsilon delta accountant
    noise_multiplier update_noise_multiplier count_noise_stddev rounds planned_rounds accuracy rmse
    clipping clip_norm sampling clients clients_per_round client_updates parameters bytes_sent data
    public_facts seeded settings"""
TABLE_COLUMNS = """label runs accuracy epsilon nominal_epsilon delta noise_multiplier clip_norm
    rounds client_updates bytes_sent finished"""
ROUNDS_COLUMNS = """label repeat round epsilon nominal_epsilon clip_norm signal_to_noise accuracy
    rmse not_private_cohort_size not_private_norm_quantile not_private_between_client_variance
    not_private_update_scale"""


def has(collection, names):
    return set(names.split()) <= set(collection)


@pytest.mark.parametrize(
    ("name", "positional"),
    [
        ("epsilon", "noise_multiplier sampling_rate rounds delta accountant sampling clients"),
        ("delta", "noise_multiplier sampling_rate rounds epsilon accountant sampling clients"),
        ("calibrate_noise", "epsilon sampling_rate rounds delta accountant sampling clients"),
        (
            "calibrate_rounds",
            "epsilon noise_multiplier sampling_rate delta accountant sampling clients",
        ),
        ("poisson_cohort", "clients clients_per_round rng"),
        ("AdaptiveClipping", "initial_clip_norm target_quantile learning_rate"),
        ("FixedClipping", "clip_norm"),
        ("load_data", "source"),
        ("from_table", "table"),
        ("from_arrays", "features labels client_ids"),
        ("from_client_data", "client_data"),
        ("train", "data settings"),
        ("compare", "data settings"),
        ("sweep", "data grid settings"),
        ("audit", "data settings"),
        ("audit_factory", "factory epsilon delta"),
        ("load_model", "folder custom_objects"),
        *(
            pytest.param(name, positional, marks=pytest.mark.tff)
            for name, positional in {
                "ClientDPFactory": "noise_multiplier clients_per_round clipping seed sum_factory",
                "dp_aggregator": "noise_multiplier clients_per_round zeroing",
                "build_learning_process": "model_fn input_spec loss aggregator",
            }.items()
        ),
    ],
)
def test_arguments_keep_their_names_and_places(name, positional):
    signature, arguments = inspect.signature(getattr(cdp, name)), positional.split()
    named = dict(zip(arguments, arguments, strict=True))
    assert signature.bind_partial(*arguments).arguments == named
    assert signature.bind_partial(**named).arguments == named


def test_the_accounting_functions():
    def near(value):
        return pytest.approx(value, rel=2e-3)

    assert cdp.epsilon(noise_multiplier=1.0, sampling_rate=0.22, rounds=54) == near(11.585)
    assert cdp.epsilon([1.0, 1.0], [0.1, 0.1]) == near(cdp.epsilon(1.0, 0.1, 2, 1e-5, "pld"))
    assert cdp.epsilon(1.0, 0.3, 11, 1e-3) == near(4.77)
    assert cdp.epsilon(1.0, 0.3, 11, 1e-3, "rdp", "fixed", 100) == near(31.7)
    assert cdp.epsilon(1.0, 0.3, 11, 1e-3, "moments") > cdp.epsilon(1.0, 0.3, 11, 1e-3, "rdp")
    assert cdp.delta(1.0, 0.3, 11, 4.77) == pytest.approx(1e-3, rel=0.02)
    assert cdp.calibrate_noise(2, 120 / 3383, 100, accountant="rdp") == near(1.196)
    assert cdp.calibrate_rounds(8, 1.0, 0.3, 1e-3, "rdp") == 21


@pytest.mark.tff
def test_tensorflow_privacy_is_an_accountant():
    by_rdp = cdp.epsilon(1.0, 0.3, 11, 1e-3, "rdp")
    assert cdp.epsilon(1.0, 0.3, 11, 1e-3, "tf-privacy") == pytest.approx(by_rdp, rel=0.01)


def test_errors_and_warnings():
    with pytest.raises(cdp.InputError) as raised:
        cdp.Settings(rounds=-1)
    assert isinstance(raised.value, ValueError)
    with pytest.warns(cdp.PrivacyWarning):
        assert cdp.epsilon(0, 0.1, 10) == math.inf


def test_poisson_cohorts():
    assert cdp.poisson_cohort(["a", "b"], 2) == ["a", "b"]
    assert cdp.poisson_cohort(clients=3, clients_per_round=3).tolist() == [0, 1, 2]
    assert cdp.poisson_cohort(20, 5, np.random.default_rng(0)).tolist() == [0, 1, 4, 5, 7, 19]


def test_settings_rules_and_execution():
    rule = cdp.AdaptiveClipping(0.3, 0.6, 0.1)
    assert (rule.initial_clip_norm, rule.target_quantile, rule.learning_rate) == (0.3, 0.6, 0.1)
    assert cdp.AdaptiveClipping() == cdp.AdaptiveClipping(0.1, 0.5, 0.2)
    adaptive, fixed = cdp.Settings(clipping=rule), cdp.Settings(clipping=cdp.FixedClipping(0.5))
    assert (adaptive.clipping, adaptive.target_quantile) == ("adaptive", 0.6)
    assert (fixed.clipping, fixed.clip_norm) == ("fixed", cdp.FixedClipping(0.5).clip_norm)
    assert cdp.Settings(clipping=cdp.MedianClipping()).clipping == "median"
    assert dataclasses.replace(fixed, clip_norm=2, sampling_rate=0.1).clip_norm == 2

    settings = cdp.Settings(**SETTINGS, seed=3)
    assert SETTINGS.items() <= settings.as_json().items()
    fields = SETTINGS | {"hidden": (5, 4), "seed": 3}
    assert {name: getattr(settings, name) for name in fields} == fields
    fields = {"engine": "tff", "workers": 2, "ray": "local", "progress": False, "tensorboard": True}
    assert {name: getattr(cdp.Execution(**fields), name) for name in fields} == fields


@pytest.mark.parametrize("partition", ["shards", "iid", "dirichlet"])
def test_images_are_dealt_to_clients(partition):
    data = cdp.load_data(
        source="digits",
        clients=30,
        examples_per_client=4,
        partition=partition,
        dirichlet_alpha=0.3,
        validation=True,
    )
    assert (data.clients, data.classes) == (30, tuple("0123456789"))
    assert data.features.shape == (len(data.labels), 8, 8, 1)
    assert data.test_features.shape == (len(data.test_labels), 8, 8, 1)
    assert (data.encoding, data.target_scale) == (None, (0, 1))
    assert "digits" in data.name and all(isinstance(fact, str) for fact in data.public_facts)
    assert data.fingerprint() != digits().fingerprint()
    held = data.partition
    assert len(held) == len(held.starts) == 30
    assert held.sizes().tolist() == held.lengths.sum(axis=1).tolist() == [4] * 30
    assert len(rows := held.rows(np.array([0, 1]))) == 8 and set(rows) <= set(held.order)


def test_a_folder_of_idx_files(tmp_path):
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 8, 4, 4) + bytes(range(128))
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(images)
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, 8) + b"\0\1" * 4
        )
    data = cdp.load_data(tmp_path, clients=2, examples_per_client=4)
    assert (data.clients, data.features.shape) == (2, (8, 4, 4, 1))


def test_arrays():
    labels, ids = np.arange(60) % 2, np.arange(60) // 2
    data = cdp.from_arrays(IMAGES, labels, client_ids=ids, test_fraction=0.5, classes=[1, 0])
    assert data.classes == ("1", "0")
    data = cdp.from_arrays(
        IMAGES, labels, ids, test_fraction=0.5, classes=[1, 0], protect_everyone=False
    )
    assert data.classes == ("1", "0") and 5 < data.clients < 25
    data = cdp.from_arrays(IMAGES, labels, ids, test=(IMAGES[:4], labels[:4]), task="regression")
    assert (data.clients, data.classes, data.features.shape) == (30, None, IMAGES.shape)


def test_a_table_trains_a_model_that_predicts_from_a_frame_or_a_file():
    data = cdp.from_table(
        table=pd.read_csv(VISITS),
        client_column="patient",
        label_column="outcome",
        test_fraction=0.3,
        task="classification",
        classes=["well", "ill"],
        categorical_columns=["city"],
        ignore_columns=["cost"],
        decimal=".",
        date_order="dmy",
        protect_everyone=False,
    )
    assert data.classes == ("well", "ill") and 55 < data.clients < 85
    assert data.features.shape[0] == len(data.labels) == 2 * data.clients
    model = cdp.train(data, SHORT, execution=QUIET).model
    assert isinstance(model.encoding, dict) and model.encoding == data.encoding
    assert model.predict(NEW_VISITS).shape == (6,)
    assert set(model.predict(examples=VISITS)) <= {"well", "ill"}


def test_a_run_its_results_and_its_model(tmp_path):
    out = tmp_path / "run"
    execution = cdp.Execution(engine="fast", workers=1, progress=False, tensorboard=True)
    settings = cdp.Settings(**SETTINGS, seed=0)
    results = cdp.train(data=digits(), settings=settings, out=out, execution=execution)
    files = "summary.json rounds.csv report.html figure.png model.keras model.json tensorboard"
    assert has([path.name for path in out.iterdir()], files)
    assert has([path.name for path in (out / "private").iterdir()], "checkpoint.npz backup.npz")

    assert has(results.summary, SUMMARY_KEYS)
    assert SETTINGS.items() <= results.summary["settings"].items()
    assert has(results.table, TABLE_COLUMNS) and len(results.table) == 1
    assert has(results.rounds, ROUNDS_COLUMNS) and results.rounds["round"].tolist() == [1, 2]
    assert "ε" in results.statement and "ε" in str(results) and "ε" in results._repr_html_()
    assert isinstance(results.plot(), Figure) and "<html" in results.to_html()
    assert results.save_report(path=tmp_path / "page.html").read_text().count("<html") == 1
    assert results.folder == out and results.trained is results.model
    (run,) = results.study.runs
    assert (results.study.kind, results.study.failures) == ("train", {})
    assert (run.label, run.folder, len(run.rounds)) == ("run", out, 2)
    assert run.summary["epsilon"] == cdp.load_results(str(out)).summary["epsilon"]

    model, images = results.model, digits().test_features[:5]
    assert (model.classes, model.rounds) == (digits().classes, 2)
    assert (model.encoding, model.target_scale) == (None, (0, 1))
    predictions = [str(best) for best in np.argmax(model.keras(images), axis=1)]
    model.save(folder=tmp_path / "copy")
    assert cdp.load_model(tmp_path / "copy").predict(images).tolist() == predictions


def test_a_model_with_a_layer_of_the_users_own(tmp_path):
    import tensorflow as tf

    class Doubling(tf.keras.layers.Layer):
        def call(self, inputs):
            return 2 * inputs

    def network():
        layers = [tf.keras.layers.Flatten(), Doubling(), tf.keras.layers.Dropout(0.1)]
        return tf.keras.Sequential([tf.keras.Input([8, 8, 1]), *layers, tf.keras.layers.Dense(10)])

    model = cdp.train("digits", dataclasses.replace(SHORT, model=network)).model
    model.save(tmp_path)
    loaded = cdp.load_model(folder=tmp_path, custom_objects={"Doubling": Doubling})
    assert loaded.predict(IMAGES).tolist() == model.predict(IMAGES).tolist()


@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.slow
def test_a_comparison_and_a_sweep(tmp_path):
    # A finished comparison returns the same, and takes no training.
    stored = shutil.copytree(FORMAT_1 / "comparison", tmp_path / "compared")
    columns = {"client_column": "patient", "label_column": "outcome", "ignore_columns": ["cost"]}
    data, settings = (
        cdp.from_table(VISITS, **columns, protect_everyone=False),
        dataclasses.replace(SHORT, rounds=3),
    )
    options = {"repeats": 1, "out": stored, "execution": QUIET}
    compared = cdp.compare(data, settings, clip_norms=[0.5], include_no_privacy=True, **options)
    assert has(compared.summary, "epsilon delta accountant noise_multiplier rounds runs failures")
    assert {"no privacy", "fixed 0.5", "adaptive"} <= set(compared.table["label"])
    assert all(has(run, f"label {SUMMARY_KEYS}") for run in compared.summary["runs"])

    options |= {"repeats": 2, "out": tmp_path / "swept"}
    swept = cdp.sweep(digits(), {"clip_norm": [0.5]}, SHORT, **options)
    assert swept.table[["label", "runs"]].to_numpy().tolist() == [["clip_norm=0.5", 2]]
    assert "accuracy_std" in swept.table and swept.rounds["repeat"].tolist() == [0, 0, 1, 1]
    assert (tmp_path / "swept/study.json").exists()
    both = cdp.load_results(tmp_path / "compared", tmp_path / "swept")
    assert len(both.table) == len(compared.table) + 1


@pytest.mark.slow
def test_an_audit():
    audit = cdp.audit(digits(), SHORT, canaries=50, confidence=0.9, execution=QUIET)
    assert (audit.refuted, audit.confidence) == (False, 0.9)
    assert 0 <= audit.lower_bound <= audit.summary["epsilon"] and audit.estimate >= 0
    keys = "estimate lower_bound confidence highest_possible_bound refuted canaries_in canaries_out"
    assert has(audit.summary, f"epsilon delta accountant noise_multiplier rounds {keys}")
    assert isinstance(audit.plot(), Figure) and "ε" in str(audit)
    evidence = audit.evidence
    assert evidence.claimed_epsilon == evidence.claim["epsilon"] == audit.summary["epsilon"]
    assert evidence.delta == 1e-5 and len(evidence.scores_in) == 50 < len(evidence.scores_out)
    assert evidence.estimate() == audit.estimate
    assert evidence.lower_bound(0.9) == audit.lower_bound <= evidence.highest_bound(0.9)
