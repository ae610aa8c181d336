"""Reads a file, a folder of them or a DataFrame into a Table.

Each file of a folder is read on its own, so none can change another's cells.
"""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

import numpy as np
import pandas as pd

from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import TOTAL, fold, read_number
from tff_clientdp.tables.photos import photos_under
from tff_clientdp.tables.reading.delimited import read_delimited
from tff_clientdp.tables.reading.json_formats import read_json_table
from tff_clientdp.tables.reading.photo_folders import read_photo_folder
from tff_clientdp.tables.reading.source import Request, check_size, unpacked, unpacked_name
from tff_clientdp.tables.reading.typed_formats import read_hdf5, read_parquet, read_workbook
from tff_clientdp.tables.table import Table, fold_names, listing, warn

# Hidden files, an open workbook's lock, and Spark's marks.
_UNSEEN = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata")


def list_tables(folder: Path, endings: Collection[str]) -> tuple[list[Path], list[str]]:
    """Returns the tables in order of id, with those of Hive's KEY=VALUE folders, and all else."""
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(_UNSEEN)]
    except OSError as error:
        raise InputError(f"{folder} can't be read: {error.strerror}.") from None
    tables: list[Path] = []
    others: list[str] = []
    for path in sorted(paths, key=lambda path: (_id(path), path.name)):
        is_named = unpacked_name(path).suffix.lower() in endings or path.suffix.lower() == ".zip"
        if path.is_dir() and "=" in path.name and not path.is_symlink():
            inner = list_tables(path, endings)
            tables, others = tables + inner[0], others + inner[1]
        elif is_named and not path.is_dir():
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
        if (other := seen.setdefault(str(path.parent / _id(path)), path)) != path:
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
            places = [f"{row} of {path.relative_to(folder)}" for row in table.frame.index]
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
        # The files of a partitioned folder are no clients.
        clients=clients if {path.parent for path in seen.values()} == {folder} else None,
        has_windows=all(part.has_windows for part in parts),
    )


def _id(path: Path) -> str:
    return unpacked_name(path).stem


def _check_columns(first: Table, other: Table) -> None:
    if first.has_windows != other.has_windows:
        raise InputError(f"Only one of {first.name} and {other.name} holds windows of text.")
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


_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), read_delimited),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), read_workbook),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_table),
    **dict.fromkeys((".h5", ".hdf5"), read_hdf5),
}
_FOREIGN = re.compile(r"\.(pkl|pickle|tar|tgz|zst|7z|rar|xlsb|ods|feather|arrow|dta|sav|rds)")
_FORMATS = "A table is CSV or TSV, or its name ends in .parquet, .xlsx, .json, .jsonl or .h5."
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_ROWS_NEARBY = 200
_PANDAS_NAMELESS = re.compile(r"unnamed: \d+")

TableSource: TypeAlias = str | Path | pd.DataFrame


def read_table(
    source: TableSource,
    columns: Collection[str],
    role: str = "the table",
    client: str | None = None,
    *,
    encoding: str | None = None,
    keep_empty_rows: bool = False,
    lenient: bool = False,
    named: Collection[str] = (),
) -> Table:
    """Reads a table that must have `columns`, which also tell a file's header from its title.

    Args:
        role: What messages call a DataFrame.
        client: The column of ids, if the table may have one.
        encoding: That of text files. By default UTF-8.
        keep_empty_rows: Whether a file's rows without a value stay. A DataFrame's always do.
        lenient: Whether everyone is protected. Bytes that aren't text then pass, and a key that
            only some records have must be among the `named` columns.
    """
    request = Request(
        frozenset(columns),
        client,
        encoding,
        keep_empty_rows,
        lenient,
        frozenset([*columns, *named]),
    )
    if isinstance(source, pd.DataFrame):
        table = _without_nameless_columns(_from_frame(source, columns, role))
    elif not isinstance(source, str | Path):
        raise InputError(f"Give {role} as a path or a DataFrame, not {type(source).__name__}.")
    elif (path := Path(source).expanduser()).is_dir() and source:
        table = (
            read_photo_folder(path, columns)
            if is_photo_folder(path)
            else _from_folder(path, request)
        )
        table = replace(table, root=str(path.absolute()))
    else:
        table = replace(_from_file(path, request), root=str(path.absolute().parent))
    table.require(columns)
    if not len(table):
        raise InputError(f"There are no rows in {table.name}, only a header.")
    if not (table.clients or table.has_photos):
        _refuse_totals(table)
    return table


def table_files(path: Path) -> list[Path]:
    """Returns the files that `read_table` would read."""
    return list_tables(path, _READERS)[0] if path.is_dir() else [path] * path.is_file()


