"""One table gives the same data in every format, or a message that names the cause."""

import json
import math
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tff_clientdp import InputError, from_arrays, from_table
from tff_clientdp.runs.storage.stored_tables import as_fitted
from tff_clientdp.tables import cells
from tff_clientdp.tables.reading import read_table
from tff_clientdp.tables.reading import source as limits
from tff_clientdp.tables.table import TEXT, DataWarning, Table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frame():
    rng, rows = np.random.default_rng(0), 120
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, rows), "D")
    return pd.DataFrame(
        {
            "id": [f"c{row // 4:02}" for row in range(rows)],
            "day": days,
            "seen": days + pd.to_timedelta(rng.integers(0, 3, rows) * 7, "h"),
            "x": rng.uniform(-9, 9, rows).round(2),
            "visits": pd.Series(rng.integers(0, 9, rows), dtype="Int64").mask(days.day < 9),
            "smokes": rng.random(rows) < 0.5,
            "city": rng.choice(["Oslo", "São Paulo", None], rows),
            "y": rng.random(rows) < 0.5,
        }
    )


def load(table, **options):
    return from_table(
        table, **{"client_column": "id", "label_column": "y", "protect_everyone": False} | options
    )


def save(frame, name, **options):
    kind = {"parquet": frame.to_parquet, "xlsx": frame.to_excel}.get(name.rpartition(".")[2])
    (kind or frame.to_csv)(name, index=False, **options)
    return name


def save_folder(frame, tmp_path, endings=("csv",), drop=("id",)):
    (tmp_path / "sites").mkdir(exist_ok=True)
    for number, (name, rows) in enumerate(frame.groupby("id")):
        save(rows.drop(columns=list(drop)), f"sites/{name}.{endings[number % len(endings)]}")
    return "sites"


def save_leaf(path, users):
    held = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    path.write_text(json.dumps({"users": list(users), "user_data": held}))
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"t.{ending}", {}) for ending in ("parquet", "csv.gz", "csv.bz2", "csv.xz", "zip")),
        ("t.tsv.gz", {"sep": "\t"}),
        ("t.xlsx", {"startrow": 2, "startcol": 1}),
    ],
)
def test_every_format_gives_the_same_data(frame, name, options):
    expected = load(save(frame, "t.csv")).fingerprint()
    assert load(save(frame, name, **options)).fingerprint() == expected == load(frame).fingerprint()
    assert load(frame, test=name).fingerprint() == load(frame, test="t.csv").fingerprint()


def test_parquets_own_types_read_as_their_text(frame):
    stored = frame.astype({"x": "float32"}).assign(
        day=frame["day"].dt.date,
        seen=frame["seen"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        price=[Decimal(row) / 8 for row in range(len(frame))],
    )
    stored.set_index("id").to_parquet("indexed.parquet")
    stored.set_axis(frame.index[::-1].tolist()).to_parquet("numbered.parquet")
    found = {load(name).fingerprint() for name in ("indexed.parquet", "numbered.parquet")}
    assert found == {load(save(stored, "t.csv")).fingerprint()}


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx"])
def test_a_stored_number_has_no_decimal_mark(frame, name):
    frame = frame.assign(x=frame["x"] + 0.001)[:40]
    found = load(save(frame, name), decimal=",").features
    np.testing.assert_allclose(found, load(frame).features, atol=1e-5)


def test_a_workbook_has_one_sheet_with_cells_and_may_have_a_title(frame):
    def write(notes):
        with pd.ExcelWriter("t.xlsx") as book:
            pd.DataFrame(notes).to_excel(book, sheet_name="Notes")
            frame[:40].to_excel(book, sheet_name="Visits", index=False, startrow=2)
            book.sheets["Visits"]["A1"] = "Visits, 2024"
        return "t.xlsx"

    assert load(write([])).fingerprint() == load(frame[:40]).fingerprint()
    with pytest.raises(InputError, match=r"several sheets.*'Notes', 'Visits'"):
        load(write(["see Ann"]))


def test_an_encoding_must_be_named(frame):
    save(frame, "t.csv", encoding="cp1252")
    assert load("t.csv", encoding="cp1252").fingerprint() == load(frame).fingerprint()
    for encoding, message in ((None, "--encoding"), ("rot13", "no text encoding")):
        with pytest.raises(InputError, match=message):
            load("t.csv", encoding=encoding)


@pytest.mark.parametrize("drop", [["id"], []])
def test_a_folder_has_a_file_for_each_client(frame, tmp_path, drop):
    folder = save_folder(frame, tmp_path, ("csv", "csv.gz"), drop)
    (tmp_path / "sites/.DS_Store").touch()
    (tmp_path / "sites/README.md").touch()
    with pytest.warns(DataWarning, match="left out: 'README.md'"):
        data = load(folder, client_column=None)
    assert data.fingerprint() == load(frame).fingerprint()
    if drop:
        with pytest.raises(InputError, match="no column 'id'"):
            load(folder)
    else:
        assert load(folder).fingerprint() == data.fingerprint()


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("c.csv", "x,y\n1,no\n2,maybe\n", {}, "row 3 of c.csv: 'maybe'"),
        ("c.csv", "z,y\n1,no\n", {}, "c.csv has the column 'x', 'z'"),
        ("a.tsv", "x,y\n1,no\n", {}, "both a.csv and a.tsv"),
        ("c.csv", "x,y\n1,no\n", {"clients": 2}, "its own clients"),
        ("c.csv", "x,y\n1,no\n", {"test": "c.csv"}, "also be read as a client"),
    ],
)
def test_refusals_of_a_folder(tmp_path, name, text, options, message):
    (tmp_path / "a.csv").write_text("x,y\n1,no\n")
    (tmp_path / name).write_text(text)
    test = pd.DataFrame({"x": [1, 2], "y": ["no", "yes"]})
    with pytest.raises(InputError, match=message):
        load(".", client_column=None, **{"test": test} | options)


