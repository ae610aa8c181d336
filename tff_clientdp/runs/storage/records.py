"""What may be shared of a run, and how it is read back from a folder. No TensorFlow."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd

from tff_clientdp.errors import InputError

FORMAT = 1
SUMMARY_FILE = "summary.json"
ROUNDS_FILE = "rounds.csv"
STUDY_FILE = "study.json"
REPORT_FILE = "report.html"
FIGURE_FILE = "figure.png"

# Exact facts about the clients, so outside the guarantee. Recorded only when asked for.
DIAGNOSTICS = (
    "not_private_cohort_size",
    "not_private_norm_quantile",
    "not_private_between_client_variance",
    "not_private_update_scale",
)


class Summary(TypedDict):
    """A run's `summary.json`. It never holds the seed or the noise key."""

    format: int
    epsilon: float | None  # None where there is no guarantee; `no_guarantee` then says why
    no_guarantee: str | None
    nominal_epsilon: float | None  # median clipping only
    tf_privacy_epsilon: float | None  # where TensorFlow Privacy applies and is installed
    delta: float
    accountant: str  # the one that gave `epsilon` or `nominal_epsilon`
    noise_multiplier: float | list[float]
    update_noise_multiplier: float  # the last round's split; see `Noise.split`
    count_noise_stddev: float
    rounds: int  # done so far
    planned_rounds: int
    accuracy: float | None  # None for regression
    rmse: float | None  # in the target's own units; None for classification
    clipping: str  # the rule's name
    clip_norm: float | None  # the last round's
    sampling: str  # the participation's name
    clients: int
    clients_per_round: float | list[float]
    client_updates: int  # expected, since the real number is not private
    parameters: int
    bytes_sent: int  # by clients: client_updates × parameters × 4
    data: str
    public_facts: list[str]
    seeded: bool
    settings: dict[str, Any]  # the fields of `Settings` with defaults filled in, less the seed


@dataclass(frozen=True, eq=False)
class RunRecord:
    """A run's summary and its rounds.

    `rounds` has the columns round (from 1), epsilon, nominal_epsilon, clip_norm, signal_to_noise,
    accuracy and rmse, then any `DIAGNOSTICS`. A value that doesn't apply is NaN, as are the
    scores of rounds that weren't evaluated.
    """

    label: str
    summary: Summary
    rounds: pd.DataFrame
    folder: Path | None = None


@dataclass(frozen=True, eq=False)
class Study:
    """Runs that belong together. Runs that share a label are repeats of one setting.

    Attributes:
        kind: train, compare or sweep.
        failures: The error message of each run that failed, by the run's name.
    """

    kind: str
    runs: tuple[RunRecord, ...]
    failures: dict[str, str]


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of the package's versioned JSON files."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not a file of tff_clientdp: {error!r}.") from None
    if version > FORMAT:
        raise InputError(f"{path} has format {version}; upgrade tff_clientdp to read it.")
    return content


def read_run(folder: Path, label: str | None = None) -> RunRecord:
    summary: Any = read_json(folder / SUMMARY_FILE)
    if missing := Summary.__annotations__.keys() - summary.keys():
        raise InputError(f"{folder / SUMMARY_FILE} lacks {', '.join(sorted(missing))}.")
    try:
        rounds = pd.read_csv(folder / ROUNDS_FILE, float_precision="round_trip").astype(float)
        rounds = rounds.astype({"round": int})
    except (ValueError, KeyError) as error:
        raise InputError(f"{folder / ROUNDS_FILE} is damaged: {error}.") from None
    return RunRecord(label or folder.resolve().name, summary, rounds, folder)


def read_study(folder: Path) -> Study:
    """Reads the folder of a run, a comparison or a sweep, leaving out runs not yet started."""
    if (folder / SUMMARY_FILE).exists():
        return Study("train", (read_run(folder),), {})
    if not (folder / STUDY_FILE).exists():
        raise InputError(
            f"{folder} holds no {SUMMARY_FILE} or {STUDY_FILE}. "
            "Give the --out folder of train, compare or sweep."
        )
    study = read_json(folder / STUDY_FILE)
    runs = tuple(
        read_run(folder / name, label)
        for name, label in study["labels"].items()
        if (folder / name / SUMMARY_FILE).exists()
    )
    return Study(study["kind"], runs, study["failures"])
