"""One chart a function, each drawn on the axes that it is given."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from tff_clientdp.report.repeats import SCORE_NAMES, Repeats, constant_score
from tff_clientdp.runs.storage.records import RunRecord

Dashes = Literal["-", "--", "-.", ":"]

TITLES = {
    "accuracy": "Test accuracy",
    "rmse": "Test RMSE",
    "log_loss": "Test log loss",
    "epsilon": "ε spent",
    "nominal_epsilon": "Nominal ε (not a guarantee)",
    "clip_norm": "Clip norm",
    "signal_to_noise": "Signal-to-noise",
    "not_private_cohort_size": "Cohort size (not private)",
    "not_private_norm_quantile": "Quantile of update norms (not private)",
    "not_private_between_client_variance": "Between-client variance (not private)",
    "not_private_update_scale": "Update scale (not private)",
}
CURVES = {
    "calibration": ("Calibration, by tenths of the examples", "Mean prediction", "Mean label"),
    "roc": ("ROC curve", "False positive rate", "True positive rate"),
    "residuals": ("Residuals", "Label less prediction", "Share of examples"),
}
_MOST_MARKED_POINTS = 12
_NAME_WIDTH, _LONGEST_NAME = 80, 140  # characters


class Line(NamedTuple):
    """A setting and how it is drawn, which is the same in every panel."""

    group: Repeats
    color: str
    dashes: Dashes = "-"
    width: float = 1.6
    layer: int = 2


def by_round(axes: Axes, lines: Sequence[Line], column: str) -> None:
    """Draws each setting's mean, with a band of one standard deviation over its repeats."""
    for line in lines:
        values = line.group.by_round(column)
        if values.empty:
            continue
        # An ε must hold for every repeat, so it is never averaged.
        is_bound = column.endswith("epsilon")
        middle = values.max(axis=1) if is_bound else values.mean(axis=1)
        axes.plot(
            middle,
            color=line.color,
            linestyle=line.dashes,
            linewidth=line.width,
            zorder=line.layer,
            marker="o" if len(middle) <= _MOST_MARKED_POINTS else "",
            markersize=3,
        )
        if len(line.group.runs) > 1 and not is_bound and line.layer > 1:
            spread = values.std(axis=1)
            low, high = middle - spread, middle + spread
            _shade(axes, line, values.index, low, high)
    # Runs with one budget spend it alike, so one line hides the rest.
    curves = {np.asarray(curve.get_xydata()).tobytes() for curve in axes.lines}
    alike = " (the lines coincide)" if len(axes.lines) > 1 and len(curves) == 1 else ""
    _mark_constant(axes, lines, column)
    _dress(axes, TITLES[column] + alike, "Round")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    _scale_for(axes, column)


def by_fixed_clip_norm(axes: Axes, lines: Sequence[Line], metric: str) -> None:
    """Draws the final score at each fixed clip norm, and every other rule as a level line."""
    fixed = sorted((line for line in lines if line.group.clipping.is_constant), key=clip_norm_of)
    norms = [clip_norm_of(line) for line in fixed]
    axes.plot(norms, [line.group.final(metric).mean() for line in fixed], color="0.7", zorder=1)
    for line in lines:
        scores = line.group.final(metric).dropna()
        if scores.empty:
            continue
        mean, spread = scores.mean(), _spread(line.group, metric)
        if line.group.clipping.is_constant:
            axes.errorbar(clip_norm_of(line), mean, spread, fmt="o", color=line.color, zorder=4)
            continue
        axes.axhline(mean, color=line.color, linestyle=line.dashes, linewidth=line.width)
        if spread:
            axes.axhspan(mean - spread, mean + spread, color=line.color, alpha=0.15, linewidth=0)
    _mark_constant(axes, lines, metric)
    axes.set_xscale("log")
    _plain_log_ticks(axes.xaxis)
    if len(norms) <= 7:
        axes.set_xticks(norms, [f"{norm:.3g}" for norm in norms])
    title = (
        "Mean prediction" if metric == "mean_prediction" else f"Final {_lower(SCORE_NAMES[metric])}"
    )
    _dress(axes, f"{title} by fixed clip norm", "Fixed clip norm")
    axes.margins(0.08)
    if metric == "accuracy":
        axes.yaxis.set_major_formatter(_percent)


