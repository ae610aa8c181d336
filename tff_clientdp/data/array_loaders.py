"""Users' arrays, or a TFF `ClientData`, as a population of clients."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tff_clientdp.data.arrays import LABEL, MAX_EXACT_INTEGER, as_column, as_labelled
from tff_clientdp.data.client_data import ClientData, ClientDataReader, Keys, datasets_of
from tff_clientdp.data.clients import Examples, TestOrigin, group_rows, warn_of_overlap
from tff_clientdp.data.fields import given_parts, parts_of
from tff_clientdp.data.labels import given_classes
from tff_clientdp.data.population import FederatedData, Subject
from tff_clientdp.data.records import ProtectedData, Records
from tff_clientdp.data.schemas import ArraySchema
from tff_clientdp.data.tables.declared import read_declared
from tff_clientdp.data.tables.options import Options
from tff_clientdp.errors import InputError, check_count, check_switch

# What the clients vote on for each array of several labels.
_QUESTIONS = 5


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
    protect_everyone: bool = True,
) -> FederatedData | ProtectedData:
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
    if protect_everyone:
        _check_lists(features, labels)
    ids = as_column(client_ids, "client id", len(rows), "the arrays")
    examples = Examples(rows, *group_rows(ids, "client id"), *arrays)
    tested = None
    if test is not None:
        tested = Examples.without_ids(*as_labelled(test[0], test[1], "the test data"))
    schema = _schema(examples, task, classes, padding)
    who = "all the examples that share one of the client_ids"
    return _population("arrays", who, examples, tested, schema, test_fraction, protect_everyone)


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
    protect_everyone: bool = True,
) -> FederatedData | ProtectedData:
    """Reads a `tff.simulation.datasets.ClientData` into memory. Empty clients count as clients.

    Elements are (features, label) pairs or mappings. The other options are those of `from_arrays`.

    Args:
        test: Another `ClientData`, or one `tf.data.Dataset`.
        feature_key: Where a mapping leaves doubt, the name of the input, or a list of several.
        label_key: Likewise.
        batched: Whether an element is a batch. By default, it is if its parts' first axes agree.
    """
    datasets, reader = datasets_of(client_data), ClientDataReader(feature_key, label_key, batched)
    tested = None
    if hasattr(test, "element_spec"):
        pooled = reader.read({"test": lambda: test}, "the test data")
        tested = Examples.without_ids(pooled.rows, pooled.features, pooled.targets)
    elif test is not None:
        warn_of_overlap(datasets, tests := datasets_of(test))
        tested = reader.read(tests, "the test data")
    examples = reader.read(datasets, "the client data")
    schema = _schema(examples, task, classes, padding)
    who = "all the examples of one id in the ClientData"
    return _population(
        "client data", who, examples, tested, schema, test_fraction, protect_everyone
    )


def _check_lists(features: Any, labels: Any) -> None:
    """NumPy would choose a list's type from all its rows, so one client could change that type."""
    for part in (given_parts(features) or {"": features}).values():
        values = np.asarray(part if isinstance(part, list | tuple) else ())
        if values.dtype.kind in "iu" and np.abs(values).max(initial=0) > MAX_EXACT_INTEGER:
            raise InputError(
                f"Integers beyond {MAX_EXACT_INTEGER:,} must come as a NumPy array, not a list."
            )
    for part in (given_parts(labels) or {"": labels}).values():
        rows = map(np.asarray, part if isinstance(part, list | tuple) else ())
        if len({row.dtype.kind == "f" for row in rows if row.size > 1}) > 1:
            raise InputError(
                "Some rows of the labels are integers, and others floats. Give them as a NumPy "
                "array, with the dtype that you mean."
            )


def _are_rows(features: Any, labels: Any) -> bool:
    """Tells a tuple of rows, as `zip` makes, from a tuple of inputs."""
    if not isinstance(features, tuple) or isinstance(labels, Mapping):
        return False
    return len(features) == len(labels) and np.size(next(iter(labels), ())) == 1


def _schema(
    examples: Examples, task: str | None, classes: Iterable[object] | None, padding: int | None
) -> ArraySchema:
    integers = sum(part.dtype == np.int64 for part in parts_of(examples.features).values())
    names = given_classes(classes)
    if examples.targets is None:
        if padding is not None:
            raise InputError("padding is for a label at each token, but each example has one.")
        read_declared(None, options := Options(LABEL, task, names))
        return ArraySchema(options, integers)
    if task is not None or names not in (None, list(map(str, range(len(names or ()))))):
        raise InputError(
            "task and classes are for one label an example. With several, the labels' type and "
            "the shape of the model's output decide, and classes can only be range(N)."
        )
    padding = None if padding is None else check_count("padding", padding, at_least=-(2**31))
    questions = integers + _QUESTIONS * len(parts_of(examples.targets))
    return ArraySchema(None, questions, padding, len(names) if names else None)


def _population(
    name: str,
    who: str,
    examples: Examples,
    test: Examples | None,
    schema: ArraySchema,
    test_fraction: float,
    protect_everyone: bool,
) -> FederatedData | ProtectedData:
    check_switch("protect_everyone", protect_everyone)
    options = schema.options or Options(LABEL, None, None)
    declared = read_declared(None, options).in_words(options, test is not None)
    declared += [f"that there are {schema.width:,} classes"] if schema.width else []
    subject, origin = Subject(who, "the labels that were given", declared), TestOrigin()
    if test is None and protect_everyone:
        return ProtectedData(name, examples, schema, subject, True, test_fraction=test_fraction)
    if test is None:
        examples, test, origin = examples.split(test_fraction)
    if (examples.targets is None) != (test.targets is None):
        raise InputError(
            "Only one of the clients' data and the test data has one label an example."
        )
    records = Records(name, examples, schema, subject, protect_everyone)
    return records.beside(test, origin, lenient=protect_everyone)
