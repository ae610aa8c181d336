"""A user's table as a population of clients.

Whatever shapes the features, the labels or the model comes from the unprotected test data or
from an argument. So one client's records never change what another client trains on.
"""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from tff_clientdp.data.clients import (
    Examples,
    TestOrigin,
    deal,
    group_rows,
    warn_of_overlap,
)
from tff_clientdp.data.labels import given_classes
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import Records
from tff_clientdp.data.sealed import SealedTable, not_private, refuse_unproved, seal
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.declared import PublicSource
from tff_clientdp.data.tables.encoder import Encoder
from tff_clientdp.data.tables.files import TableSource, read_table, table_files
from tff_clientdp.data.tables.formats import leaf
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import Table
from tff_clientdp.data.text import corpus
from tff_clientdp.errors import InputError, check_choice

_NO_TEST_IDS = (
    "The test data has no client column, so each of its rows counts as a client in deciding which "
    "categories and labels are common enough to share. Add the column if it has clients."
)


def from_table(
    table: TableSource,
    *,
    client_column: str | None = None,
    label_column: str | None = None,
    clients: int | None = None,
    test: TableSource | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
    categorical_columns: Iterable[str] = (),
    numeric_columns: Iterable[str] = (),
    text_columns: Iterable[str] = (),
    text_encoder: str | Path | None = None,
    ignore_columns: Iterable[str] = (),
    public_columns: Iterable[str] = (),
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    tokens: str | None = None,
    protect_everyone: bool = False,
    public: PublicSource | None = None,
) -> FederatedData | SealedTable:
    """Makes a client of each id in a table, and features of its other columns.

    Args:
        table: A CSV, TSV, Parquet, xlsx or LEAF file, a folder of them, or a DataFrame.
        client_column: Says whose record each row is. It is never a feature. Without it, each file
            of a folder is a client, and so is each of LEAF's users.
        label_column: What the model predicts. LEAF's is "y".
        clients: For a table with no ids, how many simulated clients its rows are dealt to.
        test: Rows that are not protected, to test on and to fit the encoding to.
        test_fraction: Without `test`, the share of clients held out, unprotected, in its place.
        task: "classification" or "regression". By default the test labels decide. "next-token"
            models the text in `label_column`, and `classes` is then a public vocabulary.
        classes: The labels, in order. They are public. By default those in the test data.
        categorical_columns: Columns to read as categories or ids, whatever they look like.
        numeric_columns: Columns to read only as quantities, though they look like ids.
        text_columns: Columns to read as words.
        text_encoder: A pretrained ONNX sentence encoder for the text columns, in place of their
            words: a name on Hugging Face, or a folder.
        ignore_columns: Columns that are not features.
        public_columns: Columns whose test values may be shared, however few clients hold them.
        decimal: "." or ",". By default the test data decides.
        date_order: "dmy" or "mdy", for dates like 01/02/2024. By default the test data decides.
        encoding: That of text files, as Python names it. By default UTF-8.
        tokens: For "next-token", "characters" (the default) or "words".
        protect_everyone: Leave no client unprotected. The table is then only split into rows, and
            each run learns its encoding and its scores within its own budget.
        public: With that, facts about the columns that are public, as a JSON file or a dict.
    """
    if not isinstance(protect_everyone, bool):
        raise InputError(f"protect_everyone must be True or False, not {protect_everyone!r}.")
    if protect_everyone:
        refuse_unproved(
            task,
            test=test,
            clients=clients,
            text_encoder=text_encoder,
            public_columns=_names(public_columns) or None,
        )
    elif public is not None:
        raise InputError("--public (public=) is for --protect-everyone (protect_everyone=True).")
    if task == corpus.TASK and label_column is None and len(texts := _names(text_columns)) == 1:
        label_column = texts[0]
    if text_encoder is not None and task == corpus.TASK:
        raise InputError("A language model reads its own tokens. Leave out the text encoder.")
    if tokens is not None and task != corpus.TASK:
        raise InputError(f"tokens is for the task {corpus.TASK}.")
    client = None if client_column is None else cells.fold(client_column)
    label = _label(table, label_column)
    categorical, numeric, text = map(_names, (categorical_columns, numeric_columns, text_columns))
    ignored, shared = _names(ignore_columns), _names(public_columns)
    _check_table_options(client, label, clients, decimal, date_order)
    _check_apart(table, test)
    needed = [label] if client is None else [client, label]
    with not_private() if protect_everyone else contextlib.nullcontext():
        rows = read_table(table, needed, client=client, encoding=encoding, lenient=protect_everyone)
    rows.require([*categorical, *numeric, *text, *ignored, *shared])
    names, typed = sorted(set(rows.columns) - {*needed, *ignored}), rows.typed
    options = Options(
        label,
        task,
        given_classes(classes),
        features=names,
        categorical=categorical,
        numeric=numeric,
        text=text,
        typed_categorical=sorted(rows.categorical.intersection(names)),
        public=shared,
        decimal=decimal,
        date_order=date_order,
    )
    name = "table" if isinstance(table, pd.DataFrame) else Path(table).absolute().name
    if protect_everyone:
        return seal(name, rows, client, options, public, test_fraction)
    train, tested, origin = _divide(rows, client, clients, test_fraction if test is None else None)
    del rows  # Splitting has copied them.
    if test is not None:
        wanted = [label] if task == corpus.TASK else [*names, label]
        rows = read_table(test, wanted, "the test data", client, encoding=encoding)
        tested = _test_examples(rows, client)
        if clients is None and tested.has_ids:
            warn_of_overlap(train.ids, tested.ids)
        elif clients is None:
            origin = TestOrigin(notices=(_NO_TEST_IDS,))
    if task == corpus.TASK:
        return corpus.next_tokens(name, label, train, tested, origin, tokens, options.classes)
    if client is None and tested.has_ids:
        options = replace(options, features=[n for n in names if not _repeats_ids(tested, n)])
    encoder = None if text_encoder is None else Encoder.find(text_encoder)
    return Records(name, train, tested, origin, options, typed, encoder).load()


