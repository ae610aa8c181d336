"""How each column moves a model's prediction: its partial dependence, on made-up rows.

The rows are drawn from the quantiles and the shares in the encoding, each column on its own. So
nothing is read but what was released, and columns that go together are taken as independent.
"""

import datetime
import warnings
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from tff_clientdp.errors import InputError
from tff_clientdp.tables import cells
from tff_clientdp.tables.encoding import Column, Encoding
from tff_clientdp.tables.features import NumericFeatures, TokenFeatures, VectorFeatures
from tff_clientdp.tables.sparse_rows import Features
from tff_clientdp.tables.table import Table, listing

MAX_COLUMNS = 300
_MOST_ROWS, _MOST_CELLS = 128, 2**21
_NORMAL = special.ndtri((np.arange(32) + 0.5) / 32)
_EPOCH = datetime.datetime(1970, 1, 1)


class Effect(NamedTuple):
    """`predictions` is value × output. Quantities are ordered, and categories are not."""

    values: list[Any]
    predictions: np.ndarray
    is_ordered: bool


def effects(
    encoding: Encoding, predict: Callable[[Features], np.ndarray], names: Collection[str] | None
) -> tuple[np.ndarray, dict[str, Effect]]:
    """Returns the mean prediction, and the effect of each column that has values to show."""
    known = [column.name for column in encoding.columns]
    if unknown := sorted(set(names or ()) - set(known)):
        raise InputError(f"The model has no column {listing(unknown)}. It has {listing(known)}.")
    grids = {c.name: _grid(c) for c in encoding.columns if names is None or c.name in names}
    grids = {name: grid for name, grid in grids.items() if grid}
    if len(grids) > MAX_COLUMNS:
        raise InputError(f"Effects are for at most {MAX_COLUMNS} columns at once. Name some.")
    points = 1 + sum(map(len, grids.values()))
    count = int(np.clip(_MOST_CELLS // (points * len(known)), 1, _MOST_ROWS))
    rng, shares = np.random.default_rng(0), encoding.token_shares
    made_up = {c.name: _drawn(c, shares.get(c.name), count, rng) for c in encoding.columns}
    rows, spans, start = {name: np.tile(each, points) for name, each in made_up.items()}, {}, 1
    for name, grid in grids.items():
        spans[name], start = slice(start, start + len(grid)), start + len(grid)
        rows[name][count * spans[name].start : count * start] = np.repeat(grid, count)
    # The made-up dates, times and amounts are plain numbers already.
    plain = [
        replace(c, kind="measure", notation=".") if isinstance(c, NumericFeatures) else c
        for c in encoding.columns
    ]
    with warnings.catch_warnings(action="ignore"):
        features = replace(encoding, columns=plain).encode(Table("", pd.DataFrame(rows)))
    means = predict(features).reshape(points, count, -1).mean(axis=1, dtype=float)
    return means[0], {
        c.name: Effect(
            [_shown(c, v) for v in grids[c.name]],
            means[spans[c.name]],
            isinstance(c, NumericFeatures),
        )
        for c in encoding.columns
        if c.name in grids
    }


def _quantiles(column: NumericFeatures) -> np.ndarray:
    return np.array(column.quantiles or column.mean + column.scale * _NORMAL)


def _codes(column: NumericFeatures) -> list[float]:
    numbers = (cells.read_number(token, ".") for token in (column.ids.listed if column.ids else ()))
    return sorted(filter(np.isfinite, numbers))


def _grid(column: Column) -> list[Any]:
    if isinstance(column, NumericFeatures):
        # The outermost quantiles are the noisiest.
        quantiles = _quantiles(column)[1:-1]
        found = _codes(column) or np.unique([*quantiles[::2], quantiles[-1]]).tolist()
        # A flag that is seldom set has only one quantile.
        return (
            found if len(found) > 1 else [*found, found[0] + (1 if found[0] == 0 else column.scale)]
        )
    return list(column.listed) if isinstance(column, TokenFeatures) else []


def _drawn(column: Column, shares: Any, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns cells in the column's own proportions, in random order."""
    places = rng.permutation(count) / count + 0.5 / count
    if isinstance(column, NumericFeatures):
        quantiles = _quantiles(column)
        return quantiles[(places * len(quantiles)).astype(int)]
    if isinstance(column, VectorFeatures):
        return np.fromiter([np.zeros(column.width)] * count, object, count)
    if isinstance(column, TokenFeatures) and column.kind != "text" and len(shares):
        ends = shares.clip(1e-9).cumsum()
        return np.array(column.listed, object)[ends.searchsorted(places * ends[-1])]
    return np.full(count, "", object)


def _shown(column: Column, value: Any) -> Any:
    if column.kind in ("date", "moment"):
        moment = _EPOCH + datetime.timedelta(float(np.clip(value, -700_000, 2_900_000)))
        return (
            moment.isoformat(" ", "minutes")
            if getattr(column, "has_cycles", 0)
            else str(moment.date())
        )
    if column.kind == "time":
        return "{}:{:02}".format(*divmod(round(60 * value), 60))
    return "(missing)" if value == "" else value