def is_photo_folder(source: object) -> bool:
    """A README.txt beside the photos is no table of them."""
    if not isinstance(source, str | Path) or not (path := Path(source).expanduser()).is_dir():
        return False
    return all(each.suffix.lower() == ".txt" for each in table_files(path)) and any(
        photos_under(path)
    )


def _from_frame(frame: pd.DataFrame, columns: Collection[str], name: str) -> Table:
    check_size(name, *frame.shape)
    absent = set(columns) - set(map(fold, frame.columns))
    if levels := [level for level in frame.index.names if level and fold(level) in absent]:
        frame = frame.reset_index(levels)
    frame = frame.copy(deep=False)
    frame.columns = fold_names(frame.columns, name)
    kinds = frame.dtypes.astype(str)
    categorical = kinds.index[kinds.str.startswith(("category", "dictionary"))]
    return Table(name, frame, typed=True, categorical=frozenset(categorical))


def _from_folder(folder: Path, request: Request) -> Table:
    paths, others = list_tables(folder, _READERS)
    if not paths:
        rest = f", only {listing(others, at_most=5)}" if others else ""
        raise InputError(f"{folder} holds no table{rest}. {_FORMATS}")
    if others:
        warn(f"In {folder}, what is no table is left out: {listing(others, at_most=5)}.")

    def with_its_keys(path: Path) -> Table:
        keys = [part.partition("=") for part in path.parent.relative_to(folder).parts]
        given = {
            fold(unquote(key)): unquote(value).replace(_HIVE_NULL, "") for key, _, value in keys
        }
        is_one_client = request.client in given or not (request.client or given)
        wanted = request.columns - given.keys()
        table = _from_file(path, replace(request, columns=wanted, is_one_client=is_one_client))
        return replace(table, frame=table.frame.assign(**given)) if given else table

    return joined(folder, ((path, with_its_keys(path)) for path in paths))


def _from_file(path: Path, request: Request) -> Table:
    try:
        with unpacked(path) as (file, ending):
            if _FOREIGN.fullmatch(ending):
                raise InputError(f"{path} is in a format that isn't read. {_FORMATS}")
            table = _READERS.get(ending, read_delimited)(file, str(path), request)
    except UnicodeError:
        raise InputError(
            f"{path} is not {request.encoding or 'UTF-8'} text. Name its encoding with --encoding "
            f"(encoding=), such as cp1252 for Western Windows, or utf-16. {_FORMATS}"
        ) from None
    return _without_nameless_columns(table)


def _refuse_totals(table: Table) -> None:
    """A first or last row of totals would be a client who carries the others' values."""
    table = replace(
        table, frame=table.frame[[c for c in table.columns if not table.holds_arrays(c)]]
    )
    for row in (len(table) - 1, 0) if len(table) > 1 else ():
        texts = ["" if pd.isna(c) is True else fold(c) for c in table.frame.iloc[row].tolist()]
        column, word = next((x for x in zip(table.columns, texts, strict=True) if x[1]), ("", ""))
        # Where other rows have that word too, it is a category.
        is_named = TOTAL.fullmatch(word) and (table.map(column, fold, object) == word).sum() == 1
        if is_named or any(_is_sum(table, name, row) for name in table.columns):
            raise InputError(
                f"In {table.name}, row {table.frame.index[row]} looks like a row of totals. "
                "Delete it."
            )


def _is_sum(table: Table, column: str, row: int) -> bool:
    def adds_up(rows: np.ndarray, is_all: bool) -> bool:
        values = table.only(column, rows).numbers(column, read_number, ".")
        own, others = values[-1 if row else 0], values[:-1] if row else values[1:]
        others = others[np.isfinite(others) & (others != 0)]
        if not np.abs(others).max(initial=0) < abs(own) < np.inf:
            return False
        return not is_all or (len(others) >= 10 and math.isclose(own, others.sum(), rel_tol=1e-6))

    # Most columns are ruled out by the rows nearby.
    nearby = np.abs(np.arange(len(table)) - row) < _ROWS_NEARBY
    return adds_up(nearby, False) and adds_up(np.ones(len(table), bool), True)


def _without_nameless_columns(table: Table) -> Table:
    named = np.array([bool(c and not _PANDAS_NAMELESS.fullmatch(c)) for c in table.columns], bool)
    if named.all():
        return table
    if any(map(fold, table.frame.loc[:, ~named].astype(object).to_numpy(na_value="").flat)):
        warn(f"A column of {table.name} has no name, and is left out.")
    return replace(table, frame=table.frame.loc[:, named])
