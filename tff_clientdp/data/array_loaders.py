"""Users' arrays, or a TFF `ClientData`, as a population of clients. It doesn't import TFF."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import tree
from numpy.typing import ArrayLike

from tff_clientdp.data.arrays import (
    LABEL,
    MAX_EXACT_INTEGER,
    as_column,
    as_labelled,
    as_weights,
    given_parts,
    holds_text,
    parts_of,
)
from tff_clientdp.data.clients import (
    Examples,
    TestOrigin,
    check_ids,
    group_rows,
    warn_of_overlap,
)
from tff_clientdp.data.population import FederatedData, Subject
from tff_clientdp.data.records import ProtectedData, Records
from tff_clientdp.data.schemas import ArraySchema
from tff_clientdp.errors import InputError, check_count, check_switch
from tff_clientdp.tables.cells import as_text
from tff_clientdp.tables.declared import Options, read_declared
from tff_clientdp.tables.labels import given_classes
from tff_clientdp.tables.table import listing

_USUAL_LABEL_KEYS = ("y", "label", "labels", "target")
_WEIGHT_KEYS = ("sample_weight", "sample_weights")
_READ_BATCH = 4096
_INFINITE = -1
_UNLIKE = "Every client's elements must have the same fields."
MAX_EXAMPLES = 5_000_000


class ClientData(Protocol):
    @property
    def client_ids(self) -> Sequence[Any]: ...

    def create_tf_dataset_for_client(self, client_id: Any) -> Iterable[Any]: ...


def datasets_of(clients: Any) -> dict[str, Callable[[], Any]]:
    """Returns a function that gives each client's dataset, by the text of its id, sorted."""
    if hasattr(clients, "create_tf_dataset_for_client"):
        given, create = clients.client_ids, clients.create_tf_dataset_for_client
    elif isinstance(clients, Mapping | list | tuple):
        given = list(clients if isinstance(clients, Mapping) else range(len(clients)))
        create = clients.__getitem__
    else:
        kind = type(clients).__name__
        raise InputError(f"Expected a TFF ClientData, or a list or a dict of datasets, not {kind}.")
    ids = {as_text(client_id): client_id for client_id in given}
    if not ids or len(ids) < len(given):
        raise InputError("A ClientData needs at least one client, and no id twice.")
    check_ids(given, "the client data")
    return {text: functools.partial(create, ids[text]) for text in sorted(ids)}


Keys = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class ClientDataReader:
    """`batched` says whether an element is a batch. By default its shapes tell."""

    feature_key: Keys
    label_key: Keys
    batched: bool | None = None

    def read(self, datasets: Mapping[str, Callable[[], Any]], name: str) -> Examples:
        """Takes a function that gives each client's dataset."""
        batches = [
            (position, *batch)
            for position, (text, dataset) in enumerate(datasets.items())
            for batch in self._batches(dataset(), f"client {text!r}")
        ]
        if not batches:
            raise InputError(f"No client in {name} has an example.")
        ids, (positions, features, labels, weights) = list(datasets), zip(*batches, strict=True)
        owners = np.repeat(positions, [len(tree.flatten(batch)[0]) for batch in labels])
        features, labels, weights = (
            _joined(each, [ids[n] for n in positions]) for each in (features, labels, weights)
        )
        given = as_weights(next(iter(weights), None), len(owners), name)
        table, checked, targets = as_labelled(features, labels, name)
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)
        table.frame.index = [
            f"{row} of client {ids[n]!r}" for row, n in zip(places, owners, strict=True)
        ]
        return Examples(table, ids, owners, checked, targets, given)

    def _batches(self, dataset: Any, whose: str) -> Iterator[tuple[Any, ...]]:
        if hasattr(dataset, "cardinality") and dataset.cardinality() == _INFINITE:
            raise InputError(f"The dataset of {whose} never ends. Take its repeat() away.")
        if not hasattr(dataset, "__iter__"):
            raise InputError(f"The data of {whose} is a {type(dataset).__name__}, and no dataset.")
        batched, count = self.batched, 0
        if hasattr(dataset, "element_spec") and self._can_batch(dataset):
            # Many times faster than one example at a time.
            dataset, batched = dataset.batch(_READ_BATCH), True
        for element in dataset:
            features, labels, weights = self._pick(element)
            pair = _as_arrays(features, float), _as_arrays(labels), tuple(map(_to_numpy, weights))
            if not (self._is_batch(dataset, pair) if batched is None else batched):
                pair = tree.map_structure(lambda part: part[np.newaxis], pair)
            count += max(size := len(tree.flatten(pair)[0]), 1)
            if count > MAX_EXAMPLES:
                raise InputError(
                    f"The dataset of {whose} passes the limit of {MAX_EXAMPLES:,} examples. If it "
                    "never ends, take its repeat() away."
                )
            if size:
                yield pair

    def _can_batch(self, dataset: Any) -> bool:
        spec = dataset.element_spec
        shapes = [getattr(field, "shape", None) for field in tree.flatten(spec)]
        if not all(shape is not None and shape.is_fully_defined() for shape in shapes):
            return False
        return not (
            self._is_batch(dataset, self._pick(spec)) if self.batched is None else self.batched
        )

    def _is_batch(self, dataset: Any, parts: tuple[Any, ...]) -> bool:
        # Only numbers can be the labels of a sequence's steps.
        are_names = any(
            getattr(each.dtype, "kind", "") in (*"SUO",) for each in tree.flatten(parts[1])
        )
        if (could_be := _could_be_batch(*parts[:2])) and not (are_names or _was_batched(dataset)):
            raise InputError(
                "An element could be a batch of examples, or one sequence with a label for each "
                "step. Say which, with batched=True or batched=False."
            )
        return could_be

    def _pick(self, element: Any) -> tuple[Any, Any, tuple[Any, ...]]:
        """Returns the features, the labels, and a tuple of any weights."""
        fields = dict(_fields(element))
        named = {*_listed(self.feature_key), *_listed(self.label_key)}
        is_triple = fields.keys() == {0, 1, 2} and named <= {None, 0, 1}
        weighing = [
            key for key in (*_WEIGHT_KEYS, *[2] * is_triple) if key in fields.keys() - named
        ]
        weights = tuple(map(fields.pop, weighing[:1]))
        label_key: Any = self.label_key
        feature_key: Any = self.feature_key
        if label_key is None:
            usual = [key for key in (*_USUAL_LABEL_KEYS, 1) if key in fields]
            label_key = usual[0] if usual else _only_other(fields, _listed(feature_key))
        if feature_key is None:
            feature_key = "x" if "x" in fields else _only_other(fields, _listed(label_key))
        # The features may be a part of a pair's first half.
        if 0 in fields and isinstance(fields[0], Mapping):
            fields = {**fields[0], **fields}
        keys = [*_listed(feature_key), *_listed(label_key)]
        if not set(keys) <= fields.keys() or len(set(keys)) < len(keys):
            raise InputError(
                f"The elements have the fields {listing(fields)}. Name one of them as "
                "feature_key and another as label_key, or list several."
            )
        features, labels = (
            {each: fields[each] for each in key} if isinstance(key, list | tuple) else fields[key]
            for key in (feature_key, label_key)
        )
        return features, labels, weights


