"""Encodes a table as a stored run did, with format 1's fitting and its encoding, version 1.

That format's checkpoints hold only a hash of the result, so nothing here may ever change it.
"""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec
import numpy as np

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import OTHER_OPTIONS, BesideTestData
from tff_clientdp.data.schemas import TableSchema
from tff_clientdp.errors import InputError
from tff_clientdp.jsonable import as_json, of_json
from tff_clientdp.tables import cells
from tff_clientdp.tables.cells import check_notations
from tff_clientdp.tables.declared import Options, read_declared
from tff_clientdp.tables.encoding import VERSION, Encoding
from tff_clientdp.tables.features import READERS, NumericColumn
from tff_clientdp.tables.labels import Labels, numbers_first
from tff_clientdp.tables.pretrained.encoders import Encoders
from tff_clientdp.tables.reading import TableSource, read_table
from tff_clientdp.tables.reading.source import as_cells
from tff_clientdp.tables.sparse_rows import Features
from tff_clientdp.tables.table import Table

_MAX_CATEGORIES = 1_000
_MAX_FEATURE_VALUES = 2_000_000_000
_ROWS_TO_SPOT_FREE_TEXT = 20
_FEW_CLASSES = 20
_SAMPLE_SIZE = 300
_MISSING_LABELS = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
_NOTATIONS = {"number": cells.DECIMALS, "date": cells.DATE_ORDERS}


def stored_encoding(stored: dict[str, Any]) -> Encoding | OneHotEncoding:
    """Returns the encoding that a `model.json` or a checkpoint holds."""
    with contextlib.suppress(KeyError, TypeError, ValueError, msgspec.ValidationError):
        if stored["columns"]:
            kinds: dict[int, Any] = {1: OneHotEncoding, VERSION: Encoding}
            return kinds[stored["version"]].from_json(stored)
    raise InputError(
        "The model.json is damaged: it holds no encoding of version 1 or 2. Restore it."
    )


def encode_rows(
    stored: Any,
    table: TableSource,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    encoders: Encoders | None = None,
) -> Features:
    """Returns the float32 features of every row, in order. Other columns are ignored.

    Args:
        encoders: Those of the encoding, if they have been loaded already.
    """
    check_notations(decimal, date_order)
    fitted: Any = stored_encoding(stored)
    fitted = replace(fitted, encoders=encoders) if encoders else fitted
    given = {"number": decimal, "measure": decimal, "date": date_order, "moment": date_order}
    columns = [
        replace(column, notation=notation)
        if (notation := given.get(column.kind.partition(":")[0]))
        else column
        for column in fitted.columns
    ]
    names = [column.name for column in columns]
    rows = read_table(table, names, encoding=encoding, keep_empty_rows=True)
    return replace(fitted, columns=columns).encode(
        _in_plain_cells(rows) if rows.has_windows else rows
    )


def with_leafs_columns(records: Any, options: dict[str, Any] | None) -> Any:
    """Format 3 read LEAF's arrays as the columns x0, x1, …, and its windows as texts."""
    arrays = getattr(records.schema, "columns", {})
    if list(arrays) != ["x"] or not (options or {}).get("features"):
        return records
    stored, examples = of_json(Options, options), records.examples
    rows = _in_plain_cells(replace(examples.rows, has_windows=arrays["x"] == "characters"))
    schema = TableSchema(stored, read_declared(None, stored))
    return replace(records, examples=replace(examples, rows=rows), schema=schema)


def _in_plain_cells(table: Table) -> Table:
    arrays = table.frame["x"].tolist()
    if table.has_windows:
        columns = {"x": [bytes(each).decode("latin-1") for each in arrays]}
    else:
        columns = {f"x{place}": list(each) for place, each in enumerate(zip(*arrays, strict=True))}
    plain = {name: as_cells(values) for name, values in columns.items()}
    return Table(table.name, table.frame.drop(columns="x").assign(**plain))


