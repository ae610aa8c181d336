"""A run's folder on disk: one writer at a time, no file half written, and no user's replaced."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import filelock

from tff_clientdp.backends.protocol import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    KERAS_FILE,
    MARK,
    MODULE_FILE,
)
from tff_clientdp.data.records import Statistics
from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.jsonable import as_json
from tff_clientdp.runs.storage.checkpoint import Checkpoint, DamagedCheckpointError
from tff_clientdp.runs.storage.records import (
    DESCRIPTION_FILE,
    FIGURE_FILE,
    FORMAT,
    REPORT_FILE,
    ROUNDS_FILE,
    SEARCH_FILE,
    STUDY_FILE,
    SUMMARY_FILE,
    WEIGHT_FILES,
    RunRecord,
    read_json,
)

_PAGE = rb"\A<!doctype html>.{,200}\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\""
_SIGNS = {
    "summary.json": (b'"format"', b'"no_guarantee"'),
    "study.json": (b'"format"', b'"kind"', b'"labels"'),
    "search.json": (b'"format"', b'"asked"'),
    "audit.json": (b'"format"', b'"canaries_in"'),
    "model.json": (b'"format"', b'"classes"', b'"encoding"'),
    "rounds.csv": (rb"\A\W*round\W+epsilon\W+nominal_epsilon",),
    **dict.fromkeys((MODULE_FILE, ADAPTER_FILE), (MARK.encode(),)),
    "onnx": (rb"\A.{,8}tff_clientdp",),
    "predictions": (
        rb'\A"?prediction"?(,probability_[^,\n]*|,"probability_([^"]|"")*")*(,"?photo"?)?\n',
    ),
}
# Release 0.1.0 marked nothing: the widths of its figures, and the files that stood beside them.
_UNMARKED = {
    "figure.png": (1320, ["summary.json", "study.json"]),
    "audit.png": (900, ["audit.json"]),
}
_PRIVATE = re.compile(
    r"\.gitignore|\..*\.partial|(model|statistics|budget)\.json|frozen-\w+\.npz|(site|features)\.db(-journal)?"
)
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
    if kind == ADAPTER_CONFIG:
        return is_ours(path.with_name(ADAPTER_FILE))
    if kind == KERAS_FILE:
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


CHECKPOINT = "private/checkpoint.npz"
BACKUP = "private/backup.npz"
_PAGES = "private/pages.json"
_STATISTICS = "private/statistics.json"
_TEMPLATE = "public.json"
JOURNAL = "private/site.db"
BUDGET_KEYS = "private/budget.json"
FULL_DESCRIPTION_FILE = "private/model.json"
REPORT_FILES = (REPORT_FILE, FIGURE_FILE)
MODEL_FILES = (*WEIGHT_FILES, ADAPTER_CONFIG, DESCRIPTION_FILE, FULL_DESCRIPTION_FILE)
RUN_FILES = (SUMMARY_FILE, ROUNDS_FILE, "private", *MODEL_FILES, *REPORT_FILES)

_Pages = TypedDict("_Pages", {"pages": dict[str, str]})  # noqa: UP013
_Shown = TypedDict("_Shown", {"rounds": int})  # noqa: UP013


@contextlib.contextmanager
def locked(folder: Path | None, *names: str) -> Iterator[None]:
    """Makes `folder` and holds it, to write `names`. A process that dies frees the lock."""
    if folder is None:
        yield
        return
    refuse_foreign(folder, ".lock", *names)
    is_new = not folder.exists()
    make_folder(folder)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InterruptionError(
            f"Another process is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        with lock:
            yield
    finally:
        # Refused settings should leave nothing behind.
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            shutil.rmtree(folder)
        # The lock's time would tell when the work began.
        with contextlib.suppress(OSError):
            os.utime(folder / ".lock")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InterruptionError(f"Can't make the folder {folder}: {error.strerror}.") from error


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replaces `path`. After a crash or a full disk it holds either the old or the new content."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise InterruptionError(
            f"Can't write {path}: {error.strerror}. What was saved before is intact; "
            "mend that, and run the same command to go on."
        ) from error


def write_json(path: Path, content: Mapping[str, Any], mode: int = 0o666) -> None:
    write_atomically(path, json_bytes(content), mode)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2, allow_nan=False).encode() + b"\n"


def read_statistics(folder: Path) -> Statistics | None:
    return read_json(folder / _STATISTICS, Statistics) if (folder / _STATISTICS).exists() else None


def write_statistics(folder: Path, statistics: Statistics) -> None:
    refuse_foreign(folder, "private")
    make_private_folder(folder)
    write_json(folder / _STATISTICS, {"format": FORMAT, **as_json(statistics)}, 0o600)


def write_template(folder: Path, template: Mapping[str, Any]) -> Path:
    """Leaves one that is there already, which the user may have filled in."""
    if not (path := folder / _TEMPLATE).exists():
        write_json(path, template)
    return path


def discard_report(folder: Path) -> None:
    for path in filter(is_ours, (folder / name for name in REPORT_FILES)):
        path.unlink(missing_ok=True)


def sweep_around(folder: Path) -> Path | None:
    """Returns the folder of the comparison or sweep that a run is part of, if any."""
    parent = folder.resolve().parent
    return parent if is_ours(parent / STUDY_FILE) else None


def note_page(folder: Path, page: Path) -> None:
    """Has the run in `folder` remember a page that shows it. A read-only run can't go on anyway."""
    if os.access(folder / "private", os.W_OK):
        noted = {os.path.relpath(page.resolve(), folder.resolve()): _digest(page)}
        write_json(folder / _PAGES, {"format": FORMAT, "pages": _pages(folder) | noted}, 0o600)


