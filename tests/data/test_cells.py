import datetime
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_clientdp.tables.cells import (
    UNREADABLE,
    read_date,
    read_measure,
    read_moment,
    read_number,
    read_time,
    unit_of,
)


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
    for read in (read_date, read_measure, read_moment, read_time):
        assert math.isnan(read(text, None))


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


@pytest.mark.parametrize(
    ("text", "decimal", "value", "unit"),
    [
        ("19.07 EUR", None, 19.07, "eur"),
        ("1.200,5 Euro", ",", 1200.5, "eur"),
        ("-USD1,200", ".", -1200, "usd"),
        ("CHF 1'200", None, 1200, "chf"),
        ("12kg", None, 12, "kg"),
        ("12 lbs.", None, 12, "lb"),
        (" 36 months", None, 36, "month"),
        ("−3.5℃", ".", -3.5, "°c"),
        ("80 m²", None, 80, "m2"),
        ("5.4 mmol/L", ".", 5.4, "mmol/l"),
        ("2 L", None, 2, "l"),
        ("1,234 kg", None, UNREADABLE, "kg"),
    ],
)
def test_measures(text, decimal, value, unit):
    assert (read_measure(text, decimal), unit_of(text)) == (value, unit)
    assert read_number(text, decimal) == UNREADABLE


@pytest.mark.parametrize(
    "text", ["12A", "A4", "3rd", "4G", "kg", "kg 5", "10-20 kg", "<5 mg", "5 ft 11 in", "12 Oak"]
)
def test_codes_and_ranges_are_no_measures(text):
    assert (read_measure(text, "."), unit_of(text)) == (UNREADABLE, "")


@pytest.mark.parametrize(
    ("texts", "iso"),
    [
        (["09Sep2024", "9SEP24", "2024Sep09", "Monday, 9th of September 2024"], "2024-09-09"),
        (["09SEP2024:14:49:00", "Mon, 09 Sep 2024 14:49:00 GMT"], "2024-09-09 14:49"),
        (["20240909T144900Z", "9 Sep 2024 at 2:49 pm", "09sep2024 14:49"], "2024-09-09 14:49"),
        (
            ["2024-07", "7/2024", "July 2024", "2024-Jul", "2024m7", "2024Q3", "Q3 2024"],
            "2024-07-01",
        ),
    ],
)
def test_moments(texts, iso):
    assert {read_moment(text, None) for text in texts} == {read_date(iso, None)}
    assert {read_date(text, None) for text in texts} == {UNREADABLE}


@pytest.mark.parametrize("text", ["2019-20", "1234-05", "31Feb2024", "Sep", "Q3", "2024", "z"])
def test_unreadable_moments(text):
    assert read_moment(text, "dmy") == UNREADABLE


@pytest.mark.parametrize(
    ("texts", "hours"),
    [
        (["14:45", "14:45:00.000", "2:45 PM", "2:45p.m.", "14h45", "0 days 14:45:00"], 14.75),
        (["12 am", "0:00", "0s"], 0),
        (["25:30:00", "1 day, 1:30:00", "1d 1h 30m", "P1DT1H30M", "25 hours 30 mins"], 25.5),
        (["-0:30", "-1 days +23:30:00"], -0.5),
        (["16:9", "14:60", "14", 14.5, "14 pm", "P", "PT", "P3M", "3rd", "noon"], UNREADABLE),
    ],
)
def test_times_and_durations(texts, hours):
    assert {read_time(text) for text in texts} == {hours}


@settings(deadline=None, derandomize=True, database=None)
@given(st.text() | st.text("0123456789.,-/ :hmpq"))
def test_the_wider_readers_agree_with_the_narrow_ones(text):
    for narrow, wide in ((read_number, read_measure), (read_date, read_moment)):
        assert narrow(text, None) == UNREADABLE or repr(wide(text, None)) == repr(
            narrow(text, None)
        )
    assert isinstance(read_time(text), float)
