"""A file that holds a lifetime ε for a set of people, and all that was charged to it.

Each charge is on disk before what it pays for is released. A run's folder holds random keys to its
charges, so that a resumed run pays nothing twice, and a copy of the folder pays for itself.
"""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import math
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import msgspec

from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.accounting.filter import Filter
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.records import FORMAT, read_json

_USUAL_DELTA = 1e-5


class Charge(msgspec.Struct):
    """What one run, or one study, has cost.

    Attributes:
        prepaid: One run's whole budget, which was charged before the statistics were learnt.
        is_open: Whether nothing of those statistics has been stored or shown yet.
        parts: What its statistics and each run did cost. The prepaid amount counts towards them.
    """

    label: str
    date: str
    is_seeded: bool = False
    prepaid: float = 0.0
    is_open: bool = False
    names_delta: float = 0.0
    parts: dict[str, float] = {}

    @property
    def cost(self) -> float:
        return max(self.prepaid, sum(self.parts.values()))


class Ledger(msgspec.Struct):
    """All that the file holds.

    Attributes:
        seals: By a run's key, a random value that changes whenever the run starts or ends. A
            folder that lacks it is an older copy, and so another run.
        models: The hashes of those that were paid for.
    """

    filter: Filter
    charges: dict[str, Charge]
    seals: dict[str, str] = {}
    models: list[str] = []

    @property
    def left(self) -> float:
        return self.filter.capacity - sum(each.cost for each in self.charges.values())

    @property
    def names_delta_left(self) -> float:
        return self.filter.names_delta - sum(each.names_delta for each in self.charges.values())


@dataclass(frozen=True, repr=False)
class BudgetFile:
    """A budget over many runs. Print it to see what has been charged."""

    path: Path

    @classmethod
    def made(cls, path: Path, epsilon: float, delta: float | None) -> BudgetFile:
        """A file that exists is never changed, so it must hold this very budget."""
        wanted = Filter.of(epsilon, _USUAL_DELTA if delta is None else delta)
        storage.make_folder(path.parent)
        budget = cls(path.resolve())
        with budget._lock():
            if not path.exists():
                budget._write(Ledger(wanted, {}))
        held = budget.ledger.filter
        if (held.epsilon, held.delta) != (wanted.epsilon, delta or held.delta):
            raise InputError(
                f"{path} already holds a budget of ε = {held.epsilon:g} and δ = {held.delta:g}. "
                "Its proof needs those to stay as they are."
            )
        return budget

    @classmethod
    def opened(cls, path: Path) -> BudgetFile:
        if not path.is_file():
            raise InputError(
                f"There is no budget file {path}. Make one with `tff-clientdp budget FILE "
                "--epsilon E`, or with cdp.budget(file, epsilon=E)."
            )
        read_json(path, Ledger)
        # A link would otherwise be replaced, and the file behind it not be charged.
        return cls(path.resolve())

    @property
    def ledger(self) -> Ledger:
        return read_json(self.path, Ledger)

    @property
    def summary(self) -> dict[str, Any]:
        """JSON values: the budget, the share that is used, and the largest ε of one more run."""
        ledger = self.ledger
        terms, charges = ledger.filter, ledger.charges.values()
        return {
            "epsilon": terms.epsilon,
            "delta": terms.delta,
            "used": 1 - ledger.left / terms.capacity,
            "largest_next_epsilon": _largest_epsilon(ledger),
            "seeded": any(each.is_seeded for each in charges),
            "charges": [
                {"run": each.label, "date": each.date, "used": each.cost / terms.capacity}
                for each in charges
            ],
        }

    def __repr__(self) -> str:
        facts = self.summary
        lines = [
            f"All the runs that are charged to this budget keep to ε = {facts['epsilon']:g} at "
            f"δ = {facts['delta']:g} together.",
            *(f"  {c['date']}  {c['used']:6.1%}  {c['run']}" for c in facts["charges"]),
            f"{facts['used']:.1%} is used. One run without sampling can have up to "
            f"ε = {facts['largest_next_epsilon']:g}.",
        ]
        seeded = (
            "Some runs were seeded. The budget holds only if their seeds differ, and are secret."
        )
        return "\n".join(lines + [seeded] * facts["seeded"])

    def check_room(self, cost: float) -> None:
        """Refuses, before anything is spent, what would fail later."""
        if cost > (ledger := self.ledger).left:
            raise self._refusal(ledger, cost)

    @contextlib.contextmanager
    def changed(self) -> Iterator[Ledger]:
        """Holds the file against other processes, and saves the ledger if it is within budget."""
        with self._lock():
            before, ledger = self.ledger, self.ledger
            yield ledger
            if not (ledger.left >= 0 and ledger.names_delta_left >= 0):
                raise self._refusal(before, before.left - ledger.left)
            if ledger != before:
                self._write(ledger)

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def _write(self, ledger: Ledger) -> None:
        storage.write_json(self.path, {"format": FORMAT, **as_json(ledger)})
        if os.name == "posix":
            # Or a power cut could undo the charge, and keep the release.
            os.fsync(folder := os.open(self.path.parent, os.O_RDONLY))
            os.close(folder)

    def _refusal(self, ledger: Ledger, cost: float) -> InputError:
        whole, largest = ledger.filter.capacity, _largest_epsilon(ledger)
        if cost <= ledger.left:
            return InputError(
                f"The budget {self.path} has too little δ left for names. Lower delta."
            )
        remedy = (
            f"One run without sampling can have up to --epsilon {largest:g}."
            if largest
            else "It is spent."
        )
        return InputError(
            f"This would take {cost / whole:.1%} of the budget {self.path}, of which "
            f"{ledger.left / whole:.1%} is left, so it was not charged. {remedy}"
        )


