"""Files in which one row, or one cell, would stand for several people."""

import json

import openpyxl
import pandas as pd
import pytest

import tff_clientdp as cdp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = {"client_column": "id", "label_column": "ill"}


def write(folder, *lines):
    (path := folder / "table.csv").write_text("\n".join(["id,age,city,note,ill", *lines]))
    return path


def ordinary(count):
    return [f"p{n},{20 + n % 50},Oslo,cough,No" for n in range(count)]


def test_one_clients_quotes_cannot_swallow_the_clients_between_its_rows(tmp_path):
    first, last = 'x1,forty,new york,"hello,No', 'x1,40,oslo,bye",No'
    with pytest.raises(cdp.InputError, match="quote in row 2 runs on to row 1003"):
        cdp.from_table(write(tmp_path, first, *ordinary(1000), last), **COLUMNS)


def test_a_text_of_several_lines_passes_unless_they_look_like_rows(tmp_path):
    def load(text):
        lines = [*ordinary(20), f'q7,40,Oslo,"first\n{text}\nlast",No']
        return cdp.from_table(write(tmp_path, *lines), **COLUMNS)

    assert load("well, I think, on the whole, that it is, as you say").clients == 21
    with pytest.raises(cdp.InputError, match="look like rows"):
        load("p1,forty,Xanadu,a cough,xenophobia")


@pytest.mark.parametrize("missing", ["", "NA", "NULL", "null", r"\N", ".", "#N/A", "<NA>"])
def test_a_missing_id_is_no_client(tmp_path, missing):
    path = write(tmp_path, *ordinary(20), *[f"{missing},40,Oslo,cough,No"] * 3)
    with pytest.warns(UserWarning, match="row 22"):
        assert cdp.from_table(path, **COLUMNS).clients == 20
    with pytest.raises(cdp.InputError, match=r"row 22.*no client id"):
        cdp.from_table(path, **COLUMNS, protect_everyone=False)


@pytest.mark.parametrize("name", ["Total", "Grand total", "Summe"])
@pytest.mark.parametrize("row", [2, 22])
def test_a_full_row_of_totals_is_refused(tmp_path, name, row):
    lines = ordinary(20)
    lines.insert(row - 2, f"{name},{sum(range(20, 40))},all,all,No")
    with pytest.raises(cdp.InputError, match=f"row {row}.*totals"):
        cdp.from_table(write(tmp_path, *lines), **COLUMNS)


def test_a_workbooks_escaped_carriage_return_makes_no_second_client(tmp_path):
    table = pd.DataFrame({"id": ["ann", "ann_x000D_", "bo"], "age": [1, 2, 7], "ill": "No"})
    table.to_excel(tmp_path / "table.xlsx", index=False)
    assert cdp.from_table(tmp_path / "table.xlsx", **COLUMNS).clients == 2


def test_one_users_list_cannot_rename_leafs_column(tmp_path):
    users = {"a": {"x": [[3]], "y": [0]}, "b": {"x": [4], "y": [1]}}
    (path := tmp_path / "leaf.json").write_text(
        json.dumps({"users": ["a", "b"], "user_data": users})
    )
    with pytest.raises(cdp.InputError, match="not for the user 'b'"):
        cdp.from_table(path)


def test_no_clients_value_decides_the_type_of_a_list():
    whole, fraction = (cdp.from_arrays([[1], [x]], [0, 1], [1, 2]) for x in (3, 3.5))
    assert whole.schema.shares == fraction.schema.shares
    with pytest.raises(cdp.InputError, match="not a list"):
        cdp.from_arrays([[1], [2**30]], [0, 1], [1, 2])
    with pytest.raises(cdp.InputError, match="integers, and others floats"):
        cdp.from_arrays([[1], [2]], [[0, 1], [0.5, 1]], [1, 2])


def test_a_merged_cell_stays_with_its_own_client(tmp_path):
    book = openpyxl.Workbook()
    for row in (["id", "age", "ill"], ["ann", 1, "Yes"], ["bo", 2], ["cy", 7, "No"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "table.xlsx")
    with pytest.raises(cdp.InputError, match="rows 2 to 3 covers other clients"):
        cdp.from_table(tmp_path / "table.xlsx", **COLUMNS)


def test_an_unfinished_json_line_swallows_no_other(tmp_path):
    row = '{"id": "%s", "ill": "No", "n": '
    (path := tmp_path / "a.jsonl").write_text(f"{row % 'a'}1}}\n{row % 'z'}\n{row % 'b'}1}}\n}}")
    with pytest.raises(cdp.InputError, match="on one line: line 2"):
        cdp.from_table(path, ignore_columns="n", **COLUMNS)


def test_one_client_cannot_change_the_type_of_the_predictions():
    table = pd.DataFrame({"id": range(3), "age": 1, "ill": [0, 1, "refused"]})
    with pytest.raises(cdp.InputError, match="Some of the labels are text"):
        cdp.from_table(table, **COLUMNS)


def test_one_clients_fractions_change_no_statistic():
    def shares(*more):
        return cdp.from_client_data([[([3, 7], 0)], [([1, 2], 1)], *more]).schema.shares

    assert shares() == shares([([0.5, 1], 1)])
