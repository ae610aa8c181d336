"""Users' own records as a population of clients.

Whatever shapes the features, the labels or the model comes from the unprotected test data or
from an argument. So one client's records never change what another client trains on.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd
from numpy.typing import ArrayLike

from tff_clientdp.data import cells, encoding, fitting
from tff_clientdp.data.arrays import LABEL, Examples, as_column, as_examples
from tff_clientdp.data.client_data import ClientData, ClientDataReader, ids_of
from tff_clientdp.data.clients import (
    SEPARATE_TEST_FACT,
    Clients,
    group_rows,
    hold_out,
    warn_of_overlap,
)
from tff_clientdp.data.columns import MAX_DEVIATIONS
from tff_clientdp.data.federation import FederatedData
from tff_clientdp.data.labels import Labels, fit_labels
from tff_clientdp.data.table import Table
from tff_clientdp.data.table_files import TableSource, read_table
from tff_clientdp.errors import InputError, check_choice

_TABLE_FACTS = (
    "The column names are public. Which columns hold numbers, dates or categories, their "
    "notation, their scaling and the category lists come only from the test data and the "
    "settings, and are public. The client id is not a feature.",
    "Each row is encoded on its own: a missing number takes the test data's mean, a number over "
    f"{MAX_DEVIATIONS} deviations from that mean is cut, and an unlisted category counts as blank.",
)
_ARRAY_FACTS = (
    "The features are used as given, and their shape is public. Any earlier scaling or encoding "
    "that was fitted to the clients' records is outside the guarantee.",
)


def from_table(
    table: TableSource,
    *,
    client_column: str,
    label_column: str,
    test: TableSource | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
    categorical_columns: Iterable[str] = (),
    ignore_columns: Iterable[str] = (),
    decimal: str | None = None,
    date_order: str | None = None,
) -> FederatedData:
    """Makes a client of each id in a table, and features of its other columns.

    Args:
        table: A UTF-8 CSV or TSV file, or a DataFrame.
        client_column: Says whose record each row is. It is never a feature.
        label_column: What the model predicts.
        test: Rows that are not protected, to test on and to fit the encoding to.
        test_fraction: Without `test`, the share of clients held out, unprotected, in its place.
        task: "classification" or "regression". By default the test labels decide.
        classes: The labels, in order. By default those in the test data.
        categorical_columns: Columns to read as categories though they look like numbers or dates.
        ignore_columns: Columns that are not features.
        decimal: "." or ",". By default the test data decides.
        date_order: "dmy" or "mdy", for dates like 01/02/2024. By default the test data decides.
    """
    client, label = cells.fold(client_column), cells.fold(label_column)
    categorical, ignored = _names(categorical_columns), _names(ignore_columns)
    _check_table_options(client, label, decimal, date_order)
    rows = _without_empty_rows(read_table(table, [client, label]), client)
    rows.require([*categorical, *ignored])
    names = sorted(set(rows.columns) - {client, label, *ignored})
    clients = group_rows(rows, client)
    if test is None:
        held, test_fact = hold_out(clients.ids, test_fraction)
        test_rows, rows = rows.take(held[clients.owners]), rows.take(~held[clients.owners])
        clients = clients.without(held)
    else:
        test_rows, test_fact = (
            read_table(test, [*names, label], "the test data"),
            SEPARATE_TEST_FACT,
        )
        if client in test_rows.columns:
            warn_of_overlap(clients.ids, test_rows.counts(client))

    numeric = [name for name in (*names, label) if name not in categorical]
    guessed = fitting.guess_quantities(test_rows, numeric, decimal, date_order)
    columns = fitting.fit_columns(test_rows, names, guessed)
    data = _federate(
        "table" if isinstance(table, pd.DataFrame) else Path(table).name,
        Examples(encoding.encode(columns, rows), rows),
        Examples(encoding.encode(columns, test_rows), test_rows),
        clients,
        fit_labels(test_rows, label, guessed.get(label), task, classes),
        (test_fact, *_TABLE_FACTS),
    )
    return replace(data, encoding=encoding.to_json(columns))


def from_arrays(
    features: ArrayLike,
    labels: ArrayLike,
    client_ids: ArrayLike,
    *,
    test: tuple[ArrayLike, ArrayLike] | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
) -> FederatedData:
    """Makes a client of each id. The features keep their shape, and are not scaled.

    `test` is a pair of features and labels. The other options are those of `from_table`.

    >>> data = from_arrays([[0], [1], [2]], [0, 1, 1], ["a", "b", "a"], test=([[0], [2]], [0, 1]))
    >>> data.partition.sizes().tolist(), data.classes
    ([2, 1], ('0', '1'))
    """
    train = as_examples(features, labels, "the arrays")
    ids = as_column(client_ids, "client id", len(train.features), "the arrays")
    clients = group_rows(ids, "client id")
    if test is None:
        held, test_fact = hold_out(clients.ids, test_fraction)
        tested, train = train.take(held[clients.owners]), train.take(~held[clients.owners])
        clients = clients.without(held)
    elif isinstance(test, tuple | list) and len(test) == 2:
        tested, test_fact = as_examples(*test, "the test data"), SEPARATE_TEST_FACT
    else:
        raise InputError("test must be a pair: (features, labels).")
    fitted = _fit_array_labels(tested, task, classes)
    return _federate("arrays", train, tested, clients, fitted, (test_fact, *_ARRAY_FACTS))


def from_client_data(
    client_data: ClientData,
    *,
    test: ClientData | None = None,
    feature_key: str | int | None = None,
    label_key: str | int | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
) -> FederatedData:
    """Reads a `tff.simulation.datasets.ClientData` into memory. Empty clients count as clients.

    Elements are (features, label) pairs or mappings, batched or not. Where a mapping leaves
    doubt, name `feature_key` and `label_key`. The other options are those of `from_table`.
    """
    ids = ids_of(client_data)
    if test is None:
        held, test_fact = hold_out(list(ids), test_fraction)
        test_ids = {name: ids.pop(name) for name, out in zip(list(ids), held, strict=True) if out}
    else:
        test_ids, test_fact = ids_of(test), SEPARATE_TEST_FACT
        warn_of_overlap(ids, test_ids)
    reader = ClientDataReader(feature_key, label_key)
    tested, _ = reader.read(client_data if test is None else test, test_ids, "the test data")
    fitted = _fit_array_labels(tested, task, classes)
    train, clients = reader.read(client_data, ids, "the client data")
    return _federate("client data", train, tested, clients, fitted, (test_fact, *_ARRAY_FACTS))


def _names(columns: Iterable[str]) -> list[str]:
    return [cells.fold(name) for name in ([columns] if isinstance(columns, str) else columns or ())]


def _check_table_options(
    client: str, label: str, decimal: str | None, date_order: str | None
) -> None:
    if client == label:
        raise InputError(f"The client column and the label column are both {client!r}.")
    if decimal not in (None, *cells.DECIMALS):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}.")
    if date_order is not None:
        check_choice("date_order", date_order, cells.DATE_ORDERS)


def _without_empty_rows(table: Table, client: str) -> Table:
    """A file's empty rows are gone already, but pandas reads them into a DataFrame as NaN."""
    empty = table.frame[client].isna().to_numpy(copy=True)
    empty[empty] = table.frame[empty].isna().all(axis=1)
    return table if empty.all() else table.take(~empty)


