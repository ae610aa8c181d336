"""The ε of publishing several runs together, from their summaries alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.spending import spent_together
from tff_clientdp.privacy.participation import PoissonSampling, participation_named
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.report.repeats import by_label, private, shared, values_of
from tff_clientdp.report.text import ACCOUNTANT_NAMES, format_delta, format_epsilon
from tff_clientdp.runs.storage.migrations import plan_of_summary
from tff_clientdp.runs.storage.records import RunRecord, Summary

_SUM = "sum"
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
        (epsilon, accountant), delta = spent_together([_plan_of(run.summary) for run in protected])
    except (InputError, KeyError, TypeError, ValueError):
        return none("a summary doesn't describe a mechanism that this version knows")
    if not (math.isfinite(epsilon) and delta < 1):
        return none("no finite one was found")
    # A run's own figure may come from a coarser grid, and the page must not show less than it.
    epsilon = max(epsilon, *(run.summary["epsilon"] or 0.0 for run in protected))
    return Together(epsilon, delta, accountant, None, left_out)


def sentences(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the figure, what it leaves out, and whom it doesn't cover."""
    protected, found = _distinct(private(runs)), together(runs)
    if not protected or len(runs) < 2:
        return []
    said = []
    if found.epsilon is None or found.delta is None:
        said.append(f"The private runs have no ε together: {found.no_guarantee}.")
    elif len(protected) > 1:
        method = ACCOUNTANT_NAMES.get(found.accountant or _SUM, "adding up")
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


def _plan_of(summary: Summary) -> Plan:
    """Returns what a run has spent. One that diverged pays for its whole plan."""
    if "plan" not in summary:
        return plan_of_summary(summary)
    plan = Plan.from_json(summary["plan"])
    return (
        plan if summary["diverged"] or plan.is_more_than_training else plan.first(summary["rounds"])
    )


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
    trusts = {run.summary.get("trust", "central") for run in runs}
    if len(trusts) > 1:
        whom = "the server" if "central" in trusts else "the secure sum"
        limits.append(f"It trusts {whom}, as some of these runs do.")
    return limits


def _named(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED:,} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(f"“{label}”" for label in labels[:_MOST_NAMED]) + more
