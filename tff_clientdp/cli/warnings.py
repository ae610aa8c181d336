"""Shows a command's warnings on standard error. Those about the data are summed up at its end."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from tff_clientdp.data.tables.table import NOT_PRIVATE, CellWarning, DataWarning
from tff_clientdp.report.text import counted

_MOST_COLUMNS = 8


@contextlib.contextmanager
def summed_up() -> Iterator[None]:
    about_data: list[Warning] = []

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        if isinstance(message, DataWarning):
            about_data.append(message)
        else:
            print(f"warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        if lines := _lines(about_data):
            heading = f"warning: {NOT_PRIVATE}what follows may quote the clients' records."
            print(heading, *lines, sep="\n  ", file=sys.stderr)


def _lines(caught: list[Warning]) -> list[str]:
    """Cells with one problem get one line, however many columns they are in."""
    alike: dict[str, dict[str, Warning]] = {}
    for each in caught:
        text = str(each).removeprefix(NOT_PRIVATE)
        problem = each.problem if isinstance(each, CellWarning) and each.problem else text
        alike.setdefault(problem, {}).setdefault(text, each)
    return [_line(found) for found in alike.values()]


def _line(alike: dict[str, Any]) -> str:
    first, *others = alike
    columns = [f"{alike[text].column!r} ({counted(alike[text].rows, 'row')})" for text in others]
    if len(columns) > _MOST_COLUMNS:
        columns[_MOST_COLUMNS:] = [counted(len(columns) - _MOST_COLUMNS, "more column")]
    return first + (f" The same goes for {', '.join(columns)}." if others else "")
