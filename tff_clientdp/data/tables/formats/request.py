"""What a caller asks of every format's reader."""

import codecs
import io
from dataclasses import dataclass
from typing import IO

from tff_clientdp.errors import InputError

ROWS_ABOVE_HEADER = 50


@dataclass(frozen=True)
class Request:
    """`columns` must be there, and tell a header from a title. `client` holds the ids, if any."""

    columns: frozenset[str]
    client: str | None = None
    encoding: str | None = None
    keep_empty_rows: bool = False

    def __post_init__(self) -> None:
        try:
            self.as_text(io.BytesIO())
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{self.encoding!r} is no text encoding. Name one such as cp1252 or utf-16."
            ) from None

    def as_text(self, file: IO[bytes]) -> IO[str]:
        encoding = codecs.lookup(self.encoding or "utf-8").name
        return io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, newline="")
