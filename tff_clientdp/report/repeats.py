"""The runs of one setting, and what runs say and cost together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.spending import spent_together
from tff_clientdp.privacy.clipping import Clipping, kind_named
from tff_clientdp.privacy.mechanisms import NOISES, noise_of
from tff_clientdp.privacy.participation import PoissonSampling, participation_named
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.report.text import ACCOUNTANT_NAMES, format_delta, format_epsilon
from tff_clientdp.runs.storage.migrations import plan_spent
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


def baseline_of(run: RunRecord) -> dict[str, float | None]:
    """Returns the scores that the run's are shown beside."""
    return run.summary.get("before") or run.summary.get("constant", {})


def baseline_name(runs: Iterable[RunRecord]) -> str:
    is_pretrained = any("before" in run.summary for run in runs)
    return "the model before training" if is_pretrained else "a constant guess"


def scores_of(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the names of the scores that any of the runs has, or would have."""
    constants = list(map(baseline_of, runs))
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
    scores = {baseline_of(run).get(name) for run in runs}
    known = [score for score in scores if score is not None]
    if (
        known
        and all(values_of(runs, "scores_note"))
        and shared(runs, "subject")
        and shared(runs, "data")
    ):
        return sum(known) / len(known)
    return scores.pop() if len(scores) == 1 else None


_MOST_NAMED = 8


class Together(NamedTuple):
    """What the private runs cost together. Where `epsilon` is None, `no_guarantee` says why.

    Attributes:
        left_out: The labels of the runs that have no guarantee.
    """

    epsilon: float | None
    delta: float | None
    accountant: str | None
    no_guarantee: str | None
    left_out: list[str]


def together(runs: Sequence[RunRecord]) -> Together:
    protected = _distinct(private(runs))
    left_out = list(dict.fromkeys(run.label for run in runs if run.summary["epsilon"] is None))

    def none(reason: str) -> Together:
        return Together(None, None, None, reason, left_out)

    if not protected:
        return none("none of them has a guarantee")
    # No summary holds its seed. Only the repeats of one setting are known to have had others.
    if len(by_label(run for run in protected if run.summary["seeded"])) > 1:
        return none("several were seeded, and may share their noise. Leave out the seed")
    try:
        (epsilon, accountant), delta = spent_together(_plans(protected))
    except (InputError, KeyError, TypeError, ValueError):
        return none("a summary doesn't describe a mechanism that this version knows")
    if not (math.isfinite(epsilon) and delta < 1):
        return none("no finite one was found")
    # A run's own figure may come from a coarser grid, and the page must not show less than it.
    epsilon = max(epsilon, *(run.summary["epsilon"] or 0.0 for run in protected))
    return Together(epsilon, delta, accountant, None, left_out)


def together_in_words(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the figure, what it leaves out, and whom it doesn't cover."""
    protected, found = _distinct(private(runs)), together(runs)
    if not protected or len(runs) < 2:
        return []
    said = []
    if found.epsilon is None or found.delta is None:
        said.append(f"The private runs have no ε together: {found.no_guarantee}.")
    elif len(protected) > 1:
        method = ACCOUNTANT_NAMES[found.accountant or "sum"]
        said.append(
            f"Publishing the {len(protected):,} private runs together: "
            f"ε = {format_epsilon(found.epsilon)} at δ = {format_delta(found.delta)}, by {method}."
        )
        said += _limits(protected)
    if found.left_out:
        said.append(
            f"Left out: {_named(found.left_out)}. If a run without a guarantee is published too, "
            "there is no ε at all."
        )
    return said


def _distinct(runs: list[RunRecord]) -> list[RunRecord]:
    """A run may be given twice: in its sweep's folder, and in its own."""
    return list({run.folder.resolve() if run.folder else run: run for run in runs}.values())


def _plans(runs: list[RunRecord]) -> list[Plan]:
    """A run that others started from counts once, whether or not it is among these."""
    here = {each for run in runs for each in run.summary.get("model_sha256", {}).values()}
    earlier = {
        each["model_sha256"]: Plan.from_json(each["plan"])
        for run in runs
        for each in run.summary.get("started_from", [])
        if each["model_sha256"] not in here
    }
    return [*(plan_spent(run.summary) for run in runs), *earlier.values()]


def _limits(runs: list[RunRecord]) -> list[str]:
    limits = []
    mixes_units = len({bool(each) for each in values_of(runs, "protects_everyone")}) > 1
    signs = ("data", "clients", "test_clients", "test_examples")
    # Where all clients are protected, those counts are noised, and nobody is test data.
    signs_used = signs[:1] if shared(runs, "protects_everyone") else signs
    if mixes_units or any(len({*values_of(runs, name)} - {None}) > 1 for name in signs_used):
        limits.append(
            "The runs' data differ. That ε is only for someone who is at most one client in each "
            "run. There is none for a client whom any of them held out as test data."
        )
    if mixes_units or len({participation_named(n).hides for n in values_of(runs, "sampling")}) > 1:
        limits.append(f"It hides only {PoissonSampling.hides}, which is what all of them hide.")
    trusted = {noise_of(run.summary).trusted for run in runs}
    if len(trusted) > 1:
        whom = next(kind.trusted for kind in NOISES.values() if kind.trusted in trusted)
        limits.append(f"It trusts {whom}, as some of these runs do.")
    return limits


def _named(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED:,} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(f"“{label}”" for label in labels[:_MOST_NAMED]) + more
