import json
import warnings

import numpy as np
import pandas as pd
import pytest

from tff_clientdp.data.table_loader import from_table
from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.runs.storage.stored_tables import encode_rows
from tff_clientdp.tables.reading import source as limits
from tff_clientdp.tables.table import DataWarning

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::ResourceWarning")


def public(**columns):
    """Two test rows, each often enough to be shared."""
    pair = pd.DataFrame({"x": [0.5, 4.5], "city": ["Oslo", "Rome"], "y": ["no", "yes"]} | columns)
    return pd.concat([pair] * 5, ignore_index=True)


TEST = public()


def load(table, **options):
    return from_table(
        table, **{"client_column": "id", "label_column": "y", "protect_everyone": False} | options
    )


def unwhitened(data):
    centre, whitening = (np.array(data.encoding[name]) / 2**16 for name in ("centre", "whitening"))
    return (data.features @ np.linalg.inv(whitening) + centre).round(4).tolist()


def rows(ids="ab", **columns):
    return pd.DataFrame({"id": list(ids), "x": 2.5, "city": "Oslo", "y": "no"} | columns)


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": [f"c{row % 20}" for row in range(100)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, 100), "D"),
            "x": rng.uniform(-9000, 9000, 100).round(2),
            "city": rng.choice(["Oslo", "São Paulo"], 100),
            "y": rng.choice(["no", "yes"], 100),
        }
    )


@pytest.fixture
def write(tmp_path):
    def write(text):
        path = tmp_path / "visits.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


def test_rows_are_grouped_by_id_and_the_id_is_no_feature():
    data = load(rows("abacab", x=[0.5, 2.5, 4.5, 6.5, 8.5, 10.5]), test=TEST)
    assert data.partition.sizes().tolist() == [3, 2, 1]
    first = [unwhitened(data)[row] for row in data.partition.rows(np.array([0]))]
    assert first == [[1, 0, -1], [1, 0, 1], [1, 0, 3]]
    assert (data.features.dtype, data.labels.dtype) == (np.float32, np.int32)
    assert data.classes == ("no", "yes")


def test_ids_are_text(write):
    data = load(write("id,x,y\n007,1,no\n7,1,no\n 7 ,1,no\n"), test=TEST)
    assert (data.name, data.partition.sizes().tolist()) == ("visits.csv", [1, 2])


def test_lookalike_ids_and_shared_clients_are_warned_of():
    with pytest.warns(PrivacyWarning, match="two clients"):
        assert load(rows("aA"), test=TEST).clients == 2
    with pytest.warns(PrivacyWarning, match="not protected"):
        load(rows(), test=public(id="a"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x,y\na,1,no\n\n ,1,no\n", "row 4: a blank is no client id"),
        ("who,x,y\na,1,no\n", "no column 'id'.*'who', 'x', 'y'"),
        ("id,x,y\na,1,no\nb,1\n", "row 3.*cell count of 2"),
        ("id,x,y\na,1,5,no\n", "row 2.*cell count of 4"),
        ('id,x,y\na,"1,no\nb,1,no\n', "row 2.*quote"),
        ("id,x,X ,y\na,1,1,no\n", "more than one column 'x'"),
        ("id,x,y\na,1,no\nTotal,1,\n", "row 3.*totals"),
        ("id,x,y\na,1,maybe\n", "column 'y', row 2: 'maybe' is not among the classes"),
        ("id,x,y\n", "no rows"),
        ("", "empty"),
        ("id,x,y\né,1,no\n".encode("latin-1"), "UTF-8"),
    ],
)
def test_refusals_name_the_file_and_the_cause(write, text, message):
    with pytest.raises(InputError, match=message) as raised:
        load(write(text), test=TEST)
    assert "visits.csv" in str(raised.value)


@pytest.mark.parametrize("cell", ["about 3", "inf", "1,5"])
def test_an_unreadable_number_is_missing_and_its_place_is_named(write, cell):
    with pytest.warns(DataWarning, match=f"visits.csv, column 'x', row 2: '{cell}'"):
        data = load(write(f'id,x,city,y\na,"{cell}",Oslo,no\n'), test=TEST)
    assert unwhitened(data) == [[1, 0, 0]]


def csv(frame, **options):
    return frame.to_csv(**{"index": False} | options)