def as_fitted(data: FederatedData, stored: dict[str, Any] | None) -> FederatedData:
    """Returns the same records as a stored run encoded them. Format 1 stored no fitting.

    Records that were changed since loading are returned as they are, and their fingerprint tells.
    """
    source, fitted = data.source, data.fitted or {}
    if source is None or stored == fitted:
        return data
    with warnings.catch_warnings(action="ignore"):
        # Encoding afresh would undo any change that was made to the arrays since loading.
        if source.encoded(fitted).fingerprint() != data.fingerprint():
            return data
        if stored is None and "options" in fitted:
            one_hot, labels = _fit(source.test.rows, Options(**fitted["options"]))
            stored = {"encoding": one_hot and one_hot.to_json(), "labels": as_json(labels)}
        stored = stored or {}
        options = stored.get("options")
        if (records := with_leafs_columns(source.records, options)) is not source.records:
            tested = replace(source.records, examples=source.test)
            test = with_leafs_columns(tested, options).examples
            source, fitted = replace(source, records=records, test=test), stored
        if not stored.get("options", {}).items() <= fitted.get("options", {}).items():
            raise InputError(OTHER_OPTIONS)
        if (stored.get("encoding") or {}).get("version") == 1:
            again = _one_hot(source, fitted | stored)
        else:
            again = source.encoded(fitted | stored)
    kept = ("name", "public_facts", "statistics", "source")
    return replace(again, **{name: getattr(data, name) for name in kept})


class _OneHotSchema(TableSchema):
    def encoding_of(self, fitted: dict[str, Any]) -> OneHotEncoding:
        return OneHotEncoding.from_json(fitted["encoding"])


def _one_hot(source: BesideTestData, fitted: dict[str, Any]) -> FederatedData:
    """That encoding lists rare categories too, so its shared form withholds them."""
    records = replace(source.records, schema=_OneHotSchema(**vars(source.records.schema)))
    data, shared = replace(source, records=records).encoded(fitted), as_json(fitted["encoding"])
    for column in filter(lambda each: "categories" in each, shared["columns"]):
        public = fitted["options"]["public"]
        column["categories"] = source.masked(column["name"], column["categories"], public)
    return replace(data, shareable=data.shareable | {"encoding": shared})


@dataclass(frozen=True)
class Categories:
    """A column with one feature for each category. A blank or unlisted value sets none."""

    name: str
    categories: list[str]
    kind: str = "category"


@dataclass(frozen=True)
class OneHotEncoding:
    columns: list[NumericColumn | Categories]

    @classmethod
    def fit(
        cls, test: Table, names: Collection[str], guessed: dict[str, NumericColumn]
    ) -> OneHotEncoding:
        columns = [
            _fit_scale(guessed[name], test) if name in guessed else _fit_categories(name, test)
            for name in sorted(names)
        ]
        if not any(columns):
            raise InputError(f"In format 1, no column of {test.name} can serve as a feature.")
        return cls([column for column in columns if column])

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> OneHotEncoding:
        entries: Any = stored["columns"]
        return cls(
            [of_json(Categories if "categories" in e else NumericColumn, e) for e in entries]
        )

    def to_json(self) -> dict[str, Any]:
        columns = [
            {k: v for k, v in asdict(c).items() if k != "century_from"} for c in self.columns
        ]
        return {"version": 1, "columns": columns}

    @property
    def width(self) -> int:
        return sum(map(_width, self.columns))

    def encode(self, table: Table) -> np.ndarray:
        edges = np.cumsum([0, *map(_width, self.columns)]).tolist()
        if len(table) * edges[-1] > _MAX_FEATURE_VALUES:
            raise InputError(
                f"The {len(table):,} rows of {table.name} with {edges[-1]:,} features each pass "
                f"this encoding's limit of {_MAX_FEATURE_VALUES:,} values. Use fewer rows."
            )
        features = np.zeros((len(table), edges[-1]), np.float32)
        for column, start in zip(self.columns, edges, strict=False):
            if isinstance(column, Categories):
                _write_categories(column, table, features[:, start:])
            else:
                _write_quantity(column, table, features[:, start:])
        return features


def _fit_categories(name: str, test: Table) -> Categories | None:
    seen = set(map(cells.category, test.distinct(name)[1]))
    categories = sorted(seen - {""})
    if len(seen) == 1 or len(categories) == len(test) >= _ROWS_TO_SPOT_FREE_TEXT:
        return None
    if len(categories) > _MAX_CATEGORIES:
        raise InputError(f"Column {name!r} has more categories than format 1 can hold.")
    return Categories(name, categories)