def _pages(folder: Path) -> dict[str, str]:
    path = folder / _PAGES
    return read_json(path, _Pages)["pages"] if path.exists() else {}


def _digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _discard_pages(folder: Path) -> None:
    """Once more rounds are spent, every page that shows the run would understate ε."""
    for place in filter(None, [folder, sweep_around(folder)]):
        discard_report(place)
    for name, digest in _pages(folder).items():
        with contextlib.suppress(OSError):
            if is_ours(page := folder / name) and _digest(page) == digest:
                page.unlink()
    (folder / _PAGES).unlink(missing_ok=True)


def has_started(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINT, BACKUP))


def has_spent(folder: Path) -> bool:
    """Whether any run has released something, or been charged, in this folder."""
    names = _STATISTICS, SUMMARY_FILE, STUDY_FILE, SEARCH_FILE, BUDGET_KEYS
    return has_started(folder) or any((folder / name).exists() for name in names)


def rounds_shown(folder: Path) -> int:
    path = folder / SUMMARY_FILE
    return read_json(path, _Shown)["rounds"] if path.exists() else 0


def make_private_folder(folder: Path) -> None:
    private = (folder / CHECKPOINT).parent
    if not private.exists():
        private.mkdir(mode=0o700)
    if not (private / ".gitignore").exists():
        write_atomically(private / ".gitignore", b"*\n")


def save_run(folder: Path, checkpoint: Checkpoint, record: RunRecord) -> None:
    """Saves the checkpoint twice, and only then what may be shared.

    So either copy holds every round that anyone has seen, and losing one forgets no privacy.
    """
    if checkpoint.rounds_done > rounds_shown(folder):
        _discard_pages(folder)
    make_private_folder(folder)
    if checkpoint.frozen_file and checkpoint.frozen:
        frozen = (folder / CHECKPOINT).with_name(checkpoint.frozen_file)
        if not frozen.exists():
            write_atomically(frozen, checkpoint.frozen_bytes(), mode=0o600)
    content = checkpoint.to_bytes()
    write_atomically(folder / BACKUP, content, mode=0o600)
    write_atomically(folder / CHECKPOINT, content, mode=0o600)
    save_record(folder, record)


def save_record(folder: Path, record: RunRecord) -> None:
    write_atomically(folder / ROUNDS_FILE, record.rounds.to_csv(index=False).encode())
    write_json(folder / SUMMARY_FILE, record.summary)


