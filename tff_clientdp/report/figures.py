"""Which charts a run, a comparison and a sweep get, and in which colours."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure, FigureBase
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D

from tff_clientdp.report import panels
from tff_clientdp.report.overview import only_run
from tff_clientdp.report.panels import Dashes, Line
from tff_clientdp.report.repeats import SCORE_NAMES, Repeats, by_label, drawn_metrics
from tff_clientdp.runs.storage.ownership import MARK
from tff_clientdp.runs.storage.records import DIAGNOSTICS, Study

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
        is_final = column in SCORE_NAMES and panels.are_noised(lines)
        draw = panels.by_setting if is_final else panels.by_round
        draw(figure.add_subplot(down, across, index), lines, column)
    _add_legend(figure, named)
    return figure


def _curves_figure(study: Study, lines: Sequence[Line], curves: set[str]) -> Plot:
    named, names = lines if len(lines) > 1 else [], [n for n in panels.CURVES if n in curves]
    figure = _blank(1.2 * _PANEL_HEIGHT + _legend_height(named))
    across = max(len(names) + _is_comparison(study), 2)
    for index, name in enumerate(names, start=1):
        panels.curve(figure.add_subplot(1, across, index), lines, name)
    if _is_comparison(study):
        panels.by_fixed_clip_norm(figure.add_subplot(1, across, across), lines, "mean_prediction")
    _add_legend(figure, named)
    return figure


def _comparison_figure(lines: Sequence[Line], metric: str) -> Plot:
    figure = _blank(1.1 * _PANEL_HEIGHT + _legend_height(lines))
    scores, clip_norms, finals = figure.subplots(1, 3)
    (panels.by_setting if panels.are_noised(lines) else panels.by_round)(scores, lines, metric)
    panels.by_round(clip_norms, lines, "clip_norm")
    panels.by_fixed_clip_norm(finals, lines, metric)
    _add_legend(figure, lines)
    return figure


def _sweep_figure(lines: Sequence[Line], metrics: list[str]) -> Plot:
    best = set(_best_first([line.group for line in lines], metrics[0])[:_MOST_SETTINGS])
    listed = [line for line in lines if line.group in best]
    wraps = max(panels.name_of(line.group).count("\n") for line in listed)
    heights = [1 + len(listed) * (0.24 + 0.14 * wraps), _PANEL_HEIGHT + _legend_height(lines)]
    figure = _blank(sum(heights))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    if len(listed) < len(lines):
        top.suptitle(f"The best {len(listed)} of {len(lines):,} settings", fontsize=10)
    finals = top.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    curves = bottom.subplots(1, len(metrics), squeeze=False)[0]
    for final, curve, metric in zip(finals, curves, metrics, strict=True):
        panels.by_setting(final, listed, metric)
        panels.by_round(curve, lines, metric)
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
        for line, shade in zip(sorted(fixed, key=panels.clip_norm_of), shades, strict=True)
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
    entries = [(line, panels.name_of(line.group)) for line in lines if line.layer > 1]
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
