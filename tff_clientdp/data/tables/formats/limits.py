"""How large a table may be. The readers check as they go, so that no file can fill the memory."""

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