def save_model(folder: Path, files: Mapping[str, bytes]) -> None:
    """The shared description comes last, since it marks a run as finished."""
    withholds = FULL_DESCRIPTION_FILE in files
    refuse_foreign(folder, *MODEL_FILES, *["private"] * withholds)
    make_folder(folder)
    for name in (ADAPTER_CONFIG, *WEIGHT_FILES):
        if name not in files:
            (folder / name).unlink(missing_ok=True)
    for name in (each for each in (*WEIGHT_FILES, ADAPTER_CONFIG) if each in files):
        write_atomically(folder / name, files[name])
    if withholds:
        make_private_folder(folder)
        write_atomically(folder / FULL_DESCRIPTION_FILE, files[FULL_DESCRIPTION_FILE], mode=0o600)
    else:
        (folder / FULL_DESCRIPTION_FILE).unlink(missing_ok=True)
    write_atomically(folder / DESCRIPTION_FILE, files[DESCRIPTION_FILE])


def finish_run(folder: Path, record: RunRecord, files: Mapping[str, bytes]) -> RunRecord:
    """Saves a run's model, and names its hashes in the summary, for the statement."""
    hashes = {n: hashlib.sha256(files[n]).hexdigest() for n in files if n != FULL_DESCRIPTION_FILE}
    summary: Any = {**record.summary, "model_sha256": hashes}
    save_record(folder, record := replace(record, summary=summary, folder=folder))
    save_model(folder, files)
    return record


def has_model(folder: Path) -> bool:
    """Whether the files of a finished run are there, with any hashes that its summary names."""
    names = SUMMARY_FILE, ROUNDS_FILE, DESCRIPTION_FILE, weights_in(folder).name
    if not all((folder / name).exists() for name in names):
        return False
    hashes = read_json(folder / SUMMARY_FILE).get("model_sha256", {})
    files = (folder / name for name in hashes.keys() & MODEL_FILES)
    return all(file.exists() and _digest(file) == hashes[file.name] for file in files)


def weights_in(folder: Path) -> Path:
    """Returns the file of a model's weights, whose name tells its framework."""
    return next(filter(Path.exists, paths := [folder / name for name in WEIGHT_FILES]), paths[0])


def refuse_search(folder: Path) -> None:
    summary = folder / SUMMARY_FILE
    if (folder / SEARCH_FILE).exists() or (summary.exists() and "selection" in read_json(summary)):
        raise InputError(
            f"{folder} holds a search, whose ε covers no further round or run. Repeat its sweep "
            "with select to resume it, or choose another folder."
        )


def refuse_site(folder: Path) -> None:
    if (folder / JOURNAL).exists():
        raise InputError(
            f"{folder} holds one site's part of a run. Repeat its site join to resume it, or "
            "choose another folder."
        )


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns the checkpoint of the run in `folder`, or None if none has started there."""
    if (folder / STUDY_FILE).exists():
        raise InputError(f"{folder} holds a comparison or sweep. Choose another folder.")
    refuse_search(folder)
    copies = [folder / name for name in (CHECKPOINT, BACKUP) if (folder / name).exists()]
    checkpoint = None
    for path in copies:
        try:
            checkpoint = Checkpoint.read(path)
            break
        except DamagedCheckpointError as error:
            if path == copies[-1]:
                raise DamagedCheckpointError(
                    f"{error} It has no whole copy, so the run can't go on until you restore one. "
                    "Its summary and model are untouched."
                ) from error
            # The backup is written first, so it holds every round that this did.
            warnings.warn(f"{error} The run goes on from its copy, {copies[-1]}.", stacklevel=2)
    if (shown := rounds_shown(folder)) > (checkpoint.rounds_done if checkpoint else 0):
        raise InterruptionError(
            f"{folder} has spent {shown} rounds, but no checkpoint in its private/ folder "
            "reaches that far. Going on would forget spent privacy. Restore the newest "
            "checkpoint, or choose another folder."
        )
    summary = folder / SUMMARY_FILE
    if checkpoint is None and summary.exists() and "ledger" in read_json(summary):
        raise InterruptionError(
            f"{folder} has spent privacy on its encoding, but its private/ folder has no "
            "checkpoint. Going on would forget spent privacy. Restore the checkpoint, or choose "
            "another folder."
        )
    return checkpoint