def _largest_epsilon(ledger: Ledger) -> float:
    return math.floor(1000 * ledger.filter.largest_epsilon(ledger.left, _USUAL_DELTA)) / 1000


def is_charged(folder: Path) -> bool:
    return (folder / storage.BUDGET_KEYS).exists()


@dataclass(frozen=True, eq=False)
class Account:
    """Charges a run or a study, whose statistics are kept in `folder`, to a budget file."""

    file: BudgetFile
    folder: Path | None
    is_seeded: bool
    # Those of work without a folder, which is never resumed.
    _keys: dict[str, Any] = field(default_factory=dict)

    @property
    def filter(self) -> Filter:
        return self.file.ledger.filter

    @property
    def has_prepaid(self) -> bool:
        """Whether a run that was killed while it learnt its statistics has paid for them."""
        if not (self.folder and is_charged(self.folder)):
            return False
        last = self.file.ledger.charges.get(self._key(self.folder, "study"))
        return bool(last and last.is_open)

    @contextlib.contextmanager
    def prepaid(self, cost: float, names_delta: float) -> Iterator[None]:
        """Charges for statistics, which must be stored, or else shown, only as this block ends."""
        with self.file.changed() as ledger:
            last = ledger.charges.get(self._key(self.folder, "study"))
            key = self._key(self.folder, "study", is_new=bool(last and not last.is_open))
            charge = self._charge(ledger, key)
            charge.prepaid = max(charge.prepaid, cost)
            charge.names_delta, charge.is_open = max(charge.names_delta, names_delta), True
        try:
            yield
        except InterruptionError:
            raise
        except InputError:
            # A refusal tells of the statistics too, and no later run may use what it paid.
            self._close(key, {"refusal": cost})
            raise
        self._close(key, {})

    def charge(self, plan: Plan, folder: Path | None, is_finished: bool = False) -> None:
        """Charges whatever of the plan of the run in `folder` hasn't been paid for."""
        with self.file.changed() as ledger:
            shared = ledger.filter.of_shared(plan)
            own = ledger.filter.of_plan(plan) - shared
            if not math.isfinite(own):
                raise InputError("This run has no finite cost, so no budget can pay for it.")
            key = self._key(folder, "run", is_new=folder is None)
            seals = self._keys_of(folder).get("seals", [])
            paid = {k: (c, cost) for c in ledger.charges.values() for k, cost in c.parts.items()}
            moved = [paid[k][1] for k in paid if k.partition(" ")[0] == key.partition(" ")[0]]
            if is_finished and max(moved, default=0) >= own:
                return
            if key in ledger.seals and ledger.seals[key] not in seals:
                key = self._key(folder, "run", is_new=True)
            self._seal(ledger, folder, key)
            charge = paid[key][0] if key in paid else None
            charge = charge or self._charge(ledger, self._key(self.folder, "study"))
            for part, cost in (("statistics", shared), (key, own)):
                charge.parts[part] = max(charge.parts.get(part, 0), cost)
            charge.names_delta, charge.is_open = max(charge.names_delta, plan.names_delta), False

    def finish(self, folder: Path) -> None:
        """Notes the run's model as paid for, so that another run may start from it."""
        digest = hashlib.sha256(storage.weights_in(folder).read_bytes()).hexdigest()
        with self.file.changed() as ledger:
            if digest not in ledger.models:
                ledger.models.append(digest)
                self._seal(ledger, folder, self._key(folder, "run"))

    def _seal(self, ledger: Ledger, folder: Path | None, key: str) -> None:
        """The folder keeps the last seal too, in case the ledger is never saved."""
        if folder:
            last, ledger.seals[key] = ledger.seals.get(key), secrets.token_hex(16)
            self._keep(folder, "seals", [last, ledger.seals[key]])

    def _close(self, key: str, parts: dict[str, float]) -> None:
        with self.file.changed() as ledger:
            ledger.charges[key].parts |= parts
            ledger.charges[key].is_open = False

    def _charge(self, ledger: Ledger, key: str) -> Charge:
        label = self.folder.resolve().name if self.folder else "(no folder)"
        charge = ledger.charges.setdefault(key, Charge(label, str(datetime.date.today())))
        charge.is_seeded |= self.is_seeded
        return charge

    def _key(self, folder: Path | None, role: str, is_new: bool = False) -> str:
        """Returns a random key that the folder keeps, and a hash of where that folder is."""
        if is_new or role not in self._keys_of(folder):
            self._keep(folder, role, secrets.token_hex(16))
        place = os.fsencode(folder.resolve()) if folder else b""
        return f"{self._keys_of(folder)[role]} {hashlib.sha256(place).hexdigest()[:16]}"

    def _keys_of(self, folder: Path | None) -> dict[str, Any]:
        if folder is None:
            return self._keys
        return read_json(folder / storage.BUDGET_KEYS) if is_charged(folder) else {"format": FORMAT}

    def _keep(self, folder: Path | None, name: str, value: Any) -> None:
        keys = self._keys_of(folder)
        keys[name] = value
        if folder:
            storage.make_private_folder(folder)
            storage.write_json(folder / storage.BUDGET_KEYS, keys, 0o600)
