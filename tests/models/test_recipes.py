"""A setting changes only itself, and every model has a recipe for the data that it takes."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import log_loss

import tff_clientdp as cdp
from tff_clientdp.models import MODELS
from tff_clientdp.runs.protection import prepared
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.settings import declared
from tff_clientdp.runs.simulation import Simulation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = cdp.Execution(progress=False)


def patients(count, seed):
    """A fifth are ill."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(count), rng.geometric(0.4, count))
    age, habit = rng.normal(size=(2, count))[:, ids]
    ill = np.where(rng.logistic(size=len(ids)) < age + 0.7 * habit - 1.7, "yes", "no")
    return pd.DataFrame({"id": ids + seed * count, "age": 50 + 9 * age, "habit": habit, "ill": ill})


def table(clients=300, **options):
    return cdp.from_table(patients(clients, 0), client_column="id", label_column="ill", **options)


def texts():
    posts = pd.DataFrame({"id": range(60), "text": "the red fox runs"})
    options = {"task": "next-token", "protect_everyone": False}
    return cdp.from_table(posts, client_column="id", label_column="text", **options)


DATA = {
    "table": lambda: table(test=patients(300, 1)),
    "images": lambda: cdp.load_data(clients=200),
    "text": texts,
}
CASES = [
    *((model, "table") for model in ("linear", "curves", "head", "mlp")),
    *((model, "images") for model in ("linear", "mlp", "cnn", "scatter")),
    *((model, "text") for model in ("ngram", "rnn", "transformer")),
]


def test_every_model_is_among_the_cases():
    assert {model for model, _ in CASES} == MODELS.keys() - {"auto", "next-character", "lora"}


@pytest.mark.parametrize(
    "given", [{}, {"local_epochs": 2}, {"clipping": "adaptive"}], ids=lambda given: str(*given)
)
@pytest.mark.parametrize(("model", "kind"), CASES)
def test_giving_the_value_that_a_run_would_choose_changes_nothing(model, kind, given):
    """A run follows from its filled settings, its plan and its data alone."""
    asked = cdp.Settings(model=model, epsilon=2, accountant="rdp", seed=0, **given)
    data = prepared(DATA[kind](), [asked], None)

    def run_of(settings):
        run_spec = identify(data, settings).for_model(1000)
        # The plan holds what became of these.
        limits = dict.fromkeys(("rounds", "noise_multiplier", "sampling_rate", "clients_per_round"))
        return run_spec.plan, run_spec.settings.as_json() | limits

    plan, chosen = run_of(asked)
    values = chosen | {"rounds": plan.rounds, "noise_multiplier": plan.noise_multipliers[0]}
    values["sampling_rate"] = identify(data, asked).settings.sampling_rate
    values["clients_per_round"] = plan.clients_per_round[0]
    for name in declared(cdp.Settings):
        if values[name] is not None:
            assert run_of(dataclasses.replace(asked, **{name: values[name]})) == (plan, chosen), (
                name
            )


@pytest.mark.parametrize(
    "given", [{"server_optimizer": "sgd"}, {"clipping": "none"}, {"client_learning_rate": 0.1}]
)
def test_no_setting_swaps_the_network(given):
    def shapes(**settings):
        run_spec = identify(data, cdp.Settings(model="cnn", rounds=1, **settings))
        with Simulation(data, run_spec, QUIET) as run:
            return run.model.task.shapes

    data = cdp.load_data(clients=20)
    assert shapes(**given) == shapes()


@pytest.mark.slow
def test_naming_a_compiled_models_own_optimiser_keeps_its_rate(blobs, train):
    def model():
        network = tf.keras.Sequential([tf.keras.Input([6]), tf.keras.layers.Dense(3, "softmax")])
        network.compile(tf.keras.optimizers.Adam(0.03), "sparse_categorical_crossentropy")
        return network

    for given, rate in (("adam", 0.03), ("rmsprop", 0.001)):
        record, _ = train(blobs, model=model, rounds=1, client_optimizer=given)
        assert record.summary["settings"]["client_learning_rate"] == rate


@pytest.mark.parametrize(
    "given",
    [
        {"model": "mlp"},
        {"local_epochs": 3},
        {"batch_size": 1},
        {"client_learning_rate": 5},
        {"client_loss": "mean"},
        {"server_optimizer": "adam"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_tables_recipe_suits_what_is_given(given):
    new, settings = patients(20_000, 1), cdp.Settings(epsilon=3, seed=0, **given)
    risks = cdp.train(table(3300), settings, execution=QUIET).model.predict_proba(new)[:, 1]
    is_ill = new["ill"] == "yes"
    best = 1 / (1 + np.exp(1.7 - (new["age"] - 50) / 9 - 0.7 * new["habit"]))
    ours, least, constant = (log_loss(is_ill, p) for p in (risks, best, 0 * best + is_ill.mean()))
    assert (constant - ours) / (constant - least) > 0.85
    assert risks.mean() == pytest.approx(is_ill.mean(), rel=0.15)


@pytest.mark.usefixtures("blank_pictures")
def test_the_first_command_has_a_trained_baseline_and_an_answer():
    results = cdp.compare(settings=cdp.Settings(seed=0), clip_norms=[0.01], execution=QUIET)
    plain, fixed, adaptive = results.table["accuracy"]
    assert plain >= 0.95 and adaptive >= 0.93 > fixed
    assert str(results).splitlines()[-1].startswith("Fixed or adaptive? Adaptive. By the accuracy")


@pytest.mark.parametrize("options", [{"text_columns": "age"}, {"ignore_columns": "ill"}])
def test_a_column_cannot_be_ignored_and_used(options):
    with pytest.raises(cdp.InputError, match="also in --ignore-columns"):
        table(**{"ignore_columns": "age"} | options)
