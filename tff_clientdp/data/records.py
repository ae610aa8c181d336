"""A user's records become examples: beside public test data, or with everyone protected."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from tff_clientdp.data.clients import Examples, TestOrigin
from tff_clientdp.data.fields import parts_of, shape_of
from tff_clientdp.data.labels import Labels
from tff_clientdp.data.population import FederatedData, Partition, Protected, Subject
from tff_clientdp.data.schemas import Encoded, Fitted, Schema
from tff_clientdp.data.sparse_rows import Features, SparseRows
from tff_clientdp.data.tables import cells, format_1
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import CellWarning, not_private
from tff_clientdp.errors import InputError, TooFewClientsError, check_number
from tff_clientdp.privacy.allocation import Allocation
from tff_clientdp.privacy.secret import coins_of
from tff_clientdp.privacy.sums import FEW_CLIENTS


def shareable_names(
    test: Examples, options: Options, labels: Labels, encoding: dict[str, Any] | None
) -> dict[str, Any]:
    """Returns what stands for the classes and the encoding in `model.json`, where they differ."""
    public = [*options.public, *([options.label] if options.classes else [])]
    found: dict[str, Any] = {}
    if labels.classes:
        found["classes"] = _masked(test, labels.column, labels.classes, public)
    if encoding and encoding["version"] == 1:
        # Later versions never list what is rare.
        columns = [
            each | {"categories": _masked(test, each["name"], each["categories"], public)}
            if "categories" in each
            else each
            for each in encoding["columns"]
        ]
        found["encoding"] = encoding | {"columns": columns}
    return found


def _masked(
    test: Examples, column: str, names: Sequence[str], public: Collection[str]
) -> list[str]:
    if column in public:
        return list(names)
    codes, distinct = test.rows.distinct(column)
    keys, merged = np.unique(
        np.array([*map(cells.category, distinct)], object), return_inverse=True
    )
    held = np.unique(np.column_stack([merged[codes], test.people]), axis=0)[:, 0]
    rare = set(keys[np.bincount(held, minlength=len(keys)) <= FEW_CLIENTS]) - {""}
    # Categories are in lower case, so no cell is ever taken for a placeholder.
    return [
        f"Withheld {position}" if rare & {name, cells.category(name)} else name
        for position, name in enumerate(names)
    ]


STAND_INS = 16
OTHER_OPTIONS = (
    "The folder holds a run on other data: its columns, options or public facts differ. Use the "
    "first ones to resume, or another folder."
)
_FROM_TEST_DATA = (
    "The encoding, the task and the labels come only from the test data and the settings, and "
    "are public."
)
_HELD_OUT = (
    "Each client was held out with probability {:g}, by a secret coin of its own. A held-out "
    "client counts as empty in training, and gives noised scores instead, under the same guarantee."
)
_IN_LEDGER = "All that was learnt of the encoding and the labels is in the ledger."
_NOT_YET = (
    "Every client is protected, so only a run learns {}, and results.model then has it. To have "
    "it now, load with test= or with protect_everyone=False."
)
_WITHHELD_LABELS = (
    f"Labels that fewer than {FEW_CLIENTS + 1} test clients hold are named only in "
    "private/model.json. If they may be shared, list all labels in --classes (classes=)."
)


@dataclass(frozen=True, eq=False)
class Records:
    """The clients' records, as they were read.

    Attributes:
        subject: None for a built-in data set.
        hides_count: Whether the number of clients may be published only with noise.
        facts: For the statement: what the loader takes as public.
    """

    name: str
    examples: Examples = field(repr=False)
    schema: Schema = field(repr=False)
    subject: Subject | None = field(repr=False)
    hides_count: bool = field(repr=False)
    facts: tuple[str, ...] = field(default=(), repr=False)

    def beside(self, test: Examples, origin: TestOrigin, lenient: bool) -> FederatedData:
        """Fits the public test data, and encodes both sides."""
        people = replace(test, owners=test.people)
        try:
            with warnings.catch_warnings(action="ignore", category=CellWarning):  # Encoding warns.
                fitted = self.schema.fit(people, Allocation.exact(len(set(people.owners))))
        except TooFewClientsError as error:
            raise InputError(
                f"The test data doesn't show {error}. {self.schema.remedy[0]}. Or use more of it."
            ) from None

        def refit(stored: Fitted | None) -> FederatedData:
            if "options" not in fitted:
                return self._beside(test, origin, lenient, stored or fitted)
            if stored is None:
                encoding, labels = format_1.fit(test.rows, Options(**fitted["options"]))
                stored = {"encoding": encoding and encoding.to_json(), "labels": labels.to_json()}
            elif not stored["options"].items() <= fitted["options"].items():
                raise InputError(OTHER_OPTIONS)
            return self._beside(test, origin, lenient, fitted | stored)

        data = self._beside(test, origin, lenient, fitted)
        notices = (*origin.notices, *self.schema.notices(fitted, "By the test data"))
        if "classes" in data.shareable and data.shareable["classes"] != list(data.classes or ()):
            notices += (_WITHHELD_LABELS,)
        show(notices)
        return replace(data, notices=notices, refit=refit)

    def _beside(
        self, test: Examples, origin: TestOrigin, lenient: bool, fitted: Fitted
    ) -> FederatedData:
        tested = self.schema.encode(test, fitted, lenient=False)
        with not_private():
            train = self.schema.encode(self.examples, fitted, lenient)
        _check_alike(train, tested)
        data = self._population(train, tested.features, tested.labels, fitted)
        shareable = data.shareable
        if "labels" in fitted:
            options, labels = Options(**fitted["options"]), Labels.from_json(fitted["labels"])
            shareable |= shareable_names(test, options, labels, data.encoding)
        return replace(
            data,
            public_facts=(*self.facts, origin.fact, _FROM_TEST_DATA, *self.schema.facts),
            test_owners=np.unique(tested.owners, return_inverse=True)[1] if test.has_ids else None,
            ids_are_public=origin.ids_are_public,
            shareable=shareable,
        )

    def _population(
        self, train: Encoded, test_features: Features, test_labels: np.ndarray, fitted: Fitted
    ) -> FederatedData:
        fields, shareable = self.schema.fields(fitted), {}
        if pin := (fields.get("encoding") or {}).get("encoder"):
            shareable = {"encoding": fields["encoding"] | {"encoder": pin | {"folder": None}}}
        return FederatedData(
            self.name,
            train.features,
            train.labels,
            Partition.of(train.owners, len(self.examples.ids)),
            test_features,
            test_labels,
            **fields,
            subject=self.subject,
            client_ids=self.examples.ids if self.hides_count else None,
            shareable=shareable,
            fitted=fitted,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class ProtectedData(Records):
    """A user's data of which no client is unprotected. It has been split into rows, and no more.

    A run, or a study, pays from its budget to learn the encoding.
    """

    test_fraction: float = field(repr=False)
    notices = ()

    def __post_init__(self) -> None:
        check_number("test_fraction", self.test_fraction, above=0, below=1)

    @property
    def clients(self) -> int:
        """Their exact number, which is not for sharing."""
        return len(self.examples.ids)

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that were declared."""
        asked = self.schema.asked
        if declared := asked.get("declared", asked).get("classes"):
            return tuple(declared)
        raise AttributeError(_NOT_YET.format("the classes"))

    @property
    def features(self) -> NoReturn:
        raise AttributeError(_NOT_YET.format("the encoding"))

    encoding = labels = test_features = test_labels = features

    @property
    def public_facts(self) -> tuple[str, ...]:
        return (*self.facts, _HELD_OUT.format(self.test_fraction), _IN_LEDGER, *self.schema.facts)

    @property
    def asked(self) -> dict[str, Any]:
        return self.schema.asked | {"test_fraction": self.test_fraction}

    def encoded(self, fitted: Fitted, salt: bytes) -> FederatedData:
        """Encodes the records by what was learnt privately, and holds out some clients.

        The test data, which any code may read, is only made-up examples to build a model on.
        """
        with not_private():
            train = self.schema.encode(self.examples, fitted, lenient=True)
        held = coins_of(self.examples.ids, salt) < self.test_fraction
        features, labels = _stand_in_features(train.features), _stand_in_labels(train, fitted)
        data = self._population(train, features, labels, fitted)
        return replace(
            data,
            partition=replace(data.partition, lengths=data.partition.lengths * ~held[:, None]),
            public_facts=self.public_facts,
            protected=Protected(train.owners, held[train.owners], self.test_fraction),
        )


