"""A table of which no client is unprotected. It has been split into rows, and no more."""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.clients import Examples, group_leniently
from tff_clientdp.data.labels import TASKS, Labels
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import FRAME_FACT
from tff_clientdp.data.sparse_rows import subset
from tff_clientdp.data.tables.declared import Declared, PublicSource, read_declared
from tff_clientdp.data.tables.encoding import Encoding
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import Table
from tff_clientdp.errors import InputError, check_choice, check_number

_STAND_IN_ROWS = 16
_FACTS = (
    "The number of clients is not public. A noised count stands for it in every figure.",
    "Each client was held out with probability {fraction:g}, by its own coin. A held-out client "
    "counts as empty in training, and gives noised scores instead, under the same guarantee.",
    "The column names, the settings and whatever was declared are public. All else about the "
    "encoding and the labels is in the ledger. The client id is not a feature.",
    "Each row is encoded on its own. A cell that can't be read counts as missing, and a row "
    "without an id or a known label is left out, so no record can make a run fail.",
    "The file can be split into rows, and no quote runs on over another client's row. One that "
    "can't, as with a ragged row, a stray quote, a quoted text whose lines look like rows, a cell "
    "or a size past the limits, or no client at all, is still refused, and that is not private.",
)
_REFUSED = {
    "test": "Test data would be left unprotected. Leave out --test-data (test=). What public data "
    "shows can be declared with --public (public=)",
    "clients": "Dealt clients depend on the other rows' positions. Name a --client-column",
    "text_encoder": "A text encoder's scale is not learnt privately. Leave out --text-encoder "
    "(text_encoder=), and text is read as words",
    "public_columns": "No values are read off the rows. In place of --public-columns, list the "
    "public categories with --public (public=)",
    "next-token": "The task next-token has no private vocabulary or scores. Choose another task",
}


@dataclass(frozen=True, eq=False)
class SealedTable:
    """What `from_table` returns with `protect_everyone`. Each run pays to learn its encoding."""

    name: str
    examples: Examples = field(repr=False)
    options: Options = field(repr=False)
    declared: Declared = field(repr=False)
    test_fraction: float = field(repr=False)
    typed_by_pandas: bool = field(repr=False)

    def asked(self) -> dict[str, Any]:
        """Returns all but the records that a resumed run must keep, as JSON values."""
        return asdict(self.options) | {
            "declared": asdict(self.declared),
            "test_fraction": self.test_fraction,
        }

    def held_out(self, salt: bytes) -> np.ndarray:
        """Tosses each client's coin, which depends on no other client."""
        ids = (str(name).encode(errors="surrogatepass") for name in self.examples.ids)
        coins = b"".join(hmac.digest(salt, name, "sha256")[:8] for name in ids)
        return np.frombuffer(coins, ">u8") / 2.0**64 < self.test_fraction

    def unsealed(self, encoding: Encoding, labels: Labels, salt: bytes) -> Unsealed:
        """Encodes the rows by what a run has learnt privately."""
        rows, held = self.examples.rows, self.held_out(salt)
        blanks = pd.DataFrame("", range(_STAND_IN_ROWS), rows.columns)
        with warnings.catch_warnings(action="ignore"):
            stand_in = encoding.encode(Table(self.name, blanks))
        with not_private():
            features, (values, kept) = encoding.encode(rows), labels.encode(rows, lenient=True)
        everyone, owners = self.examples.partition(kept), self.examples.owners[kept]
        return Unsealed(
            name=self.name,
            features=features if kept.all() else subset(features, kept),
            labels=values,
            partition=replace(everyone, lengths=everyone.lengths * ~held[:, None]),
            test_features=stand_in,
            test_labels=np.zeros(_STAND_IN_ROWS, values.dtype),
            classes=labels.classes,
            public_facts=self._public_facts(),
            encoding=encoding.to_json(),
            target_scale=labels.target_scale,
            owners=owners,
            is_held_out=held[owners],
        )

    def _public_facts(self) -> tuple[str, ...]:
        facts = (fact.format(fraction=self.test_fraction) for fact in _FACTS)
        return (*facts, *([FRAME_FACT] if self.typed_by_pandas else []))


@dataclass(frozen=True, eq=False, kw_only=True)
class Unsealed(FederatedData):
    """A sealed table as one run encodes it. In training, a held-out client is empty.

    The test data, which any code may read, is only blank rows to build a model on. The held-out
    clients' examples are protected, and lie among the others.

    Attributes:
        owners: Each example's client.
        is_held_out: For each example, whether that client is.
    """

    owners: np.ndarray = field(repr=False)
    is_held_out: np.ndarray = field(repr=False)

    def fingerprint(self) -> str:
        return hashlib.sha256(super().fingerprint().encode() + self.owners.tobytes()).hexdigest()


def refuse_unproved(task: str | None, **options: object) -> None:
    given = [name for name, value in options.items() if value is not None]
    for name in (*given, task):
        if name in _REFUSED:
            raise InputError(f"{_REFUSED[name]}, or leave out --protect-everyone.")


def seal(
    name: str,
    rows: Table,
    client: str | None,
    options: Options,
    public: PublicSource | None,
    test_fraction: float,
) -> SealedTable:
    if options.task is not None:
        check_choice("task", options.task, TASKS)
    fraction = check_number("test_fraction", test_fraction, above=0, below=1)
    if client is None and not rows.clients:
        raise InputError(f"Say whose each row of {rows.name} is, with --client-column.")
    if not options.features:
        raise InputError(f"{rows.name} needs a column besides the client and the label.")
    declared = read_declared(public, options)
    with not_private():
        examples = group_leniently(rows, client)
    if not examples.ids:
        raise InputError(f"No row of {rows.name} has a client id.")
    return SealedTable(name, examples, options, declared, fraction, rows.typed)


@contextlib.contextmanager
def not_private() -> Iterator[None]:
    """Marks the warnings that quote protected rows. No filter can turn one into an error."""
    caught: list[warnings.WarningMessage] = []
    try:
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        for message, category in dict.fromkeys((str(w.message), w.category) for w in caught):
            # There is no test data here.
            text = re.sub(r"test data's (?=mean)| or absent in the test data", "", message)
            try:
                warnings.warn(f"Not private: {text}", category, stacklevel=3)
            except Warning as warning:
                print(f"warning: {warning}", file=sys.stderr)
