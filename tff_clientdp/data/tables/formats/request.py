"""What a caller asks of every format's reader."""

import codecs
import io
from dataclasses import dataclass
from typing import IO

from tff_clientdp.data.tables.table import warn
from tff_clientdp.errors import InputError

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
