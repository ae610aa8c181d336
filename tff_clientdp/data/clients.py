"""Groups rows by client id, and holds some clients out as test data."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tff_clientdp.data.cells import as_text, fold
from tff_clientdp.data.federation import Partition
from tff_clientdp.data.table import Table, listing
from tff_clientdp.errors import InputError, PrivacyWarning, check_number

SEPARATE_TEST_FACT = (
    "The test data was given separately and is not protected, even where it comes from a client "
    "who also takes part in training."
)


@dataclass(frozen=True, eq=False)
class Clients:
    """The sorted ids, and for each row the position of its owner's id."""

    ids: list[str]
    owners: np.ndarray

    def partition(self, rows: np.ndarray) -> Partition:
        """Partitions the flagged rows, renumbered. A client with none of them stays, empty."""
        owners = self.owners[rows]
        lengths = np.bincount(owners, minlength=len(self.ids))[:, np.newaxis]
        return Partition(np.argsort(owners, kind="stable"), lengths.cumsum(0) - lengths, lengths)

    def without(self, leaving: np.ndarray) -> Clients:
        positions = np.cumsum(~leaving) - 1
        ids = [name for name, leaves in zip(self.ids, leaving, strict=True) if not leaves]
        return Clients(ids, positions[self.owners[~leaving[self.owners]]])


def group_rows(table: Table, column: str) -> Clients:
    codes, cells = table.distinct(column)
    texts = [as_text(cell) for cell in cells]
    ids = sorted(set(texts))
    positions = {name: position for position, name in enumerate(ids)}
    owners = np.array([positions[text] for text in texts], np.intp)[codes]
    table.refuse(column, owners == positions.get("", -1), "is no client id. Every row needs one.")
    _warn_of_lookalikes(ids)
    return Clients(ids, owners)


def hold_out(ids: list[str], test_fraction: float) -> tuple[np.ndarray, str]:
    """Flags the clients that become test data, each by its own id, and says so in a sentence."""
    fraction = check_number("test_fraction", test_fraction, above=0, below=1)
    if len(ids) < 2:
        raise InputError("There is only one client, so none can be held out. Give test data.")
    digests = b"".join(hashlib.sha256(name.encode(errors="replace")).digest()[:8] for name in ids)
    draws = np.frombuffer(digests, ">u8") / 2.0**64
    held = draws < fraction
    fact = (
        f"Each client was held out as test data with probability {fraction:g}, by a hash of its "
        "id. Held-out clients are not protected, and are not counted among the clients."
    )
    if held.all() or not held.any():
        held[draws.argmin()], held[draws.argmax()] = True, False
        fact += (
            " One client was moved so that neither side is empty, which takes the ids as public."
        )
    return held, fact


def warn_of_overlap(ids: Iterable[str], test_ids: Iterable[str]) -> None:
    if both := sorted(set(ids).intersection(test_ids)):
        warnings.warn(
            f"The test data holds rows of training clients ({listing(both, at_most=3)}). Those "
            "rows are not protected.",
            PrivacyWarning,
            stacklevel=3,
        )


def _warn_of_lookalikes(ids: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in ids:
        if (other := seen.setdefault(fold(name), name)) != name:
            warnings.warn(
                f"The ids {other!r} and {name!r} count as two clients. If they are one, spell "
                "them alike: the guarantee covers one id at a time.",
                PrivacyWarning,
                stacklevel=4,
            )
            return
