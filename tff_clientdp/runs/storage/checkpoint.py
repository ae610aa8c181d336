"""All that a run needs in order to go on, and its file format: NumPy arrays and JSON, no pickle."""

from __future__ import annotations

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.settings import clipping_rule

FORMAT = 2


class DamagedCheckpointError(InputError):
    pass


@dataclass(frozen=True)
class Identity:
    """What makes a run this run and no other.

    Attributes:
        asked: The settings as they were given.
        values: The same with the defaults filled in, which a later release can't then change.
        data: The data's fingerprint.
        secret: Never stored. Without a seed each start draws its own, so none can replay noise.
    """

    asked: dict[str, Any]
    values: dict[str, Any]
    plan: Plan
    data: str
    secret: Secret


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A run after `rounds_done` rounds. Its seed, fingerprint and fitting are not for sharing.

    Attributes:
        fitted: The data's `fitted`, so that the run keeps its encoding. Format 1 stored none.
    """

    identity: Identity
    architecture: list[str]
    rounds_done: int
    arrays: dict[str, np.ndarray]
    fitted: dict[str, Any] | None = None

    def to_bytes(self) -> bytes:
        identity = self.identity
        header = {
            "format": FORMAT,
            "asked": identity.asked,
            "values": identity.values,
            "clients": identity.plan.clients,
            "data": identity.data,
            "fitted": self.fitted,
            "architecture": self.architecture,
            "rounds_done": self.rounds_done,
        }
        schedules = np.array([identity.plan.clients_per_round, identity.plan.noise_multipliers])
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        np.savez(file := io.BytesIO(), header=text, schedules=schedules, **self.arrays)
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        content = path.read_bytes()
        try:
            # Reading every array has the zip module check every checksum.
            arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            if header["format"] <= FORMAT:
                identity = _identity(header, *arrays.pop("schedules").tolist())
                fitted = header["fitted"] if header["format"] > 1 else None
                return cls(identity, header["architecture"], header["rounds_done"], arrays, fitted)
        except (zipfile.BadZipFile, OSError, EOFError, ValueError, KeyError, RuntimeError) as error:
            raise DamagedCheckpointError(f"The checkpoint {path} is damaged.") from error
        raise InputError(f"{path} has format {header['format']}; upgrade tff_clientdp to read it.")


def _identity(header: dict[str, Any], cohorts: list[float], noise: list[float]) -> Identity:
    values = header["values"]
    plan = Plan(
        header["clients"],
        tuple(cohorts),
        tuple(noise),
        values["delta"],
        values["sampling"],
        clipping_rule(values),
        values["accountant"],
    )
    secret = Secret.from_seed(values["seed"])
    return Identity(header["asked"], values, plan, header["data"], secret)
