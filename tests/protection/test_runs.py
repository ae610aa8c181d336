"""Whole runs that protect everyone, as their user sees them."""

import contextlib
import hashlib
import json
import warnings
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant

import tff_clientdp as cdp
from tff_clientdp.backends.server import FastEngine
from tff_clientdp.cli.main import main
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.accounting.spending import spent
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, TRAINING, Plan
from tff_clientdp.privacy.sums import NoisedSums
from tff_clientdp.runs import loop
from tff_clientdp.runs.simulation import Simulation
from tff_clientdp.tables.fitting import kinds

pytestmark = pytest.mark.filterwarnings("ignore")
PUBLIC = {
    "classes": ["No", "Yes"],
    "columns": {"age": {"range": [20, 80]}, "city": {"categories": ["Oslo", "Rome", "Lima"]}},
}
FEW_COLUMNS = {"ignore_columns": ["cost", "name", "note", "seen"]}


def test_the_command_needs_only_two_columns_and_a_budget(patients, tmp_path, capsys):
    table = patients().drop(columns="cost")
    table.loc[5, "age"], table.loc[6, "ill"] = "tall", "perhaps"
    table.to_csv(path := tmp_path / "patients.csv", index=False)
    flags = "--client-column id --label-column ill --epsilon 3 --seed 0 --json"
    with warnings.catch_warnings(action="default"):
        assert main(["train", f"--data={path}", f"--out={tmp_path}/run", *flags.split()]) == 0
    out, err = capsys.readouterr()
    summary, results = json.loads(out), cdp.load_results(tmp_path / "run")
    assert summary["training_epsilon"] < summary["epsilon"] == 3
    assert summary["clients"] != 1500 and abs(summary["clients"] - 1500) < 100
    assert "test_clients" not in summary and not summary["learnt_nothing"]
    warned = [line for line in err.splitlines() if "tall" in line or "perhaps" in line]
    assert warned and "not private" in err.lower()
    said = " ".join(results.statement.split())
    for words in (
        "The label set, from all clients",
        "In all: ε = 3.000",
        "A client is all the rows that share a value of the column 'id'",
        "The model predicts the column 'ill'",
        f"tff_clientdp {version('tff-clientdp')}",
        hashlib.sha256((tmp_path / "run/model.keras").read_bytes()).hexdigest(),
        "Every file in the folder, once each private/ in it is deleted",
    ):
        assert words in said
    columns = {each["name"]: each for each in results.model.encoding["columns"]}
    assert columns["age"]["mean"] == pytest.approx(50, abs=3)
    assert columns["age"]["scale"] == pytest.approx(12, rel=0.3)
    assert columns["city"]["listed"] == ["lima", "oslo", "rome"] and not columns["name"]["listed"]
    assert (columns["seen"]["kind"], columns["note"]["kind"]) == ("moment", "text")
    new = patients(seed=1)
    accuracy = np.mean(results.model.predict(new) == new["ill"])
    low, high = summary["intervals"]["accuracy"]
    assert accuracy > 0.8 and low < accuracy < high
    assert main(["train", f"--data={path}", f"--out={tmp_path}/run", *flags.split()[:-1]]) == 0
    last = capsys.readouterr().out.splitlines()[-3:]
    assert [line.split(":")[0] for line in last] == ["Protected", "Public", "Share"]


def test_a_value_is_learnt_in_its_own_units(patients, load, trained):
    summary, model = trained(load(patients(), "cost"))
    new = patients(seed=1)
    rmse = np.mean((model.predict(new) - new["cost"].astype(float)) ** 2) ** 0.5
    low, high = summary["intervals"]["rmse"]
    assert rmse < 125 and low < rmse < high < summary["constant"]["rmse"]


