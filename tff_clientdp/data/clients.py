"""Groups rows by client id or deals them out, and holds some clients out as test data."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError, PrivacyWarning, check_count, check_number
from tff_clientdp.tables.cells import TOTAL, as_text, category, fold, is_missing, text_hash
from tff_clientdp.tables.table import Table, listing

_WHOLE_NUMBER = re.compile(r"[-+]?\d+([.,]0+|(\.\d+)?[eE]\+\d\d?)?", re.ASCII)
_SCIENTIFIC = re.compile(r"-?\d(?:[.,](\d+))?([eE])\+(\d{1,3})", re.ASCII)
DEALT = (
    "The table has no ids, so its rows were dealt to simulated clients by their positions alone. "
    "The number of rows and their order are public. What is protected is the content of one "
    "client's rows, against leaving them out with all other rows in place. A person with several "
    "rows is spread over several clients, and is not covered."
)


@dataclass(frozen=True)
class TestOrigin:
    """Where the test data came from: a public fact, and notices for the data's owner."""

    fact: str = (
        "The test data was given separately and is not protected, even where it comes from a "
        "client who also takes part in training."
    )
    notices: tuple[str, ...] = ()
    ids_are_public: bool = False


@dataclass(frozen=True, eq=False)
class Examples:
    """Rows, and whose they are: `owners` gives each row's position in `ids`.

    With `features`, which need no encoding, the rows hold only the labels. Those that aren't one
    value a row are `targets` instead.
    """

    rows: Table
    ids: Sequence[object]
    owners: np.ndarray
    features: np.ndarray | None = None
    targets: np.ndarray | None = None
    weights: np.ndarray | None = None

    @classmethod
    def without_ids(cls, rows: Table, *arrays: Any) -> Examples:
        """Counts each row as a client."""
        return cls(rows, range(len(rows)), np.arange(len(rows)), *arrays)

    @property
    def has_ids(self) -> bool:
        return not isinstance(self.ids, range)

    @property
    def people(self) -> np.ndarray:
        """Each row's client, where ids that look alike count as one."""
        keys = np.array([*map(category, self.ids)], object)
        return np.unique(keys, return_inverse=True)[1][self.owners]

    def split(self, test_fraction: float) -> tuple[Examples, Examples, TestOrigin]:
        """Returns the protected clients' examples, and the held-out clients'."""
        held, origin = hold_out(self.ids, test_fraction)
        return self.of_clients(~held), self.of_clients(held), origin

    def of_clients(self, clients: np.ndarray) -> Examples:
        ids, kept = list(itertools.compress(self.ids, clients)), clients[self.owners]
        given = self.features, self.targets, self.weights
        arrays = (None if each is None else each[kept] for each in given)
        owners = (clients.cumsum() - 1)[self.owners[kept]]
        return Examples(self.rows.take(kept), ids, owners, *arrays)


def group_rows(table: Table, column: str | None, lenient: bool = False) -> Examples:
    """Groups the rows by a column of ids, or else by the source's own list, as a folder has.

    Args:
        lenient: Whether a missing or rounded id gets a warning, and doesn't refuse the table.
    """
    cells: Sequence[object]
    if column is None:
        cells, sizes = zip(*table.clients or (), strict=True)
        codes, precision = np.repeat(np.arange(len(cells)), sizes), np.float64
    else:
        (codes, cells), dtype = table.distinct(column), table.frame[column].dtype
        precision = dtype.type if dtype.kind == "f" else np.float64
    ids, positions = _sorted_ids(cells)
    owners = positions[codes]
    is_client = np.array([not is_missing(name) if column else bool(name) for name in ids], bool)
    if column is not None:
        # Such a row would be a client who carries the others' values.
        are_totals = np.array([bool(TOTAL.fullmatch(fold(name))) for name in ids], bool)
        table.refuse(column, are_totals[owners], "looks like a row of totals. Delete it.")
        if not lenient:
            table.refuse(column, ~is_client[owners], "is no client id. Every row needs one.")
        table.warn(column, ~is_client[owners], "is no client id, so the row is left out.")
    elif not (lenient or is_client.all()):
        raise InputError(f"In {table.name}, a client's id is blank. Every client needs one.")
    try:
        check_ids(cells, table.name, precision)
    except InputError as error:
        if not lenient:
            raise
        warnings.warn(str(error), PrivacyWarning, stacklevel=2)
    _warn_of_lookalikes(ids)
    if not is_client.any():
        raise InputError(f"No row of {table.name} has a client id.")
    return Examples(table, ids, owners).of_clients(is_client)


