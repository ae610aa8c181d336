"""A run's folder on disk: one writer at a time, and no file ever half written."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from tff_clientdp.errors import InputError
from tff_clientdp.runs.storage.checkpoint import Checkpoint, DamagedCheckpointError
from tff_clientdp.runs.storage.records import (
    FIGURE_FILE,
    REPORT_FILE,
    ROUNDS_FILE,
    STUDY_FILE,
    SUMMARY_FILE,
    RunRecord,
    read_json,
)

_CHECKPOINT = "private/checkpoint.npz"
_BACKUP = "private/backup.npz"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes `folder` and holds it. The system frees the lock if the process dies."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing to {folder}. Wait for it, or choose another folder."
        ) from None
    try:
        with lock:
            yield
    finally:
        # Refused settings should leave nothing behind.
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            shutil.rmtree(folder)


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
        raise InputError(
            f"Can't write {path}: {error.strerror}. What was saved before is intact; "
            "mend that, and run the same command to go on."
        ) from error


def write_json(path: Path, content: Mapping[str, Any], mode: int = 0o666) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False).encode() + b"\n", mode)


def discard_report(folder: Path) -> None:
    """Once more rounds are spent, an old report would understate ε."""
    for name in (REPORT_FILE, FIGURE_FILE):
        (folder / name).unlink(missing_ok=True)


def make_private_folder(folder: Path) -> None:
    private = (folder / _CHECKPOINT).parent
    if not private.exists():
        private.mkdir(mode=0o700)
    if not (private / ".gitignore").exists():
        write_atomically(private / ".gitignore", b"*\n")


def save_run(folder: Path, checkpoint: Checkpoint, record: RunRecord) -> None:
    """Saves the checkpoint twice, and only then what may be shared.

    So either copy holds every round that anyone has seen, and losing one forgets no privacy.
    """
    make_private_folder(folder)
    if checkpoint.frozen_file:
        frozen = (folder / _CHECKPOINT).with_name(checkpoint.frozen_file)
        if not frozen.exists():
            write_atomically(frozen, checkpoint.frozen_bytes(), mode=0o600)
    content = checkpoint.to_bytes()
    write_atomically(folder / _BACKUP, content, mode=0o600)
    write_atomically(folder / _CHECKPOINT, content, mode=0o600)
    discard_report(folder)
    write_atomically(folder / ROUNDS_FILE, record.rounds.to_csv(index=False).encode())
    write_json(folder / SUMMARY_FILE, record.summary)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """Returns the checkpoint of the run in `folder`, or None if none has started there."""
    if (folder / STUDY_FILE).exists():
        raise InputError(f"{folder} holds a comparison or sweep. Choose another folder.")
    copies = [folder / name for name in (_CHECKPOINT, _BACKUP) if (folder / name).exists()]
    try:
        checkpoint = Checkpoint.read(copies[0]) if copies else None
    except DamagedCheckpointError as error:
        remedy = (
            f"Delete it, and the run resumes from its copy, {copies[1]}."
            if len(copies) > 1
            else "It has no copy, so the run can't go on. Its summary and model are untouched."
        )
        raise InputError(f"{error} {remedy}") from error
    if (folder / SUMMARY_FILE).exists():
        shown = read_json(folder / SUMMARY_FILE).get("rounds", 0)
        if shown > (checkpoint.rounds_done if checkpoint else 0):
            raise InputError(
                f"{folder} has spent {shown} rounds, but no checkpoint in its private/ folder "
                "reaches that far. Going on would forget spent privacy. Restore the newest "
                "checkpoint, or choose another folder."
            )
    return checkpoint
