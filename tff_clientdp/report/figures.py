"""The charts, and which of them a run, a comparison and a sweep get."""

from __future__ import annotations

import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from tff_clientdp.report.overview import only_run
from tff_clientdp.report.repeats import (
    SCORE_NAMES,
    Repeats,
    baseline_name,
    by_label,
    constant_score,
    drawn_metrics,
)
from tff_clientdp.runs.storage.folder import MARK
from tff_clientdp.runs.storage.records import DIAGNOSTICS, RunRecord, Study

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
            note += f". Dotted: {baseline_name(_runs_of(lines))}"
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
        name = baseline_name(_runs_of(lines)).partition(" ")[2]
        text = "mean label" if metric == "mean_prediction" else name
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


# Okabe and Ito's palette, which stays distinct under colour blindness.
_BLUE, _VERMILLION, _GREEN, _PURPLE = "#0072b2", "#d55e00", "#009e73", "#cc79a7"
_PALETTE = (_BLUE, _VERMILLION, _GREEN, _PURPLE, "#e69f00", "#56b4e9", "#000000")
_GREY = "#d0d0d0"
_DASHES: tuple[Dashes, ...] = ("-", "--", "-.", ":")
_PRIVACY_COLUMNS = ("epsilon", "nominal_epsilon", "clip_norm", "signal_to_noise")

_WIDTH, _PANEL_HEIGHT = 11.0, 3.1  # inches
_MOST_COMPARED = 16
_MOST_HIGHLIGHTED = 5
_MOST_SETTINGS = 60


class Plot(Figure):
    """A figure that a notebook can display without pyplot."""

    def png(self, dpi: int = 120) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=dpi, metadata={"Comment": MARK})
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png(dpi=100)


def main_figure(study: Study) -> Plot:
    if not study.runs:
        figure = Plot(figsize=(_WIDTH, 1))
        figure.text(0.5, 0.5, "No run has results.", ha="center", va="center")
        return figure
    lines, metrics = _lines(study), drawn_metrics(study.runs)
    if only_run(study):
        return _by_round_figure(lines, [metrics[0], *_recorded(lines, _PRIVACY_COLUMNS)])
    if _is_comparison(study):
        return _comparison_figure(lines, metrics[0])
    return _sweep_figure(lines, metrics)


def page_figures(study: Study) -> dict[str, Plot]:
    """Returns the main figure and those that only the page has room for, by description."""
    if not study.runs:
        return {}
    lines = _lines(study)
    figures = {"Charts of the results": main_figure(study)}
    curves = {name for run in study.runs for name in run.summary.get("curves", {})}
    if curves:
        figures["Charts of the predictions on the test data"] = _curves_figure(study, lines, curves)
    if (run := only_run(study)) and run.summary.get("effects", {}).get("columns"):
        figures["Charts of how each column moves the prediction"] = _effects_figure(run)
    shown = _PRIVACY_COLUMNS if only_run(study) else ["clip_norm"] if _is_comparison(study) else []
    for description, columns in {
        "Charts of privacy and noise by round": [c for c in _PRIVACY_COLUMNS if c not in shown],
        "Charts of diagnostics by round, which are not private": list(DIAGNOSTICS),
    }.items():
        if recorded := _recorded(lines, columns):
            figures[description] = _by_round_figure(lines, recorded)
    return figures


def _is_comparison(study: Study) -> bool:
    groups = by_label(study.runs)
    has_fixed = any(group.clipping.is_constant for group in groups)
    return study.kind == "compare" and has_fixed and len(groups) <= _MOST_COMPARED


def _recorded(lines: Sequence[Line], columns: Sequence[str]) -> list[str]:
    return [c for c in columns if any(not line.group.by_round(c).empty for line in lines)]


def _by_round_figure(lines: Sequence[Line], columns: Sequence[str]) -> Plot:
    # The legend names only the settings that these panels show.
    named = [line for line in lines if _recorded([line], columns)] if len(lines) > 1 else []
    across = 2 if len(columns) == 4 else min(3, len(columns))
    down = math.ceil(len(columns) / across)
    figure = _blank(down * _PANEL_HEIGHT + _legend_height(named))
    for index, column in enumerate(columns, start=1):
        is_final = column in SCORE_NAMES and are_noised(lines)
        draw = by_setting if is_final else by_round
        draw(figure.add_subplot(down, across, index), lines, column)
    _add_legend(figure, named)
    return figure


def _curves_figure(study: Study, lines: Sequence[Line], curves: set[str]) -> Plot:
    named, names = lines if len(lines) > 1 else [], [n for n in CURVES if n in curves]
    figure = _blank(1.2 * _PANEL_HEIGHT + _legend_height(named))
    across = max(len(names) + _is_comparison(study), 2)
    for index, name in enumerate(names, start=1):
        curve(figure.add_subplot(1, across, index), lines, name)
    if _is_comparison(study):
        by_fixed_clip_norm(figure.add_subplot(1, across, across), lines, "mean_prediction")
    _add_legend(figure, named)
    return figure