def test_the_ledger_holds_all_that_was_drawn_across_a_resume(
    patients, load, trained, tmp_path, monkeypatch
):
    drawn, release, run_round = {}, NoisedSums.release, Simulation.run_round

    def counting(source, name, cost, *rest):
        drawn[name] = drawn.get(name, 0) + cost
        return release(source, name, cost, *rest)

    def stopping(simulation):
        if simulation.rounds_done == 9:
            raise KeyboardInterrupt
        return run_round(simulation)

    data = load(patients())
    monkeypatch.setattr(NoisedSums, "release", counting)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Simulation, "run_round", stopping)
        patch.setattr(loop, "pause_after", lambda seconds: 0)
        trained(data, tmp_path, seed=None)
    stopped = cdp.load_results(tmp_path).summary
    summary, _ = trained(data, tmp_path, seed=None)
    assert (stopped["rounds"], stopped["ledger"]) == (9, summary["ledger"])
    assert trained(data, tmp_path, seed=None)[0] == summary
    drawn["training"] = summary["rounds"] / summary["noise_multiplier"] ** 2
    listed = {line["release"]: line["noise_multiplier"] ** -2 for line in summary["ledger"]}
    assert drawn == pytest.approx(listed)
    for group in (TRAINING, HELD_OUT):
        lines = [line for line in summary["ledger"] if line["clients"] in (EVERYONE, group)]
        cost = sum(drawn[line["release"]] for line in lines)
        assert 2.99 < epsilon_between(cost**0.5, 0.9 * summary["delta"]) <= 3

    assert spent(Plan.from_json(summary["plan"])).epsilon == summary["epsilon"]
    with pytest.raises(cdp.InputError, match="other data"):
        trained(load(patients()[2:]), tmp_path, seed=None)
    with pytest.raises(cdp.InputError, match="public facts"):
        trained(load(patients(), public=PUBLIC), tmp_path, seed=None)
    with pytest.raises(cdp.InputError, match="protects everyone"):
        trained(load(patients(), protect_everyone=False), tmp_path, seed=None)


def test_a_run_that_stops_before_its_first_round_keeps_its_statistics(
    patients, load, trained, tmp_path, monkeypatch
):
    def stopping(*given):
        raise KeyboardInterrupt

    data = load(patients(800))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Simulation, "run_round", stopping)
        trained(data, tmp_path, seed=None)
    monkeypatch.setattr("tff_clientdp.runs.protection.learn_statistics", None)
    assert trained(data, tmp_path, seed=None)[0]["rounds"] == 20


def test_an_extension_pays_for_a_second_calibration_and_second_scores(
    patients, load, trained, tmp_path
):
    first, _ = trained(data := load(patients(800)), tmp_path)
    longer, _ = trained(data, tmp_path, rounds=30, epsilon=5)
    paid = [each["name"] for each in longer["plan"]["allowances"]]
    assert paid.count("the scores") == paid.count("the model's scale and bias") == 2
    assert paid.count("the label set") == 1 and longer["clients"] == first["clients"]
    assert 4.99 < longer["epsilon"] <= 5
    assert "as fixed beforehand" in " ".join(cdp.load_results(tmp_path).statement.split())


def test_a_sampled_run_pays_a_pure_epsilon_for_the_count_as_dp_accounting_confirms(
    patients, load, trained
):
    summary, _ = trained(load(patients(800)), sampling_rate=0.2)
    allowances, epsilons = summary["plan"]["allowances"], []
    for group in (TRAINING, HELD_OUT):
        accountant = PLDAccountant(value_discretization_interval=1e-3)
        cost = sum(each["cost"] for each in allowances if each["clients"] in (EVERYONE, group))
        accountant.compose(GaussianDpEvent(cost**-0.5))
        if group == TRAINING:
            noise = GaussianDpEvent(summary["noise_multiplier"])
            accountant.compose(PoissonSampledDpEvent(0.2, noise), 20)
        epsilons.append(accountant.get_epsilon(0.9 * summary["delta"]))
    pure = sum(each["epsilon"] for each in allowances)
    assert pure > 0.01 and np.add(epsilons, pure) == pytest.approx([3, 3], abs=0.01)


