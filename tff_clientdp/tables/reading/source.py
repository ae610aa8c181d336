"""What a caller asks of every format's reader, how a file is opened, and how large it may be.

The readers check the size as they go, so that no file can fill the memory.
"""

import codecs
import contextlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import as_text
from tff_clientdp.tables.table import TEXT, Table, warn

MAX_ROWS = 20_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
MAX_UNPACKED_BYTES = 2**32
MAX_LINE_LENGTH = 2**24


def check_size(name: str, rows: int = 0, columns: int = 0, unpacked: int = 0) -> None:
    for count, limit, unit in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
        (unpacked, MAX_UNPACKED_BYTES, "bytes, once unpacked,"),
    ):
        if count > limit:
            raise InputError(f"There are more than {limit:,} {unit} in {name}. Use a part of it.")


ROWS_ABOVE_HEADER = 50
_ESCAPE = "tff_clientdp.escape"


@dataclass(frozen=True)
class Request:
    """`columns` must be there, and tell a header from a title. `client` holds the ids, if any.

    `named` are all the columns that the user has named, and so declared to be public.
    """

    columns: frozenset[str]
    client: str | None = None
    encoding: str | None = None
    keep_empty_rows: bool = False
    lenient: bool = False
    named: frozenset[str] = frozenset()
    is_one_client: bool = False

    @property
    def keeps_clients_apart(self) -> bool:
        """Rows to predict on keep their empty ones, and are nobody's training data."""
        return not (self.is_one_client or self.keep_empty_rows)

    def __post_init__(self) -> None:
        try:
            self.as_text(io.BytesIO())
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self.encoding!r} is no text encoding. Name one such as cp1252 or utf-16."
            ) from None

    def as_text(self, file: IO[bytes]) -> IO[str]:
        encoding = codecs.lookup(self.encoding or "utf-8").name
        encoding = "utf-8-sig" if encoding == "utf-8" else encoding
        return io.TextIOWrapper(file, encoding, _ESCAPE if self.lenient else None, newline="")


def _escape(error: UnicodeError) -> tuple[str | bytes, int]:
    """Escapes keep different ids apart, where a replacement character would merge them."""
    warn("Some bytes are not text, and are spelt as escapes. Check --encoding (encoding=).")
    return codecs.backslashreplace_errors(error)


codecs.register_error(_ESCAPE, _escape)


PACKED = (".gz", ".bz2", ".xz", ".zip")


def unpacked_name(path: PurePath) -> PurePath:
    return path.with_suffix("") if path.suffix.lower() in PACKED else path


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yields the content, and the ending in lower case that says its format."""
    packing, inner = path.suffix.lower(), unpacked_name(path)
    try:
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            check_size(str(path), unpacked=path.stat().st_size)
            if packing == ".zip":
                file = _only_member(stack.enter_context(zipfile.ZipFile(file)), path)
                inner = PurePath(file.name)
            elif packing in PACKED:
                file = compr[infer_compression(path.name)](file)
            if packing in PACKED:
                file = io.BufferedReader(_Bounded(stack.enter_context(file), str(path)))
            yield file, inner.suffix.lower()
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read: {reason}.") from None


def seekable(file: IO[bytes]) -> IO[bytes]:
    return file if file.seekable() else io.BytesIO(file.read())


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePath(member.filename).name.startswith(".")
    ]
    if len(members) != 1:
        raise InputError(
            f"{path} holds {len(members):,} files, not one. Unpack it, and give one of them, or "
            "their folder if each is a client's."
        )
    try:
        return archive.open(members[0])
    except RuntimeError:
        raise InputError(f"{path} needs a password, or another unpacker. Unpack it.") from None


class _Bounded(io.RawIOBase):
    """Refuses a stream as soon as it passes the limit."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name, self._count = stream, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        self._count += len(chunk)
        check_size(self._name, unpacked=self._count)
        buffer[: len(chunk)] = chunk
        return len(chunk)


def as_cells(values: Sequence[object]) -> Any:
    """Arrays stay, and any other value is read on its own, as the text that a CSV file has."""
    if any(isinstance(value, list | dict | np.ndarray) for value in values):
        return np.fromiter(values, object, len(values))
    texts = [None if value is None else as_text(value).encode(errors="replace") for value in values]
    return pd.arrays.ArrowExtensionArray(pa.chunked_array([texts], TEXT))


def of_clients(name: str, header: list[str], columns: list[Any], sizes: dict[str, int]) -> Table:
    """Returns the table of a file that lists its clients, each with its number of rows."""
    places = [f"{row} of client {client}" for client, size in sizes.items() for row in range(size)]
    table = Table.of(name, header, columns, pd.Index(places, object))
    return replace(table, clients=list(sizes.items()))
