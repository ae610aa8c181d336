"""A population of clients, held as row numbers into one array of examples."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from scipy import special

from tff_clientdp.data.arrays import parts_of
from tff_clientdp.data.baseline import (
    Baseline,
    ByClient,
    GradientStatistics,
    learn_baseline,
    learn_gradient_statistics,
)
from tff_clientdp.data.text import AnyVocabulary
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.mechanisms.sites import Sites
from tff_clientdp.privacy.sums import Allocation
from tff_clientdp.tables.cells import category
from tff_clientdp.tables.sparse_rows import Features, stored_arrays
from tff_clientdp.tables.table import listing

if TYPE_CHECKING:
    from tff_clientdp.data.records import BesideTestData, ProtectedData, Statistics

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

    @classmethod
    def of(cls, owners: np.ndarray, clients: int) -> Partition:
        """Takes each row's client. A client with no row stays, empty."""
        lengths = np.bincount(owners, minlength=clients)[:, np.newaxis]
        return cls(np.argsort(owners, kind="stable"), lengths.cumsum(0) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def sizes(self, clients: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.lengths[clients].sum(axis=1, dtype=np.int64)

    def rows(self, clients: np.ndarray) -> np.ndarray:
        """Returns the rows of `clients`, one client after another."""
        starts, lengths = self.starts[clients].ravel(), self.lengths[clients].ravel()
        shifts = starts - (np.cumsum(lengths, dtype=np.int64) - lengths)
        return self.order[np.repeat(shifts, lengths) + np.arange(lengths.sum())]


class Subject(NamedTuple):
    """For the statement: who a client is, what is predicted, and what the user declared public."""

    client: str
    label: str
    declared: list[str]


class Parent(NamedTuple):
    """The published run that a new one starts from.

    Attributes:
        model: The name of its model, whose widths are `hidden`.
        archive: The file of its weights.
        ancestors: As the summary lists them: it, and those that it started from. If its data was
            declared public, there are none.
    """

    model: str
    hidden: tuple[int, ...] | None
    archive: bytes
    ancestors: list[dict[str, Any]]


class Protected(NamedTuple):
    """Where the held-out clients are protected too, their examples lie among the others.

    Attributes:
        owners: Each example's client.
        is_held_out: For each example, whether that client is. In training it is then empty.
    """

    owners: np.ndarray
    is_held_out: np.ndarray
    test_fraction: float


@dataclass(frozen=True, eq=False, repr=False)
class FederatedData:
    """The protected clients' examples, and test examples that are public.

    With `protected`, the test examples are only made up, for a model to be built on.

    Attributes:
        features: Finite float32 values, one example a row. Images are height × width × 1.
            Several inputs are the fields of a structured array. A wide table's are `SparseRows`,
            which give dense rows when they are indexed.
        labels: Positions in `classes` as int32, or float32 targets for regression.
            Any that aren't one value an example are as they were given, with no `classes`.
        classes: The label names, or None for regression.
        public_facts: Plain sentences on what is taken as public, for the privacy statement.
        encoding: For a table, how its rows became features, as JSON values.
        target_scale: For regression, the mean and deviation that the targets were scaled by.
        weights: Each example's, or each token's, if they were given. `test_weights` likewise.
        array_columns: For features that were arrays in a table's cells, what each column held.
        groups: Each example's, by its place among the `groups` of `fitted`, or else past them.
        labels_are_text: Whether the labels came as text, even if they spell numbers.
        test_owners: The number of each test example's client, where the test data has clients.
        padding: Among labels for each token, one that doesn't count. No negative one does.
        class_counts: For several labels an example, the number of classes among each output's.
        vocabulary: For a language model, how text becomes tokens.
        notices: Sentences for the data's owner, never for a file that is shared.
        ids_are_public: Whether who is held out depended on the other clients' ids.
        shareable: What stands for `classes`, `encoding` and `target_scale` in a shared file.
        subject: None for a built-in data set.
        client_ids: Given where the number of clients may be published only with noise.
        statistics: What has been paid for before any training.
        records: Those that the statistics encoded, if the encoding is among them.
        fitted: All that was fitted, as JSON values. It is not for sharing.
        source: Beside public test data, encodes the same records by another `fitted`.
        sites: Those that hold the clients. At a real one, the examples are only its own.
        is_scored: Flags the test examples, or the protected ones, if only some give the scores.
    """

    name: str
    features: Features
    labels: np.ndarray
    partition: Partition
    test_features: Features
    test_labels: np.ndarray
    classes: tuple[str, ...] | None
    public_facts: tuple[str, ...] = ()
    encoding: dict[str, Any] | None = None
    target_scale: tuple[float, float] = (0.0, 1.0)
    test_owners: np.ndarray | None = None
    padding: int | None = None
    class_counts: dict[str, int] = field(default_factory=dict)
    vocabulary: AnyVocabulary | None = None
    notices: tuple[str, ...] = ()
    ids_are_public: bool = False
    shareable: dict[str, Any] = field(default_factory=dict)
    subject: Subject | None = None
    client_ids: Sequence[object] | None = None
    protected: Protected | None = None
    statistics: Statistics | None = None
    records: ProtectedData | None = None
    fitted: dict[str, Any] | None = None
    source: BesideTestData | None = None
    weights: np.ndarray | None = None
    test_weights: np.ndarray | None = None
    labels_are_text: bool = True
    array_columns: dict[str, str] = field(default_factory=dict)
    groups: np.ndarray | None = None
    test_groups: np.ndarray | None = None
    parent: Parent | None = None
    sites: Sites | None = None
    is_scored: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name in ("features", "labels", "test_features", "test_labels"):
            for values in parts_of(stored_arrays(getattr(self, name))[0]).values():
                # The extremes carry any NaN, and need no array of flags.
                is_numeric = values.size and values.dtype != object
                if is_numeric and not np.isfinite([values.min(), values.max()]).all():
                    raise InputError(f"The {name} of {self.name} hold NaN or infinity.")

    def __repr__(self) -> str:
        return f"FederatedData(name={self.name!r}, classes={self.classes!r})"

    @property
    def clients(self) -> int:
        return len(self.partition)

    @property
    def forgives_failures(self) -> bool:
        """Whether a client on whom the model fails counts as empty, and so can't stop a run."""
        return bool(self.client_ids or self.protected or self.sites)

    @property
    def has_one_label(self) -> bool:
        """Whether each example has one class or one value."""
        return self.labels.ndim == 1 and not self.labels.dtype.names

    @property
    def outputs(self) -> Any:
        """How wide a model's output should be, or a dict of that for several."""
        if self.has_one_label or self.vocabulary:
            return len(self.vocabulary or self.classes or [0])
        widths = {
            name: _width(labels, self.class_counts.get(name, 0))
            for name, labels in parts_of(self.test_labels).items()
        }
        return widths.get("", widths)

    @functools.cached_property
    def scored(self) -> ByClient:
        """The test examples, or the held-out clients'. Without ids, each example is a client."""
        width = len(self.classes or [0])
        if self.protected:
            owners, kept, _ = self.protected
            kept = kept if self.is_scored is None else kept & self.is_scored
            return ByClient.of(self.features, self.labels, owners, width, kept)
        owners = np.arange(len(self.test_labels)) if self.test_owners is None else self.test_owners
        return ByClient.of(self.test_features, self.test_labels, owners, width, self.is_scored)

    @property
    def for_statistics(self) -> ByClient:
        """The examples that the defaults and the calibration read: the public ones, or else all."""
        if self.protected is None:
            return self.scored
        width = len(self.classes or [0])
        return ByClient.of(self.features, self.labels, self.protected.owners, width)

    @functools.cached_property
    def baseline(self) -> Baseline:
        if self.protected is None:
            return learn_baseline(self.scored, Allocation.exact(len(self.scored.index)))
        assert self.statistics and self.statistics.baseline
        return self.statistics.baseline

    @functools.cached_property
    def gradients(self) -> GradientStatistics | None:
        """A table's."""
        if self.protected:
            return self.statistics.gradients if self.statistics else None
        allocation = Allocation.exact(len(self.scored.index))
        return learn_gradient_statistics(self.scored, allocation, self.baseline, None)

    def renumbered(self, numbers: np.ndarray, width: int) -> FederatedData:
        """Returns the data with each class in the place that `numbers` gives it among `width`."""
        places = numbers.astype(np.int32)
        outputs = np.full(width, min(self.baseline.outputs) - math.log(width))
        outputs[places] = self.baseline.outputs
        classes = tuple(map(str, range(width)))
        return self._relabelled(places, special.log_softmax(outputs).tolist(), classes=classes)

    def as_regression(self, values: np.ndarray) -> FederatedData:
        """Returns the data with each class's value as its target."""
        mean = float(self.baseline.shares @ values)
        scale = math.sqrt(self.baseline.shares @ np.square(values - mean))
        scaled = ((values - mean) / scale).astype(np.float32)
        return self._relabelled(scaled, [0.0], classes=None, target_scale=(mean, scale))

    def _relabelled(self, table: np.ndarray, constant: list[float], **fields: Any) -> FederatedData:
        """It reads only the classes and their released or public shares."""
        if self.protected and self.statistics:
            baseline = msgspec.structs.replace(self.baseline, outputs=constant)
            fields["statistics"] = msgspec.structs.replace(self.statistics, baseline=baseline)
        shareable = {name: each for name, each in self.shareable.items() if name != "classes"}
        labels, tested = table[self.labels], table[self.test_labels]
        return replace(self, labels=labels, test_labels=tested, shareable=shareable, **fields)

    def class_weights(self, given: str | dict[str, float]) -> np.ndarray:
        """Returns each class's weight. One that isn't named has 1."""
        is_one_hot = self.labels.ndim == 2 and np.allclose(self.test_labels.sum(axis=1), 1)
        if self.classes is None and (not is_one_hot or isinstance(given, str)):
            raise InputError("class_weight needs one class an example. Give sample_weight instead.")
        if isinstance(given, str):
            return 1 / len(self.baseline.outputs) / self.baseline.shares
        classes = self.classes or range(self.labels.shape[1])
        weights = {category(name): weight for name, weight in given.items()}
        if unknown := sorted(weights.keys() - set(map(category, classes))):
            known = listing(self.shareable.get("classes", classes))
            raise InputError(f"class_weight names {listing(unknown)}, but the classes are {known}.")
        return np.array([weights.get(category(name), 1.0) for name in classes])

    def fingerprint(self) -> str:
        """Returns a hash of everything here that can change a run's result."""
        digest = hashlib.sha256(repr((self.classes, self.encoding, self.target_scale)).encode())
        if self.parent:
            digest.update(self.parent.archive + repr(len(self.parent.ancestors)).encode())
        if self.sites:
            digest.update(repr(self.sites.facts).encode())
        optional = self.weights, self.test_weights, self.groups, self.test_groups
        if self.padding is not None:
            digest.update(repr((self.padding, self.vocabulary)).encode())
        partition = self.partition
        for values in (
            *(*stored_arrays(self.features), self.labels),
            *(*stored_arrays(self.test_features), self.test_labels),
            *(partition.order, partition.starts, partition.lengths),
            *(each for each in optional if each is not None),
        ):
            digest.update(repr(values.shape).encode())
            if values.dtype.hasobject:
                for part in parts_of(values).values():
                    digest.update(repr(part.tolist()).encode())
            else:
                digest.update(np.ascontiguousarray(values).ravel().view(np.uint8).data)
        if self.protected is None:
            return digest.hexdigest()
        return hashlib.sha256(
            digest.hexdigest().encode() + self.protected.owners.tobytes()
        ).hexdigest()


def _width(labels: np.ndarray, classes: int) -> int:
    if labels.dtype.kind == "i" and (labels.ndim == 1 or labels.max() > 1):
        return max(int(labels.max()) + 1, classes, 2)
    return math.prod(labels.shape[1:][-1:])
