"""What may be shared of a run, and how it is read back from a folder. No TensorFlow."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np
import pandas as pd

from tff_clientdp.backends.protocol import ADAPTER_FILE, KERAS_FILE, MODULE_FILE
from tff_clientdp.errors import InputError, InterruptionError
from tff_clientdp.jsonable import of_json
from tff_clientdp.privacy.clipping import CLIPPINGS, CustomClipping, kind_named
from tff_clientdp.privacy.participation import PARTICIPATIONS

FORMAT = 1
# From 2 on, the model.keras beside a model.json is marked as the package's own.
MODEL_FORMAT = 2
SUMMARY_FILE = "summary.json"
ROUNDS_FILE = "rounds.csv"
STUDY_FILE = "study.json"
SEARCH_FILE = "private/search.json"
REPORT_FILE = "report.html"
FIGURE_FILE = "figure.png"
WEIGHT_FILES = (KERAS_FILE, MODULE_FILE, ADAPTER_FILE)
DESCRIPTION_FILE = "model.json"
_FORMATS = {DESCRIPTION_FILE: MODEL_FORMAT}
_COLUMNS = {
    "round",
    "epsilon",
    "nominal_epsilon",
    "clip_norm",
    "signal_to_noise",
    "accuracy",
    "rmse",
}

# Exact facts about the clients, so outside the guarantee. Recorded only when asked for.
DIAGNOSTICS = (
    "not_private_cohort_size",
    "not_private_norm_quantile",
    "not_private_between_client_variance",
    "not_private_update_scale",
)


class Scores(TypedDict, total=False):
    """Most of these keys come only once a run is finished."""

    log_loss: float | None
    auc: float | None  # for two classes
    capped_rmse: float | None  # with the next, in place of a noised loss whose tail was cut
    capped_log_loss: float | None
    perplexity: float | None  # for tokens
    ngrams: dict[str, dict[str, float]]  # for a language model, counted on half of the test data
    metrics: dict[str, dict[str, Any]]  # further outputs' and the compiled ones
    mean_prediction: float | None
    mean_label: float | None
    mean_of: str | None  # the class whose share those two are
    constant: dict[str, float | None]  # the same scores for the best constant guess
    before: dict[str, float | None]  # in its place, those that a pretrained model started from
    intervals: dict[str, list[float | None]]  # 95%, for the sampling of clients and any noise
    constant_intervals: dict[str, list[float | None]]  # where the baseline's scores are noised
    gain: list[float | None]  # there, its mean loss less the model's, and that figure's interval
    test_examples: int
    test_clients: int | None
    groups: list[dict[str, Any]]  # the scores by class, by client size and of the worst tenth
    curves: dict[
        str, list[list[float | None]]
    ]  # x, y and any interval: calibration, roc, residuals
    group_scores: list[dict[str, Any]]  # for each value of the group column, with intervals
    effects: dict[str, Any]  # for a table: how the columns that matter most move the prediction
    learnt_nothing: bool | None  # None where noised scores can't tell
    diverged: bool
    verdict: str | None  # what went wrong, and the likely remedy


class Chosen(TypedDict):
    """What may be shared of a search: no other run, and not how many there were."""

    expected_runs: float
    grid: list[str]
    chosen: str
    score: str


class Extras(Scores, total=False):
    """The keys that only some mechanisms have."""

    min_separation: int  # where clients take turns
    max_participations: int  # in the rounds so far
    correlation: str  # with `trust`, unless a trusted server adds independent noise
    trust: str
    bands: int
    bits: int
    max_dropouts: int
    max_colluders: int
    sites: int
    training_epsilon: float | None  # where `epsilon` is a total of more than training
    ledger: list[dict[str, Any]]  # each release, the clients that it touched, and its ε and δ
    ledger_noise: dict[str, float]  # all but training, as Gaussian noise multipliers
    protects_everyone: bool
    scores_note: str
    selection: Chosen  # the search that this run won
    started_from: list[dict[str, Any]]  # each earlier run's model hash, ε, δ and plan
    own_epsilon: float | None  # with `own_delta`, where `epsilon` counts those runs too
    own_delta: float
    plan: dict[str, Any]  # all that decides ε, as `Plan.to_json` gives it
    subject: dict[str, Any]  # for a user's data: who a client is, the label, and what was declared
    version: str  # the package's
    model_sha256: dict[str, str]  # by file, once the model is saved


class Summary(Extras):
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
    bytes_sent: int  # in training, by the clients or the sites
    data: str
    public_facts: list[str]
    seeded: bool
    settings: dict[str, Any]  # the fields of `Settings` with defaults filled in, less the seed


@dataclass(frozen=True, eq=False)
class RunRecord:
    """A run's summary and its rounds.

    `rounds` has the `_COLUMNS`, then any `DIAGNOSTICS`, and counts from 1. A value that doesn't
    apply is NaN, as are the scores of rounds that weren't evaluated.
    """

    label: str
    summary: Summary
    rounds: pd.DataFrame
    folder: Path | None = None

    def __post_init__(self) -> None:
        # A label may be a folder's name, whose bytes need not be text.
        object.__setattr__(self, "label", self.label.encode(errors="replace").decode())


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


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be a path, not a {type(value).__name__}.")
    return Path(value).expanduser()


def damaged(path: Path, cause: object) -> InputError:
    return InterruptionError(
        f"{path} is damaged, or not a file of tff_clientdp: {cause}. Restore it."
    )


def read_json(path: Path, kind: Any = dict) -> Any:
    """Reads one of the package's versioned JSON files, whose keys must have the types of `kind`."""
    try:
        content = json.loads(path.read_bytes(), parse_constant=str)
        if (version := int(content["format"])) <= _FORMATS.get(path.name, FORMAT):
            checked = of_json(kind, content)
            return content if isinstance(checked, dict) else checked
    except (ValueError, KeyError, TypeError, OverflowError, msgspec.ValidationError) as error:
        raise damaged(path, error) from None
    raise InputError(f"{path} has format {version}; upgrade tff_clientdp to read it.")


