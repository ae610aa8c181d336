"""Reads one cell as text, a number or a date. No cell's reading depends on another cell."""

import hashlib
import math
import re
import unicodedata
from datetime import UTC, datetime

MISSING = math.nan
UNREADABLE = math.inf
DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")
MISSING_LABELS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?"})
MISSING_NUMBERS = MISSING_LABELS | {"none", "nat", "<na>", "\\n", ".", "-", "--", "–", "—"}

_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\u200b\ufeff]")
_WHOLE_WITH_POINT = re.compile(r"^(-?\d+)\.0+$")
_GROUP_MARKS = {".": ", '’", ",": ". '’"}
_NUMBER = {
    decimal: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})"
        rf"([{decimal}]\d*)?(e[-+]?\d+)?"
    )
    for decimal, group in _GROUP_MARKS.items()
}
_PLAIN_NUMBER = {
    decimal: str.maketrans(decimal, ".", group) for decimal, group in _GROUP_MARKS.items()
}
_CURRENCY = re.compile(r" ?[$€£¥₹] ?")
_NEGATIVE = re.compile(r"^\((.+)\)$|^(.+)-$")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DATE = re.compile(
    r"(\d{1,4}|[a-z]+)(?:st|nd|rd|th)?([-/. ]) ?(\d\d?|[a-z]+)(?:st|nd|rd|th)?[-/., ] ?(\d{1,4})"
    r"(?:,?[ t](\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)?)?"
)
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_MONTHS = {
    name[:length]: month for month, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)
}
_SECONDS_PER_DAY = 86_400


def as_text(cell: object) -> str:
    """Spells a cell as a file would, so that a DataFrame and its CSV read alike."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**64:
        cell = int(cell)
    text = str(cell).strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def fold(cell: object) -> str:
    """Returns the text without differences of letter case, width and spacing."""
    text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", as_text(cell)))
    return " ".join(text.casefold().split())


def category(cell: object) -> str:
    """Returns what the spellings of one category share.

    >>> category(" New  York. "), category("2.0")
    ('new york', '2')
    """
    text = fold(cell)
    return _WHOLE_WITH_POINT.sub(r"\1", text.removesuffix(".") or text)


def text_hash(text: str) -> int:
    """Returns 64 bits that are the same in every process and release."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])


def read_number(cell: object, decimal: str | None) -> float:
    """Returns the number, MISSING or UNREADABLE. With no decimal mark, "1,234" is unreadable.

    >>> read_number("(1.234,5)", ","), read_number("12,5", None), read_number("1,234", None)
    (-1234.5, 12.5, inf)
    """
    if isinstance(cell, float):
        return cell
    if decimal is None:
        return _only_reading(read_number(cell, "."), read_number(cell, ","))
    if isinstance(cell, str) and "_" not in cell and (decimal == "." or "." not in cell):
        try:
            return float(cell.replace(decimal, "."))
        except ValueError:
            pass
    return _read_dressed_number(fold(cell), decimal)


def read_date(cell: object, order: str | None) -> float:
    """Returns days since 1970, MISSING or UNREADABLE. With no order, "1/2/2024" is unreadable.

    >>> read_date("2 Jan 1970", None), read_date("1/2/1970 12:00", "mdy")
    (1.0, 1.5)
    """
    if order is None:
        return _only_reading(read_date(cell, "dmy"), read_date(cell, "mdy"))
    text = fold(cell)
    if text in MISSING_NUMBERS:
        return MISSING
    try:
        return _seconds(text, order) / _SECONDS_PER_DAY
    except (ValueError, KeyError, OverflowError):
        return UNREADABLE


def _only_reading(first: float, second: float) -> float:
    if first == UNREADABLE:
        return second
    return first if second in (first, UNREADABLE) or math.isnan(first) else UNREADABLE


def _read_dressed_number(text: str, decimal: str) -> float:
    if text in MISSING_NUMBERS:
        return MISSING
    divisor = 100 if text.endswith("%") else 1
    text = _CURRENCY.sub("", text.removesuffix("%").replace("−", "-"), count=1).strip()
    text = _NEGATIVE.sub(r"-\1\2", text)
    if not _NUMBER[decimal].fullmatch(text):
        return UNREADABLE
    try:
        return float(text.translate(_PLAIN_NUMBER[decimal])) / divisor
    except ValueError:
        return UNREADABLE


def _seconds(text: str, order: str) -> float:
    match = _DATE.fullmatch(text)
    if match is None:
        if not _ISO_DATE.match(text):
            raise ValueError(text)
        moment = datetime.fromisoformat(text.upper().replace(" UTC", "Z"))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    first, separator, second, third, hours, minutes, seconds, half = match.groups()
    year, month, day = _year_month_day(first, second, third, separator, order)
    hour = int(hours or 0) % 12 + 12 * (half == "pm") if half else int(hours or 0)
    moment = datetime(year, month, day, hour, int(minutes or 0), tzinfo=UTC)
    return moment.timestamp() + float(seconds or 0)


def _year_month_day(
    first: str, second: str, third: str, separator: str, order: str
) -> tuple[int, int, int]:
    if first.isdigit() and len(first) == 4:
        year, month, day = first, second, third
    elif first.isalpha() or (second.isdigit() and order == "mdy" and separator != "."):
        month, day, year = first, second, third
    else:
        day, month, year = first, second, third
    is_version = separator == "." and len(day + month + year) < 6
    if len(year) not in (2, 4) or is_version:
        raise ValueError(year)
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000
    return century + int(year), _MONTHS[month] if month.isalpha() else int(month), int(day)
