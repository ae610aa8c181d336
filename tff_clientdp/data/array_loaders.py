"""Users' arrays, or a TFF `ClientData`, as a population of clients.

Whatever shapes the labels or the model comes from the unprotected test data or from an argument.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tff_clientdp.data.arrays import LABEL, as_column, as_features, as_labelled
from tff_clientdp.data.client_data import ClientData, ClientDataReader, Keys, datasets_of
from tff_clientdp.data.clients import (
    Examples,
    TestOrigin,
    group_rows,
    hold_out,
    warn_of_overlap,
)
from tff_clientdp.data.fields import unpacked
from tff_clientdp.data.labels import given_classes
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import Records
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.targets import with_targets
from tff_clientdp.errors import InputError, check_count


def from_arrays(
    features: Any,
    labels: Any,
    client_ids: ArrayLike,
    *,
    test: tuple[Any, Any] | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
    padding: int | None = None,
) -> FederatedData:
    """Makes a client of each id. The features keep their shape, and are not scaled.

    Several inputs, or several outputs' labels, are a dict or a tuple of arrays. `test` is a pair
    of features and labels. Among labels for each token, `padding` is one that doesn't count. The
    other options are those of `from_table`.

    >>> data = from_arrays([[0], [1], [2]], [0, 1, 1], ["a", "b", "a"], test=([[0], [2]], [0, 1]))
    >>> data.partition.sizes().tolist(), data.classes
    ([2, 1], ('0', '1'))
    """
    if test is not None and not (isinstance(test, tuple | list) and len(test) == 2):
        raise InputError("test must be a pair: (features, labels).")
    if _are_rows(features, labels):
        features, labels = list(features), list(labels)
    if test is not None and _are_rows(*test):
        test = list(test[0]), list(test[1])
    rows, *arrays = as_labelled(features, labels, "the arrays")
    ids = as_column(client_ids, "client id", len(rows), "the arrays")
    train, origin = Examples(rows, *group_rows(ids, "client id"), *arrays), TestOrigin()
    if test is None:
        train, tested, origin = train.split(test_fraction)
        tested = replace(tested, features=as_features(unpacked(tested.features), "the test data"))
    else:
        tested = Examples.without_ids(*as_labelled(test[0], test[1], "the test data"))
    features = as_features(unpacked(train.features), "the arrays", tested.features)
    train = replace(train, features=features)
    return _of_arrays("arrays", train, tested, origin, task, classes, padding)


def from_client_data(
    client_data: ClientData,
    *,
    test: Any = None,
    feature_key: Keys = None,
    label_key: Keys = None,
    batched: bool | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
    padding: int | None = None,
) -> FederatedData:
    """Reads a `tff.simulation.datasets.ClientData` into memory. Empty clients count as clients.

    Elements are (features, label) pairs or mappings. The other options are those of `from_arrays`.

    Args:
        test: Another `ClientData`, or one `tf.data.Dataset`.
        feature_key: Where a mapping leaves doubt, the name of the input, or a list of several.
        label_key: Likewise.
        batched: Whether an element is a batch. By default, it is if its parts' first axes agree.
    """
    datasets, reader = datasets_of(client_data), ClientDataReader(feature_key, label_key, batched)
    origin, is_pooled = TestOrigin(), hasattr(test, "element_spec")
    if test is None:
        held, origin = hold_out(list(datasets), test_fraction)
        tests = {name: datasets.pop(name) for name in itertools.compress(list(datasets), held)}
    elif is_pooled:
        tests = {"test": lambda: test}
    else:
        warn_of_overlap(datasets, tests := datasets_of(test))
    tested = reader.read(tests, "the test data")
    if is_pooled:
        tested = Examples.without_ids(tested.rows, tested.features, tested.targets)
    train = reader.read(datasets, "the client data", tested.features)
    return _of_arrays("client data", train, tested, origin, task, classes, padding)


def _are_rows(features: Any, labels: Any) -> bool:
    """Tells a tuple of rows, as `zip` makes, from a tuple of inputs."""
    if not isinstance(features, tuple) or isinstance(labels, Mapping):
        return False
    return len(features) == len(labels) and np.size(next(iter(labels), ())) == 1


def _of_arrays(
    name: str,
    train: Examples,
    test: Examples,
    origin: TestOrigin,
    task: str | None,
    classes: Iterable[object] | None,
    padding: int | None,
) -> FederatedData:
    if (train.targets is None) != (test.targets is None):
        raise InputError(
            "Only one of the clients' data and the test data has one label an example."
        )
    if train.targets is None:
        if padding is not None:
            raise InputError("padding is for a label at each token, but each example has one.")
        return Records(
            name, train, test, origin, Options(LABEL, task, given_classes(classes))
        ).load()
    if task is not None or classes is not None:
        raise InputError(
            "task and classes are for one label an example. With several, the labels' type and "
            "the shape of the model's output decide."
        )
    padding = None if padding is None else check_count("padding", padding, at_least=-(2**31))
    return with_targets(name, train, test, origin, padding)
