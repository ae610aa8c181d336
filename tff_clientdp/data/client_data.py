"""Reads TensorFlow Federated's ClientData through its public methods, without importing it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tree

from tff_clientdp.data.arrays import as_labelled
from tff_clientdp.data.clients import Examples, check_ids
from tff_clientdp.data.fields import given_parts
from tff_clientdp.data.tables.cells import as_text
from tff_clientdp.data.tables.table import listing
from tff_clientdp.errors import InputError

_USUAL_LABEL_KEYS = ("y", "label", "labels", "target")
_READ_BATCH = 4096
_INFINITE = -1
_UNLIKE = "Every client's elements must have the same fields."
MAX_EXAMPLES = 5_000_000


class ClientData(Protocol):
    @property
    def client_ids(self) -> Sequence[Any]: ...

    def create_tf_dataset_for_client(self, client_id: Any) -> Iterable[Any]: ...


def datasets_of(client_data: ClientData) -> dict[str, Callable[[], Any]]:
    """Returns a function that gives each client's dataset, by the text of its id, sorted."""
    if not hasattr(client_data, "create_tf_dataset_for_client"):
        raise InputError(f"Expected a TFF ClientData, not {type(client_data).__name__}.")
    ids = {as_text(client_id): client_id for client_id in client_data.client_ids}
    if not ids or len(ids) < len(client_data.client_ids):
        raise InputError("A ClientData needs at least one client, and no id twice.")
    check_ids(client_data.client_ids, "the client data")
    create = client_data.create_tf_dataset_for_client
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
        ids, (positions, features, labels) = list(datasets), zip(*batches, strict=True)
        owners = np.repeat(positions, [len(tree.flatten(batch)[0]) for batch in labels])
        features, labels = (
            _joined(each, [ids[n] for n in positions]) for each in (features, labels)
        )
        table, checked, targets = as_labelled(features, labels, name)
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)
        table.frame.index = [
            f"{row} of client {ids[n]!r}" for row, n in zip(places, owners, strict=True)
        ]
        return Examples(table, ids, owners, checked, targets)

    def _batches(self, dataset: Any, whose: str) -> Iterator[tuple[Any, Any]]:
        if hasattr(dataset, "cardinality") and dataset.cardinality() == _INFINITE:
            raise InputError(f"The dataset of {whose} never ends. Take its repeat() away.")
        batched, count = self.batched, 0
        if hasattr(dataset, "element_spec") and self._can_batch(dataset.element_spec):
            # Many times faster than one example at a time.
            dataset, batched = dataset.batch(_READ_BATCH), True
        for element in dataset:
            pair = tuple(map(_as_arrays, self._pick(element)))
            if not (_is_batch(*pair) if batched is None else batched):
                pair = tree.map_structure(lambda part: part[np.newaxis], pair)
            count += max(size := len(tree.flatten(pair)[0]), 1)
            if count > MAX_EXAMPLES:
                raise InputError(
                    f"The dataset of {whose} passes the limit of {MAX_EXAMPLES:,} examples. If it "
                    "never ends, take its repeat() away."
                )
            if size:
                yield pair

    def _can_batch(self, spec: Any) -> bool:
        shapes = [getattr(field, "shape", None) for field in tree.flatten(spec)]
        if not all(shape is not None and shape.is_fully_defined() for shape in shapes):
            return False
        return not (_is_batch(*self._pick(spec)) if self.batched is None else self.batched)

    def _pick(self, element: Any) -> tuple[Any, Any]:
        fields = _fields(element)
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
        return features, labels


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


def _as_arrays(part: Any) -> Any:
    """A list of numbers is one array, and a dict or a tuple of tensors is several."""
    several = given_parts(part)
    return _to_numpy(part) if several is None else {k: _as_arrays(v) for k, v in several.items()}


def _to_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "row_splits") or hasattr(tensor, "dense_shape"):
        raise InputError(f"A {type(tensor).__name__} can't be read. Pad it to one dense shape.")
    return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def _is_batch(features: Any, labels: Any) -> bool:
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
        if len({part.dtype for part in parts}) > 1 and parts[0].ndim == 1:
            # Or one client's type would change how the others' labels are spelt.
            parts = tuple(part.astype(object) for part in parts)
        return np.concatenate(parts)

    try:
        return tree.map_structure(join, *batches)
    except (TypeError, ValueError) as error:
        raise error if isinstance(error, InputError) else InputError(_UNLIKE) from None
