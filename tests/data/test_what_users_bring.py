"""Files as other programs write them: arrays in cells, odd spellings, and misleading columns."""

import json
from datetime import datetime

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
IMAGES = RNG.random((60, 8, 8)).astype(np.float32)
IDS, LABELS = [f"u{n // 3:02}" for n in range(60)], (IMAGES[:, 0, 0] > 0.5).astype(int)
FRAME = pd.DataFrame({"id": IDS, "age": RNG.normal(size=60).round(3), "label": LABELS})
COLUMNS = {"client_column": "id", "label_column": "label"}
QUIET = cdp.Execution(progress=False)


def load(path, **options):
    return cdp.from_table(path, test=path, **COLUMNS | options)


def train(data, **settings):
    return cdp.train(data, cdp.Settings(**{"epsilon": 3, "seed": 0} | settings), execution=QUIET)


def as_leaf(path, inputs, labels):
    users = {name: {"x": [], "y": []} for name in IDS}
    for name, x, y in zip(IDS, inputs, labels, strict=True):
        users[name]["x"].append(x)
        users[name]["y"].append(y)
    path.write_text(json.dumps({"users": list(users), "user_data": users}))
    return path


def with_images(kind, folder):
    frame, path = FRAME.drop(columns="age").assign(x=IMAGES.tolist()), folder / f"table.{kind}"
    if kind == "json":
        return as_leaf(path, IMAGES.tolist(), LABELS.tolist()), {}
    if kind == "h5":
        with h5py.File(path, "w") as file:
            for name, rows in frame.groupby("id").indices.items():
                file[f"examples/{name}/pixels"], file[f"examples/{name}/label"] = (
                    IMAGES[rows],
                    LABELS[rows],
                )
        return path, {}
    if kind == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    elif kind == "parquet":
        frame.to_parquet(path)
    elif kind == "pq":
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(IMAGES)
        parquet.write_table(pa.table({"id": IDS, "label": LABELS, "x": tensors}), path)
    return frame if kind == "frame" else path, COLUMNS


@pytest.mark.parametrize("kind", ["json", "h5", "jsonl", "parquet", "pq", "frame"])
def test_an_array_in_a_cell_keeps_its_order_values_and_shape(kind, tmp_path):
    source, columns = with_images(kind, tmp_path)
    data = cdp.from_table(source, test=source, **columns)
    np.testing.assert_array_equal(data.features, IMAGES)
    assert data.labels.tolist() == LABELS.tolist() and data.clients == 20


@pytest.mark.slow
def test_flat_images_train_a_cnn_that_predicts_from_the_file(tmp_path, blank_pictures):
    path = as_leaf(tmp_path / "leaf.json", IMAGES.reshape(60, -1).tolist(), LABELS.tolist())
    flags = ["--data", str(path), "--out"]
    training = ["--model", "cnn", "--rounds", "1", "--test-data", str(path), "--quiet"]
    assert main(["train", *flags, str(tmp_path / "run"), *training]) == 0
    assert main(["predict", str(tmp_path / "run"), *flags, str(tmp_path / "out.csv")]) == 0
    model = cdp.load_model(tmp_path / "run")
    expected = model.predict_proba(IMAGES.reshape(60, -1))[:, 1]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["probability_1"], expected, 1e-5)
    with pytest.raises(cdp.InputError, match=r"shape \(64,\), not \(3,\)"):
        model.predict(np.zeros((2, 3)))


def test_a_vector_beside_other_columns_is_learnt_from_whatever_its_scale():
    vectors = RNG.normal(size=(3000, 6))
    frame = pd.DataFrame(
        {"id": range(3000), "age": RNG.normal(size=3000), "v": list(1e3 * vectors)}
    )
    frame["label"] = vectors[:, 4] > 0
    predicted = train(cdp.from_table(frame, **COLUMNS)).model.predict(frame)
    assert predicted.dtype == bool and np.mean(predicted == frame["label"]) > 0.9


@pytest.mark.parametrize(
    "cells", [[{"a": 1}] * 60, [["x"]] * 60, [[1.0]] * 59 + [[1.0, 2.0]], [[1.0]] * 59 + [None]]
)
def test_other_nested_columns_are_refused_by_name_or_ignored(cells, tmp_path):
    FRAME.assign(odd=cells).to_parquet(path := tmp_path / "table.parquet")
    with pytest.raises(cdp.InputError, match=r"'odd' must hold an array.*--ignore-columns"):
        load(path)
    np.testing.assert_array_equal(load(path, ignore_columns=["odd"]).features, load(FRAME).features)


