"""Tells the package's own files from a user's files of the same names, by what they hold."""

import re
from pathlib import Path

from tff_clientdp.errors import InputError

# Models and figures carry it, since nothing else in them is particular to this package.
MARK = "Written by tff_clientdp"
_PAGE = rb"\A<!doctype html>.{,200}\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\""
_SIGNS = {
    "summary.json": (b'"format"', b'"no_guarantee"'),
    "study.json": (b'"format"', b'"kind"', b'"labels"'),
    "search.json": (b'"format"', b'"asked"'),
    "audit.json": (b'"format"', b'"canaries_in"'),
    "model.json": (b'"format"', b'"classes"', b'"encoding"'),
    "rounds.csv": (rb"\A\W*round\W+epsilon\W+nominal_epsilon",),
    "predictions": (rb'\Aprediction(,probability_[^,\n]*|,"probability_([^"]|"")*")*\n',),
}
# Release 0.1.0 marked nothing: the widths of its figures, and the files that stood beside them.
_UNMARKED = {
    "figure.png": (1320, ["summary.json", "study.json"]),
    "audit.png": (900, ["audit.json"]),
}
_PRIVATE = re.compile(r"\.gitignore|\..*\.partial|(model|statistics)\.json|frozen-\w+\.npz")
_ENOUGH = 2**22


def refuse_foreign(folder: Path, *names: str, kind: str | None = None) -> None:
    """`kind` says what the files should hold, where their names don't."""
    for path in (folder / name for name in names):
        if path.exists() and not is_ours(path, kind):
            raise InputError(
                f"{path} is in the way: tff_clientdp didn't write it, or it was edited since. "
                "Move it, or choose another place."
            )


def is_ours(path: Path, kind: str | None = None) -> bool:
    """An empty file counts too, as it holds nothing to lose. One of any other name is a page."""
    if path.name == "private" and path.is_dir():
        names = {each.name for each in path.iterdir()}
        is_search = "search.json" in names and is_ours(path / "search.json")
        is_run = bool(names & {"checkpoint.npz", "backup.npz"})
        return is_search or is_run or all(map(_PRIVATE.fullmatch, names))
    if not path.is_file():
        return False
    if not (head := _read(path)):
        return True
    kind = kind or path.name
    if kind == "model.keras":
        if _read(path, start=path.stat().st_size - len(MARK)) == MARK.encode():
            return True
        old = path.with_name("model.json")
        return is_ours(old) and b'"format": 1,' in _read(old)
    if kind in _UNMARKED:
        width, beside = _UNMARKED[kind]
        looks_old = int.from_bytes(head[16:20]) == width and b"Matplotlib" in head
        return MARK.encode() in head or (
            looks_old and any(map(is_ours, map(path.with_name, beside)))
        )
    return all(re.search(sign, head, re.DOTALL) for sign in _SIGNS.get(kind, [_PAGE]))


def _read(path: Path, start: int = 0) -> bytes:
    with path.open("rb") as file:
        file.seek(max(start, 0))
        return file.read(_ENOUGH)