def read_run(folder: Path, label: str | None = None) -> RunRecord:
    summary = read_json(path := folder / SUMMARY_FILE, Summary)
    known = {"sampling": PARTICIPATIONS, "clipping": [*CLIPPINGS, CustomClipping.name]}
    for name, value in summary.items():
        is_low = (
            isinstance(value, int | float) and value < (name == "clients") and "mean" not in name
        )
        is_empty = value == [] and name not in ("public_facts", "groups", "group_scores")
        if is_low or is_empty or (name in known and value not in known[name]):
            raise damaged(path, f"its {name} can't be {value!r}")
    norms = np.array(summary["settings"].get("clip_norm"))
    if kind_named(summary["clipping"]).is_constant and norms.dtype.kind not in "if":
        raise damaged(path, "its clip_norm is no number")
    try:
        rounds = pd.read_csv(folder / ROUNDS_FILE, float_precision="round_trip").astype(float)
    except (ValueError, OSError) as error:
        raise damaged(folder / ROUNDS_FILE, error) from None
    if _COLUMNS - {*rounds} or rounds["round"].tolist() != [*range(1, len(rounds) + 1)]:
        raise damaged(folder / ROUNDS_FILE, "it lacks columns or rounds")
    label = _as_extended(label, summary["settings"]) if label else folder.resolve().name
    return RunRecord(label, summary, rounds.astype({"round": int}), folder)


def _as_extended(label: str, settings: dict[str, Any]) -> str:
    """A label names the limit that a sweep set, which `train` may have raised since."""
    for name, limit in re.findall(r"\b(epsilon|rounds)=(\d+(?:\.\d+)?(?:e[+-]\d+)?)", label):
        now: Any = settings.get(name)
        if not isinstance(now, int | float):
            return f"{label} (extended past it)"
        if not math.isclose(now, float(limit), rel_tol=1e-5):
            return f"{label} (extended to {name}={now:g})"
    return label


class Listing(TypedDict):
    """A comparison's or a sweep's `study.json`, with labels and failures by the run's folder."""

    kind: str
    labels: dict[str, str]
    failures: dict[str, str]


def read_study(folder: Path) -> Study:
    """Reads the folder of a run, a comparison or a sweep, leaving out runs not yet started."""
    if (folder / SUMMARY_FILE).exists():
        return Study("train", (read_run(folder),), {})
    if (folder / SEARCH_FILE).exists():
        raise InputError(
            f"The search in {folder} has published nothing. If it was interrupted, repeat its "
            "command."
        )
    if not (folder / STUDY_FILE).exists():
        raise InputError(
            f"{folder} holds no {SUMMARY_FILE} or {STUDY_FILE}. "
            "Give the --out folder of train, compare or sweep."
        )
    study = read_json(folder / STUDY_FILE, Listing)
    # A run that the listing lacks has spent privacy all the same.
    for checkpoint in sorted(folder.glob("*_[0-9]*/private/checkpoint.npz")):
        study["labels"].setdefault(checkpoint.parts[-3], checkpoint.parts[-3])
    runs = tuple(
        read_run(folder / name, label)
        for name, label in study["labels"].items()
        if (folder / name / SUMMARY_FILE).exists()
    )
    return Study(study["kind"], runs, study["failures"])
