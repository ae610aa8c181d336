"""One client's cells must not remove, merge, change or expose another client."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load(table, **options):
    options = {"protect_everyone": False} | options
    return cdp.from_table(table, client_column="id", label_column="y", **options)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(300) // 2,
            "note": rng.choice(["calm", "restless"], 300),
            "x": rng.normal(size=300) / 1000,
            "y": rng.choice(["no", "yes"], 300),
        }
    )


def write_unquoted(frame, path, separator=","):
    lines = [separator.join(map(str, row)) for row in [frame.columns, *frame.to_numpy()]]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("order", ["id note x y", "note id y", "id y note", "id note y"])
@pytest.mark.parametrize("cells", [('"', '"'), ('"tall', '6 foot 2"'), ('"\nsee below', '"')])
@pytest.mark.parametrize("names", [False, True])
@pytest.mark.parametrize("everyone", [False, True])
def test_stray_quotes_that_swallow_rows_are_refused(frame, tmp_path, order, cells, names, everyone):
    if names:
        frame["id"] = [chr(97 + i // 26) + chr(97 + i % 26) for i in frame["id"]]
    frame.loc[[10, 50], "note"] = cells
    with pytest.raises(cdp.InputError, match=r"quote in row 12 runs on to row 5[23]"):
        load(write_unquoted(frame[order.split()], tmp_path / "t.csv"), protect_everyone=everyone)


@pytest.mark.parametrize("everyone", [False, True])
def test_stray_quotes_in_adjacent_rows_or_in_ids_are_refused(frame, tmp_path, everyone):
    for column in ("note", "id"):
        spoilt = frame.astype(str)
        spoilt.loc[[11, 12], column] = '"'
        with pytest.raises(cdp.InputError, match="row 13 runs on to row 14"):
            load(write_unquoted(spoilt, tmp_path / "t.tsv", "\t"), protect_everyone=everyone)


@pytest.mark.parametrize("order", ["id note x y", "note id y", "id y note", "id note y"])
def test_honest_texts_of_several_lines_are_read(frame, tmp_path, order):
    frame = frame[order.split()].copy()
    frame.loc[:3, "note"] = [
        "Dear all,\n\nGood, cheap, fast\nThanks, Ann",
        "Flat 2, Soho\r\n12, High Street",
        'He said "no",\nthen, later, at 5, "yes"\n',
        "one, two, three\nfour, five, six",
    ]
    frame.to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_allclose(load(tmp_path / "t.csv").features, load(frame).features, atol=1e-6)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["1", "1.0"], "'1' and '1.0'"),
        (["1,0", "1"], "'1,0' and '1'"),
        (["100000", "1e+05"], "'100000' and '1e.05'"),
        (["1.23450E+15", "2"], "'1.23450E.15' has been rounded"),
        (["1,23E+11", "2"], "rounded"),
        (["9007199254740992.0", "2.0"], "rounded"),
        (np.array([2.0**53, 2]), "'9007199254740992' has been rounded"),
        (np.array([2**24, 2], np.float32), "'16777216' has been rounded"),
    ],
)
def test_ids_spoilt_by_floating_point_are_refused(ids, message):
    with pytest.raises(cdp.InputError, match=message):
        load(pd.DataFrame({"id": ids, "x": [1, 2], "y": [0, 1]}))
    with pytest.raises(cdp.InputError, match=message):
        cdp.from_arrays([1, 2], [0, 1], ids)


@pytest.mark.parametrize(
    "ids", [["007", "7"], ["1.0", "2.0"], ["1.1", "1.10"], ["1e+05", "12e345"], [2**60, 2**60 + 1]]
)
def test_ids_that_are_exact_stay_apart(ids):
    assert cdp.from_arrays([1, 2], [0, 1], ids, test=([1, 2], [0, 1])).clients == 2


@pytest.mark.parametrize("cell", ["?", ""])
@pytest.mark.parametrize("column", ["x", "count", "whole", "price", "flag", "y"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_protected_cell_changes_nothing_through_pandas_types(frame, column, cell, task):
    rng = np.random.default_rng(1)
    counts = rng.integers(0, 900, 300)
    frame = frame.assign(count=counts, whole=counts / 1, flag=counts > 400)
    frame["price"] = [f"{count / 4:.3f}" for count in counts]
    frame["y"] = counts % 2 / 1 if task == "classification" else rng.normal(size=300) / 1000
    frame = frame.astype(str)

    def through_pandas():
        return load(pd.read_csv(io.StringIO(frame.to_csv(index=False))))

    before = through_pandas()
    frame.loc[0, column] = cell
    after = through_pandas()
    assert (after.fitted, after.public_facts) == (before.fitted, before.public_facts)
    assert after.features[0].tolist() != before.features[0].tolist(), "row 0 must be protected"
    np.testing.assert_array_equal(after.features[-200:], before.features[-200:])
    np.testing.assert_array_equal(after.test_features, before.test_features)


def test_the_facts_say_what_a_frame_leaves_open(frame, tmp_path):
    assert any("pandas" in fact for fact in load(frame).public_facts)
    assert not any("pandas" in f for f in load(write_unquoted(frame, tmp_path / "t")).public_facts)


def wards(holders):
    """Test rows in which `holders` clients, of ten rows each, have the ward "isolation"."""
    ids = np.arange(200) // 10
    ward = np.where(ids < holders, "Isolation", "general")
    return pd.DataFrame({"id": ids + 1000, "note": ward, "y": np.where(ids < holders, "tb", "no")})


@pytest.mark.parametrize(
    ("holders", "options", "shared"),
    [
        (4, {}, []),
        (5, {}, ["isolation", "tb"]),
        (1, {"public_columns": "Note"}, ["isolation"]),
        (1, {"public_columns": ["y"]}, ["tb"]),
        (1, {"classes": ["no", "tb"]}, ["tb"]),
    ],
)
def test_only_what_five_test_clients_hold_is_shareable(frame, holders, options, shared):
    data = load(frame.drop(columns="x").assign(y="no"), test=wards(holders), **options)
    text = json.dumps([{"encoding": data.encoding} | data.shareable, data.public_facts])
    assert [word for word in ("isolation", "tb") if word in text] == shared
    assert data.classes == ("no", "tb")


def test_without_ids_test_rows_are_counted_and_that_is_said(frame):
    table, test = frame.drop(columns="x").assign(y="no"), wards(1).drop(columns="id")
    assert "isolation" in str(load(table, test=test[5:]).encoding)
    assert "isolation" not in str((data := load(table, test=test[6:])).encoding)
    assert "each of its rows counts as a client" in data.notices[0]


def test_the_terminal_alone_says_how_many_are_unprotected(frame, capsys):
    data = load(frame)
    assert f"{150 - data.clients} of the 150 clients are held out" in data.notices[0]
    assert "--no-protect-everyone" in data.notices[0]
    assert capsys.readouterr() == ("", "".join(f"note: {each}\n" for each in data.notices))


def test_no_fact_depends_on_the_number_of_clients(frame):
    few, many = load(frame[:200]), load(frame)
    assert few.public_facts == many.public_facts and not few.ids_are_public
    assert load(frame, test_fraction=1e-9, classes=["no", "yes"]).ids_are_public


def write_sites(frame, folder):
    folder.mkdir()
    for name, rows in frame[:60].groupby("id"):
        write_unquoted(rows.drop(columns="id"), folder / f"{name}.csv")
    return folder


@pytest.mark.parametrize("text", ["note,x,y\n", "Notes\ny;x;note\nno;?;odd\nno;1e9;\n"])
def test_one_clients_file_changes_nothing_for_the_others(frame, tmp_path, text):
    folder = write_sites(frame, tmp_path / "sites")
    before = cdp.from_table(folder, label_column="y", protect_everyone=False)
    (folder / "0.csv").write_text(text)
    after = cdp.from_table(folder, label_column="y", protect_everyone=False)
    assert (after.fitted, after.public_facts) == (before.fitted, before.public_facts)
    others = np.arange(1, before.clients)
    np.testing.assert_array_equal(*(d.features[d.partition.rows(others)] for d in (before, after)))


def test_stray_quotes_are_refused_in_compressed_files_and_in_folders(frame, tmp_path):
    frame.loc[[10, 50], "note"] = '"'
    plain = write_unquoted(frame, tmp_path / "t.csv")
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    for source in (tmp_path / "t.csv.gz", tmp_path):
        with pytest.raises(cdp.InputError, match="quote in row 12 runs on to row 52"):
            load(source)


def test_spoilt_ids_are_refused_in_every_format(tmp_path):
    table = pd.DataFrame({"id": [1234567890123450, 2], "x": [1, 2], "y": [0, 1]})
    table.to_excel(tmp_path / "t.xlsx", index=False)
    table.assign(id=[2.0**53, 2]).to_parquet(tmp_path / "t.parquet")
    for name in ("t.xlsx", "t.parquet"):
        with pytest.raises(cdp.InputError, match="has been rounded"):
            load(tmp_path / name)
    users = {name: {"x": [1], "y": [0]} for name in ("1", "1.0")}
    (tmp_path / "t.json").write_text(json.dumps({"users": list(users), "user_data": users}))
    for source in (tmp_path / "t.json", write_sites(table.assign(id=list(users)), tmp_path / "s")):
        with pytest.raises(cdp.InputError, match="one number spelt in two ways"):
            cdp.from_table(source, label_column="y", protect_everyone=False)


def test_one_files_types_do_not_round_anothers_ids(frame, tmp_path):
    frame[:2].assign(id=[2**60, 2**60 + 1]).to_parquet(tmp_path / "a.parquet")
    frame[:1].assign(id=0.5).to_parquet(tmp_path / "b.parquet")
    assert load(tmp_path, test=frame.drop(columns="id")).clients == 3


def test_no_cell_moves_a_dealt_row_and_the_facts_name_the_unit(frame):
    table = frame.drop(columns="id")
    before = cdp.from_table(table, label_column="y", clients=20, protect_everyone=False)
    table.loc[0] = ["other", 5.0, None]
    after = cdp.from_table(table, label_column="y", clients=20, protect_everyone=False)
    assert (after.fitted, after.public_facts) == (before.fitted, before.public_facts)
    others = np.flatnonzero(before.partition.sizes() == after.partition.sizes())
    assert len(others) == 19
    np.testing.assert_array_equal(*(d.features[d.partition.rows(others)] for d in (before, after)))
    assert "A person with several rows" in before.public_facts[0]


def test_one_files_format_cannot_decide_how_the_others_are_read(frame, tmp_path):
    folder = write_sites(frame, tmp_path / "sites")
    frame[:0].drop(columns="id").to_parquet(folder / "odd.parquet")
    with pytest.raises(cdp.InputError, match=r"odd\.parquet has typed columns"):
        cdp.from_table(folder, label_column="y", protect_everyone=False)
