"""Reads one cell as text or as a quantity. No cell's reading depends on another cell.

Stored runs depend on what `read_number` and `read_date` take, so new spellings go to other readers.
"""

import hashlib
import math
import re
import unicodedata
from datetime import UTC, datetime

from tff_clientdp.errors import InputError, check_choice

MISSING = math.nan
UNREADABLE = math.inf
DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy")
# How a missing value is spelt, whether it is an id, a label or a feature.
BLANKS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "<na>", "\\n", "."})
# These can be a class or a category, as in none, mild and severe. They are no id and no quantity.
_PLACEHOLDERS = frozenset({"none", "-", "--", "–", "—"})
MISSING_NUMBERS = BLANKS | _PLACEHOLDERS | {"nat"}
TOTAL = re.compile(r"(grand |sub ?-?)?(totals?|sum):?")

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

# Only listed units count, or codes such as 12A and 3rd would. Bars join a unit's spellings.
_CURRENCY_CODES = """aed ars aud bdt bgn brl cad chf clp cny cop czk dkk egp eur|euro|euros gbp hkd
    huf idr ils inr isk jpy kes krw mxn myr ngn nok nzd php pkr pln|zł ron rub sar sek sgd thb try
    twd uah usd|dollar|dollars vnd zar"""
_OTHER_UNITS = """kg|kgs g|gram|grams mg μg|ug|mcg ng pg lb|lbs oz tonne|tonnes ton|tons
    km m|metre|metres|meter|meters cm mm μm nm mi|mile|miles yd ft|feet|foot in|inch|inches
    m2|sqm km2 cm2 ft2|sqft ha acre|acres m3 cm3|cc l|litre|litres|liter|liters dl cl ml μl gal
    ms s|sec|secs|second|seconds min|mins|minute|minutes h|hr|hrs|hour|hours day|days
    week|weeks|wk|wks month|months|mo year|years|yr|yrs °c °f ° mph kph kmph mpg kmpl knots|kn
    rpm bpm hz khz mhz ghz w kw wh kwh mwh hp bhp v mv kv mah kj cal kcal pa hpa kpa bar mbar psi
    mmhg mol mmol μmol|umol nmol meq iu ppm ppb db kb mb gb tb kbps mbps gbps px kr"""
_UNITS = {
    spelling: unit.partition("|")[0]
    for unit in f"{_CURRENCY_CODES} {_OTHER_UNITS}".split()
    for spelling in unit.split("|")
}
_UNIT_LAST = re.compile(r"(.*\d)( ?)((?:[^\W\d]|°)+[23]?(?: ?/ ?[^\W\d]+[23]?)?)\.?")
_CODE_FIRST = re.compile(rf"(-?)({'|'.join(_CURRENCY_CODES.split())}) ?([-+(]?\d.*)")