def test_leaf_is_a_table_in_a_file_or_a_folder(frame, tmp_path):
    frame = frame.assign(x0=frame["x"], x1=frame["visits"].astype(float))[["id", "x0", "x1", "y"]]
    users = {
        name: (rows[["x0", "x1"]].to_numpy(object, na_value=None).tolist(), rows["y"].tolist())
        for name, rows in frame.groupby("id")
    }
    (tmp_path / "train").mkdir()
    for part in (0, 1):
        save_leaf(tmp_path / f"train/{part}.json", dict([*users.items()][15 * part :][:15]))
    found = {
        from_table(s, numeric_columns="x0", protect_everyone=False).fingerprint()
        for s in ("train", save_leaf(tmp_path / "t.json", users))
    }
    assert found == {load(frame).fingerprint()}


def test_leafs_texts_and_empty_users(tmp_path):
    texts = (["to be", "or not", "is it"] * 5, [" ", "e", "?"] * 5)
    test = save_leaf(tmp_path / "test.json", dict.fromkeys("vwxyz", texts))
    data = from_table(save_leaf(tmp_path / "t.json", {"a": texts, "b": ([], [])}), test=test)
    assert data.partition.sizes().tolist() == [15, 0]
    assert data.classes == ("e", "question mark", "space")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1, 2], [3]], [0, 1], "'x' must hold an array"),
        ([[1, 2]], [[0]], "'y' must hold one value"),
        ([[1, 2]], [0, 1], "lists of one length"),
    ],
)
def test_refusals_of_leaf(tmp_path, x, y, message):
    with pytest.raises(InputError, match=message):
        from_table(save_leaf(tmp_path / "t.json", {"a": (x, y)}), protect_everyone=False)


def test_a_table_without_ids_is_dealt_evenly(frame):
    frame = frame.drop(columns="id")
    data = from_table(frame, label_column="y", clients=10, protect_everyone=False)
    sizes = data.partition.sizes()
    assert (len(sizes), np.ptp(sizes), sizes.sum() + len(data.test_labels)) == (10, 1, 120)
    assert 15 < len(data.test_labels) < 35
    stored = from_table(
        save(frame, "t.parquet"), label_column="y", clients=10, protect_everyone=False
    )
    assert stored.fingerprint() == data.fingerprint()
    given = from_table(frame, label_column="y", clients=10, test=frame)
    assert given.partition.sizes().tolist() == [12] * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"client_column": None}, "--client-column.*--clients N"),
        ({"client_column": None, "clients": 120}, "fewer clients"),
        ({"client_column": None, "clients": 0}, "clients must be"),
        ({"clients": 5}, "no ids"),
        ({"label_column": None}, "--label-column"),
    ],
)
def test_clients_and_labels_must_be_named(frame, options, message):
    with pytest.raises(InputError, match=message):
        load(frame, **options)


@pytest.mark.parametrize("ending", ["parquet", "xlsx", "csv.gz", "bz2", "xz", "zip", "json", "pkl"])
def test_a_damaged_or_foreign_file_is_named(tmp_path, ending):
    (tmp_path / f"t.{ending}").write_text("id,x,y\na,1,no\n")
    with pytest.raises(InputError, match=rf"t\.{ending} (can't be read|is in a format)"):
        load(f"t.{ending}")


