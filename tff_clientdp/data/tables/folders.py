"""Joins the tables of a folder. Each is read on its own, so none can change another's cells."""

from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from tff_clientdp.data.tables.formats.limits import check_size
from tff_clientdp.data.tables.formats.packing import unpacked_name
from tff_clientdp.data.tables.table import Table, listing
from tff_clientdp.errors import InputError

# Hidden files, and an open workbook's lock.
_UNSEEN = (".", "~$")


def list_tables(folder: Path, endings: Collection[str]) -> tuple[list[Path], list[str]]:
    """Returns the tables in order of id, and the names of whatever else is there."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(_UNSEEN)]
    except OSError as error:
        raise InputError(f"{folder} can't be read: {error.strerror}.") from None
    tables, others = [], []
    for path in sorted(paths, key=lambda path: (_id(path), path.name)):
        is_named = unpacked_name(path).suffix.lower() in endings or path.suffix.lower() == ".zip"
        if is_named and not path.is_dir():
            tables.append(path)
        else:
            others.append(path.name)
    return tables, others


def joined(folder: Path, tables: Iterable[tuple[Path, Table]]) -> Table:
    """A file's rows belong to the client that its name gives, unless the file lists clients."""
    parts: list[Table] = []
    frames, clients, rows = [], [], 0
    seen: dict[str, Path] = {}
    kinds_seen: dict[bool, Path] = {}
    for path, table in tables:
        if (other := seen.setdefault(_id(path), path)) != path:
            raise InputError(
                f"{folder} holds both {other.name} and {path.name}. Keep one, or rename it."
            )
        kinds_seen.setdefault(table.typed, path)
        if len(kinds_seen) > 1:
            raise InputError(
                f"{kinds_seen[True].name} has typed columns and {kinds_seen[False].name} has not. "
                f"Save all of {folder} alike, so that no one file decides how a column is read."
            )
        clients += [(_id(path), len(table))] if table.clients is None else table.clients
        rows += len(table)
        check_size(str(folder), rows, len(table.columns))
        if len(table):
            parts.append(table)
            _check_columns(parts[0], table)
            places = [f"{row} of {path.name}" for row in table.frame.index]
            table.frame.index = pd.Index(places, object)
            frames.append(table.frame)
    if not parts:
        raise InputError(f"There are no rows in {folder}, only headers.")
    kinds = [dict(zip(frame.columns, frame.dtypes, strict=True)) for frame in frames]
    # pandas would round one file's whole numbers to fit another's floats.
    if mixed := [name for name, kind in kinds[0].items() if any(k[name] != kind for k in kinds)]:
        frames = [frame.astype(dict.fromkeys(mixed, object)) for frame in frames]
    return Table(
        str(folder),
        pd.concat(frames),
        typed=True in kinds_seen,
        categorical=_categorical(parts),
        clients=clients,
    )


def _id(path: Path) -> str:
    return unpacked_name(path).stem


def _check_columns(first: Table, other: Table) -> None:
    if odd := sorted(set(first.columns) ^ set(other.columns)):
        raise InputError(
            f"Only one of {first.name} and {other.name} has the column {listing(odd)}. "
            "Every table of a folder needs the same columns."
        )


def _categorical(parts: list[Table]) -> frozenset[str]:
    first = parts[0]
    for other in parts:
        if odd := sorted(first.categorical ^ other.categorical):
            raise InputError(
                f"Only one of {first.name} and {other.name} stores {listing(odd)} as categories. "
                "Save them alike, so that no one file decides how a column is read."
            )
    return first.categorical