def _effects_figure(run: RunRecord) -> Plot:
    effects = run.summary["effects"]
    columns, of = effects["columns"], effects["of"]
    down = math.ceil(len(columns) / 3)
    figure = _blank(0.4 + 0.75 * down * _PANEL_HEIGHT)
    what = "the prediction" if of is None else f"the probability of {of[:40]}"
    figure.suptitle(f"How each column moves {what}", fontsize=11, parse_math=False)
    widest = 1.1 * max(abs(effect) for each in columns.values() for effect in each["effects"]) or 1
    for number, (name, each) in enumerate(columns.items(), start=1):
        axes, values = figure.add_subplot(down, 3, number), each["values"]
        if each["is_ordered"]:
            # Quantiles are evenly spaced, so that a long tail doesn't squeeze the rest.
            axes.plot(each["effects"], color=_BLUE, marker="o", markersize=3)
            ticks = range(0, len(values), math.ceil(len(values) / 4))
            labels = [v if isinstance(v := values[n], str) else f"{v:.6g}" for n in ticks]
            axes.set_xticks(ticks, labels, parse_math=False)
            axes.set_ylim(-widest, widest)
        else:
            axes.barh(range(len(values)), each["effects"], color=_BLUE)
            labels = [str(value)[:22] for value in values]
            axes.set_yticks(range(len(values)), labels, parse_math=False)
            axes.set_xlim(-widest, widest)
        _dress(axes, "", "")
        axes.set_title(name[:40], loc="left", fontsize=10.5, fontweight="bold", parse_math=False)
    return figure


def _comparison_figure(lines: Sequence[Line], metric: str) -> Plot:
    figure = _blank(1.1 * _PANEL_HEIGHT + _legend_height(lines))
    scores, clip_norms, finals = figure.subplots(1, 3)
    (by_setting if are_noised(lines) else by_round)(scores, lines, metric)
    by_round(clip_norms, lines, "clip_norm")
    by_fixed_clip_norm(finals, lines, metric)
    _add_legend(figure, lines)
    return figure


def _sweep_figure(lines: Sequence[Line], metrics: list[str]) -> Plot:
    best = set(_best_first([line.group for line in lines], metrics[0])[:_MOST_SETTINGS])
    listed = [line for line in lines if line.group in best]
    wraps = max(name_of(line.group).count("\n") for line in listed)
    heights = [1 + len(listed) * (0.24 + 0.14 * wraps), _PANEL_HEIGHT + _legend_height(lines)]
    figure = _blank(sum(heights))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    if len(listed) < len(lines):
        top.suptitle(f"The best {len(listed)} of {len(lines):,} settings", fontsize=10)
    finals = top.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    curves = bottom.subplots(1, len(metrics), squeeze=False)[0]
    for final, curve, metric in zip(finals, curves, metrics, strict=True):
        by_setting(final, listed, metric)
        by_round(curve, lines, metric)
    _add_legend(bottom, lines)
    return figure


def _blank(height: float) -> Plot:
    return Plot(figsize=(_WIDTH, height), layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08))


def _lines(study: Study) -> list[Line]:
    groups = by_label(study.runs)
    if _is_comparison(study):
        return _lines_by_rule(groups)
    coloured = groups
    if len(groups) > len(_PALETTE):
        coloured = _best_first(groups, drawn_metrics(study.runs)[0])[:_MOST_HIGHLIGHTED]
    # Dashes keep a line visible under another that takes the same path, as ε often does.
    styled = {
        group: Line(group, _PALETTE[index], _DASHES[index % len(_DASHES)])
        for index, group in enumerate(coloured)
    }
    return [styled.get(group, Line(group, _GREY, width=0.9, layer=1)) for group in groups]


def _lines_by_rule(groups: list[Repeats]) -> list[Line]:
    """Fixed clip norms go from light to dark blue as they grow; other rules have a colour each."""
    fixed = [Line(group, _BLUE) for group in groups if group.clipping.is_constant]
    shades = colormaps["Blues"](np.linspace(0.4, 1, len(fixed)))
    styled = {
        line.group: line._replace(color=to_hex(shade))
        for line, shade in zip(sorted(fixed, key=clip_norm_of), shades, strict=True)
    }
    colours = itertools.cycle(_PALETTE[1:-1])
    for group in (each for each in groups if each not in styled):
        if group.clipping.bounds_updates:
            styled[group] = Line(group, next(colours), "-", 2.2, 3)
        else:
            styled[group] = Line(group, "#000000", "--", 1.4, 3)
    return [styled[group] for group in groups]


def _best_first(groups: list[Repeats], metric: str) -> list[Repeats]:
    sign = -1 if metric == "accuracy" else 1
    losses = [sign * group.final(metric).mean() for group in groups]
    return [groups[index] for index in np.argsort(losses, kind="stable")]


def _legend_entries(lines: Sequence[Line]) -> list[tuple[Line, str]]:
    entries = [(line, name_of(line.group)) for line in lines if line.layer > 1]
    if others := [line for line in lines if line.layer == 1]:
        entries.append((others[0], f"{len(others):,} that scored worse"))
    return entries


def _legend_shape(lines: Sequence[Line]) -> tuple[int, int]:
    """Returns the rows of text and the columns that fit the figure's width."""
    names = [name for _, name in _legend_entries(lines)]
    if not names:
        return 0, 0
    longest = max(len(part) for name in names for part in name.split("\n"))
    rows = math.ceil(len(names) / (150 // (longest + 9)))
    return rows * max(name.count("\n") + 1 for name in names), math.ceil(len(names) / rows)


def _legend_height(lines: Sequence[Line]) -> float:
    return 0.22 * _legend_shape(lines)[0]


def _add_legend(figure: FigureBase, lines: Sequence[Line]) -> None:
    if not (entries := _legend_entries(lines)):
        return
    handles = [
        Line2D([], [], color=line.color, linestyle=line.dashes, linewidth=line.width)
        for line, _ in entries
    ]
    legend = figure.legend(
        handles,
        ["name"] * len(entries),
        loc="outside lower center",
        ncols=_legend_shape(lines)[1],
        frameon=False,
        fontsize=9,
    )
    # Set afterwards, or matplotlib would drop a name that starts with "_" and typeset one with "$".
    for text, (_, name) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=name, parse_math=False)