@pytest.mark.slow
def test_leafs_windows_of_text_are_sequences_whose_labels_keep_their_case(tmp_path):
    text = "To be, or not to be? That is the question. " * 3
    windows, nexts = zip(*((text[n : n + 20], text[n + 20]) for n in range(60)), strict=True)
    path = as_leaf(tmp_path / "leaf.json", windows, nexts)
    data = cdp.from_table(path, test=path)
    assert bytes(data.features[0].astype(np.uint8)).decode() == windows[0]
    spelt = [{" ": "space", "?": "question mark"}.get(each, each) for each in nexts]
    assert [data.classes[label] for label in data.labels] == spelt and {"T", "t"} <= {*spelt}
    model = train(data, clipping="none", rounds=20).model
    assert np.mean(model.predict(path) == spelt) > 0.7
    with pytest.raises(cdp.InputError, match="not for the user 'u19'"):
        cdp.from_table(as_leaf(path, [*windows[:-1], "short"], nexts))


def test_json_records_and_hives_folders_read_as_the_table(tmp_path):
    frame = FRAME.assign(city=["Oslo", "São Paulo/x"] * 30)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "b.json", orient="records", lines=True)
    frame.to_json(tmp_path / "c.json", orient="records")
    frame.to_parquet(tmp_path / "hive", partition_cols=["city", "label"])
    (tmp_path / "hive" / "_SUCCESS").touch()
    wanted = load(frame)
    for name in ("a.jsonl", "b.json", "c.json", "hive"):
        data = load(tmp_path / name)
        assert data.encoding == wanted.encoding and data.clients == 20
        assert sorted(data.features[:].tolist()) == sorted(wanted.features[:].tolist())


def test_a_key_that_only_some_records_have_must_be_declared(tmp_path):
    rows = FRAME.to_dict("records")
    rows[7]["secret diagnosis"] = 1
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(cdp.InputError, match="only some records have the key 'secret diagnosis'"):
        cdp.from_table(path, **COLUMNS)
    data = cdp.from_table(path, ignore_columns=["secret diagnosis"], **COLUMNS)
    assert data.asked["features"] == ["age"]


def test_hdf5_follows_no_link_to_another_file(tmp_path):
    other, _ = with_images("h5", tmp_path)
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["examples"] = h5py.ExternalLink(other, "examples")
    with pytest.raises(cdp.InputError, match="not in TFF's form"):
        cdp.from_table(tmp_path / "link.h5")


@pytest.mark.parametrize("missing", ["\\N", ".", "<NA>", "NULL", "n/a"])
def test_one_spelling_of_missing_serves_ids_labels_and_features(missing):
    def read(gap):
        frame = FRAME.assign(city=["Oslo", "Rome", "Oslo"] * 20).astype(str)
        frame.loc[::4, "label"] = frame.loc[1::4, "city"] = frame.loc[2::4, "age"] = gap
        test = frame.copy()
        frame.loc[3:5, "id"] = gap
        return cdp.from_table(frame, test=test, **COLUMNS)

    spelt, blank = read(missing), read("")
    assert spelt.classes == ("0", "1") and spelt.clients == 19
    assert spelt.fingerprint() == blank.fingerprint()


def test_none_can_be_a_class_but_no_number():
    assert load(FRAME.assign(label=["None", "mild"] * 30)).classes == ("mild", "None")
    assert load(FRAME.assign(label=["None", "0", "1", "1"] * 15)).classes == ("0", "1")


def test_a_birth_with_two_digits_is_in_the_past_and_says_so():
    def born(years):
        return load(FRAME.assign(age=[f"15-Mar-{year}" for year in years]))

    with pytest.warns(UserWarning, match="two-digit year, taken as 1935 to 2034"):
        short = born(range(40, 100))
    np.testing.assert_array_equal(short.features, born(range(1940, 2000)).features)


