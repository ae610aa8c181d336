"""A user's records, split into protected and test rows: how they are fitted, and encoded."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tff_clientdp.data.clients import Examples, TestOrigin
from tff_clientdp.data.fields import shape_of
from tff_clientdp.data.labels import Labels, fit_labels, yes_and_no
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.rarity import MIN_HOLDERS, Holders
from tff_clientdp.data.sparse_rows import subset
from tff_clientdp.data.tables import guessing
from tff_clientdp.data.tables.columns import Quantity
from tff_clientdp.data.tables.encoder import Encoder
from tff_clientdp.data.tables.encoding import Encoding, from_json
from tff_clientdp.data.tables.fitting import fit_encoding
from tff_clientdp.data.tables.format_1 import OneHotEncoding
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import Table, listing
from tff_clientdp.errors import InputError

# These hold for every version of the encoding, as a resumed run keeps its own.
_TABLE_FACTS = (
    "The column names are public. Which columns hold numbers, dates, categories, ids or text, "
    "their notation, their scaling, any whitening and the lists of categories and words come only "
    "from the test data and the settings, and are public. The client id is not a feature.",
    "Each row is encoded on its own: a missing number takes the test data's mean, a number far "
    "from that mean is cut, and an unlisted category, id or word is hashed into a bucket or sets "
    "no feature.",
)
_WITHHELD_LABELS = (
    f"Labels that fewer than {MIN_HOLDERS} test clients hold are named only in "
    "private/model.json. If they may be shared, list all labels in --classes (classes=)."
)
FRAME_FACT = (
    "The table came with typed columns, and how it was made is outside the guarantee. pandas "
    "chooses a column's type from all its rows, so one client's cell can change how the others' "
    "ids, labels and categories are spelt, as 007 or 7. A CSV file, or dtype=str, rules that out."
)
_ENCODER_FACT = (
    "Each text passes on its own through a pretrained encoder, which is taken as public. An "
    "encoder that was trained on the clients' records is outside the guarantee."
)
_OTHER_ENCODER = (
    "The stored run had another text encoder, or none. To resume it, give --text-encoder "
    "(text_encoder=) as it was, with the same files."
)
_ARRAY_FACT = (
    "The features are used as given, and their shape is public. Any earlier scaling, encoding or "
    "choice of type that was fitted to the clients' records is outside the guarantee."
)


@dataclass(frozen=True, eq=False)
class Records:
    """The protected examples and the test examples, as they were read."""

    name: str
    train: Examples
    test: Examples
    origin: TestOrigin
    options: Options
    typed_by_pandas: bool = False
    encoder: Encoder | None = None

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
        encoding = from_json(fitted["encoding"]) if fitted["encoding"] else None
        if isinstance(encoding, Encoding):
            encoding = self._with_own_encoder(encoding)
        return self._encode(encoding, Labels.from_json(fitted["labels"]))

    def _with_own_encoder(self, stored: Encoding) -> Encoding:
        """Ours has embedded every text already, and its files may lie in another place."""
        then, now = (each and each.pin.sha256 for each in (stored.encoder, self.encoder))
        if then != now:
            # The run's own refusal can only say that the data differs.
            print(f"note: {_OTHER_ENCODER}", file=sys.stderr)
            raise InputError(_OTHER_ENCODER)
        if stored.encoder and self.encoder:
            return replace(stored, encoder=replace(self.encoder, pin=stored.encoder.pin))
        return stored

    @functools.cached_property
    def _holders(self) -> Holders:
        declared = [self.options.label] if self.options.classes else []
        return Holders(self.test, [*self.options.public, *declared])

    def _fit(self) -> tuple[Encoding | None, Labels, list[str]]:
        test, asked, holders = self.test.rows, self.options, self._holders
        typed = set(asked.typed_categorical) - {asked.label, *asked.numeric}
        not_numbers = {*asked.categorical, *asked.text, *typed}
        guessed = self._guess(test, not_numbers)
        if self.typed_by_pandas:
            test = guessing.with_typed_numbers(test, guessed)
            retyped = self._guess(test, not_numbers)
            guessed = guessing.keep_readable(retyped, guessed, self.test.rows)
        rest = {*asked.features, asked.label} - not_numbers - guessed.keys()
        guessed |= guessing.guess_further_quantities(test, rest, asked.decimal, asked.date_order)
        if not_read := sorted(set(asked.numeric) - guessed.keys()):
            raise InputError(
                f"Most of the test data's values in the numeric column {listing(not_read)} are "
                "not numbers, dates or times."
            )
        labels = self._fit_labels(guessed)
        if labels.target:
            labels = replace(labels, target=holders.blur(guessing.fit_scale(labels.target, test)))
        elif labels.classes and not asked.classes:
            names = yes_and_no(labels.classes, self.test.rows.counts(asked.label)) or labels.classes
            if self.typed_by_pandas:
                names = [re.sub(r"^(-?\d+)\.0+$", r"\1", name) for name in names]
            labels = replace(labels, classes=tuple(names))
        if not self._is_table:
            return None, labels, []
        encoding, notices = fit_encoding(test, asked, guessed, labels, holders, self.encoder)
        return encoding, labels, notices

    def _fit_as_format_1(self) -> tuple[OneHotEncoding | None, Labels]:
        """Format 1's checkpoints hold only a hash of the result, so this must never change."""
        test, asked = self.test.rows, self.options
        if asked.numeric or asked.text or self.encoder:
            raise InputError("Format 1 had no numeric or text columns to choose.")
        guessed = self._guess(test, asked.categorical)
        encoding = OneHotEncoding.fit(test, asked.features, guessed) if self._is_table else None
        return encoding, self._fit_labels(guessed)

    def _guess(self, test: Table, not_numbers: Collection[str]) -> dict[str, Quantity]:
        asked = self.options
        names = [name for name in (*asked.features, asked.label) if name not in not_numbers]
        return guessing.guess_quantities(test, names, asked.decimal, asked.date_order)

    def _fit_labels(self, guessed: dict[str, Quantity]) -> Labels:
        asked = self.options
        numbers = guessed.get(asked.label)
        return fit_labels(self.test.rows, asked.label, numbers, asked.task, asked.classes)

    @property
    def _is_table(self) -> bool:
        return self.train.features is None

    def _encode(
        self,
        encoding: Encoding | OneHotEncoding | None,
        labels: Labels,
        notices: Sequence[str] = (),
    ) -> FederatedData:
        features, test_features = (
            encoding.encode(side.rows) if encoding else np.asarray(side.features)
            for side in (self.train, self.test)
        )
        if shape_of(features) != shape_of(test_features):
            raise InputError(
                f"The clients' features have the shape {shape_of(features)}, but those of the "
                f"test data have {shape_of(test_features)}."
            )
        test_values, test_kept = labels.encode(self.test.rows)
        values, kept = labels.encode(self.train.rows)
        if not len(values) or not len(test_values):
            side = "test" if len(values) else "training"
            raise InputError(f"No row of the {side} data has a label.")
        shared_labels = self._holders.shareable_labels(labels)
        if labels != shared_labels:
            notices = [*notices, _WITHHELD_LABELS]
        encoded = shared = encoding.to_json() if encoding else None
        if isinstance(encoding, OneHotEncoding):
            shared = self._holders.shareable_encoding(encoding).to_json()
        elif encoding:
            shared = encoding.shareable().to_json()
        return FederatedData(
            name=self.name,
            features=features if kept.all() else subset(features, kept),
            labels=values,
            partition=self.train.partition(kept),
            test_features=test_features if test_kept.all() else subset(test_features, test_kept),
            test_labels=test_values,
            classes=labels.classes,
            public_facts=self._public_facts(labels),
            encoding=encoded,
            target_scale=labels.target_scale,
            notices=(*self.origin.notices, *notices),
            test_owners=self._test_owners(test_kept),
            ids_are_public=self.origin.ids_are_public,
            shareable={
                "classes": shared_labels.to_json()["classes"],
                "encoding": shared,
                "target_scale": list(shared_labels.target_scale),
            },
            fitted={
                "options": asdict(self.options),
                "encoding": encoded,
                "labels": labels.to_json(),
            },
            refit=self.refit,
        )

    def _test_owners(self, kept: np.ndarray) -> np.ndarray | None:
        if not self.test.has_ids:
            return None
        return np.unique(self._holders.owners[kept], return_inverse=True)[1]

    def _public_facts(self, labels: Labels) -> tuple[str, ...]:
        return (
            self.train.count_fact,
            self.origin.fact,
            *(_TABLE_FACTS if self._is_table else [_ARRAY_FACT]),
            *([_ENCODER_FACT] if self.encoder else []),
            *([FRAME_FACT] if self.typed_by_pandas else []),
            f"The task and the {'scale of the targets' if labels.target else 'label set'} come "
            "only from the test data and the settings, and are public. A row without a label is "
            "left out.",
        )
