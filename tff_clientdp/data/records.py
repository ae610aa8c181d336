"""A user's records, split into protected and test rows: how they are fitted, and encoded."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tff_clientdp.data.clients import Examples, TestOrigin
from tff_clientdp.data.labels import Labels, fit_labels
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.rarity import MIN_HOLDERS, Holders
from tff_clientdp.data.tables import encoding, fitting
from tff_clientdp.data.tables.columns import MAX_DEVIATIONS, Categories, Column, Quantity
from tff_clientdp.data.tables.table import Table, listing
from tff_clientdp.errors import InputError

_TABLE_FACTS = (
    "The column names are public. Which columns hold numbers, dates or categories, their "
    "notation, their scaling and the category lists come only from the test data and the "
    "settings, and are public. The client id is not a feature.",
    "Each row is encoded on its own: a missing number takes the test data's mean, a number over "
    f"{MAX_DEVIATIONS} deviations from that mean is cut, and an unlisted category is hashed into "
    "a bucket or counts as blank.",
)
_FRAME_FACT = (
    "The table came as a DataFrame, and how it was made is outside the guarantee. pandas chooses "
    "a column's type from all its rows, so one client's cell can change how the others' ids, "
    "labels and categories are spelt, as 007 or 7. A file, or dtype=str, rules that out."
)
_ARRAY_FACT = (
    "The features are used as given, and their shape is public. Any earlier scaling, encoding or "
    "choice of type that was fitted to the clients' records is outside the guarantee."
)


@dataclass(frozen=True)
class Options:
    """What the user asked of the fitting, as JSON values."""

    label: str
    task: str | None
    classes: list[str] | None
    features: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    public: list[str] = field(default_factory=list)
    decimal: str | None = "."
    date_order: str | None = None


@dataclass(frozen=True, eq=False)
class Records:
    """The protected examples and the test examples, as they were read."""

    name: str
    train: Examples
    test: Examples
    origin: TestOrigin
    options: Options
    typed_by_pandas: bool = False

    def load(self) -> FederatedData:
        data = self._encode(*self._fit())
        for notice in data.notices:
            # Not a warning, which a program may have turned into an error, or off.
            print(f"note: {notice}", file=sys.stderr)
        return data

    def refit(self, fitted: dict[str, Any] | None) -> FederatedData:
        if fitted is None:
            return self._encode(*self._fit_as_format_1())
        if not fitted["options"].items() <= asdict(self.options).items():
            raise InputError("The stored fitting was made with other options.")
        columns = encoding.from_json(fitted["encoding"]) if fitted["encoding"] else []
        return self._encode(columns, Labels.from_json(fitted["labels"]))

    @functools.cached_property
    def _holders(self) -> Holders:
        declared = [self.options.label] if self.options.classes else []
        return Holders(self.test, [*self.options.public, *declared])

    def _fit(self) -> tuple[list[Column], Labels]:
        test, holders = self.test.rows, self._holders
        guessed = self._guess(test)
        if self.typed_by_pandas:
            test = fitting.with_typed_numbers(test, guessed)
            guessed = fitting.keep_readable(self._guess(test), guessed, self.test.rows)
        columns, labels = self._fit_guessed(test, guessed, holders.rare_categories)
        if labels.target:
            labels = replace(labels, target=holders.blur(fitting.fit_scale(labels.target, test)))
        elif self.typed_by_pandas and labels.classes and not self.options.classes:
            names = (re.sub(r"^(-?\d+)\.0+$", r"\1", name) for name in labels.classes)
            labels = replace(labels, classes=tuple(names))
        return [holders.blur(c) if isinstance(c, Quantity) else c for c in columns], labels

    def _fit_as_format_1(self) -> tuple[list[Column], Labels]:
        """Format 1's checkpoints hold only a hash of the result, so this must never change."""
        return self._fit_guessed(self.test.rows, self._guess(self.test.rows), lambda _: set())

    def _guess(self, test: Table) -> dict[str, Quantity]:
        options = self.options
        names = [n for n in (*options.features, options.label) if n not in options.categorical]
        return fitting.guess_quantities(test, names, options.decimal, options.date_order)

    def _fit_guessed(
        self, test: Table, guessed: dict[str, Quantity], rare: Callable[[str], set[str]]
    ) -> tuple[list[Column], Labels]:
        asked = self.options
        columns = fitting.fit_columns(test, asked.features, guessed, rare) if self._is_table else []
        numbers = guessed.get(asked.label)
        return columns, fit_labels(self.test.rows, asked.label, numbers, asked.task, asked.classes)

    @property
    def _is_table(self) -> bool:
        return self.train.features is None

    def _encode(self, columns: list[Column], labels: Labels) -> FederatedData:
        features, test_features = (
            encoding.encode(columns, side.rows) if side.features is None else side.features
            for side in (self.train, self.test)
        )
        if features.shape[1:] != test_features.shape[1:]:
            raise InputError(
                f"The clients' features have the shape {features.shape[1:]}, but those of the "
                f"test data have {test_features.shape[1:]}."
            )
        test_values, test_kept = labels.encode(self.test.rows)
        values, kept = labels.encode(self.train.rows)
        if not len(values) or not len(test_values):
            side = "test" if len(values) else "training"
            raise InputError(f"No row of the {side} data has a label.")
        shared_columns = list(map(self._holders.shareable_column, columns))
        shared_labels = self._holders.shareable_labels(labels)
        encoded = encoding.to_json(columns) if columns else None
        return FederatedData(
            name=self.name,
            features=features if kept.all() else features[kept],
            labels=values,
            partition=self.train.partition(kept),
            test_features=test_features if test_kept.all() else test_features[test_kept],
            test_labels=test_values,
            classes=labels.classes,
            public_facts=self._public_facts(labels),
            encoding=encoded,
            target_scale=labels.target_scale,
            notices=(*self.origin.notices, *_rarity_notices(columns, labels != shared_labels)),
            ids_are_public=self.origin.ids_are_public,
            shareable={
                "classes": shared_labels.to_json()["classes"],
                "encoding": encoding.to_json(shared_columns) if columns else None,
                "target_scale": list(shared_labels.target_scale),
            },
            fitted={
                "options": asdict(self.options),
                "encoding": encoded,
                "labels": labels.to_json(),
            },
            refit=self.refit,
        )

    def _public_facts(self, labels: Labels) -> tuple[str, ...]:
        return (
            f"The number of protected clients, {len(self.train.ids):,}, is public.",
            self.origin.fact,
            *(_TABLE_FACTS if self._is_table else [_ARRAY_FACT]),
            *([_FRAME_FACT] if self.typed_by_pandas else []),
            f"The task and the {'scale of the targets' if labels.target else 'label set'} come "
            "only from the test data and the settings, and are public. A row without a label is "
            "left out.",
        )


def _rarity_notices(columns: list[Column], withholds_labels: bool) -> list[str]:
    notices = []
    if hashed := [c.name for c in columns if isinstance(c, Categories) and c.buckets]:
        notices.append(
            f"In {listing(hashed)}, the categories that fewer than {MIN_HOLDERS} test clients hold "
            "are hashed into buckets. If they may be shared, name the columns in --public-columns "
            "(public_columns=)."
        )
    if withholds_labels:
        notices.append(
            f"Labels that fewer than {MIN_HOLDERS} test clients hold are named only in "
            "private/model.json. If they may be shared, list all labels in --classes (classes=)."
        )
    return notices
