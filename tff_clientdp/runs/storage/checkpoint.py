"""All that a run needs in order to go on, and its file format: NumPy arrays and JSON, no pickle."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tff_clientdp.data.records import Statistics
from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.jsonable import as_json, of_json
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.storage.migrations import migrate

FORMAT = 4


class DamagedCheckpointError(InterruptionError):
    pass


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A run after some rounds. Its seed, fingerprints and fitting are not for sharing.

    Attributes:
        asked: The settings as they were given, as JSON values.
        settings: The same with the defaults filled in.
        plan: Its clipping rule is only a placeholder. The settings name the real one.
        data: The data's fingerprint.
        fitted: The data's `fitted`, so that the run keeps its encoding. Format 1 stored none.
        model: The model's fingerprint.
        frozen_file: The name of the file, beside this one, that holds any frozen weights.
        state: The leaves of the state's tree, by their paths.
        frozen: Those weights. They never change, so they are written once, and read on demand.
        statistics: What was paid for before training, if anything was.
        final: The calibration and the scores that were released last, and after how many `rounds`.
        rounds_sent: How many rounds may have reached an untrusted server.
        release: The version of the package that sent them, if it is known.
    """

    asked: dict[str, Any]
    settings: dict[str, Any]
    plan: Plan
    data: str
    fitted: dict[str, Any] | None
    model: dict[str, Any]
    frozen_file: str | None
    state: dict[str, np.ndarray]
    frozen: tuple[np.ndarray, ...]
    statistics: Statistics | None
    final: dict[str, Any] | None
    rounds_sent: int
    release: str | None = None

    @property
    def rounds_done(self) -> int:
        return int(self.state["server/mechanism/rounds_done"])

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT, "arrays": len(self.state), **vars(self)}
        del header["state"], header["frozen"]
        header["plan"] = self.plan.to_json()
        header["statistics"] = as_json(self.statistics)
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        np.savez(file := io.BytesIO(), header=text, **self.state)
        return file.getvalue()

    def frozen_bytes(self) -> bytes:
        np.savez(file := io.BytesIO(), *self.frozen)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        content = path.read_bytes()
        try:
            # Reading every array has the zip module check every checksum.
            arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            # No checksum covers the zip's directory, where damage can hide an array.
            if header.pop("arrays", len(arrays)) != len(arrays):
                raise ValueError
            if (version := header.pop("format")) <= FORMAT:
                found = migrate(version, header | {"state": arrays, "frozen": ()})
                stored = found["statistics"]
                found["statistics"] = stored and of_json(Statistics, stored)
                found["plan"] = Plan.from_json(found["plan"])
        except Exception as error:  # A flipped bit can raise nearly anything in zipfile and NumPy.
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged.") from error
        if version > FORMAT:
            raise InputError(f"{path} has format {version}; upgrade tff_clientdp to read it.")
        if found["frozen_file"]:
            found["frozen"] = _read_frozen(path.with_name(found["frozen_file"]))
        return cls(**found)


def _read_frozen(path: Path) -> tuple[np.ndarray, ...]:
    """Returns none if the file is gone, since the model function may give the same again."""
    try:
        return tuple(np.load(path, allow_pickle=False).values()) if path.exists() else ()
    except Exception as error:
        raise InterruptionError(
            f"{path} is damaged. Delete it, and the run goes on if the model function gives the "
            "same frozen weights."
        ) from error