UNTIDY = {
    "plain": csv,
    "tabs": lambda f: csv(f, sep="\t"),
    "european": lambda f: csv(f, sep=";", decimal=",", date_format="%d.%m.%Y"),
    "bom and crlf": lambda f: "\ufeff" + csv(f, lineterminator="\r\n"),
    "titles": lambda f: 'sep=,\n"Visits, 2024\n# a,b,c,d,e,f,g\n\n' + csv(f),
    "empty rows": lambda f: csv(f).replace("\n", "\n \n,,,,\n"),
    "trailing separator": lambda f: csv(f).replace("\n", ",\n"),
    "padding": lambda f: csv(f).replace(",", " , "),
    "header case": lambda f: csv(f.rename(columns=str.upper)),
    "category case": lambda f: csv(f.assign(city=f.city.str.upper().where(f.x > 0, f.city))),
    "decomposed": lambda f: csv(f.assign(city=f.city.str.normalize("NFD").where(f.x > 0, f.city))),
    "thousands": lambda f: csv(f.assign(x=f.x.map("{:,.2f}".format))),
    "day first": lambda f: csv(f, date_format="%d/%m/%Y"),
    "month first": lambda f: csv(f, date_format="%m/%d/%Y"),
    "month name": lambda f: csv(f, date_format="%d %b %Y"),
    "column order": lambda f: csv(f.iloc[:, ::-1]),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_an_untidy_file_reads_like_its_frame(frame, write, name):
    clean, untidy = load(frame), load(write(UNTIDY[name](frame)))
    for field in ("features", "labels", "test_features", "test_labels"):
        np.testing.assert_array_equal(getattr(untidy, field), getattr(clean, field))


@pytest.mark.parametrize(
    ("cells", "option", "spread"),
    [
        (["1,002", "2"], {"decimal": "."}, 500),
        (["1,002", "2"], {"decimal": ","}, 0.499),
        (["01/02/2024", "01/04/2024"], {"date_order": "dmy"}, 30),
        (["01/02/2024", "01/04/2024"], {"date_order": "mdy"}, 1),
    ],
)
def test_ambiguous_notation_needs_an_option(cells, option, spread):
    table, test = rows(x=cells), public(x=cells)
    with pytest.raises(InputError, match=next(iter(option))):
        load(table, test=test)
    assert load(table, test=test, **option).encoding["columns"][1]["scale"] == pytest.approx(spread)


@pytest.mark.parametrize(
    "record",
    [
        {"x": 1e30},
        {"x": None},
        {"x": "1,000.5"},
        {"city": "Lima"},
        {"city": "Oslo\0x"},
        {"y": "NO"},
    ],
)
def test_one_client_changes_nothing_for_the_others(frame, record):
    warnings.simplefilter("ignore", DataWarning)
    newcomer = pd.DataFrame([dict(frame.iloc[0]) | {"id": "newcomer"} | record], dtype=object)
    before, after = load(frame), load(pd.concat([newcomer, frame.astype(object)]))
    assert after.clients == before.clients + 1
    assert (after.encoding, after.classes) == (before.encoding, before.classes)
    assert after.public_facts == before.public_facts
    np.testing.assert_array_equal(after.features[1:], before.features)
    np.testing.assert_array_equal(after.labels[1:], before.labels)


def test_held_out_clients_ignore_row_order_and_are_not_counted(frame):
    data, shuffled = load(frame), load(frame.sample(frac=1, random_state=0))
    assert data.encoding == shuffled.encoding
    assert data.clients + len(data.test_labels) / 5 == 20
    assert sorted(data.test_features[:].tolist()) == sorted(shuffled.test_features[:].tolist())


@pytest.mark.parametrize(("fraction", "clients"), [(1e-9, 19), (1 - 1e-9, 1)])
def test_one_client_is_always_held_out_and_one_kept(frame, fraction, clients):
    data = load(frame, test_fraction=fraction)
    assert (data.clients, len(data.test_labels)) == (clients, 5 * (20 - clients))
    assert "ids as public" in data.public_facts[0]


@pytest.mark.parametrize(
    ("columns", "message", "features"),
    [
        ({"x": [2.5, None]}, "'x', row 1: a blank is a missing value", [1, 0, 0]),
        ({"x": [2.5, -1e9]}, "'x', row 1.*100 deviations", [1, 0, -3]),
        ({"city": ["Oslo", "Lima"]}, "'city', row 1: 'Lima' is a rare category", [0, 0, 0]),
    ],
)
def test_values_that_do_not_fit_follow_a_rule_with_a_warning(columns, message, features):
    with pytest.warns(DataWarning, match=message):
        assert unwhitened(load(rows(**columns), test=TEST))[1] == features


def test_missing_values_get_a_flag_only_if_the_test_data_has_some():
    with pytest.warns(DataWarning):
        data = load(rows(x=[3, None]), test=public(x=[2, None]))
    assert [row[2:] for row in unwhitened(data)] == [[1, 0], [0, 1]]


def test_a_client_without_labels_is_empty_but_counted():
    with pytest.warns(DataWarning, match="missing label"):
        data = load(rows("abc", y=["yes", None, "no"]), test=TEST)
    assert (data.partition.sizes().tolist(), data.labels.tolist()) == ([1, 0, 1], [1, 0])


def test_regression_is_scaled_by_the_test_data():
    data = load(rows(y=[1, 7]), test=public(y=[0.5, 1.5]))
    assert (data.classes, data.target_scale, data.labels.tolist()) == (None, (1, 0.5), [0, 12])
    assert data.labels.dtype == np.float32


def test_whole_numbers_are_classes_unless_the_task_says_otherwise():
    table, test = rows(y=[10.0, 2.0]), public(y=[10, 2])
    assert load(table, test=test).classes == ("2", "10")
    assert load(table, test=test, task="regression").target_scale == (6, 4)


def test_given_classes_set_the_order_and_may_differ_by_case():
    data = load(rows(y=["A", "a"]), test=TEST, classes=["yes", "no", "a", "A"])
    assert (data.labels.tolist(), data.test_labels.tolist()) == ([3, 2], [1, 0] * 5)


def test_column_options():
    data = load(rows(x=4.5), test=TEST, categorical_columns=["X"], ignore_columns="city")
    assert unwhitened(data) == [[0, 1], [0, 1]]


def test_useless_columns_are_left_out(frame):
    with pytest.warns(DataWarning, match="left out"):
        data = load(frame.assign(a="same", b=[f"note {i}" for i in range(100)]), test_fraction=0.5)
    assert data.encoding == load(frame, test_fraction=0.5).encoding


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "ranking"}, "task"),
        ({"task": "regression"}, "needs numbers"),
        ({"task": "regression", "classes": [0, 1]}, "no classes"),
        ({"classes": ["no", "no"]}, "different labels"),
        ({"test_fraction": 1}, "test_fraction"),
        ({"label_column": "ID"}, "both 'id'"),
        ({"ignore_columns": ["z"]}, "no column 'z'"),
        ({"ignore_columns": ["x", "day", "city"]}, "a column besides"),
        ({"test": TEST}, "no column 'day' in the test data"),
        ({"test": "absent.csv"}, "absent.csv can't be read"),
        ({"decimal": ";"}, "decimal"),
    ],
)
def test_bad_options(frame, options, message):
    with pytest.raises(InputError, match=message):
        load(frame, **options)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_COLUMNS"])
def test_limits(frame, write, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(InputError, match=limit.removeprefix("MAX_").lower()):
        load(write(csv(frame)))


def test_the_frame_is_left_alone_and_may_be_indexed_by_id(frame):
    frame = frame.rename(columns=str.upper)
    original = frame.copy()
    assert load(frame).fingerprint() == load(frame.set_index("ID")).fingerprint()
    pd.testing.assert_frame_equal(frame, original)


def test_new_rows_are_encoded_from_json(frame, write):
    new = frame.drop(columns=["id", "y"])
    data = load(frame, test=frame.drop(columns="id"))
    encoding = json.loads(json.dumps(data.encoding, allow_nan=False))
    assert encoding == data.encoding
    np.testing.assert_array_equal(encode_rows(encoding, new), data.features)
    np.testing.assert_array_equal(encode_rows(encoding, write(csv(new[:1]))), data.features[:1])
    with pytest.raises(InputError, match="no column 'x'"):
        encode_rows(encoding, new.drop(columns="x"))
    with pytest.raises(InputError, match="holds no encoding"):
        encode_rows(None, new)
