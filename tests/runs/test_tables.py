"""From a table to a model that is used: its quality, its scores and its predictions."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn import linear_model, metrics

import tff_clientdp as cdp
from tff_clientdp.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = cdp.Execution(progress=False)


def patients(count, seed):
    """Unequal clients, with correlated features, a rare outcome and a long tail of costs."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(np.arange(count), rng.geometric(0.3, count))
    age, habit = rng.normal(size=(2, count))[:, ids]
    risk = age + 0.7 * habit
    columns = {"age": 50 + 10 * age, "years": 30 + 10 * age + habit, "luck": rng.random(len(ids))}
    ill = np.where(rng.logistic(size=len(ids)) < risk - 3.5, "yes", "no")
    cost = np.exp(risk / 2 + rng.normal(size=len(ids)))
    return pd.DataFrame({"id": ids, **columns, "ill": ill, "cost": cost})


SEEN, NEW = patients(4000, 0), patients(20_000, 1)
FEATURES = ["age", "years", "luck"]


def load(label="ill", table=SEEN, **options):
    columns = ["id", *FEATURES, label]
    return cdp.from_table(table[columns], client_column="id", label_column=label, **options)


def fit(data, **settings):
    return cdp.train(data, cdp.Settings(**{"seed": 0} | settings), execution=QUIET)


def test_a_rare_outcome_is_learnt_without_the_medians_bias():
    central = linear_model.LogisticRegression(max_iter=999).fit(SEEN[FEATURES], SEEN["ill"])
    best, constant = central.predict_proba(NEW[FEATURES])[:, 1], (SEEN["ill"] == "yes").mean()
    ours, median = (
        fit(load(), epsilon=3, **settings).model.predict_proba(NEW)[:, 1]
        for settings in ({}, {"clipping": "adaptive", "batch_size": 100})
    )
    worst, loss, least = (
        metrics.log_loss(NEW["ill"], risks) for risks in (np.full(len(NEW), constant), ours, best)
    )
    assert (worst - loss) / (worst - least) > 0.9
    assert ours.mean() == pytest.approx(best.mean(), rel=0.15)
    assert median.mean() != pytest.approx(best.mean(), rel=0.15)


def test_large_costs_are_learnt_without_bias():
    central = linear_model.Ridge().fit(SEEN[FEATURES], SEEN["cost"]).predict(NEW[FEATURES])
    ours = fit(load("cost"), epsilon=3).model.predict(NEW)
    loss, least = (metrics.mean_squared_error(NEW["cost"], values) for values in (ours, central))
    assert (NEW["cost"].var() - loss) / (NEW["cost"].var() - least) > 0.9
    assert ours.mean() == pytest.approx(central.mean(), rel=0.12)