def show(notices: Sequence[str]) -> None:
    for notice in notices:
        # Not a warning, which a program may have turned into an error, or off.
        print(f"note: {notice}", file=sys.stderr)


def _check_alike(train: Encoded, test: Encoded) -> None:
    for what in ("features", "labels"):
        ours, theirs = (shape_of(getattr(side, what)) for side in (train, test))
        if ours != theirs:
            raise InputError(
                f"The clients' {what} have the shape {ours}, but those of the test data have "
                f"{theirs}. Pad them to one shape."
            )
    if train.labels.dtype != test.labels.dtype:
        raise InputError(
            f"The clients' labels are {train.labels.dtype}, but the test data's are "
            f"{test.labels.dtype}."
        )
    if not (len(train.labels) and len(test.labels)):
        side = "test" if len(train.labels) else "training"
        raise InputError(f"No row of the {side} data has a label, or holds any text.")


def _stand_in_features(like: Features) -> Features:
    """Zeros and ones pass for pixels, numbers and tokens alike."""
    rng = np.random.default_rng(0)
    if isinstance(like, SparseRows):
        raw = SparseRows.of(rng.integers(2, size=(STAND_INS, min(like.shape[1], 64)))).raw
        raw.resize(STAND_INS, like.shape[1])
        return replace(like, raw=raw)
    features = np.zeros((STAND_INS, *like.shape[1:]), like.dtype)
    for part in parts_of(features).values():
        part[...] = rng.integers(2, size=part.shape)
    return features


def _stand_in_labels(like: Encoded, fitted: Fitted) -> np.ndarray:
    """They have the form that was learnt, from which a model's loss follows."""
    labels = np.zeros((STAND_INS, *like.labels.shape[1:]), like.labels.dtype)
    for name, part in parts_of(labels).items():
        form, steps = fitted.get("targets", {}).get(name), np.arange(part.size).reshape(part.shape)
        kinds = form["kinds"] if form else ["whole"] if "tokens" in fitted else ["flags"]
        if "shares" in kinds:
            part[..., 0] = 1
        elif "flags" in kinds:
            part[1::2] = 1
        else:
            part[...] = 1 + steps % 2 + (0 if "whole" in kinds else 0.5)
    return labels