def _fit_array_labels(test: Examples, task: str | None, classes: Iterable[object] | None) -> Labels:
    numbers = fitting.guess_quantities(test.labels, [LABEL], decimal=".").get(LABEL)
    return fit_labels(test.labels, LABEL, numbers, task, classes)


def _federate(
    name: str,
    train: Examples,
    test: Examples,
    clients: Clients,
    fitted: Labels,
    facts: tuple[str, ...],
) -> FederatedData:
    if train.features.shape[1:] != test.features.shape[1:]:
        raise InputError(
            f"The clients' features have the shape {train.features.shape[1:]}, but those of the "
            f"test data have {test.features.shape[1:]}."
        )
    test_labels, test_kept = fitted.encode(test.labels)
    labels, kept = fitted.encode(train.labels)
    if not len(labels) or not len(test_labels):
        raise InputError(f"No row of the {'test' if len(labels) else 'training'} data has a label.")
    target = fitted.target
    return FederatedData(
        name=name,
        features=train.take(kept).features,
        labels=labels,
        partition=clients.partition(kept),
        test_features=test.take(test_kept).features,
        test_labels=test_labels,
        classes=fitted.classes,
        public_facts=(
            f"The number of protected clients, {len(clients.ids):,}, is public.",
            *facts,
            f"The task and the {'scale of the targets' if target else 'label set'} come only from "
            "the test data and the settings, and are public. A row without a label is left out.",
        ),
        target_scale=(target.mean, target.scale) if target else (0.0, 1.0),
    )
