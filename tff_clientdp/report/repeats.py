"""The runs of one setting, and what they say together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from tff_clientdp.privacy.clipping import Clipping, kind_named
from tff_clientdp.runs.storage.records import RunRecord

METRIC_NAMES = {"accuracy": "Accuracy", "rmse": "RMSE"}
SCORE_NAMES = METRIC_NAMES | {
    "capped_rmse": "Capped RMSE",
    "log_loss": "Log loss",
    "capped_log_loss": "Capped log loss",
    "perplexity": "Perplexity",
    "auc": "AUC",
    "mean_prediction": "Mean prediction",
}
# Where the commonest class has more than this share, accuracy tells models apart badly.
_LOPSIDED = 0.6


@dataclass(frozen=True, eq=False)
class Repeats:
    """Runs that share a label."""

    label: str
    runs: tuple[RunRecord, ...]

    @property
    def finished(self) -> bool:
        return all(map(is_finished, self.runs))

    @property
    def diverged(self) -> bool:
        return any(values_of(self.runs, "diverged"))

    @property
    def clipping(self) -> type[Clipping]:
        return kind_named(self.runs[0].summary["clipping"])

    def final(self, name: str) -> pd.Series:
        """Returns one number of each run's summary, NaN where it has none."""
        return pd.Series(values_of(self.runs, name), dtype=float)

    def largest(self, name: str) -> float:
        """Returns a bound that holds for every run, so NaN if any run has none."""
        return float(self.final(name).max(skipna=False))

    def by_round(self, column: str) -> pd.DataFrame:
        """Returns a column for each run, over the rounds in which any of them has a value."""
        curves = [run.rounds.set_index("round").reindex(columns=[column]) for run in self.runs]
        table = pd.concat(curves, axis=1, ignore_index=True).sort_index()
        return table.replace([math.inf, -math.inf], math.nan).dropna(how="all")


def by_label(runs: Iterable[RunRecord]) -> list[Repeats]:
    grouped: dict[str, list[RunRecord]] = {}
    for run in runs:
        grouped.setdefault(run.label, []).append(run)
    return [Repeats(label, tuple(repeats)) for label, repeats in grouped.items()]


def values_of(runs: Iterable[RunRecord], name: str) -> list[Any]:
    return [run.summary.get(name) for run in runs]


def shared(runs: Iterable[RunRecord], name: str) -> Any:
    """Returns the value that all the runs' summaries agree on, or None."""
    values = values_of(runs, name)
    return values[0] if values and all(value == values[0] for value in values) else None


def private(runs: Iterable[RunRecord]) -> list[RunRecord]:
    """Returns the runs that have a guarantee."""
    return [run for run in runs if run.summary["epsilon"] is not None]


def is_finished(run: RunRecord) -> bool:
    """Whether the run has ended, be it by diverging."""
    summary = run.summary
    return summary["rounds"] >= summary["planned_rounds"] or summary.get("diverged", False)


def scores_of(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the names of the scores that any of the runs has, or would have."""
    constants = [run.summary.get("constant", {}) for run in runs]
    return [
        name
        for name in SCORE_NAMES
        if set(values_of(runs, name)) - {None} or any(name in each for each in constants)
    ]


def metrics_of(runs: Sequence[RunRecord]) -> list[str]:
    """Returns accuracy or rmse, or both where the runs mix classification and regression."""
    return [name for name in scores_of(runs) if name in METRIC_NAMES] or ["accuracy"]


def drawn_metrics(runs: Sequence[RunRecord]) -> list[str]:
    is_lopsided = (constant_score(runs, "accuracy") or 0) > _LOPSIDED
    return ["log_loss" if m == "accuracy" and is_lopsided else m for m in metrics_of(runs)]


def constant_score(runs: Iterable[RunRecord], name: str) -> float | None:
    """Returns the constant guess's score, if the runs share one, or its mean if that is noised."""
    runs = list(runs)
    scores = {run.summary.get("constant", {}).get(name) for run in runs}
    known = [score for score in scores if score is not None]
    if (
        known
        and all(values_of(runs, "scores_note"))
        and shared(runs, "subject")
        and shared(runs, "data")
    ):
        return sum(known) / len(known)
    return scores.pop() if len(scores) == 1 else None