def test_a_given_noise_multiplier_stops_at_the_cap(patients, load, trained):
    summary, _ = trained(load(patients(800)), noise_multiplier=6, rounds=500)
    assert summary["noise_multiplier"] == 6 and 5 < summary["rounds"] < 19
    assert summary["epsilon"] == 3


def test_a_run_that_diverges_prints_its_planned_epsilon(patients, load, trained):
    steps = {"client_learning_rate": 1, "server_learning_rate": 1e38, "clip_norm": 1e3}
    for data in (load(patients(800)), cdp.load_data(clients=50)):
        summary, model = trained(data, epsilon=8, rounds=200, model="mlp", **steps)
        assert model is None and summary["rounds"] < 20
        assert summary["epsilon"] == pytest.approx(8, abs=0.01)


def test_a_rare_label_stops_nothing_and_is_not_published(patients, load, trained):
    table = patients(800)
    table.loc[0, "ill"] = "leprosy"
    summary, model = trained(load(table))
    assert model.classes == ("No", "Yes") and "leprosy" not in json.dumps(summary)


@pytest.mark.parametrize(("writers", "is_listed"), [(5, False), (400, True)])
@pytest.mark.slow
def test_a_word_needs_to_pass_a_noised_threshold(patients, load, trained, writers, is_listed):
    table = patients(800)
    table.loc[: 2 * writers - 1, "note"] = "zebra pain"
    data = load(table, "note", task="next-token", tokens="words")
    assert (
        "zebra" in trained(data, rounds=1, model="rnn", hidden=[2])[1].vocabulary.tokens
    ) == is_listed


@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.slow
def test_a_comparison_learns_the_encoding_once_and_trains_without_privacy_only_if_asked(
    patients, load, tmp_path
):
    settings, data = cdp.Settings(epsilon=3, rounds=2), load(patients(800))
    asked = {"clip_norms": [1], "out": tmp_path, "execution": cdp.Execution(progress=False)}
    results = cdp.compare(data, settings, **asked)
    assert results.table["epsilon"].tolist() == [3, 3]
    encodings = [json.loads(p.read_text())["encoding"] for p in tmp_path.glob("*/model.json")]
    assert len(encodings) == 2 and encodings[0] == encodings[1]
    assert "Every file in the folder" in results.statement
    more = cdp.compare(data, settings, include_no_privacy=True, **asked)
    assert len(more.table) == 3 and "No file is safe to share" in more.statement


def test_the_refusal_names_the_ways_on_and_writes_a_template(patients, load, trained, tmp_path):
    ways = r"(?s)--public.*--test-data.*--epsilon.*--no-protect-everyone.*spent ε = 3 at most"
    with pytest.raises(cdp.InputError, match=ways):
        trained(load(patients(12), **FEW_COLUMNS), tmp_path)
    template = json.loads((path := tmp_path / "public.json").read_text())
    assert list(template["columns"]) == ["ill", "age", "city"]
    assert "oslo" not in path.read_text().lower()
    template["classes"], template["columns"]["age"]["range"] = PUBLIC["classes"], [20, 80]
    template["columns"]["city"]["categories"] = ["Oslo", "Rome", "Lima"]
    path.write_text(json.dumps(template))
    assert trained(load(patients(12), public=path, **FEW_COLUMNS), tmp_path)[0]["rounds"] == 20


def test_what_is_declared_is_free(patients, load, trained):
    summary, model = trained(load(patients(12), public=PUBLIC, **FEW_COLUMNS))
    paid = " ".join(line["release"] for line in summary["ledger"])
    assert not [word for word in ("kinds", "label set", "centres", "categories") if word in paid]
    assert model.classes == ("No", "Yes") and model.encoding["columns"][0]["mean"] == 50


def test_a_label_set_that_misses_many_rows_is_refused(patients, load, trained):
    table = patients(300).replace({"ill": {"Yes": "ill", "No": "well"}})
    assert trained(load(table, **FEW_COLUMNS))[1].classes == ("ill", "well")
    table.loc[:129, "ill"] = [f"rare {row // 10}" for row in range(130)]
    with pytest.raises(cdp.InputError, match="the classes of many rows"):
        trained(load(table, **FEW_COLUMNS, task="classification"))