def _fields(element: Any) -> Mapping[Any, Any]:
    if hasattr(element, "_asdict"):
        return element._asdict()
    if isinstance(element, tuple | list):
        return dict(enumerate(element))
    if isinstance(element, Mapping):
        return element
    raise InputError("A ClientData's elements must be (features, label) pairs or mappings.")


def _listed(key: Any) -> list[Any]:
    return list(key) if isinstance(key, list | tuple) else [key]


def _only_other(fields: Mapping[Any, Any], taken: list[Any]) -> Any:
    others = [key for key in fields if key not in taken]
    return others[0] if len(others) == 1 else None


def _as_arrays(part: Any, number_type: type | None = None) -> Any:
    """A list of numbers is one array, and a dict or a tuple of tensors is several.

    Python's own numbers get `number_type`, so that their values don't choose one.
    """
    if (several := given_parts(part)) is not None:
        return {name: _as_arrays(each, number_type) for name, each in several.items()}
    values = _to_numpy(part)
    is_untyped = number_type and values.dtype.kind in "biu" and not hasattr(part, "dtype")
    if is_untyped:
        _check_lists([part], ())
    return values.astype(number_type) if is_untyped else values


def _to_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "row_splits") or hasattr(tensor, "dense_shape"):
        raise InputError(f"A {type(tensor).__name__} can't be read. Pad it to one dense shape.")
    return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def _could_be_batch(features: Any, labels: Any) -> bool:
    """Flat features beside flat labels could as well be one sequence, so they are no batch."""
    shapes = [tuple(part.shape) for part in tree.flatten((features, labels))]
    is_deep = any(len(part.shape) > 1 for part in tree.flatten(features))
    is_one_size = len({shape[:1] for shape in shapes}) == 1 and all(shapes)
    return is_one_size and (is_deep or len(tree.flatten(features)) > 1)


def _joined(batches: Sequence[Any], owners: list[str]) -> Any:
    def join(*parts: np.ndarray) -> np.ndarray:
        parts = tuple(part.reshape(-1) if part.shape[1:] == (1,) else part for part in parts)
        for part, owner in zip(parts, owners, strict=True):
            if part.shape[1:] != parts[0].shape[1:]:
                raise InputError(
                    f"Client {owner!r} has examples of shape {part.shape[1:]}, where earlier ones "
                    f"have {parts[0].shape[1:]}. Pad them to one shape."
                )
        if len({part.dtype.kind for part in parts} - {*"SUO"}) > 1 and parts[0].ndim > 1:
            # Or one client could change the type of them all, which is public.
            raise InputError("Some examples hold integers, and others floats. Give them one dtype.")
        if len({part.dtype for part in parts}) > 1 and parts[0].ndim == 1:
            # Or one client's type would change how the others' labels are spelt.
            parts = tuple(part.astype(object) for part in parts)
        return np.concatenate(parts)

    try:
        return tree.map_structure(join, *batches)
    except (TypeError, ValueError) as error:
        raise error if isinstance(error, InputError) else InputError(_UNLIKE) from None


