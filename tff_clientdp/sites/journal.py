"""What a site has sent and learnt. Each message is on disk before it is posted."""

import contextlib
import os
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.privacy.mechanisms.sites import Request
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, TRAINING
from tff_clientdp.runs.storage import folder as storage

FORMAT = 1
_TABLES = """
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value);
CREATE TABLE IF NOT EXISTS steps (
    step INTEGER PRIMARY KEY, label TEXT UNIQUE, clients TEXT, cost REAL,
    request BLOB, history BLOB, message BLOB, total BLOB, next_history BLOB
)"""


class Entry(NamedTuple):
    """One step. It has a `total`, and the history that follows, once all sites have answered."""

    step: int
    request: bytes
    history: bytes
    message: bytes | None
    total: bytes | None
    next_history: bytes | None


class Journal(contextlib.AbstractContextManager):
    """One process holds it at a time. It is as secret as the site's records."""

    def __init__(self, folder: Path, plan_hash: str) -> None:
        self._path = path = folder / storage.JOURNAL
        storage.refuse_foreign(folder, *storage.RUN_FILES)
        if not path.exists() and storage.has_spent(folder):
            raise InputError(
                f"{folder} holds a run, but no {storage.JOURNAL}, which records what a site has "
                "sent. Restore that file, or choose another folder."
            )
        storage.make_folder(folder)
        storage.make_private_folder(folder)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._database = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            self._open(plan_hash)
        except BaseException:
            self._database.close()
            raise

    def __exit__(self, *error: object) -> None:
        self._database.close()

    def fact(self, name: str, first: Any = None) -> Any:
        """Returns what is stored under `name`, which becomes `first` if it is new."""
        if first is not None:
            self._run("INSERT OR IGNORE INTO facts VALUES (?, ?)", name, first)
        return next(iter(self._run("SELECT value FROM facts WHERE name = ?", name)), [None])[0]

    def secret(self, name: str) -> bytes:
        return self.fact(name, secrets.token_bytes(32))

    def entry(self, label: str) -> Entry | None:
        return next(self._entries("WHERE label = ?", label), None)

    def last(self, count: int) -> list[Entry]:
        """Returns the newest entries, the newest first."""
        return list(self._entries("ORDER BY step DESC LIMIT ?", count))

    def spent(self, more: Request) -> float:
        """Returns the cost for a client of the dearer group, with one more request."""
        costs = dict(self._run("SELECT clients, TOTAL(cost) FROM steps GROUP BY clients"))
        costs[more.clients] = costs.get(more.clients, 0) + more.cost
        return costs.get(EVERYONE, 0) + max(costs.get(TRAINING, 0), costs.get(HELD_OUT, 0))

    def begin(self, step: int, request: Request, history: bytes, message: bytes) -> Entry:
        asked = msgspec.msgpack.encode(request)
        row = step, request.label, request.clients, request.cost, asked, history, message
        self._run("INSERT INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, NULL, NULL)", *row)
        return Entry(step, asked, history, message, None, None)

    def finish(self, step: int, total: bytes, next_history: bytes) -> None:
        """All sites have now answered this step, so none needs an earlier message again."""
        with self._transaction():
            change = "UPDATE steps SET total = ?, next_history = ? WHERE step = ?"
            self._run(change, total, next_history, step)
            self._run("UPDATE steps SET message = NULL WHERE step = ?", step - 1)

    def _open(self, plan_hash: str) -> None:
        self._run("PRAGMA locking_mode = EXCLUSIVE")
        self._run("PRAGMA synchronous = EXTRA")
        with self._transaction():
            for table in _TABLES.split(";"):
                self._run(table)
            if (version := self.fact("format", FORMAT)) > FORMAT:
                raise InputError(f"{self._path} has format {version}; upgrade tff_clientdp.")
            if not self.last(1):
                # Nothing has been sent but a greeting, so the plan may still change.
                self._run("DELETE FROM facts WHERE name IN ('plan', 'greetings')")
            if self.fact("plan", plan_hash) != plan_hash:
                raise InputError("The folder holds a run of another plan. Choose another folder.")

    def _entries(self, clause: str, value: object) -> Iterator[Entry]:
        rows = self._run(f"SELECT {', '.join(Entry._fields)} FROM steps {clause}", value)
        return map(Entry._make, rows)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """One that fails is undone as the journal closes."""
        self._run("BEGIN EXCLUSIVE")
        yield
        self._run("COMMIT")

    def _run(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            is_busy = error.sqlite_errorname == "SQLITE_BUSY"
            cause = "another process is using it" if is_busy else error
            raise InterruptionError(f"Can't use {self._path}: {cause}.") from error