def test_sparks_last_day_stays_in_9999(tmp_path):
    days = pa.array([datetime(9999, 12, 31), datetime(2020, 1, 1)], pa.timestamp("us"))
    path = tmp_path / "spark.parquet"
    parquet.write_table(
        pa.table({"end": days}), path, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read_table(path, ["end"]).distinct("end")[1] == ["9999-12-31", "2020-01-01"]


def test_merged_cells_are_filled_and_a_hidden_sheet_is_passed_over(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Visits"], list(FRAME), *FRAME.to_numpy().tolist()):
        book.active.append(row)
    for cells in ("A1:C1", *(f"A{top}:A{top + 2}" for top in range(3, 63, 3))):
        book.active.merge_cells(cells)
    book.create_sheet("lists").append(["yes", "no"])
    book["lists"].sheet_state = "hidden"
    book.save(tmp_path / "visits.xlsx")
    assert load(tmp_path / "visits.xlsx").fingerprint() == load(FRAME).fingerprint()


def test_a_long_cell_is_read_and_other_faults_get_their_real_cause(tmp_path):
    path = tmp_path / "table.csv"
    FRAME.assign(note=["a b " * 35_000] + ["c"] * 59).to_csv(path, index=False)
    assert len(read_table(path, ["id"]).frame["note"].iloc[0]) == 140_000
    for options, cause in (
        ({"encoding": "utf-16"}, "not UTF-8 text.*utf-16"),
        ({"encoding": "utf-16-le"}, "not UTF-8 text"),
        ({"header": False}, "lacks a header"),
    ):
        FRAME.to_csv(path, index=False, **options)
        with pytest.raises(cdp.InputError, match=cause):
            cdp.from_table(path, **COLUMNS)
    with path.open("wb") as file:
        file.truncate(int(4.2 * 2**30))
    with pytest.raises(cdp.InputError, match="more than 4,294,967,296 bytes"):
        cdp.from_table(path, **COLUMNS)


CODES = {
    "grades": ["K", "1", "2", "3"],
    "films": list(range(101, 121)),
    "jobs": [1110, 2211, 2310, 5120, 7412, 9111],
}


@pytest.mark.parametrize("protected", [False, True])
@pytest.mark.parametrize("name", CODES)
@pytest.mark.slow
def test_numbers_that_are_codes_are_learnt_from_as_categories(name, protected):
    rng, codes = np.random.default_rng(1), np.array(CODES[name])
    places = rng.integers(len(codes), size=12_000)
    frame = pd.DataFrame({"id": range(12_000), "code": codes[places], "label": places % 2})
    model = train(cdp.from_table(frame, protect_everyone=protected, **COLUMNS)).model
    assert np.mean(model.predict(frame) == frame["label"]) > 0.95


@pytest.mark.slow
def test_a_timestamps_hour_and_weekday_are_features():
    times = pd.Series(pd.date_range("2023-01-01", periods=5000, freq="97min"))
    demand = 10 * times.dt.hour.between(17, 21) - 5 * (times.dt.weekday == 6)
    frame = pd.DataFrame({"id": range(5000), "at": times.astype(str), "label": demand})
    model = train(cdp.from_table(frame, task="regression", **COLUMNS)).model
    assert np.std(model.predict(frame) - demand) < 0.5 * demand.std()


def test_paths_of_images_are_refused_and_a_copy_of_the_label_is_named():
    paths = [f"{('cat', 'dog')[label]}/{n}.jpg" for n, label in enumerate(LABELS)]
    with pytest.raises(cdp.InputError, match="'photo' holds paths of images"):
        cdp.from_table(FRAME.assign(photo=paths), **COLUMNS)
    with pytest.warns(UserWarning, match="'kind' repeats the label"):
        cdp.from_table(FRAME.assign(kind=np.where(LABELS, "dog", "cat")), **COLUMNS)


def test_predict_takes_another_notation_and_returns_the_users_own_type(tmp_path):
    frame = FRAME.assign(day=pd.date_range("2024-01-01", periods=60).astype(str))
    train(load(frame), rounds=2).model.save(tmp_path / "run")
    (tmp_path / "new.csv").write_text("age;day\n0,25;01/02/2024\n")
    flags = ["predict", str(tmp_path / "run"), "--data", str(tmp_path / "new.csv")]
    flags += ["--out", str(tmp_path / "out.csv"), "--decimal", ",", "--date-order", "dmy"]
    assert main(flags) == 0
    model = cdp.load_model(tmp_path / "run")
    wanted = model.predict_table(pd.DataFrame({"age": [0.25], "day": ["2024-02-01"]}))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv"), wanted, rtol=1e-6)
    with pytest.warns(UserWarning) as caught:
        model.predict(tmp_path / "new.csv")
    said = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    assert ["--decimal" in message for message in said] == [True, False]
    assert model.predict(frame).dtype == int
    assert train(load(frame.astype(str)), rounds=1).model.predict(frame).dtype.kind == "U"