def by_setting(axes: Axes, lines: Sequence[Line], metric: str) -> None:
    """Draws a row for each setting: its repeats, and their mean and standard deviation."""
    for row, line in enumerate(lines):
        scores = line.group.final(metric).dropna()
        spread = _spread(line.group, metric)
        color = line.color if line.layer > 1 else "0.45"
        axes.plot(scores, [row] * len(scores), "|", color=color, alpha=0.6, markersize=8)
        axes.errorbar(scores.mean(), row, xerr=spread, fmt="o", color=color, markersize=5)
    names = [name_of(line.group) for line in lines]
    axes.set_yticks(range(len(lines)), names, parse_math=False)
    axes.set_ylim(len(lines) - 0.4, -0.6)
    repeated = any(len(line.group.runs) > 1 for line in lines)
    note = "Mean ± standard deviation; each tick is one run" if repeated else ""
    if are_noised(lines):
        note = note or "Noised, with 95% intervals"
        if all(line.group.final(metric).isna().all() for line in lines):
            axes.set_xticks([])
            note = "No figure, as its interval says nothing"
        elif (constant := constant_score(_runs_of(lines), metric)) is not None:
            axes.axvline(constant, color="0.45", linestyle=":", linewidth=1)
            note += ". Dotted: a constant guess"
    _dress(axes, f"Final {_lower(SCORE_NAMES[metric])}", note)
    if metric == "accuracy":
        axes.xaxis.set_major_formatter(_percent)


def are_noised(lines: Sequence[Line]) -> bool:
    """Then there are no scores by round."""
    return all("scores_note" in run.summary for run in _runs_of(lines))


def _runs_of(lines: Sequence[Line]) -> list[RunRecord]:
    return [run for line in lines for run in line.group.runs]


def _spread(group: Repeats, metric: str) -> float | None:
    """Returns the repeats' standard deviation, or the reach of one noised score's interval."""
    scores, summary = group.final(metric).dropna(), group.runs[0].summary
    if len(scores) > 1:
        return float(scores.std())
    ends = summary.get("intervals", {}).get(metric) if "scores_note" in summary else None
    return float(np.ptp(np.array(ends, float)) / 2) if ends else None


def curve(axes: Axes, lines: Sequence[Line], name: str) -> None:
    """Draws one of the summary's curves, for the first run of each setting."""
    for line in lines:
        if points := line.group.runs[0].summary.get("curves", {}).get(name):
            x, y, *interval = np.array(points, float)
            if interval:
                _shade(axes, line, x, *interval)
            axes.plot(
                x,
                y,
                color=line.color,
                linestyle=line.dashes,
                linewidth=line.width,
                zorder=line.layer,
                marker="o" if name == "calibration" else "",
                markersize=3,
            )
    title, across, up = CURVES[name]
    if name != "residuals":
        ends = np.ravel(axes.dataLim.get_points())
        axes.plot(*[[ends.min(), ends.max()]] * 2, color="0.5", linestyle=":", linewidth=1)
    summary = lines[0].group.runs[0].summary
    if name == "calibration" and summary.get("mean_of") and "auc" not in summary:
        across, up = "Probability of the likeliest class", "Accuracy"
    if summary.get("protects_everyone"):
        title = f"{title.partition(',')[0]}, with 95% intervals"
    _dress(axes, title, across)
    axes.set_ylabel(up, fontsize=9)


def _shade(axes: Axes, line: Line, x: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
    axes.fill_between(x, low, high, color=line.color, alpha=0.15, linewidth=0)


def _mark_constant(axes: Axes, lines: Sequence[Line], metric: str) -> None:
    level = constant_score((run for line in lines for run in line.group.runs), metric)
    if level is not None:
        axes.axhline(level, color="0.5", linestyle=":", linewidth=1)
        text = "mean label" if metric == "mean_prediction" else "constant guess"
        place = axes.get_yaxis_transform()
        axes.text(0.99, level, text, transform=place, ha="right", va="bottom", color="0.4", size=8)


def name_of(group: Repeats) -> str:
    """Returns a label that fits a figure. A long one loses its middle, as the ends tell most."""
    name, half = group.label, _LONGEST_NAME // 2
    if len(name) > _LONGEST_NAME:
        name = f"{name[:half]}…{name[-half:]}"
    return textwrap.fill(name if group.finished else f"{name} (unfinished)", _NAME_WIDTH)


def clip_norm_of(line: Line) -> float:
    return float(np.linalg.norm(line.group.runs[0].summary["settings"]["clip_norm"]))


def _percent(value: float, _position: float) -> str:
    return f"{round(100 * value, 6):g}%"


def _lower(name: str) -> str:
    return name if name.isupper() else name.lower()


def _scale_for(axes: Axes, column: str) -> None:
    low, high = axes.dataLim.intervaly
    if column == "accuracy":
        axes.yaxis.set_major_formatter(_percent)
    elif column in ("clip_norm", "rmse", "log_loss") and 0 < 10 * low < high:
        axes.set_yscale("log")
        _plain_log_ticks(axes.yaxis)
    elif column not in ("rmse", "log_loss") and high > 0:
        axes.set_ylim(0, 1.08 * high)


def _plain_log_ticks(axis: Axis) -> None:
    low, high = axis.get_data_interval()
    axis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _dress(axes: Axes, title: str, xlabel: str) -> None:
    axes.set_title(title, loc="left", fontsize=10.5, fontweight="bold")
    axes.set_xlabel(xlabel, fontsize=9)
    axes.tick_params(which="both", labelsize=9, length=0, pad=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("0.6")
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
