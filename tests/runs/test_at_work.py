"""A table's model learns curves, explains itself, is scored by group, and runs as ONNX."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.evaluation.groups import score_groups
from tff_clientdp.evaluation.scores import Output, of_classes
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import NoisedSums
from tff_clientdp.runs.storage.stored_tables import encode_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"client_column": "id", "label_column": "label"}


def people(count, seed=0):
    """The cost has a bend in age, and the dose raises it in one city and lowers it in another."""
    rng = np.random.default_rng(seed)
    age, dose = rng.uniform(20, 80, count), rng.normal(5, 2, count)
    city = rng.choice(["Oslo", "São Paulo", "St. Gallen (CH)"], count, p=[0.45, 0.45, 0.1])
    cost = (age - 50) ** 2 / 10 + 10 * (dose - 5) * np.where(city == "Oslo", 1, -1)
    income = np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(8, 1.5, count))
    columns = {"age": age, "dose": dose, "city": city, "income": income}
    label = 100 + cost + rng.normal(0, 5, count)
    return pd.DataFrame({"id": np.arange(count) + seed * 10**6, **columns, "label": label})


TABLE, NEW = people(5000), people(1000, 1)


def fit(table=TABLE, out=None, engine="fast", loading=None, **settings):
    data = cdp.from_table(table, **COLUMNS | (loading or {}))
    settings = cdp.Settings(**{"epsilon": 3, "seed": 0} | settings)
    return cdp.train(
        data, settings, out=out, execution=cdp.Execution(engine=engine, progress=False)
    )


def error_of(model):
    return np.sqrt(np.mean((model.predict(NEW) - NEW["label"]) ** 2))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(out=tmp_path_factory.mktemp("at work") / "run", loading={"group_column": "city"})


def test_the_default_learns_what_the_linear_model_cannot(run):
    assert run.summary["settings"]["model"] == "curves"
    assert error_of(run.model) < 14 and error_of(fit(model="linear").model) > 30


def test_the_curves_grow_fewer_with_the_noise(run):
    (many,), (few,) = (r.summary["settings"]["hidden"] for r in (run, fit(epsilon=0.3, rounds=2)))
    assert few < many / 2


def test_the_saved_keras_model_computes_the_curves_that_were_trained(run):
    model = cdp.load_model(run.folder)
    mean, scale = model.target_scale
    by_keras = mean + scale * model.keras(encode_rows(model.encoding, NEW)).numpy()[:, 0]
    np.testing.assert_allclose(by_keras, run.model.predict(NEW), atol=0.02)


@pytest.mark.slow
def test_a_new_process_loads_the_model(run):
    code = f"import tff_clientdp as cdp; print(cdp.load_model({str(run.folder)!r}).rounds)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "50\n"


@pytest.mark.tff
@pytest.mark.slow
def test_both_engines_train_the_same_curves():
    options = {"loading": {"test": NEW}, "rounds": 3, "hidden": [20], "model": "curves"}
    fast, tff = (fit(TABLE[:60], engine=each, **options).model for each in ("fast", "tff"))
    np.testing.assert_allclose(tff.predict(NEW), fast.predict(NEW), rtol=1e-3)


def test_effects_are_in_the_users_units(run):
    effects = run.model.effects()
    age = effects[effects["column"] == "age"].astype({"value": float})
    assert 20 <= age["value"].min() < 26 and 74 < age["value"].max() <= 82
    errors = age["effect"] - ((age["value"] - 50) ** 2 / 10 - 30)
    assert errors.std() < 8 < 20 < age["effect"].std()
    assert effects.query("column == 'income'")["effect"].abs().max() < 6
    assert set(run.model.effects("City")["value"]) == {"oslo", "são paulo", "st. gallen (ch)"}
    assert next(iter(run.summary["effects"]["columns"])) == "age"
    assert "how each column moves" in (run.folder / "report.html").read_text()
    with pytest.raises(cdp.InputError, match="no column 'height'"):
        run.model.effects(["height"])


def test_the_effects_of_dates_and_words_are_named_as_such():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(TABLE["age"].round(), "D")
    notes = np.where(TABLE["dose"] > 5, "very high dose", "low dose")
    table = pd.DataFrame(
        {"id": TABLE["id"], "day": days, "note": notes, "label": TABLE["dose"] > 5}
    )
    effects = fit(table, loading={"text_columns": "note"}).model.effects().set_index("value")
    assert effects["effect"]["high"] > 0 > effects["effect"]["low"] and effects["class"].all()
    assert effects.query("column == 'day'").index.str.fullmatch(r"20(19|20)-\d\d-\d\d").all()


def test_each_group_has_its_scores_inside_the_same_epsilon(run):
    assert run.summary["epsilon"] == 3 and "city: oslo" in repr(run)
    groups = {each["name"]: each for each in run.summary["group_scores"]}
    truth = NEW.groupby(NEW["city"].str.lower())["label"].mean()
    for name in ("oslo", "são paulo"):
        low, high = groups[name]["intervals"]["mean_label"]
        assert low < truth[name] < high < low + 30
        assert groups[name]["share"] == pytest.approx(0.45, abs=0.06)


def test_beside_public_test_data_groups_are_exact_and_rare_ones_unnamed():
    test = NEW.assign(city=NEW["city"].mask(NEW.index < 3, "Xanadu"))
    results = fit(
        rounds=3, loading={"test": test, "group_column": "city", "ignore_columns": "city"}
    )
    errors = (results.model.predict(test) - test["label"]) ** 2
    found = {each["name"]: each["rmse"] for each in results.summary["group_scores"]}
    assert found["oslo"] == pytest.approx(errors[test["city"] == "Oslo"].mean() ** 0.5, rel=1e-4)
    assert "xanadu" not in found and found["(all others)"] == pytest.approx(
        errors[:3].mean() ** 0.5, rel=1e-4
    )


def test_the_groups_intervals_cover_the_truth_and_exclude_another_groups():
    rates, covered, confused = np.array([0.15, 0.6]), 0, 0
    for seed in range(100):
        rng, owners = np.random.default_rng(seed), np.arange(3000) // 2
        groups = rng.integers(2, size=3000)
        labels = 1 * (rng.random(3000) < rates[groups])
        terms = of_classes(labels, np.full((3000, 2), 0.5), 1)
        sums, output = NoisedSums(Secret.from_seed(seed), "", 0.05), Output(2, 0.25)
        given = sums, 0.05, ClientIndex(owners), 2, groups, ["a", "b"], (terms, terms), output
        low, high = score_groups(*given, 0.37)[0]["intervals"]["mean_label"]
        covered, confused = covered + (low < 0.15 < high), confused + (low < 0.6 < high)
    assert covered >= 90 and not confused


def by_onnx(path, table):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    kinds = {"tensor(double)": float, "tensor(string)": object}
    inputs = {
        each.name: table[each.name].to_numpy(kinds[each.type]) for each in session.get_inputs()
    }
    return session.run(None, inputs)


def test_the_onnx_file_matches_predict_on_untidy_rows(run, tmp_path):
    rows = NEW.copy()
    rows.loc[:5, "city"] = [" OSLO. ", "são  paulo", "Lima", "NA", "", "ST. GALLEN (ch)"]
    rows.loc[6:9, "age"] = rows.loc[10:13, "income"] = [np.nan, -1e9, 1e30, np.inf]
    for _ in range(2):
        assert main(["export", str(run.folder), "--out", str(tmp_path / "m.onnx")]) == 0
    (found,) = by_onnx(tmp_path / "m.onnx", rows)
    np.testing.assert_allclose(found, run.model.predict(rows), atol=1e-3)
    (tmp_path / "mine.onnx").write_text("my own")
    with pytest.raises(cdp.InputError, match="in the way"):
        run.model.export(tmp_path / "mine.onnx")


@pytest.mark.parametrize(("model", "labels"), [("curves", [0, 1]), ("mlp", ["low", "mid", "top"])])
@pytest.mark.slow
def test_a_classifier_with_hashed_values_is_exported_once_they_are_listed(model, labels, tmp_path):
    def shops(table):
        numbers = table["id"] % 300
        classes = np.array(labels)[(numbers * 7 % 11 + (table["age"] > 50)) % len(labels)]
        return table.assign(
            shop="Shop" + numbers.astype(str), code=1000 + numbers % 60, label=classes
        )

    table, rows = shops(TABLE), shops(NEW)
    trained = fit(table, model=model, rounds=5, loading={"test": shops(people(5000, 2))}).model
    with pytest.raises(cdp.InputError, match=r"'shop' are hashed.*--categories"):
        trained.export(tmp_path / "m.onnx")
    trained.export(tmp_path / "m.onnx", categories=table)
    rows.loc[:1, "shop"] = ["Elsewhere", "n/a"]
    predictions, probabilities = by_onnx(tmp_path / "m.onnx", rows)
    assert np.isnan(probabilities[0]).all()
    np.testing.assert_allclose(probabilities[1:], trained.predict_proba(rows)[1:], atol=1e-5)
    assert predictions[1:].tolist() == trained.predict(rows)[1:].tolist()


@pytest.mark.slow
def test_what_onnx_cannot_express_is_refused_by_name(tmp_path):
    def own():
        layers = tf.keras.layers
        return tf.keras.Sequential([layers.LayerNormalization(), layers.Dense(1)])

    dated = TABLE.assign(seen="2024-01-0" + (1 + TABLE["id"] % 9).astype(str))
    for table, model, name in (
        (dated, "auto", r"'seen' \(dates\)"),
        (TABLE, own, "LayerNormalization"),
    ):
        with pytest.raises(cdp.InputError, match=name):
            fit(table, model=model, rounds=1).model.export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", ["linear", "curves"])
def test_a_linear_model_predicts_without_tensorflow(model, tmp_path):
    trained = fit(out=tmp_path, model=model).model
    NEW.to_csv(rows := tmp_path / "new.csv", index=False)
    code = (
        "import sys, numpy, tff_clientdp as cdp;"
        "numpy.save(sys.argv[3], cdp.load_model(sys.argv[1]).predict(sys.argv[2]));"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path, rows, tmp_path / "said.npy"], check=True)
    features = encode_rows(trained.encoding, rows)[:]
    mean, deviation = trained.target_scale
    by_keras = mean + deviation * trained.keras(features).numpy()[:, 0]
    np.testing.assert_allclose(np.load(tmp_path / "said.npy"), by_keras, atol=1e-2)


def test_a_loaded_model_outlives_its_file_and_follows_its_keras_weights(tmp_path):
    fit(out=tmp_path)
    model = cdp.load_model(tmp_path)
    (tmp_path / "model.keras").unlink()
    assert np.ptp(model.predict(NEW)) > 10
    model.keras.set_weights([0 * each for each in model.keras.get_weights()])
    assert np.ptp(model.predict(NEW)) == 0


def test_a_table_model_with_a_hidden_layer_is_left_to_keras(tmp_path):
    trained = fit(out=tmp_path, model="mlp", rounds=3).model
    np.testing.assert_allclose(cdp.load_model(tmp_path).predict(NEW), trained.predict(NEW), 1e-6)
