"""Gives each text or photo its features, once. They are kept by the hash of the cell's content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import joblib
import numpy as np
from PIL import Image
from tqdm import tqdm

from tff_clientdp.errors import InterruptionError
from tff_clientdp.runtime import torch_threads
from tff_clientdp.tables import cells
from tff_clientdp.tables.photos import Preprocessing, content_of
from tff_clientdp.tables.pretrained.networks import IMAGE, TEXT, ImageNetwork, TextNetwork
from tff_clientdp.tables.pretrained.pins import Pin, Role
from tff_clientdp.tables.table import Table

# Its table's name holds the format's version.
FEATURES_FILE = "private/features.db"
_TABLE = "CREATE TABLE IF NOT EXISTS features_1 (key BLOB PRIMARY KEY, value BLOB)"
_CELLS_AT_ONCE = 64
NO_PHOTO = "is no whole JPEG or PNG file within the size limits, so it counts as missing."


@dataclass(eq=False)
class CellFeatures:
    """A function of each cell alone, whose values are remembered in memory and in any `folder`."""

    title: ClassVar[str] = "Reading photos"
    folder: Path | None = field(default=None, kw_only=True)
    _known: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True, repr=False)

    def of_column(self, table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's place among the distinct cells, and a float32 vector for each."""
        codes, distinct = table.distinct(column)
        return codes, np.array(self.of_cells([self._name(table, cell) for cell in distinct]))

    def of_cells(self, names: Sequence[str]) -> list[np.ndarray]:
        if new := [name for name in dict.fromkeys(names) if name not in self._known]:
            shown = tqdm(self._computed(new), self.title, len(new), leave=False, delay=2)
            self._known.update(zip(new, shown, strict=True))
        return [self._known[name] for name in names]

    def forget(self) -> None:
        self._known.clear()

    def _name(self, table: Table, cell: object) -> str:
        return "" if cells.is_missing(cell) else table.path_of(cells.as_text(cell))

    def _content(self, name: str) -> bytes:
        return content_of(name)

    def _function(self) -> Callable[[bytes], np.ndarray]:
        raise NotImplementedError

    @property
    def _identity(self) -> str:
        raise NotImplementedError

    def _computed(self, names: list[str]) -> Iterator[np.ndarray]:
        function = functools.cache(self._function)

        def key_of(name: str) -> bytes:
            return hashlib.sha256(self._identity.encode() + self._content(name)).digest()

        def compute(name: str) -> bytes:
            return function()(self._content(name)).astype("<f4").tobytes()

        with self._kept() as kept, ThreadPoolExecutor(joblib.cpu_count()) as threads:
            for start in range(0, len(names), _CELLS_AT_ONCE):
                some = names[start : start + _CELLS_AT_ONCE]
                keys, marks = list(map(key_of, some)), ",".join("?" * len(some))
                found = dict(kept.execute(f"SELECT * FROM features_1 WHERE key IN ({marks})", keys))
                if new := {k: name for k, name in zip(keys, some, strict=True) if k not in found}:
                    function()
                    quiet = warnings.catch_warnings(
                        action="ignore", category=Image.DecompressionBombWarning
                    )
                    with torch_threads(1), quiet:
                        values = list(zip(new, threads.map(compute, new.values()), strict=True))
                    found.update(values)
                    with kept:
                        kept.executemany(
                            "REPLACE INTO features_1 VALUES (?, ?)", values * bool(self.folder)
                        )
                yield from (np.frombuffer(found[key], "<f4") for key in keys)

    @contextlib.contextmanager
    def _kept(self) -> Iterator[sqlite3.Connection]:
        path = self.folder and self.folder / FEATURES_FILE
        if path:
            path.parent.parent.mkdir(parents=True, exist_ok=True)
            path.parent.mkdir(0o700, exist_ok=True)
            if not (ignored := path.with_name(".gitignore")).exists():
                ignored.write_text("*\n")
        try:
            with contextlib.closing(sqlite3.connect(path or ":memory:", timeout=60)) as kept:
                kept.execute(_TABLE)
                yield kept
        except sqlite3.Error as error:
            raise InterruptionError(
                f"Can't keep the features in {path}: {error}. If it is damaged, delete it."
            ) from error


@dataclass(eq=False)
class Pixels(CellFeatures):
    """A photo's central square, as `side` × `side` × 3 values in [0, 1], or NaN if it has none."""

    side: int

    def images(self, table: Table, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's image, which is black if it is missing, and which rows have one."""
        codes, values = self.of_column(table, column)
        is_there = ~np.isnan(values[:, 0])[codes]
        table.warn(column, ~is_there, NO_PHOTO)
        return np.nan_to_num(values, copy=False).reshape(-1, self.side, self.side, 3)[
            codes
        ], is_there

    @property
    def _identity(self) -> str:
        return f"pixels {self.side} "

    def _function(self) -> Callable[[bytes], np.ndarray]:
        read, nothing = (
            Preprocessing(self.side, (self.side,) * 2),
            np.full(3 * self.side**2, np.nan),
        )
        return lambda content: nothing if (pixels := read(content)) is None else pixels.ravel()


@dataclass(eq=False)
class Encoder(CellFeatures):
    """Its vectors have length 1, or are 0 for a blank and for a cell that it makes nothing of."""

    role: ClassVar[Role]
    # What an encoding calls the kind of column, and the encoder.
    kind: ClassVar[str]
    key: ClassVar[str]
    pin: Pin

    @classmethod
    def find(cls, source: str | Path, folder: Path | None = None) -> Self:
        """A model that can't be run is refused here, before any privacy is spent."""
        (found := cls(Pin.find(source, cls.role), folder=folder))._function()
        return found

    @property
    def _identity(self) -> str:
        return self.pin.sha256

    def __getstate__(self) -> dict[str, Any]:
        """A network can't be sent to another machine."""
        return {name: value for name, value in vars(self).items() if name != "_network"}


class TextEncoder(Encoder):
    role, kind, key, title = TEXT, "text", "encoder", "Encoding text"

    def _name(self, table: Table, cell: object) -> str:
        return cells.as_text(cell)

    def _content(self, name: str) -> bytes:
        return name.encode(errors="replace")

    def _function(self) -> Callable[[bytes], np.ndarray]:
        return self._network

    @functools.cached_property
    def _network(self) -> TextNetwork:
        return TextNetwork(self.pin.paths(self.role))


class ImageEncoder(Encoder):
    role, kind, key, title = IMAGE, "image", "image_encoder", "Encoding photos"

    def _function(self) -> Callable[[bytes], np.ndarray]:
        return self._network

    @functools.cached_property
    def _network(self) -> ImageNetwork:
        return ImageNetwork(self.pin.paths(self.role))


ENCODERS = (TextEncoder, ImageEncoder)
# By the kind of column that each one takes.
Encoders = dict[str, Encoder]