def _names(columns: Iterable[str]) -> list[str]:
    return sorted(map(cells.fold, [columns] if isinstance(columns, str) else columns or ()))


def _label(table: TableSource, label_column: str | None) -> str:
    if label_column is not None:
        return cells.fold(label_column)
    paths = table_files(Path(table).expanduser()) if isinstance(table, str | Path) else []
    if any(".json" in path.name.lower() for path in paths):
        return leaf.LABEL
    raise InputError("Name the column to predict with --label-column (label_column=).")


def _check_table_options(
    client: str | None, label: str, clients: int | None, decimal: str | None, date_order: str | None
) -> None:
    if client == label:
        raise InputError(f"The client column and the label column are both {client!r}.")
    if client is not None and clients is not None:
        raise InputError(
            "--clients (clients=) deals out a table that has no ids. Leave it out, as the clients "
            "come from --client-column."
        )
    if decimal not in (None, *cells.DECIMALS):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if date_order is not None:
        check_choice("date_order", date_order, cells.DATE_ORDERS)


def _check_apart(table: TableSource, test: TableSource | None) -> None:
    if isinstance(table, str | Path) and isinstance(test, str | Path):
        folder, file = (Path(source).expanduser().resolve() for source in (table, test))
        if file.parent == folder and file.is_file():
            raise InputError(f"{test} would also be read as a client. Move it out of {table}.")


def _divide(
    rows: Table, client: str | None, clients: int | None, test_fraction: float | None
) -> tuple[Examples, Examples, TestOrigin]:
    """Finds the clients, and holds out test data, which is empty without a fraction."""
    if client is None and rows.clients:
        if clients is not None:
            raise InputError(f"{rows.name} has its own clients. Leave out --clients (clients=).")
        examples = Examples.listed(rows)
    else:
        rows = rows.without_empty_rows()  # pandas reads a file's empty rows as NaN.
        if clients is not None:
            return deal(rows, clients, test_fraction)
        if client is None:
            raise InputError(
                f"Say whose each row of {rows.name} is, with --client-column (client_column=). If "
                "it has no ids, deal its rows to N simulated clients with --clients N (clients=)."
            )
        examples = Examples(rows, *group_rows(rows, client))
    if test_fraction is None:
        return examples, Examples.without_ids(rows.take(np.zeros(len(rows), bool))), TestOrigin()
    return examples.split(test_fraction)


def _test_examples(rows: Table, client: str | None) -> Examples:
    if client is not None and client in rows.columns:
        owners, ids = rows.distinct(client)
        return Examples(rows, ids, owners)
    return Examples.listed(rows) if rows.clients else Examples.without_ids(rows)


def _repeats_ids(test: Examples, column: str) -> bool:
    """Whether a column only repeats the names of a folder's files. The test data alone decides."""
    codes, distinct = test.rows.distinct(column)
    if len(distinct) > len(test.ids):
        return False
    names, ids = (np.array([*map(cells.category, c)], object) for c in (distinct, test.ids))
    return bool((names[codes] == ids[test.owners]).all())
