"""Reads TensorFlow Federated's ClientData through its public methods, without importing it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from tff_clientdp.data.arrays import LABEL, as_features
from tff_clientdp.data.clients import Examples, check_ids
from tff_clientdp.data.tables.cells import as_text
from tff_clientdp.data.tables.table import Table, listing
from tff_clientdp.errors import InputError

_USUAL_LABEL_KEYS = ("y", "label", "labels", "target")
_READ_BATCH = 4096


class ClientData(Protocol):
    @property
    def client_ids(self) -> Sequence[Any]: ...

    def create_tf_dataset_for_client(self, client_id: Any) -> Iterable[Any]: ...


def ids_of(client_data: ClientData) -> dict[str, Any]:
    """Returns the client ids by their text, sorted."""
    if not hasattr(client_data, "create_tf_dataset_for_client"):
        raise InputError(f"Expected a TFF ClientData, not {type(client_data).__name__}.")
    ids = {as_text(client_id): client_id for client_id in client_data.client_ids}
    if not ids or len(ids) < len(client_data.client_ids):
        raise InputError("A ClientData needs at least one client, and no id twice.")
    check_ids(client_data.client_ids, "the client data")
    return dict(sorted(ids.items()))


@dataclass(frozen=True)
class ClientDataReader:
    feature_key: str | int | None
    label_key: str | int | None

    def read(self, source: ClientData, ids: dict[str, Any], name: str) -> Examples:
        features: list[np.ndarray] = []
        labels: list[np.ndarray] = []
        sizes = np.zeros(len(ids), np.intp)
        for position, (text, client_id) in enumerate(ids.items()):
            for x, y in self._batches(source.create_tf_dataset_for_client(client_id)):
                features.append(as_features(x, f"a batch of client {text!r}"))
                labels.append(y)
                sizes[position] += len(y)
                if features[-1].shape[1:] != features[0].shape[1:]:
                    raise InputError(
                        f"Client {text!r} has features of shape {features[-1].shape[1:]}, where "
                        f"earlier ones have {features[0].shape[1:]}. Pad them to one shape."
                    )
        if not features:
            raise InputError(f"No client in {name} has an example.")
        rows = [
            f"{row} of client {text!r}"
            for text, size in zip(ids, sizes, strict=True)
            for row in range(size)
        ]
        if len({batch.dtype for batch in labels}) > 1:
            # Or one client's type would change how the others' labels are spelt.
            labels = [batch.astype(object) for batch in labels]
        table = Table(name, pd.DataFrame({LABEL: np.concatenate(labels)}, rows))
        owners = np.repeat(np.arange(len(ids)), sizes)
        return Examples(table, list(ids), owners, np.concatenate(features))

    def _batches(self, dataset: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if hasattr(dataset, "element_spec") and self._can_batch(dataset.element_spec):
            # Many times faster than one example at a time.
            for batch in dataset.batch(_READ_BATCH):
                features, labels = map(_to_numpy, self._pick(batch))
                yield features, labels
            return
        for element in dataset:
            x, y = _as_batch(*map(_to_numpy, self._pick(element)))
            if len(y):
                yield x, y

    def _can_batch(self, spec: Any) -> bool:
        shapes = [getattr(field, "shape", None) for field in _fields(spec).values()]
        is_fixed = all(shape is not None and shape.is_fully_defined() for shape in shapes)
        return is_fixed and self._pick(spec)[1].shape.rank == 0

    def _pick(self, element: Any) -> tuple[Any, Any]:
        fields = _fields(element)
        label_key: object = self.label_key
        feature_key: object = self.feature_key
        if label_key is None:
            usual = [key for key in (*_USUAL_LABEL_KEYS, 1) if key in fields]
            label_key = usual[0] if usual else _only_other(fields, feature_key)
        if feature_key is None:
            feature_key = "x" if "x" in fields else _only_other(fields, label_key)
        if feature_key not in fields or label_key not in fields or feature_key == label_key:
            raise InputError(
                f"The elements have the fields {listing(fields)}. Name one of them as "
                "feature_key and another as label_key."
            )
        picked = fields[feature_key], fields[label_key]
        if any(isinstance(part, Mapping | tuple) for part in picked):
            raise InputError(
                "The features and the label must each be one tensor, not a nested structure. "
                "Join them with the ClientData's preprocess method."
            )
        return picked


def _fields(element: Any) -> Mapping[Any, Any]:
    if hasattr(element, "_asdict"):
        return element._asdict()
    if isinstance(element, tuple | list):
        return dict(enumerate(element))
    if isinstance(element, Mapping):
        return element
    raise InputError("A ClientData's elements must be (features, label) pairs or mappings.")


def _only_other(fields: Mapping[Any, Any], taken: object) -> Any:
    others = [key for key in fields if key != taken]
    return others[0] if len(others) == 1 else None


def _to_numpy(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def _as_batch(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Flat features beside flat labels could as well be one sequence, so they are no batch.
    if features.ndim > 1 and labels.shape in ((len(features),), (len(features), 1)):
        return features, labels.reshape(-1)
    if labels.size == 1:
        return features[np.newaxis], labels.reshape(1)
    raise InputError(
        f"An element has features of shape {features.shape} and labels of shape {labels.shape}. "
        "Each example needs one label, not a one-hot vector or a sequence, and the features of "
        "a batch need at least two axes."
    )