# What the clients vote on for each array of several labels.
_QUESTIONS = 5


def from_arrays(
    features: Any,
    labels: Any,
    client_ids: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    test: tuple[Any, ...] | None = None,
    test_fraction: float = 0.2,
    task: str | None = None,
    classes: Iterable[object] | None = None,
    padding: int | None = None,
    protect_everyone: bool = True,
) -> FederatedData | ProtectedData:
    """Makes a client of each id. The features keep their shape, and are not scaled.

    Several inputs, or several outputs' labels, are a dict or a tuple of arrays. An input may be
    text, for a model that looks it up itself. The other options are those of `from_table`.

    Args:
        sample_weight: As in Keras, a factor on each example's or each token's loss. A client's
            update is clipped all the same.
        test: Public features and labels, and any weights.
        padding: Among labels for each token, one that doesn't count.

    >>> data = from_arrays([[0], [1], [2]], [0, 1, 1], ["a", "b", "a"], test=([[0], [2]], [0, 1]))
    >>> data.partition.sizes().tolist(), data.classes
    ([2, 1], ('0', '1'))
    """
    if test is not None and not (isinstance(test, tuple | list) and len(test) in (2, 3)):
        raise InputError("test must be a pair (features, labels), or those and their weights.")
    if _are_rows(features, labels):
        features, labels = list(features), list(labels)
    if test is not None and _are_rows(*test[:2]):
        test = list(test[0]), list(test[1]), *test[2:]
    rows, *arrays = as_labelled(features, labels, "the arrays")
    if protect_everyone:
        _check_lists(features, labels)
    ids = as_column(client_ids, "client id", len(rows), "the arrays")
    grouped = group_rows(ids, "client id")
    examples = Examples(rows, grouped.ids, grouped.owners, *arrays)
    examples = replace(examples, weights=as_weights(sample_weight, len(rows), "the arrays"))
    tested = None
    if test is not None:
        tested = Examples.without_ids(*as_labelled(test[0], test[1], "the test data"))
        weights = as_weights(test[2] if len(test) > 2 else None, len(tested.rows), "the test data")
        tested = replace(tested, weights=weights)
    schema = _schema(examples, task, classes, padding)
    who = "all the examples that share one of the client_ids"
    return _population("arrays", who, examples, tested, schema, test_fraction, protect_everyone)


def from_client_data(
    client_data: ClientData | Sequence[Any] | Mapping[Any, Any],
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
    """Reads clients' `tf.data.Dataset`s into memory. Empty clients count as clients.

    Elements are (features, label) pairs or mappings. A third part, or a field `sample_weight`, is
    the example's weight. The other options are those of `from_arrays`.

    Args:
        client_data: A `tff.simulation.datasets.ClientData`, or a list or a dict of datasets.
        test: Another such, or one `tf.data.Dataset`.
        feature_key: Where a mapping leaves doubt, the name of the input, or a list of several.
        label_key: Likewise.
        batched: Whether an element is a batch. You are asked if it could be one, and the dataset
            wasn't made by `batch`.
    """
    datasets, reader = datasets_of(client_data), ClientDataReader(feature_key, label_key, batched)
    tested = None
    if hasattr(test, "element_spec"):
        pooled = reader.read({"test": lambda: test}, "the test data")
        tested = Examples.without_ids(pooled.rows, pooled.features, pooled.targets, pooled.weights)
    elif test is not None:
        tests = datasets_of(test)
        if not isinstance(test, Sequence):  # A list's places name nobody.
            warn_of_overlap(datasets, tests)
        tested = reader.read(tests, "the test data")
    examples = reader.read(datasets, "the client data")
    schema = _schema(examples, task, classes, padding)
    who = "all the examples of one dataset"
    given = examples, tested, schema, test_fraction, protect_everyone
    data: Any = _population("client data", who, *given)
    # Taking a client out of a list renumbers the rest, and so changes who is held out.
    is_by_place = isinstance(client_data, Sequence) and test is None
    return replace(data, ids_are_public=True) if is_by_place and not protect_everyone else data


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
    as_text = examples.targets is None and holds_text(examples.rows, LABEL)
    if test is None and protect_everyone:
        given = name, examples, schema, subject, True, (), as_text
        return ProtectedData(*given, test_fraction=test_fraction)
    if test is None:
        examples, test, origin = examples.split(test_fraction)
    if (examples.targets is None) != (test.targets is None):
        raise InputError(
            "Only one of the clients' data and the test data has one label an example."
        )
    records = Records(name, examples, schema, subject, protect_everyone, (), as_text)
    return records.beside(test, origin, lenient=protect_everyone)


def _was_batched(dataset: Any) -> bool:
    """Whether `batch` or its like made it, and no `unbatch` came later."""
    name = type(dataset).__name__
    if "Batch" in name or "Unbatch" in name or "GroupByWindow" in name:
        return "Unbatch" not in name
    return any(map(_was_batched, getattr(dataset, "_inputs", list)()))