def deal(rows: Table, clients: int) -> Examples:
    """Deals the rows evenly to simulated clients. No cell has a say in where a row goes."""
    if (count := check_count("clients", clients)) > len(rows):
        raise InputError(
            f"{rows.name} has only {len(rows):,} rows to deal to {count:,} clients. Use fewer "
            "clients."
        )
    # RandomState's numbers are the same in every release of NumPy.
    turns = np.random.RandomState(1).random_sample((-(-len(rows) // count), count))
    return Examples(rows, range(count), turns.argsort(kind="stable").ravel()[: len(rows)])


def hold_out_rows(rows: Table, test_fraction: float) -> tuple[Table, Examples, TestOrigin]:
    """Returns the rows that are left to deal, and those that become test data."""
    fraction = check_number("test_fraction", test_fraction, above=0, below=1)
    held = np.random.RandomState(0).random_sample(len(rows)) < fraction
    if not held.any():
        raise InputError(f"{rows.name} has too few rows to hold any out. Give test data.")
    origin = TestOrigin(
        f"Each row was held out as test data with probability {fraction:g}, by its position. "
        "Held-out rows are not protected.",
        (_held_out_notice(held, "rows"),),
    )
    return rows.take(~held), Examples.without_ids(rows.take(held)), origin


def check_ids(ids: Iterable[object], place: str, precision: type = np.float64) -> None:
    """Refuses ids that have been through floating point, where that merges or splits clients."""
    spellings: dict[Decimal, str] = {}
    for cell in ids:
        name = as_text(cell)
        if _is_rounded(cell, name, precision):
            raise InputError(
                f"In {place}, the id {name!r} has been rounded as a number, so different clients "
                "may share it. Export the ids again, and read them, as text."
            )
        if _WHOLE_NUMBER.fullmatch(name):
            other = spellings.setdefault(Decimal(name.replace(",", ".")), name)
            if other != name and not (other + name).replace("-", "").isdigit():
                raise InputError(
                    f"In {place}, the ids {other!r} and {name!r} are one number spelt in two ways. "
                    "Spell them alike if they are one client, and rename one if not."
                )


def hold_out(ids: Sequence[object], test_fraction: float) -> tuple[np.ndarray, TestOrigin]:
    """Flags the clients that become test data, each by its own id."""
    fraction = check_number("test_fraction", test_fraction, above=0, below=1)
    if len(ids) < 2:
        raise InputError("There is only one client, so none can be held out. Give test data.")
    draws = np.fromiter(map(text_hash, map(str, ids)), np.uint64) / 2.0**64
    held = draws < fraction
    fact = (
        f"Each client was held out as test data with probability {fraction:g}, by a hash of its "
        "id. Held-out clients are not protected, and are not counted among the clients."
    )
    if moved := bool(held.all() or not held.any()):
        held[draws.argmin()], held[draws.argmax()] = True, False
        fact += (
            " One client was moved so that neither side is empty, which takes the ids as public."
        )
    return held, TestOrigin(fact, (_held_out_notice(held, "clients"),), moved)


def warn_of_overlap(ids: Iterable[object], test_ids: Iterable[object]) -> None:
    tested = set(map(category, test_ids))
    if both := [name for name in ids if category(name) in tested]:
        warnings.warn(
            f"The test data holds rows of training clients ({listing(both, at_most=3)}). Those "
            "rows are not protected.",
            PrivacyWarning,
            stacklevel=3,
        )


def _sorted_ids(cells: Iterable[object]) -> tuple[list[str], np.ndarray]:
    texts = [as_text(cell) for cell in cells]
    ids = sorted(set(texts))
    positions = {name: position for position, name in enumerate(ids)}
    return ids, np.array([positions[text] for text in texts], np.intp)


def _held_out_notice(held: np.ndarray, unit: str) -> str:
    return (
        f"{held.sum():,} of the {len(held):,} {unit} are held out as test data, with no privacy "
        "protection. To protect them too, leave out --no-protect-everyone (protect_everyone=False)."
    )


def _is_rounded(cell: object, name: str, precision: type) -> bool:
    if isinstance(cell, float | np.floating):
        digits = np.finfo(precision if isinstance(cell, float) else type(cell)).nmant + 1
        return abs(float(cell)) >= 2**digits
    if match := _SCIENTIFIC.fullmatch(name):
        # Spreadsheets write E, and round. R writes e, and spells a round id like 1e+05 in full.
        digits, letter, exponent = len(match[1] or ""), match[2], int(match[3])
        return exponent > 15 or (digits < exponent and (letter == "E" or exponent > 10))
    return name.endswith(".0") and bool(_WHOLE_NUMBER.fullmatch(name)) and float(name) >= 2**53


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
