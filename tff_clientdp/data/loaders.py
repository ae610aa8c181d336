"""Users' own records as a population of clients.

Whatever shapes the features, the labels or the model comes from the unprotected test data or
from an argument. So one client's records never change what another client trains on.
"""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd
from numpy.typing import ArrayLike

from tff_clientdp.data.arrays import LABEL, as_column, as_labelled
from tff_clientdp.data.client_data import ClientData, ClientDataReader, ids_of
from tff_clientdp.data.clients import Examples, TestOrigin, group_rows, hold_out, warn_of_overlap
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
    categorical, ignored, public = map(
        _names, (categorical_columns, ignore_columns, public_columns)
    )
    _check_table_options(client, label, decimal, date_order)
    rows = _without_empty_rows(read_table(table, [client, label], client=client), client)
    rows.require([*categorical, *ignored, *public])
    names = sorted(set(rows.columns) - {client, label, *ignored})
    train, origin = Examples(rows, *group_rows(rows, client)), TestOrigin()
    del rows  # Splitting copies them.
    if test is None:
        train, tested, origin = train.split(test_fraction)
    elif client in (rows := read_table(test, [*names, label], "the test data", client)).columns:
        owners, ids = rows.distinct(client)
        tested = Examples(rows, ids, owners)
        warn_of_overlap(train.ids, ids)
    else:
        tested, origin = Examples.without_ids(rows), TestOrigin(notices=(_NO_TEST_IDS,))
    options = Options(
        label, task, _classes(classes), names, categorical, public, decimal, date_order
    )
    is_frame = isinstance(table, pd.DataFrame)
    name = "table" if is_frame else Path(table).name
    return Records(name, train, tested, origin, options, is_frame).load()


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
    rows, checked = as_labelled(features, labels, "the arrays")
    ids = as_column(client_ids, "client id", len(rows), "the arrays")
    train, origin = Examples(rows, *group_rows(ids, "client id"), checked), TestOrigin()
    if test is None:
        train, tested, origin = train.split(test_fraction)
    elif isinstance(test, tuple | list) and len(test) == 2:
        tested = Examples.without_ids(*as_labelled(*test, "the test data"))
    else:
        raise InputError("test must be a pair: (features, labels).")
    return Records("arrays", train, tested, origin, Options(LABEL, task, _classes(classes))).load()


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
    ids, reader = ids_of(client_data), ClientDataReader(feature_key, label_key)
    if test is None:
        held, origin = hold_out(list(ids), test_fraction)
        test_ids = {name: ids.pop(name) for name, out in zip(list(ids), held, strict=True) if out}
    else:
        test_ids, origin = ids_of(test), TestOrigin()
        warn_of_overlap(ids, test_ids)
    tested = reader.read(client_data if test is None else test, test_ids, "the test data")
    train = reader.read(client_data, ids, "the client data")
    options = Options(LABEL, task, _classes(classes))
    return Records("client data", train, tested, origin, options).load()


def _classes(classes: Iterable[object] | None) -> list[str] | None:
    return None if classes is None else check_classes(classes)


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
