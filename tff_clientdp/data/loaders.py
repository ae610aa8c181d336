"""Users' own records as a population of clients.

Whatever shapes the features, the labels or the model comes from the unprotected test data or
from an argument. So one client's records never change what another client trains on.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tff_clientdp.data.arrays import LABEL, Examples, as_column, as_examples
from tff_clientdp.data.client_data import ClientData, ClientDataReader, ids_of
from tff_clientdp.data.clients import (
    Clients,
    TestOrigin,
    group_rows,
    hold_out,
    owners_of_test_rows,
    warn_of_overlap,
)
from tff_clientdp.data.labels import check_classes
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import Options, Records
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.files import TableSource, read_table
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError, check_choice

_NO_TEST_IDS = (
    "The test data has no client column, so each of its rows counts as a client in deciding which "
    "categories and labels are common enough to share. Add the column if it has clients."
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
    public_columns: Iterable[str] = (),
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
        classes: The labels, in order. They are public. By default those in the test data.
        categorical_columns: Columns to read as categories though they look like numbers or dates.
        ignore_columns: Columns that are not features.
        public_columns: Columns whose test values may be shared, however few clients hold them.
        decimal: "." or ",". By default the test data decides.
        date_order: "dmy" or "mdy", for dates like 01/02/2024. By default the test data decides.
    """
    client, label = cells.fold(client_column), cells.fold(label_column)
    categorical, ignored = _names(categorical_columns), _names(ignore_columns)
    public = _names(public_columns)
    _check_table_options(client, label, decimal, date_order)
    rows = _without_empty_rows(read_table(table, [client, label], client=client), client)
    rows.require([*categorical, *ignored, *public])
    names = sorted(set(rows.columns) - {client, label, *ignored})
    clients = group_rows(rows, client)
    if test is None:
        held, origin = hold_out(clients.ids, test_fraction)
        test_rows, rows = rows.take(held[clients.owners]), rows.take(~held[clients.owners])
        clients = clients.without(held)
    else:
        test_rows, origin = read_table(test, [*names, label], "the test data", client), TestOrigin()
        if client in test_rows.columns:
            warn_of_overlap(clients.ids, test_rows.counts(client))
    if client in test_rows.columns:
        owners = owners_of_test_rows(test_rows, client)
    else:
        owners, origin = np.arange(len(test_rows)), TestOrigin(notices=(_NO_TEST_IDS,))
    options = Options(
        label, task, check_classes(classes), names, categorical, public, decimal, date_order
    )
    is_frame = isinstance(table, pd.DataFrame)
    name = "table" if is_frame else Path(table).name
    records = Records(name, rows, test_rows, clients, owners, origin, options, is_frame)
    return records.load()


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
        held, origin = hold_out(clients.ids, test_fraction)
        tested, train = train.take(held[clients.owners]), train.take(~held[clients.owners])
        owners, clients = clients.owners[held[clients.owners]], clients.without(held)
    elif isinstance(test, tuple | list) and len(test) == 2:
        tested, origin = as_examples(*test, "the test data"), TestOrigin()
        owners = np.arange(len(tested.features))
    else:
        raise InputError("test must be a pair: (features, labels).")
    return _load_arrays("arrays", train, tested, clients, owners, origin, task, classes)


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
        held, origin = hold_out(list(ids), test_fraction)
        test_ids = {name: ids.pop(name) for name, out in zip(list(ids), held, strict=True) if out}
    else:
        test_ids, origin = ids_of(test), TestOrigin()
        warn_of_overlap(ids, test_ids)
    reader = ClientDataReader(feature_key, label_key)
    tested, testers = reader.read(client_data if test is None else test, test_ids, "the test data")
    train, clients = reader.read(client_data, ids, "the client data")
    owners = testers.owners
    return _load_arrays("client data", train, tested, clients, owners, origin, task, classes)


def _load_arrays(
    name: str,
    train: Examples,
    test: Examples,
    clients: Clients,
    test_owners: np.ndarray,
    origin: TestOrigin,
    task: str | None,
    classes: Iterable[object] | None,
) -> FederatedData:
    if train.features.shape[1:] != test.features.shape[1:]:
        raise InputError(
            f"The clients' features have the shape {train.features.shape[1:]}, but those of the "
            f"test data have {test.features.shape[1:]}."
        )
    options = Options(LABEL, task, check_classes(classes), decimal=".")
    arrays = train.features, test.features
    return Records(
        name, train.labels, test.labels, clients, test_owners, origin, options, arrays=arrays
    ).load()


def _names(columns: Iterable[str]) -> list[str]:
    return sorted(map(cells.fold, [columns] if isinstance(columns, str) else columns or ()))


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
