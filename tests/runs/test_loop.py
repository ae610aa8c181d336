"""What a run promises about its ε and its noise."""

import gc
import json

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.runs.storage.records import Scores


def test_training_stops_before_the_round_that_would_pass_the_budget(population, train):
    budget = {"noise_multiplier": 1, "epsilon": 8, "delta": 1e-3, "accountant": "rdp"}
    record, _ = train(population([2] * 100), clients_per_round=30, **budget)
    assert record.summary["rounds"] == 21
    assert record.summary["epsilon"] == cdp.epsilon(1, 0.3, 21, 1e-3, "rdp") <= 8
    assert record.rounds["epsilon"].is_monotonic_increasing


def test_epsilon_depends_on_neither_epochs_nor_the_clipping_rule(blobs, train):
    plan = {"rounds": 2, "noise_multiplier": 1, "sampling_rate": 0.25, "delta": 1e-3}
    for options in ({"local_epochs": 300}, {"clipping": "fixed"}):
        assert train(blobs, **plan, **options)[0].summary["epsilon"] == cdp.epsilon(
            1, 0.25, 2, 1e-3
        )


@pytest.mark.parametrize(
    ("options", "nominal"),
    [
        ({"noise_multiplier": 0}, False),
        ({"clipping": "none"}, False),
        ({"clipping": "median"}, True),
    ],
)
def test_no_guarantee_is_said_plainly(blobs, train, options, nominal):
    record, _ = train(blobs, rounds=2, **options)
    assert record.summary["epsilon"] is None
    assert record.rounds["epsilon"].isna().all()
    assert "no privacy guarantee" in record.summary["no_guarantee"]
    assert (record.summary["nominal_epsilon"] is not None) == nominal


def test_weights_spread_as_the_planned_noise_predicts(population, train):
    empty_clients = population([0] * 49 + [1], shape=(5000,))
    plan = {"noise_multiplier": [1, 2, 2], "clients_per_round": [10, 10, 20], "server_momentum": 0}
    _, weights = train(empty_clients, clipping=cdp.FixedClipping(2), seed=0, **plan)
    assert weights.std() == pytest.approx(2 * np.linalg.norm([0.1, 0.2, 0.1]), rel=0.02)


@pytest.mark.slow
def test_unseeded_runs_differ_and_the_number_of_cores_changes_nothing(population, train):
    data = population([200] * 12)
    runs = [train(data, execution={"workers": n}, rounds=2, seed=0)[1] for n in (1, 3)]
    assert np.array_equal(*runs)
    assert not np.array_equal(train(data, rounds=1)[1], train(data, rounds=1)[1])


def test_a_population_stands_in_for_the_real_number_of_clients(population, train):
    def summary(clients):
        record, _ = train(
            population([2] * clients), population=40_000, rounds=2, noise_multiplier=1
        )
        released = ("accuracy", "clip_norm", *Scores.__annotations__)
        return {name: value for name, value in record.summary.items() if name not in released}

    assert (facts := summary(30)) == summary(31)
    assert (facts["clients"], facts["clients_per_round"], facts["delta"]) == (40_000, 600, 2.5e-6)
    with pytest.raises(cdp.InputError, match="more clients than the population of 29") as error:
        train(population([2] * 30), population=29)
    assert "30" not in str(error.value)


def test_clients_join_at_the_rate_of_the_slots(population, train):
    settings = {"population": 400, "clients_per_round": 100, "diagnostics": True, "seed": 0}
    record, _ = train(population([1] * 100), rounds=40, noise_multiplier=2, **settings)
    assert record.rounds["not_private_cohort_size"].mean() == pytest.approx(25, abs=2.5)


def test_work_that_would_not_fit_in_memory_is_refused_at_once(blobs, train):
    with pytest.raises(cdp.InputError, match="400,180,000 weights"):
        train(blobs, model="mlp", hidden=[20_000, 20_000], noise_multiplier=1)
    crowd = cdp.load_data("digits", clients=10**6, examples_per_client=1000)
    with pytest.raises(cdp.InputError, match="200,000,000 examples"):
        train(crowd, sampling_rate=1, noise_multiplier=100)


def test_exact_facts_are_recorded_only_when_asked_for(population, train):
    data, plan = population([4, 4]), {"rounds": 1, "sampling_rate": 1, "delta": 1e-3}
    assert train(data, **plan)[0].rounds.filter(like="not_private").empty
    record, weights = train(data, clipping="none", diagnostics=True, **plan)
    facts = record.rounds.iloc[0]
    assert facts["not_private_cohort_size"] == 2
    assert facts["not_private_update_scale"] == pytest.approx(np.mean(weights**2), rel=1e-4)
    assert facts["not_private_between_client_variance"] > 0


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_model_trained_on_a_table_predicts_new_rows(tmp_path, task):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(4000) // 4, "size": rng.normal(50, 10, 4000)})
    table["kind"] = rng.choice(["x", "y"], 4000)
    price = 2 * table["size"] + 40 * (table["kind"] == "y")
    table["price"] = price if task == "regression" else np.where(price > 120, "dear", "cheap")
    data = cdp.from_table(table, client_column="id", label_column="price")
    cdp.train(data, cdp.Settings(seed=0), out=tmp_path, execution=cdp.Execution(tensorboard=True))
    predicted = cdp.load_model(tmp_path).predict(
        pd.DataFrame({"kind": ["x", "y"], "size": [40, 60]})
    )
    expected = pytest.approx([80, 160], abs=6) if task == "regression" else ["cheap", "dear"]
    assert predicted.tolist() == expected
    assert b"clip_norm" in next((tmp_path / "tensorboard").iterdir()).read_bytes()
    assert json.loads((tmp_path / "summary.json").read_bytes())["rounds"] == 50


@pytest.mark.parametrize(
    "field",
    [
        {"rounds": 0},
        {"epsilon": float("nan")},
        {"clipping": "auto"},
        {"server_momentum": 1},
        {"model": "resnet"},
        {"hidden": [8]},
        {"batch_size": 2.5},
        {"diagnostics": "false"},
    ],
)
def test_bad_settings_are_refused_by_name(field):
    with pytest.raises(cdp.InputError, match=next(iter(field))):
        cdp.Settings(**field)


def test_a_finished_run_keeps_no_copy_of_the_examples(population, train):
    import tensorflow as tf

    train(population([5] * 41, shape=(7,)), model="mlp", rounds=1)
    gc.collect()
    kept = [each for each in gc.get_objects() if issubclass(type(each), tf.Tensor)]
    assert not [each for each in kept if hasattr(each, "numpy") and each.shape == (205, 7)]
