"""Whole runs that protect everyone, as their user sees them."""

import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from tff_clientdp.privacy.curator import Curator
from tff_clientdp.privacy.ledger import EVERYONE, HELD_OUT, TRAINING

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.runs import loop
from tff_clientdp.runs.simulation import Simulation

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
    flags = "--client-column id --label-column ill --epsilon 3 --protect-everyone --seed 0 --json"
    with warnings.catch_warnings(action="default"):
        assert main(["train", f"--data={path}", f"--out={tmp_path}/run", *flags.split()]) == 0
    out, err = capsys.readouterr()
    summary, results = json.loads(out), cdp.load_results(tmp_path / "run")
    assert summary["training_epsilon"] < summary["epsilon"] == 3
    assert summary["clients"] != 1500 and abs(summary["clients"] - 1500) < 100
    assert "test_clients" not in summary and not summary["learnt_nothing"]
    warned = [line for line in err.splitlines() if "tall" in line or "perhaps" in line]
    assert len(warned) > 1 and all(line.startswith("warning: Not private") for line in warned)
    said = " ".join(results.statement.split())
    for words in (
        "The label set, from all clients",
        "In all: ε = 3.000",
        "is still refused",
        "how long",
    ):
        assert words in said
    columns = {each["name"]: each for each in results.model.encoding["columns"]}
    assert columns["age"]["mean"] == pytest.approx(50, abs=3)
    assert columns["age"]["scale"] == pytest.approx(12, rel=0.3)
    assert columns["city"]["listed"] == ["lima", "oslo", "rome"] and not columns["name"]["listed"]
    assert (columns["seen"]["kind"], columns["note"]["kind"]) == ("moment", "text")
    new = patients(seed=1)
    accuracy = np.mean(results.model.predict(new) == new["ill"].str.lower())
    low, high = summary["intervals"]["accuracy"]
    assert accuracy > 0.8 and low < accuracy < high


def test_a_value_is_learnt_in_its_own_units(patients, sealed, trained):
    summary, model = trained(sealed(patients(), "cost"))
    new = patients(seed=1)
    rmse = np.mean((model.predict(new) - new["cost"].astype(float)) ** 2) ** 0.5
    low, high = summary["intervals"]["rmse"]
    assert rmse < 125 and low < rmse < high < summary["constant"]["rmse"]


def test_the_ledger_holds_all_that_was_drawn_across_a_resume(
    patients, sealed, trained, tmp_path, monkeypatch
):
    drawn, release, run_round = {}, Curator._release, Simulation.run_round

    def counting(curator, name, cost, *rest):
        drawn[name] = drawn.get(name, 0) + cost
        return release(curator, name, cost, *rest)

    def stopping(simulation):
        if simulation.rounds_done == 9:
            raise KeyboardInterrupt
        return run_round(simulation)

    data = sealed(patients())
    monkeypatch.setattr(Curator, "_release", counting)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Simulation, "run_round", stopping)
        clock = iter(range(10**6))
        patch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
        patch.setattr(loop, "pause_after", lambda seconds: 1.5)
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

    for more in ({"rounds": 30}, {"epsilon": 4}, {"eval_every": 1}):
        with pytest.raises(cdp.InputError, match="can't be extended"):
            trained(data, tmp_path, seed=None, **more)
    with pytest.raises(cdp.InputError, match="other data"):
        trained(sealed(patients()[2:]), tmp_path, seed=None)
    with pytest.raises(cdp.InputError, match="public facts"):
        trained(sealed(patients(), public=PUBLIC), tmp_path, seed=None)
    with pytest.raises(cdp.InputError, match="run with --protect-everyone"):
        trained(sealed(patients(), protect_everyone=False), tmp_path, seed=None)


def test_what_was_shown_before_the_first_round_is_not_released_again(
    patients, sealed, trained, tmp_path, monkeypatch
):
    def stopping(simulation):
        raise KeyboardInterrupt

    data = sealed(patients(12), public=PUBLIC, **FEW_COLUMNS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Simulation, "run_round", stopping)
        trained(data, tmp_path)
    shutil.rmtree(tmp_path / "private")
    with pytest.raises(cdp.InputError, match="forget spent privacy"):
        trained(data, tmp_path)


def test_no_file_logs_how_long_the_rounds_took(patients, sealed, tmp_path):
    with pytest.raises(cdp.InputError, match="--tensorboard"):
        cdp.train(sealed(patients(5)), out=tmp_path, execution=cdp.Execution(tensorboard=True))


