"""Numbers as people read them. ε and δ are rounded up, so that what is printed is still true."""

import codecs
import math
import re
import sys
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context
from fractions import Fraction
from typing import Any

ABSENT = "-"
SPELL_OUT = "tff_clientdp.spell_out"
_SPELT = {"ε": "epsilon", "δ": "delta", "β": "beta", "₁": "1", "≤": "<=", "√": "sqrt ", "±": "+/-"}

ACCOUNTANT_NAMES = {
    "pld": "the PLD accountant",
    "rdp": "the RDP accountant",
    "sum": "adding up",
    "moments": "the moments accountant",
    "tf-privacy": "TensorFlow Privacy's accountant",
}


def _spell_out(error: Any) -> tuple[str, int]:
    return "".join(_SPELT.get(c, "?") for c in error.object[error.start : error.end]), error.end


codecs.register_error(SPELL_OUT, _spell_out)


def printable(text: str) -> str:
    """Spells out what standard output can't encode, such as ε in a pipe on Windows."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return without_controls(text).encode(encoding, SPELL_OUT).decode(encoding)


def without_controls(text: str) -> str:
    """Spells out the characters with which a user's label could steer a terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def format_epsilon(value: float | None) -> str:
    """Returns ε with three decimals, rounded up. None and NaN mean that there is no guarantee.

    >>> format_epsilon(7.9901), format_epsilon(0.1), format_epsilon(1e-9), format_epsilon(None)
    ('7.991', '0.100', '0.001', 'none')
    """
    if value is None or math.isnan(value):
        return "none"
    if math.isinf(value):
        return "inf"
    # Going through the shortest decimal keeps 0.1 from becoming 0.101.
    whole, thousandths = divmod(math.ceil(Fraction(repr(float(value))) * 1000), 1000)
    return f"{whole}.{thousandths:03}"


def format_delta(value: float) -> str:
    """Returns δ with three significant digits at most, rounded up.

    >>> format_delta(1e-5), format_delta(0.1 / 300_000)
    ('1e-05', '3.34e-07')
    """
    rounded = Context(prec=3, rounding=ROUND_CEILING).create_decimal(repr(float(value)))
    return f"{float(rounded):g}"


def format_number(value: float | Sequence[float] | None) -> str:
    """Returns about four digits of a number, or the range of a schedule.

    >>> format_number(0.88607), format_number(25_000.0), format_number([2.0, 1.5, 1.0])
    ('0.8861', '25,000', '1 to 2')
    """
    if isinstance(value, Sequence):
        return " to ".join(dict.fromkeys(format_number(end(value)) for end in (min, max)))
    if value is None or math.isnan(value):
        return ABSENT
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def format_score(metric: str, mean: float | None, spread: float = math.nan) -> str:
    """Returns a score, with its standard deviation if it has one.

    >>> format_score("accuracy", 0.9312, 0.004), format_score("rmse", 12.3456)
    ('93.12% ± 0.40%', '12.35')
    """
    if mean is None or math.isnan(mean):
        return ABSENT
    values = [mean] if math.isnan(spread) else [mean, spread]
    return " ± ".join(f"{v:.2%}" if metric == "accuracy" else format_number(v) for v in values)


def ranged(name: str, value: float | None, interval: Sequence[float | None] | None) -> str:
    ends = " ({} to {})".format(*(format_score(name, end) for end in interval)) if interval else ""
    return format_score(name, value) + ends


def format_bytes(count: float) -> str:
    """Returns a size in decimal units.

    >>> format_bytes(1_169_080_000), format_bytes(999_999), format_bytes(0)
    ('1.17 GB', '1 MB', '0 B')
    """
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB")):
        if (size := count / 1000**power) < 999.5:
            return f"{size:.3g} {unit}"
    return f"{count / 1e15:,.1f} PB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