@pytest.mark.parametrize("label", ["", "Yes"])
def test_with_all_declared_even_one_row_runs(patients, load, trained, label):
    table = patients(1)[:1].assign(ill=label)
    summary, _ = trained(load(table, public=PUBLIC, **FEW_COLUMNS), rounds=2)
    assert summary["accuracy"] is None and summary["learnt_nothing"] is None


def test_the_model_of_a_public_table_can_be_declared(patients, load, trained, tmp_path):
    _, public = trained(load(patients(200, 1), protect_everyone=False), tmp_path, rounds=1)
    summary, model = trained(load(patients(300), public=tmp_path / "model.json"))
    assert model.encoding["whitening"] == public.encoding["whitening"]
    assert "the whitening" not in [line["release"] for line in summary["ledger"]]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"trust": "local"}, "--test-data.*--population"),
        ({"trust": "distributed", "population": 5}, "--test-data"),
        ({"trust": "distributed", "population": 600}, "nobody holds"),
        ({"sampling": "fixed"}, "--population"),
        ({"noise_multiplier": 1, "epsilon": None}, "--epsilon"),
    ],
)
def test_a_setting_without_a_proof_is_refused(patients, load, trained, settings, named):
    with pytest.raises(cdp.InputError, match=named):
        trained(load(patients(5)), **settings)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"clients": 5}, "--client-column"),
        ({"protect_everyone": "yes"}, "True or False"),
        ({"public": "absent.json"}, "can't be read"),
        ({"public": {"age": [1, 2]}}, "are columns, classes and whitening"),
        ({"public": {"columns": {"height": {"range": [1, 2]}}}}, "'height'"),
        ({"public": {"columns": {"age": {"range": [2, 1]}}}}, "must rise"),
        ({"public": {"columns": {"age": {"range": [1, 2], "words": ["a"]}}}}, "don't all fit"),
    ],
)
def test_a_bad_option_is_refused(patients, load, options, named):
    with pytest.raises(cdp.InputError, match=named):
        load(patients(5), **options)


@pytest.mark.parametrize(("seed", "rounds"), [(None, 10), (0, 10), (0, 11)])
@pytest.mark.slow
def test_an_untrusted_server_gets_no_turn_twice(trained, tmp_path, monkeypatch, seed, rounds):
    """With a seed and the same plan, the same bytes are sent again. Else the round is left out."""
    cohorts, step = [], FastEngine.step

    def sending(engine, state, cohort, *rest):
        outcome = step(engine, state, cohort, *rest)
        cohorts.append((len(cohort), outcome[1].mean.tobytes()))
        if len(cohorts) == 10:
            raise KeyboardInterrupt
        return outcome

    monkeypatch.setattr(FastEngine, "step", sending)
    asked = {"trust": "local", "epsilon": 2, "rounds": 10, "max_participations": 1, "seed": seed}
    with pytest.raises(KeyboardInterrupt):
        trained(cdp.load_data(clients=50), tmp_path, **asked)
    asked |= {"rounds": rounds, "epsilon": 2 if rounds == 10 else 3}
    assert trained(cdp.load_data(clients=50), tmp_path, **asked)[0]["rounds"] == rounds
    assert len(cohorts) == rounds + 1 and cohorts[9][0] == 5
    assert cohorts[10] == cohorts[9] if (seed, rounds) == (0, 10) else cohorts[10][0] == 0


def test_statistics_from_a_seed_serve_no_run_without_one(patients, load, trained, tmp_path):
    with pytest.raises(cdp.InputError, match="ZeroDivisionError"):
        trained(load(patients(400)), tmp_path, model=lambda: 1 / 0)
    with pytest.raises(cdp.InputError, match="learnt with a seed"):
        trained(load(patients(400)), tmp_path, seed=None)