def test_a_zip_holds_one_file(frame):
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write(save(frame, "t.parquet"))
        archive.writestr("__MACOSX/._t.parquet", "")
    assert load("t.zip").fingerprint() == load(frame).fingerprint()
    with zipfile.ZipFile("t.zip", "a") as archive:
        archive.writestr("u.csv", "")
    with pytest.raises(InputError, match="holds 2 files"):
        load("t.zip")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.zip", "t.xlsx", "t.parquet"])
def test_unpacking_is_bounded(tmp_path, monkeypatch, name):
    notes = [f"{row if 'xlsx' in name else ''}{'a' * 9000}" for row in range(30)]
    save(pd.DataFrame({"note": notes}), name)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 100_000)
    assert (tmp_path / name).stat().st_size < 100_000
    with pytest.raises(InputError, match="100,000 bytes, once unpacked"):
        read_table(name, ["note"])


@pytest.mark.parametrize(
    ("text", "found", "lines"),
    [
        ("x,z\n1,2\n,\n\n3,4\n,\n\n", ["1", "", "3", ""], [2, 3, 5, 6]),
        ('x\n1\n\n\n3\n""\n\n\n', ["1", "", "", "3", ""], [2, 3, 4, 5, 6]),
    ],
)
def test_empty_rows_can_be_kept(tmp_path, text, found, lines):
    (tmp_path / "t.csv").write_text(text)
    kept = read_table("t.csv", ["x"], keep_empty_rows=True).frame["x"]
    assert (kept.tolist(), kept.index.tolist()) == (found, lines)
    assert read_table("t.csv", ["x"]).frame["x"].tolist() == ["1", "3"]


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_empty_rows_can_be_kept_in_any_format(name):
    save(pd.DataFrame({"x": [1, None, 3], "z": ["a", None, "b"]}), name)
    kept = read_table(name, ["x"], keep_empty_rows=True).numbers("x", cells.read_number, ".")
    np.testing.assert_array_equal(kept, [1, math.nan, 3])
    assert len(read_table(name, ["x"])) == 2
    with pytest.raises(InputError, match="no column 'w'"):
        read_table(name, ["x", "w"], keep_empty_rows=True)


@settings(deadline=None, derandomize=True, database=None, max_examples=40)
@given(st.lists(st.floats().map(repr) | st.text("0123456789.,-+e\n\0", max_size=6), min_size=9))
def test_numbers_read_all_at_once_are_those_read_one_by_one(texts):
    texts += ["1.234", "1,234", "-0", "007", "9007199254740993", "1e400", "2.5 kg"]
    table = Table.of("t", ["x"], [pd.array(texts, pd.ArrowDtype(TEXT))], range(len(texts)))
    for mark in (".", ",", None):
        found = table.numbers("x", cells.read_measure, mark).tolist()
        assert repr(found) == repr([cells.read_measure(text, mark) for text in texts])


def test_spellings_of_yes_and_no_are_two_classes():
    labels = ["yes", "no", "yes", "no", "TRUE", "FALSE", "1", "0"]
    with pytest.warns(DataWarning, match="two classes 'no', 'yes'"):
        data = from_arrays([1, 2, 3], ["Y", "0.0", "true"], list("abc"), test=(range(8), labels))
    assert (data.classes, data.labels.tolist()) == (("no", "yes"), [1, 0, 1])
    assert data.test_labels.tolist() == [1, 0] * 4


def test_a_run_of_format_1_keeps_its_spellings_apart():
    labels = ["yes", "no", "TRUE", "0"]
    data = from_arrays(range(4), labels, list("abcd"), test=(range(4), labels))
    assert as_fitted(data, None).classes == ("0", "no", "TRUE", "yes")


def test_further_classes_are_not_merged():
    assert len(from_arrays([1], ["T"], ["a"], test=(range(3), list("TFN"))).classes) == 3
    with pytest.warns(DataWarning, match="'TRUE', 'yes' are two classes"):
        from_arrays([1], ["yes"], ["a"], test=(range(3), ["yes", "TRUE", "maybe"]))


def test_columns_stored_as_categories_are_known(frame):
    frame = frame.assign(zip=pd.Categorical(frame.index % 3 + 10_000))
    assert read_table(frame, []).categorical == {"zip"}
    assert read_table(save(frame, "t.parquet"), []).categorical == {"zip"}
    parquet.write_table(pa.table({"Zip": pa.array(["1", "2"]).dictionary_encode()}), "t.parquet")
    assert read_table("t.parquet", []).categorical == {"zip"}