def _width(column: NumericColumn | Categories) -> int:
    return len(column.categories) if isinstance(column, Categories) else 1 + column.flags_missing


def _write_quantity(column: NumericColumn, table: Table, features: np.ndarray) -> None:
    values = column.read(table)
    missing = column.find_missing(table, values)
    features[:, 0] = np.where(missing, 0, column.standardize(table, values))
    if column.flags_missing:
        features[:, 1] = missing


def _write_categories(column: Categories, table: Table, features: np.ndarray) -> None:
    blank, unknown = -1, -2
    positions = {"": blank} | {name: i for i, name in enumerate(column.categories)}
    found = table.map(column.name, lambda c: positions.get(cells.category(c), unknown), np.intp)
    table.warn(column.name, found == unknown, "is not in the test data, so it counts as blank.")
    rows = np.flatnonzero(found >= 0)
    features[rows, found[rows]] = 1


def _fit(test: Table, options: Options) -> tuple[OneHotEncoding | None, Labels]:
    """Fits the test data as that format did. Arrays have only the label, and get no encoding."""
    if options.numeric or options.text:
        raise InputError("Format 1 had no numeric or text columns to choose.")
    names = [n for n in (*options.features, options.label) if n not in options.categorical]
    guessed = _guess_quantities(test, names, options.decimal, options.date_order)
    encoding = OneHotEncoding.fit(test, options.features, guessed) if options.features else None
    return encoding, _fit_labels(test, options, guessed.get(options.label))


def _fit_labels(test: Table, options: Options, numbers: NumericColumn | None) -> Labels:
    column, numbers = options.label, numbers if numbers and numbers.kind == "number" else None
    if options.classes is not None:
        return Labels(column, tuple(options.classes))
    if numbers and (options.task or _guess_task(test, numbers)) == "regression":
        return Labels(column, target=_fit_scale(numbers, test))
    names: dict[str, str] = {}
    for text, _ in sorted(test.counts(column).items(), key=lambda item: (-item[1], item[0])):
        names.setdefault(cells.category(text), text)
    keys = sorted(names.keys() - _MISSING_LABELS, key=numbers_first)
    return Labels(column, tuple(names[key] for key in keys))


def _guess_task(test: Table, numbers: NumericColumn) -> str:
    try:
        values = np.unique(numbers.read(test))
    except InputError:
        return "classification"  # Such as 1, 2 and 3+.
    values = values[~np.isnan(values)]
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    are_classes = not (values % 1).any() and (len(values) <= _FEW_CLASSES or numbered)
    return "classification" if are_classes else "regression"


def _fit_scale(column: NumericColumn, test: Table) -> NumericColumn:
    values = column.read(test)
    known = np.sort(values[~np.isnan(values)])  # Sorted, so that row order can't move a sum.
    mean, deviation = float(known.mean()), float(known.std())
    varies = known[0] < known[-1] and deviation > 0
    scale = deviation if varies else max(abs(mean), 1.0)
    return replace(column, mean=mean, scale=scale, flags_missing=len(known) < len(values))


def _guess_quantities(
    test: Table, names: Iterable[str], decimal: str | None = None, date_order: str | None = None
) -> dict[str, NumericColumn]:
    """Returns, not yet scaled, the columns whose distinct values are mostly numbers or dates."""
    samples = {name: _sample(test, name) for name in names}
    quantities: dict[str, NumericColumn] = {}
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
            quantities[name] = NumericColumn(name, kind, notation)
    return quantities


def _sample(test: Table, name: str) -> list[str]:
    """Returns evenly spaced distinct values that aren't missing, whatever the row order."""
    if test.holds_numbers(name):
        values = np.unique(test.frame[name].dropna()).tolist()
    else:
        values = sorted(map(cells.as_text, test.distinct(name)[1]))
    texts = map(cells.as_text, values[:: len(values) // _SAMPLE_SIZE + 1])
    return [text for text in texts if cells.fold(text) not in cells.MISSING_NUMBERS]


def _readable(text: str, kind: str) -> list[str]:
    read = READERS[kind]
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
    return "." if kind == "number" and all("." in text for text in sample) else None