def test_a_population_that_is_too_small_refuses_the_whole_sweep(patients, load, tmp_path):
    with pytest.raises(cdp.InputError, match="more clients than the population"):
        cdp.sweep(load(patients(401)), {"population": [400, 1000]}, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("engine", ["fast", pytest.param("tff", marks=pytest.mark.tff)])
@pytest.mark.slow
def test_a_client_who_fails_only_in_training_counts_as_empty(train, engine):
    import tensorflow as tf

    class Checked(tf.keras.layers.Layer):
        def call(self, inputs):
            return tf.debugging.check_numerics(inputs, "outputs")

    def model():
        dense = tf.keras.layers.Dense(2, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input([2]), dense, Checked()])

    def weights(clients):
        features, labels = np.array([[1, 0], [0, 1], [1, 1], [1e25, 1e25]]), np.array([0, 1, 1, 0])
        test = features[:2], labels[:2]
        data = cdp.from_arrays(features[:clients], labels[:clients], range(clients), test=test)
        asked = {"population": 4, "sampling_rate": 1, "rounds": 2, "local_epochs": 2, "seed": 0}
        return train(data, execution={"engine": engine}, model=model, **asked)[1]

    with pytest.warns(UserWarning, match="Not private: training failed"):
        np.testing.assert_allclose(weights(4), weights(3), atol=1e-6)


def test_clients_who_are_renamed_keep_their_turns(patients, load, trained, tmp_path, monkeypatch):
    rows, step = [], FastEngine.step
    monkeypatch.setattr(FastEngine, "step", lambda *a: rows.extend(a[2].rows) or step(*a))
    table, test = patients(400), patients(100, 1).drop(columns="id")
    turns = {"sampling": "min-separation", "max_participations": 1, "sampling_rate": 0.25}
    asked = turns | {"noise_multiplier": 2, "epsilon": 4}
    trained(load(table, test=test), tmp_path, rounds=2, **asked)
    renamed = table.assign(id="q" + table["id"])
    trained(load(renamed, test=test), tmp_path, rounds=4, **asked)
    assert sorted(rows) == list(range(800))


def test_an_extension_needs_a_budget(patients, load, trained, tmp_path):
    trained(data := load(patients(400)), tmp_path, rounds=2)
    with pytest.raises(cdp.InputError, match="larger --epsilon"):
        trained(data, tmp_path, rounds=6, epsilon=None)


def test_a_noised_count_decides_no_cost_beside_a_population(patients, load, trained):
    asked = {"population": 2500, "sampling_rate": 0.3, "rounds": 2, "epsilon": 8}
    data = load(patients(1800), **FEW_COLUMNS)
    assert len({trained(data, seed=seed, **asked)[0]["noise_multiplier"] for seed in (0, 1)}) == 1


@pytest.mark.parametrize("is_count", [True, False])
def test_a_count_whose_tail_is_hidden_is_no_set_of_classes(load, trained, is_count):
    rng = np.random.default_rng(0)
    labels = rng.geometric(0.25, 5000) - 1 if is_count else rng.integers(8, size=5000)
    table = pd.DataFrame({"id": range(5000), "age": rng.random(5000), "ill": labels, "cost": 0})
    _, model = trained(load(table), epsilon=1, rounds=1)
    assert model.classes == (None if is_count else tuple("01234567"))


@pytest.mark.parametrize(("deviations", "is_refused"), [(4, False), (6, True)])
def test_noise_alone_does_not_make_dates_ambiguous(
    patients, load, trained, monkeypatch, deviations, is_refused
):
    poll = kinds.poll

    def with_a_stray_vote(*given):
        found = poll(*given)
        found["seen"].values[kinds.EITHER_ORDER] = deviations * found["seen"].deviation
        return found

    monkeypatch.setattr(kinds, "poll", with_a_stray_vote)
    refusal = pytest.raises(cdp.InputError, match="--date-order")
    with refusal if is_refused else contextlib.nullcontext():
        assert trained(load(patients(800)), rounds=1)[0]["rounds"] == 1
