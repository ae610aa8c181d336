"""What a caller asks of every format's reader, and how large a table may be.

The readers check the size as they go, so that no file can fill the memory.
"""

import codecs
import io
from dataclasses import dataclass
from typing import IO

from tff_clientdp.data.tables.table import warn
from tff_clientdp.errors import InputError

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
        (unpacked, MAX_UNPACKED_BYTES, "unpacked bytes"),
    ):
        if count > limit:
            raise InputError(f"There are more than {limit:,} {unit} in {name}. Use a part of it.")


ROWS_ABOVE_HEADER = 50
_ESCAPE = "tff_clientdp.escape"


@dataclass(frozen=True)
class Request:
    """`columns` must be there, and tell a header from a title. `client` holds the ids, if any."""

    columns: frozenset[str]
    client: str | None = None
    encoding: str | None = None
    keep_empty_rows: bool = False
    lenient: bool = False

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