def test_too_few_clients_are_told_what_to_declare_and_that_is_free(patients, sealed, trained):
    with pytest.raises(
        cdp.InputError, match=r"too few clients.*--public FILE.*spent ε = 3 at most"
    ):
        trained(sealed(patients(12), **FEW_COLUMNS))
    summary, model = trained(sealed(patients(12), public=PUBLIC, **FEW_COLUMNS))
    paid = " ".join(line["release"] for line in summary["ledger"])
    assert not [word for word in ("kinds", "label set", "centres", "categories") if word in paid]
    assert model.classes == ("No", "Yes") and model.encoding["columns"][0]["mean"] == 50


def test_a_label_set_that_misses_many_rows_is_refused(patients, sealed, trained):
    table = patients(300).replace({"ill": {"Yes": "ill", "No": "well"}})
    assert trained(sealed(table, **FEW_COLUMNS))[1].classes == ("ill", "well")
    table.loc[:129, "ill"] = [f"rare {row // 10}" for row in range(130)]
    with pytest.raises(cdp.InputError, match="the classes of many rows"):
        trained(sealed(table, **FEW_COLUMNS, task="classification"))


@pytest.mark.parametrize("label", ["", "Yes"])
def test_with_all_declared_even_one_row_runs(patients, sealed, trained, label):
    table = patients(1)[:1].assign(ill=label)
    summary, _ = trained(sealed(table, public=PUBLIC, **FEW_COLUMNS), rounds=2)
    assert summary["intervals"]["accuracy"] == [0, 1] and summary["learnt_nothing"]


def test_the_model_of_a_public_table_can_be_declared(patients, sealed, trained, tmp_path):
    _, public = trained(sealed(patients(200, 1), protect_everyone=False), tmp_path, rounds=1)
    summary, model = trained(sealed(patients(300), public=tmp_path / "model.json"))
    assert model.encoding["whitening"] == public.encoding["whitening"]
    assert "the whitening" not in summary["ledger_noise"]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"correlation": "blt"}, "--correlation"),
        ({"trust": "local"}, "--trust"),
        ({"trust": "distributed"}, "--trust"),
        ({"sampling_rate": 0.5}, "--sampling-rate"),
        ({"sampling": "fixed"}, "--sampling"),
        ({"noise_multiplier": 1}, "--noise-multiplier"),
        ({"diagnostics": True}, "--diagnostics"),
        ({"model": "cnn"}, "--model"),
        ({"clipping": "median"}, "no guarantee"),
        ({"clipping": "none"}, "no guarantee"),
    ],
)
def test_a_setting_without_a_proof_is_refused(patients, sealed, trained, settings, named):
    with pytest.raises(cdp.InputError, match=named):
        trained(sealed(patients(5)), **settings)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"text_encoder": "some/encoder"}, "--text-encoder"),
        ({"task": "next-token"}, "next-token"),
        ({"test": pd.DataFrame()}, "--test-data"),
        ({"clients": 5}, "--client-column"),
        ({"public_columns": ["city"]}, "--public-columns"),
        ({"protect_everyone": "yes"}, "True or False"),
        ({"protect_everyone": False, "public": PUBLIC}, "is for --protect-everyone"),
        ({"public": "absent.json"}, "can't be read"),
        ({"public": {"age": [1, 2]}}, "are columns, classes and whitening"),
        ({"public": {"columns": {"height": {"range": [1, 2]}}}}, "'height'"),
        ({"public": {"columns": {"age": {"range": [2, 1]}}}}, "must rise"),
        ({"public": {"columns": {"age": {"range": [1, 2], "words": ["a"]}}}}, "don't all fit"),
    ],
)
def test_a_bad_option_is_refused(patients, sealed, options, named):
    with pytest.raises(cdp.InputError, match=named):
        sealed(patients(5), **options)


@pytest.mark.parametrize("job", ["compare", "sweep", "sweep --select", "audit"])
def test_a_job_of_several_runs_is_refused(patients, tmp_path, capsys, job):
    patients(5).to_csv(path := tmp_path / "patients.csv", index=False)
    flags = f"{job} --client-column id --label-column ill --protect-everyone"
    assert main([*flags.split(), f"--data={path}", f"--out={tmp_path}/run"]) == 2
    assert f"{job} can't take --protect-everyone" in capsys.readouterr().err
