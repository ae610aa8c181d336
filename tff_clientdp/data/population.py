"""A population of clients, held as row numbers into one array of examples."""

from __future__ import annotations

import contextlib
import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tff_clientdp.data.fields import parts_of
from tff_clientdp.data.sparse_rows import Features, stored_arrays
from tff_clientdp.data.text.vocabulary import Vocabulary
from tff_clientdp.errors import InputError

# A batch size that takes all of any client's examples.
WHOLE_CLIENT = 10**9


@dataclass(frozen=True, eq=False)
class Partition:
    """Who holds which rows: client k holds `order[s : s + n]` for s, n in `starts[k], lengths[k]`.

    Stretches may overlap, so a million clients can share 60,000 images at a few bytes each.
    """

    order: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def sizes(self, clients: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.lengths[clients].sum(axis=1, dtype=np.int64)

    def rows(self, clients: np.ndarray) -> np.ndarray:
        """Returns the rows of `clients`, one client after another."""
        starts, lengths = self.starts[clients].ravel(), self.lengths[clients].ravel()
        shifts = starts - (np.cumsum(lengths, dtype=np.int64) - lengths)
        return self.order[np.repeat(shifts, lengths) + np.arange(lengths.sum())]


@dataclass(frozen=True, eq=False)
class FederatedData:
    """The protected clients' examples, and test examples that are not protected.

    Attributes:
        features: Finite float32 values, one example a row. Images are height × width × 1.
            Several inputs are the fields of a structured array. A wide table's are `SparseRows`,
            which give dense rows when they are indexed.
        labels: Positions in `classes` as int32, or float32 targets for regression.
            Any that aren't one value an example are as they were given, with no `classes`.
        classes: The label names, or None for regression.
        public_facts: Plain sentences on what is taken as public, for the privacy statement.
            Only the first depends on the number of clients.
        encoding: For a table, how its rows became features, as JSON values.
        target_scale: For regression, the mean and deviation that the targets were scaled by.
        test_owners: The number of each test example's client, where the test data has clients.
        padding: Among labels for each token, one that doesn't count. No negative one does.
        vocabulary: For a language model, how text becomes tokens.
        notices: Sentences for the data's owner, never for a file that is shared.
        ids_are_public: Whether who is held out depended on the other clients' ids.
        shareable: What stands for `classes`, `encoding` and `target_scale` in a shared file.
        fitted: All that was fitted to the test data, as JSON values. It is not for sharing.
        refit: Encodes the same records by another `fitted`. See `as_fitted`.
    """

    name: str
    features: Features = field(repr=False)
    labels: np.ndarray = field(repr=False)
    partition: Partition = field(repr=False)
    test_features: Features = field(repr=False)
    test_labels: np.ndarray = field(repr=False)
    classes: tuple[str, ...] | None
    public_facts: tuple[str, ...] = field(default=(), repr=False)
    encoding: dict[str, Any] | None = field(default=None, repr=False)
    target_scale: tuple[float, float] = field(default=(0.0, 1.0), repr=False)
    test_owners: np.ndarray | None = field(default=None, repr=False)
    padding: int | None = field(default=None, repr=False)
    vocabulary: Vocabulary | None = field(default=None, repr=False)
    notices: tuple[str, ...] = field(default=(), repr=False)
    ids_are_public: bool = field(default=False, repr=False)
    shareable: dict[str, Any] = field(default_factory=dict, repr=False)
    fitted: dict[str, Any] | None = field(default=None, repr=False)
    refit: Callable[[dict[str, Any] | None], FederatedData] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("features", "labels", "test_features", "test_labels"):
            for values in parts_of(stored_arrays(getattr(self, name))[0]).values():
                # The extremes carry any NaN, and need no array of flags.
                if values.size and not np.isfinite([values.min(), values.max()]).all():
                    raise InputError(f"The {name} of {self.name} hold NaN or infinity.")

    @property
    def clients(self) -> int:
        return len(self.partition)

    @property
    def has_one_label(self) -> bool:
        """Whether each example has one class or one value."""
        return self.labels.ndim == 1 and not self.labels.dtype.names

    @property
    def outputs(self) -> Any:
        """How wide a model's output should be, or a dict of that for several."""
        if self.has_one_label or self.vocabulary:
            return len(self.vocabulary or self.classes or [0])
        widths = {name: _width(labels) for name, labels in parts_of(self.test_labels).items()}
        return widths.get("", widths)

    def as_fitted(self, fitted: dict[str, Any] | None) -> FederatedData:
        """Returns the same records as a stored run encoded them. None is format 1's fitting.

        If they can't be that run's, as when an option differs, they are returned as they are,
        and their fingerprint tells.
        """
        if self.refit is None or fitted == self.fitted:
            return self
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
            # Encoding afresh would undo any change that was made to the arrays since loading.
            if self.refit(self.fitted).fingerprint() == self.fingerprint():
                return replace(self.refit(fitted), name=self.name, public_facts=self.public_facts)
        return self

    def fingerprint(self) -> str:
        """Returns a hash of everything here that can change a run's result."""
        digest = hashlib.sha256(repr((self.classes, self.encoding, self.target_scale)).encode())
        if self.padding is not None:
            digest.update(repr((self.padding, self.vocabulary)).encode())
        partition = self.partition
        for values in (
            *(*stored_arrays(self.features), self.labels),
            *(*stored_arrays(self.test_features), self.test_labels),
            *(partition.order, partition.starts, partition.lengths),
        ):
            digest.update(repr(values.shape).encode())
            digest.update(np.ascontiguousarray(values).ravel().view(np.uint8).data)
        return digest.hexdigest()


def _width(labels: np.ndarray) -> int:
    are_classes = labels.dtype.kind == "i" and (labels.ndim == 1 or labels.max() > 1)
    return max(int(labels.max()) + 1, 2) if are_classes else math.prod(labels.shape[1:][-1:])
