import datetime
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_clientdp.data.tables.cells import UNREADABLE, read_date, read_number


@pytest.mark.parametrize(
    ("text", "decimal", "value"),
    [
        ("1,234.5", ".", 1234.5),
        ("1.234,5", ",", 1234.5),
        ("1\u00a0234,5", None, 1234.5),
        ("1'234.5", None, 1234.5),
        ("12,34,567", ".", 1234567),
        ("1.234", ",", 1234),
        ("0.125", None, 0.125),
        ("−2.5", ".", -2.5),
        ("(2.5)", ".", -2.5),
        ("2.5-", ".", -2.5),
        ("１２．５", ".", 12.5),
        ("1,5E3", ",", 1500),
        ("-$1,200", ".", -1200),
        ("12,5 %", ",", 0.125),
        ("1,234", None, UNREADABLE),
        ("1.234", None, UNREADABLE),
        ("12,5", ".", UNREADABLE),
        ("12.5", ",", UNREADABLE),
        ("1_2", ".", UNREADABLE),
        ("(-2)", ".", UNREADABLE),
        ("about 3", ".", UNREADABLE),
        ("#DIV/0!", ".", UNREADABLE),
    ],
)
def test_numbers(text, decimal, value):
    assert read_number(text, decimal) == value


@pytest.mark.parametrize("text", ["", " ", "NA", "n/a", "NaN", "null", "?", "-", "#N/A"])
def test_missing_values(text):
    assert all(math.isnan(read_number(text, decimal)) for decimal in (".", ",", None))
    assert math.isnan(read_date(text, None))


@pytest.mark.parametrize(
    ("text", "order"),
    [
        *((text, None) for text in ("2024-02-01", "2024/2/1", "01.02.2024", "1 Feb 2024")),
        *((text, None) for text in ("February 1st, 2024", "01-Feb-24", "2024-02-01T02:00+02:00")),
        ("01/02/2024", "dmy"),
        ("2/1/24 12:00 AM", "mdy"),
    ],
)
def test_dates(text, order):
    assert read_date(text, order) == (datetime.date(2024, 2, 1) - datetime.date(1970, 1, 1)).days


@pytest.mark.parametrize("text", ["01/02/2024", "2024-02-30", "1.2.10", "today", "1 Foo 2024"])
def test_unreadable_dates(text):
    assert read_date(text, None) == UNREADABLE


@settings(deadline=None, derandomize=True, database=None)
@given(st.text() | st.text("0123456789.,-/ :e(%)$"))
def test_without_a_notation_a_text_is_read_only_if_no_notation_disagrees(text):
    for read, notations in ((read_number, ".,"), (read_date, ("dmy", "mdy"))):
        readings = {value for n in notations if math.isfinite(value := read(text, n))}
        found = read(text, None)
        assert found in readings if len(readings) == 1 else not math.isfinite(found)


def test_a_year_of_two_digits_is_the_same_whatever_today_is():
    assert (read_date("1/1/69", None), read_date("1/1/68", None)) == (-365, 35_794)
