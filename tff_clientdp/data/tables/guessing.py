"""Finds the test data's numbers and dates, their notation and their scale.

Format 1's fitting rests on `guess_quantities` and `fit_scale`, so their results must never change.
"""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.columns import FORGIVING_READERS, READERS, Quantity
from tff_clientdp.data.tables.table import Table

_SAMPLE_SIZE = 300
_NOTATIONS = {
    **dict.fromkeys(("number", "measure", "time"), cells.DECIMALS),
    **dict.fromkeys(("date", "moment"), cells.DATE_ORDERS),
}


def guess_quantities(
    test: Table, names: Iterable[str], decimal: str | None = None, date_order: str | None = None
) -> dict[str, Quantity]:
    """Returns, not yet scaled, the columns whose distinct values are mostly numbers or dates."""
    samples = {name: _sample(test, name) for name in names}
    quantities: dict[str, Quantity] = {}
    for kind, stated in (("number", decimal), ("date", date_order)):
        shown = {
            name: _notation_shown(sample, kind)
            for name, sample in samples.items()
            if name not in quantities and _is_mostly(sample, kind)
        }
        seen = set(shown.values()) - {None}
        usual = seen.pop() if len(seen) == 1 else None
        for name, own in shown.items():
            notation = stated or own or usual or _point_if_harmless(samples[name], kind)
            quantities[name] = Quantity(name, kind, notation)
    return quantities


def guess_further_quantities(
    test: Table, names: Iterable[str], decimal: str | None, date_order: str | None
) -> dict[str, Quantity]:
    """Returns the columns of only amounts in one unit, dates of other spellings, or times."""
    quantities: dict[str, Quantity] = {}
    for name in names:
        sample = _sample(test, name)
        units = set(map(cells.unit_of, sample)) - {""}
        for kind, stated in (("measure", decimal), ("moment", date_order), ("time", None)):
            if not (sample and _readable(sample[0], kind)) or (
                kind == "measure" and len(units) != 1
            ):
                continue
            notation = stated or _notation_shown(sample, kind) or _point_if_harmless(sample, kind)
            if all(math.isfinite(FORGIVING_READERS[kind](text, notation)) for text in sample):
                unit = f":{units.pop()}" if kind == "measure" else ""
                quantities[name] = Quantity(name, kind + unit, notation)
                break
    return quantities


def with_typed_numbers(test: Table, guessed: dict[str, Quantity]) -> Table:
    """Returns a DataFrame's test rows with the numbers that pandas would have read from them alone.

    One protected cell such as "?" makes pandas leave its whole column as text.
    """
    frame = test.frame.copy(deep=False)
    if all(column.notation != "," for column in guessed.values()):
        for name, column in guessed.items():
            if column.kind == "number" and not test.holds_numbers(name):
                with contextlib.suppress(ValueError, TypeError):
                    frame[name] = pd.to_numeric(frame[name].astype(object))
    return Table(test.name, frame)


def keep_readable(
    typed: dict[str, Quantity], as_given: dict[str, Quantity], test: Table
) -> dict[str, Quantity]:
    """Returns the guesses from typed numbers, but for a column like "2.000" that needs its mark."""

    def is_readable(column: Quantity) -> bool:
        texts = _sample(test, column.name) if column.kind == "number" else []
        return all(math.isfinite(cells.read_number(text, column.notation)) for text in texts)

    return as_given | {
        name: column for name, column in typed.items() if column.notation or is_readable(column)
    }


def fit_scale(column: Quantity, test: Table) -> Quantity:
    return scaled_to(column, column.read(test))


def scaled_to(column: Quantity, values: np.ndarray) -> Quantity:
    known = np.sort(values[~np.isnan(values)])  # Sorted, so that row order can't move a sum.
    mean, deviation = float(known.mean()), float(known.std())
    varies = known[0] < known[-1] and deviation > 0
    scale = deviation if varies else max(abs(mean), 1.0)
    return replace(column, mean=mean, scale=scale, flags_missing=len(known) < len(values))


def _sample(test: Table, name: str) -> list[str]:
    """Returns evenly spaced distinct values that aren't missing, whatever the row order."""
    if test.holds_numbers(name):
        values = np.unique(test.frame[name].dropna()).tolist()
    else:
        values = sorted(map(cells.as_text, test.distinct(name)[1]))
    texts = map(cells.as_text, values[:: len(values) // _SAMPLE_SIZE + 1])
    return [text for text in texts if cells.fold(text) not in cells.MISSING_NUMBERS]


def _readable(text: str, kind: str) -> list[str]:
    read = READERS.get(kind) or FORGIVING_READERS[kind]
    return [style for style in _NOTATIONS[kind] if math.isfinite(read(text, style))]


def _is_mostly(sample: list[str], kind: str) -> bool:
    return 2 * sum(bool(_readable(text, kind)) for text in sample) > len(sample)


def _notation_shown(sample: list[str], kind: str) -> str | None:
    """Returns the notation under which more of the values can be read, if there is one."""
    votes = [style for text in sample for style in _readable(text, kind)]
    first, second = _NOTATIONS[kind]
    lead = votes.count(first) - votes.count(second)
    return None if not lead else first if lead > 0 else second


def _point_if_harmless(sample: list[str], kind: str) -> str | None:
    # If every value is like 1.234, the two readings differ by a factor that scaling removes.
    return "." if kind in ("number", "measure") and all("." in text for text in sample) else None