_MONTH = f"({'|'.join(_MONTHS)})"
_YEAR = r"((?:19|20)\d\d)"
_RESPELT_MOMENTS = [
    (re.compile(pattern), respelt)
    for pattern, respelt in (
        (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
        (r" (at|of) ", " "),
        (r" ?(gmt|utc|z|\+00:?00)$", ""),
        (rf"^(\d\d?){_MONTH}(\d{{4}}|\d\d)\b:? ?", r"\1 \2 \3 "),
        (rf"^{_YEAR}{_MONTH}(\d\d?)\b", r"\1 \2 \3"),
        (rf"^{_YEAR}(\d\d)(\d\d)t", r"\1-\2-\3t"),
        (rf"^{_MONTH}[-/., ]{{0,2}}{_YEAR}$", r"1 \1 \2"),
        (rf"^(\d\d?)/{_YEAR}$", r"\2-\1-1"),
        (rf"^{_YEAR}(?:[-/](\d\d)|m(\d\d?)|[-/ ]?{_MONTH})$", r"\1-\2\3\4-1"),
        (rf"^(q[1-4])[-/ ]?{_YEAR}$", r"\2\1"),
        *((rf"^{_YEAR}[-/ ]?q{n + 1}$", rf"\1-{3 * n + 1}-1") for n in range(4)),
    )
]
_CLOCK = re.compile(
    r"(?:(-?\d{1,6}) days?,? \+?|(-))?(\d{1,4})(?:[:h]([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?"
    r"(?: ?([ap])\.?m\.?)?",
    re.ASCII,
)
_SPANS = ("d(?:ays?)?", "h(?:ours?|rs?)?", "m(?:in(?:ute)?s?)?", "s(?:ec(?:ond)?s?)?")
_DURATION = re.compile("".join(rf"(?:(\d{{1,9}}(?:\.\d+)?) ?{span},? ?)?" for span in _SPANS))
_ISO_DURATION = re.compile(r"^p(\d+d)?(?:t(?=\d)|$)")


def as_text(cell: object) -> str:
    """Spells a cell as a file would, so that a DataFrame and its CSV read alike."""
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**64:
        cell = int(cell)
    text = str(cell).strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def spelling(cell: object) -> str:
    """Spells 2.0 as 2, as pandas turns one into the other by the rest of the column."""
    return _WHOLE_WITH_POINT.sub(r"\1", as_text(cell))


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


def read_measure(cell: object, decimal: str | None) -> float:
    """Reads what `read_number` does, and a number with a unit or a currency code.

    The unit is dropped, not converted, so a column must keep to one: see `unit_of`.

    >>> read_measure("19,07 EUR", ","), read_measure("12kg", None), read_measure("12A", None)
    (19.07, 12.0, inf)
    """
    number = read_number(cell, decimal)
    if number != UNREADABLE:
        return number
    amount, unit = _amount_and_unit(cell)
    return read_number(amount, decimal) if unit else UNREADABLE


def unit_of(cell: object) -> str:
    """Returns a measure's unit or currency code in one spelling, and "" for any other cell.

    >>> unit_of("2 Years"), unit_of("1 yr"), unit_of("EUR 5"), unit_of("$5"), unit_of("3rd")
    ('year', 'year', 'eur', '', '')
    """
    amount, unit = _amount_and_unit(cell)
    return unit if unit and any(math.isfinite(read_number(amount, d)) for d in DECIMALS) else ""


def read_moment(cell: object, order: str | None) -> float:
    """Reads what `read_date` does, and further spellings. A month or a quarter is its first day.

    >>> read_moment("02Jan1970", None), read_moment("Feb 1970", None), read_moment("1970Q2", None)
    (1.0, 31.0, 90.0)
    """
    days = read_date(cell, order)
    if days != UNREADABLE:
        return days
    text = fold(cell)
    for pattern, respelt in _RESPELT_MOMENTS:
        text = pattern.sub(respelt, text)
    days = read_date(text, order)
    return days if math.isfinite(days) else UNREADABLE


def read_time(cell: object, notation: str | None = None) -> float:
    """Returns a time of day or a duration in hours, MISSING or UNREADABLE. It has no notations.

    >>> read_time("14:45"), read_time("2:45 PM"), read_time("1 day, 0:30:00"), read_time("1h 30m")
    (14.75, 14.75, 24.5, 1.5)
    """
    text = fold(cell)
    if text in MISSING_NUMBERS:
        return MISSING
    if clock := _CLOCK.fullmatch(text):
        days, minus, hours, minutes, seconds, half = clock.groups()
        if half and not (days or minus) and int(hours) <= 12:
            return _hours(0, int(hours) % 12 + 12 * (half == "p"), minutes, seconds)
        if minutes and not half:
            return (-1 if minus else 1) * _hours(days, hours, minutes, seconds)
    spans = _DURATION.fullmatch(_ISO_DURATION.sub(r"\1", text))
    return _hours(*spans.groups()) if spans and any(spans.groups()) else UNREADABLE


def _hours(*spans: str | int | None) -> float:
    days, hours, minutes, seconds = (float(span or 0) for span in spans)
    return (((days * 24 + hours) * 60 + minutes) * 60 + seconds) / 3600


def _amount_and_unit(cell: object) -> tuple[str, str]:
    text = fold(cell)
    if match := _CODE_FIRST.fullmatch(text):
        return match[1] + match[3], _UNITS[match[2]]
    if match := _UNIT_LAST.fullmatch(text):
        amount, space, written = match.groups()
        units = [_UNITS.get(part.strip(), "") for part in written.split("/")]
        is_code = len(written) == 1 and not space and as_text(cell).isupper()  # As in 4G.
        if all(units) and not is_code:
            return amount, "/".join(units)
    return text, ""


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


def is_missing(cell: object, as_name: bool = False) -> bool:
    """`as_name` says that the cell could be a class or a category.

    >>> is_missing("<NA>"), is_missing("None"), is_missing("None", as_name=True)
    (True, True, False)
    """
    text = fold(cell)
    return text in BLANKS or (text in _PLACEHOLDERS and not as_name)


def token(cell: object) -> str:
    """Returns a category, or "" for every spelling of a missing one."""
    return "" if is_missing(cell, as_name=True) else category(cell)


def code(cell: object) -> str:
    """Returns the category of a cell among numbers, such as 3 or K among school grades."""
    number = read_measure(cell, None)
    return as_text(number) if math.isfinite(number) else "" if is_missing(cell) else category(cell)


def check_notations(decimal: str | None, date_order: str | None) -> None:
    if decimal not in (None, *DECIMALS):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if date_order is not None:
        check_choice("date_order", date_order, DATE_ORDERS)
