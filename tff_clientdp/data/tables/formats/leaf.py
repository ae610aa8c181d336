"""Reads LEAF's JSON as a table with the columns y and x, or y and x0, x1, … for lists."""

import json
import math
import sys
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pandas as pd

from tff_clientdp.data.tables.formats.request import Request, check_size
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError

LABEL = "y"
# Next characters, which a table would take for missing labels.
_SPELT_OUT = {" ": "space", "?": "question mark"}
_NUMBERS = {int, float, type(None)}


def read_leaf(file: IO[bytes], name: str, request: Request) -> Table:
    users = _users(file, name, request)
    places = [f"{i} of user {user}" for user, own in users.items() for i in range(len(own["x"]))]
    inputs = [x for own in users.values() for x in own["x"]]
    labels = [y for own in users.values() for y in own["y"]]
    names = _names(inputs[0]) if inputs else []
    check_size(name, len(inputs), len(names) + 1)
    rows = [x if isinstance(x, list) else [x] for x in inputs]
    if request.lenient:
        labels = [None if isinstance(label, list | dict) else label for label in labels]
    for place, x, label in zip(places, inputs, labels, strict=True):
        is_alike = (
            len(x) == len(names) and names != ["x"] if isinstance(x, list) else names == ["x"]
        )
        if not is_alike or isinstance(label, list | dict):
            raise InputError(
                f"In {name}, example {place} doesn't fit a table: every x must be as long as the "
                f"first, which has {len(names):,} values, and every y must be one value."
            )
    columns = [
        _lenient_column(cells) if request.lenient else _column(cells, column, name)
        for column, cells in zip(names, zip(*rows, strict=True), strict=True)
    ]
    columns.append(np.array([_SPELT_OUT.get(label, label) for label in labels], object))
    table = Table.of(name, [*names, LABEL], columns, pd.Index(places, object))
    sizes = [len(own["x"]) for own in users.values()]
    return replace(table, clients=list(zip(users, sizes, strict=True)))


def _users(file: IO[bytes], name: str, request: Request) -> dict[str, Any]:
    try:
        with request.as_text(file) as text:
            content = json.load(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{name} can't be read as LEAF's JSON: {error}.") from None
    try:
        listed, held = [str(user) for user in content["users"]], content["user_data"]
        if odd := set(listed).symmetric_difference(held.keys()):
            raise InputError(f"In {name}, {min(odd)!r} is in only one of users and user_data.")
        for user, own in held.items():
            x, y = own["x"], own["y"]
            if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
                raise InputError(f"In {name}, x and y of {user!r} must be lists of one length.")
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{name} is not in LEAF's form, with users, and user_data that gives each an x and a "
            "y. Save any other table as CSV or Parquet."
        ) from None
    return {user: held[user] for user in listed}


def _names(x: object) -> list[str]:
    return [f"x{position}" for position in range(len(x))] if isinstance(x, list) else ["x"]


def _lenient_column(cells: tuple[object, ...]) -> np.ndarray:
    """Each value is read on its own, and one that is no number or text is missing."""

    def read(cell: object) -> object:
        if isinstance(cell, str | bool):
            return cell
        if isinstance(cell, int | float) and abs(cell) <= sys.float_info.max:
            return float(cell)
        return math.nan

    values = list(map(read, cells))
    return np.array(values, np.float64 if set(map(type, values)) <= {float} else object)


def _column(cells: tuple[object, ...], column: str, name: str) -> np.ndarray:
    """A mixture is refused, so that no user's value can change the type of the others'."""
    kinds = set(map(type, cells))
    if kinds <= _NUMBERS:
        return np.array(cells, np.float64)
    if kinds <= {str, bool, type(None)}:
        return np.array(cells, object)
    raise InputError(
        f"In {name}, {column} must hold only numbers or only texts, with null for a gap. "
        "Flatten any list within an x."
    )
