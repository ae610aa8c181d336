"""Compares the package's readers of dates and numbers with those of libraries. It needs Babel.

Each reads one cell at a time, since no cell's reading may depend on another.
"""

import math
import time
import warnings
from datetime import UTC, datetime

import pandas as pd
from babel.numbers import parse_decimal
from dateutil import parser

from tff_clientdp.tables.cells import read_date, read_number

REFUSED = math.inf
FIRST_OF_FEBRUARY = (datetime(2024, 2, 1) - datetime(1970, 1, 1)).days
# Read day first.
DATES = dict.fromkeys(
    ["2024-02-01", "2024/2/1", "01.02.2024", "01/02/24", "1 Feb 2024", "February 1st, 2024"],
    FIRST_OF_FEBRUARY,
) | dict.fromkeys(["02/13/2024", "1.2.10", "12", "sat", "May", "14:49", "now", "3-4"], REFUSED)
# Read with a decimal point.
NUMBERS = {
    **{"1,234.5": 1234.5, "1 234.5": 1234.5, "1'234.5": 1234.5, "12,34,567": 1234567},
    **{"2.50": 2.5, "1e3": 1000, "−2.5": -2.5, "(2.5)": -2.5, "$1,200": 1200, "12.5%": 0.125},
    **dict.fromkeys(["12,5", "1,2,3", "1_2", "about 3"], REFUSED),
}


def days(moment):
    return moment.replace(tzinfo=UTC).timestamp() / 86_400


READERS = [
    ("dates", "ours", lambda text: read_date(text, "dmy")),
    ("dates", "dateutil", lambda text: days(parser.parse(text, dayfirst=True))),
    ("dates", "pandas", lambda text: days(pd.to_datetime(text, dayfirst=True))),
    ("numbers", "ours", lambda text: read_number(text, ".")),
    ("numbers", "Babel", lambda text: float(parse_decimal(text, "en"))),
    ("numbers", "Babel, strict", lambda text: float(parse_decimal(text, "en", strict=True))),
    ("numbers", "pandas", lambda text: float(pd.to_numeric(text))),
]


def attempt(read, text):
    try:
        return read(text)
    except ValueError:
        return REFUSED


def main():
    warnings.simplefilter("ignore")
    for kind, name, read in READERS:
        cases, usual = (DATES, "13/02/2024") if kind == "dates" else (NUMBERS, "1234.5")
        wrong = {t: found for t in cases if (found := attempt(read, t)) != cases[t]}
        misread = [text for text, found in wrong.items() if found != REFUSED]
        began = time.process_time()
        for _ in range(2000):
            read(usual)
        microseconds = (time.process_time() - began) * 500
        print(
            f"{kind}, {name}: {microseconds:.1f} µs a cell; of {len(cases)} cases, wrongly "
            f"refuses {len(wrong) - len(misread)} and misreads {len(misread)} {misread}"
        )


if __name__ == "__main__":
    main()
