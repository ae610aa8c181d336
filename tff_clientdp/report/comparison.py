"""Answers "fixed or adaptive?" from the runs of a comparison."""

import math
import re
from collections.abc import Sequence
from typing import Any

from tff_clientdp.report.repeats import SCORE_NAMES, Repeats, by_label, drawn_metrics
from tff_clientdp.runs.storage.records import RunRecord


def fixed_or_adaptive(runs: Sequence[RunRecord]) -> list[str]:
    """Returns one sentence, or none if the runs are no finished comparison."""
    groups = {group.label: group for group in by_label(runs) if group.finished}
    fixed = [group for label, group in groups.items() if re.fullmatch(r"fixed \S+", label)]
    if not fixed or "adaptive" not in groups:
        return []
    is_noised = all("gain" in run.summary for group in fixed for run in group.runs)
    name = "gain" if is_noised else drawn_metrics(runs)[0]
    best = max(fixed, key=lambda group: _merit(group, name)[0])
    (theirs, their_margin), (ours, our_margin) = (
        _merit(g, name) for g in (best, groups["adaptive"])
    )
    if theirs == ours == -math.inf:
        return []
    by = "the loss" if is_noised else f"the {SCORE_NAMES[name]}".lower().replace("rmse", "RMSE")
    rival = f"the best fixed norm, {best.label.removeprefix('fixed ')}"
    # Exact scores share their test data, so one interval bounds the doubt of their difference.
    margin = math.hypot(our_margin, their_margin) if is_noised else max(our_margin, their_margin)
    if abs(ours - theirs) <= margin and is_noised:
        answer = f"The noised scores can't tell adaptive clipping from {rival}."
    elif abs(ours - theirs) <= margin:
        answer = f"Adaptive, as it needs no tuning. By {by}, it can't be told from {rival}."
    elif ours > theirs:
        answer = f"Adaptive. By {by}, it beats even {rival}."
    else:
        answer = f"Fixed, if you know its norm beforehand. By {by}, {rival}, beats adaptive."
    return [f"Fixed or adaptive? {answer}"]


def _merit(group: Repeats, name: str) -> tuple[float, float]:
    """Returns the mean score, signed so that more is better, and the reach of its interval."""
    summaries: list[Any] = [run.summary for run in group.runs]
    found = [
        each.get("gain")
        if name == "gain"
        else [each.get(name), *each.get("intervals", {}).get(name, [0, 0])]
        for each in summaries
    ]
    if group.diverged or any(each is None or None in each for each in found):
        return -math.inf, 0.0
    value, low, high = (sum(column) / len(found) for column in zip(*found, strict=True))
    reach = (high - low) / 2 / math.sqrt(len(found) if name == "gain" else 1)
    return (value if name in ("accuracy", "gain") else -value), reach