@pytest.mark.slow
def test_a_numeric_film_id_is_learnt_from():
    rng = np.random.default_rng(0)
    films = rng.integers(1400, size=40_000)
    liked = rng.random(1400)[films] > rng.random(len(films))
    table = pd.DataFrame({"user": np.arange(len(films)) // 20, "film": films, "liked": liked})
    columns = {"client_column": "user", "label_column": "liked", "protect_everyone": False}
    as_ids, as_numbers = (
        fit(cdp.from_table(table, **columns, **how), model="linear").summary
        for how in ({}, {"numeric_columns": "film"})
    )
    assert as_ids["auc"] > 0.7 and not as_ids["learnt_nothing"]
    assert as_numbers["learnt_nothing"] and "learnt nothing" in as_numbers["verdict"]


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    out, test = tmp_path_factory.mktemp("run"), NEW[:3000].assign(id=NEW["id"] + 10**6)
    settings = cdp.Settings(rounds=10, epsilon=3, seed=0)
    return cdp.train(load(test=test), settings, out=out, execution=QUIET), test


def test_the_scores_are_scikit_learns(scored):
    results, test = scored
    summary, is_ill = results.summary, test["ill"] == "yes"
    risks = results.model.predict_proba(test)[:, 1]
    losses = pd.Series(-np.log(np.where(is_ill, risks, 1 - risks)), test.index)
    assert summary["auc"] == pytest.approx(metrics.roc_auc_score(is_ill, risks))
    assert summary["log_loss"] == pytest.approx(metrics.log_loss(is_ill, risks))
    assert summary["mean_prediction"] == pytest.approx(risks.mean())
    assert (summary["mean_label"], summary["mean_of"]) == (pytest.approx(is_ill.mean()), "yes")
    assert summary["constant"]["accuracy"] == pytest.approx(1 - is_ill.mean())
    groups = {group["name"]: group for group in summary["groups"]}
    assert groups["yes"]["log_loss"] == pytest.approx(losses[is_ill].mean())
    by_client = losses.groupby(test["id"]).mean()
    worst = test["id"].isin(by_client.nlargest(-(-len(by_client) // 10)).index)
    assert groups["worst tenth"]["log_loss"] == pytest.approx(losses[worst].mean())
    sized = [group["examples"] for group in groups.values() if group["by"] == "client size"]
    assert len(sized) == 3 and sum(sized) == len(test)


def test_every_view_shows_the_constant_and_the_page_shows_who_pays(scored):
    results, _ = scored
    page = (results.folder / "report.html").read_text()
    assert all("a constant guess gets" in text for text in (str(results), page))
    assert "Class yes" in page and "Charts of the predictions" in page
    assert cdp.load_results(results.folder).summary == results.summary


def test_an_interval_resamples_clients_and_not_rows():
    once = NEW[:200].assign(id=np.arange(200) + 10**6)
    widths = [
        np.ptp(fit(load("cost", test=test), rounds=1).summary["intervals"]["mean_label"])
        for test in (pd.concat([once] * 25), pd.concat([once] * 25).drop(columns="id"))
    ]
    assert widths[0] == pytest.approx(2 * 1.96 * once["cost"].sem(), rel=0.2)
    assert widths[1] == pytest.approx(widths[0] / 5, rel=0.3)


@pytest.mark.slow
def test_a_run_that_diverges_fails_stays_stopped_and_is_a_row_in_a_comparison(tmp_path):
    data, wild = (
        load("cost", SEEN[:600], protect_everyone=False),
        {"server_learning_rate": 30, "rounds": 40, "seed": 0},
    )
    for _ in range(2):
        with pytest.raises(cdp.InputError, match=r"diverged in round \d, .*learning-rate"):
            cdp.train(data, cdp.Settings(clipping="none", **wild), out=tmp_path, execution=QUIET)
    assert not (tmp_path / "model.keras").exists()
    settings = cdp.Settings(noise_multiplier=1, **wild)
    results = cdp.compare(
        data, settings, clip_norms=[0.01], include_no_privacy=True, execution=QUIET
    )
    assert results.table["diverged"].tolist()[:2] == [True, False]
    assert str(results).splitlines()[1].split()[2] == "diverged"
    assert "Mean prediction" in str(results) and "Class" not in results.to_html()


def test_predict_writes_one_row_for_each_row(scored, tmp_path, capsys):
    results, _ = scored
    rows, out = tmp_path / "rows.csv", tmp_path / "out.csv"
    rows.write_text("LUCK;Age;years\n0.5;90;72\n;;\n0.5;20;1\n")
    command = ["predict", str(results.folder), "--data", str(rows), "--out", str(out), "--json"]
    assert main(command) == main(command) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["rows"] == 3
    written = pd.read_csv(out)
    assert list(written) == ["prediction", "probability_no", "probability_yes"]
    assert written["prediction"].tolist() == results.model.predict(rows).tolist()
    assert written["probability_yes"].rank().tolist() == [3, 2, 1]
    np.testing.assert_allclose(written.iloc[:, 1:], results.model.predict_proba(rows), rtol=1e-6)

    assert main([*command[:5], str(rows)]) == 2
    assert "in the way" in capsys.readouterr().err
    rows.write_text("age,luck\n1,2\n")
    assert main(command) == 2
    assert "no column 'years'" in capsys.readouterr().err


def test_a_label_stays_text_in_a_spreadsheet(tmp_path):
    table = SEEN[:900].assign(ill=np.where(SEEN["age"][:900] > 50, "=1+1", "-1"))
    fit(load(table=table), clipping="none", rounds=5).model.save(tmp_path)
    table.to_csv(rows := tmp_path / "rows.csv", index=False)
    assert main(["predict", str(tmp_path), "--data", str(rows), "--out", str(tmp_path / "p")]) == 0
    with open(tmp_path / "p") as file:
        assert {row[0] for row in csv.reader(file)} == {"prediction", "'=1+1", "-1"}


def test_a_users_model_gets_dense_rows():
    def network(input_shape, outputs):
        parts = tf.keras.Input(input_shape), tf.keras.layers.Dense(outputs, "softmax")
        return tf.keras.Sequential(list(parts))

    trained = fit(load(), model=network, rounds=1).model
    assert trained.predict_proba(SEEN[:3]).sum(axis=1) == pytest.approx(1)
