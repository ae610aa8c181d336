"""A study as tables: numbers for programs, and the same rounded for people."""

import math
import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from tff_clientdp.privacy.clipping import CLIPPINGS, kind_named
from tff_clientdp.privacy.mechanisms import CHOICES
from tff_clientdp.report.repeats import (
    SCORE_NAMES,
    Repeats,
    baseline_name,
    by_label,
    constant_score,
    metrics_of,
    private,
    scores_of,
    shared,
    values_of,
)
from tff_clientdp.report.text import (
    ABSENT,
    format_bytes,
    format_delta,
    format_epsilon,
    format_number,
    format_score,
    ranged,
)
from tff_clientdp.runs.storage.records import RunRecord

_AFTER_SCORES = (
    "epsilon",
    "nominal_epsilon",
    "delta",
    "noise_multiplier",
    "clip_norm",
    "rounds",
    "client_updates",
    "bytes_sent",
    "finished",
)
_IN_TABLE = {"epsilon", "delta", "noise_multiplier", "rounds", "noise_filter"}
_OF_RULES = {name for kind in CLIPPINGS.values() for name in kind.fields}
_NAMED_BY = {"model_file_hash": "model", "clipping_rule": "clipping"}
_COMPARED = re.compile(r"(^|/)(no privacy|adaptive|fixed \S+)$")


def results_table(runs: Sequence[RunRecord]) -> pd.DataFrame:
    groups = by_label(runs)
    suffixes = ("", "_std") if len(groups) < len(runs) else ("",)
    scores = [metric + suffix for metric in metrics_of(runs) for suffix in suffixes]
    columns = ["label", "runs", *scores, *_AFTER_SCORES]
    columns += [name for name in scores_of(runs) if name not in columns] + ["diverged"]
    return pd.DataFrame([_numbers(group) for group in groups], columns=columns)


def rounds_table(runs: Sequence[RunRecord]) -> pd.DataFrame:
    tables = [
        run.rounds.assign(label=group.label, repeat=repeat)[["label", "repeat", *run.rounds]]
        for group in by_label(runs)
        for repeat, run in enumerate(group.runs)
        if len(run.rounds)
    ]
    if not tables:
        return pd.DataFrame(columns=["label", "repeat", "round"])
    return pd.concat(tables, ignore_index=True)


def printed_table(runs: Sequence[RunRecord], *, costs: bool) -> list[dict[str, str]]:
    """Returns each label's cells by heading. A column that would say nothing is left out."""
    groups = by_label(runs)
    is_noised = any(values_of(runs, "scores_note"))
    metrics = [m for m in scores_of(runs) if not is_noised or set(values_of(runs, m)) - {None}]
    hidden = set() if costs else {"Client updates", "Sent"}
    if not costs and all(_COMPARED.search(group.label) for group in groups):
        # The page has these too. A balanced task's bias says little.
        hidden |= {"Noise multiplier"} | (
            {"Rounds"} if all(g.finished and not g.diverged for g in groups) else set()
        )
    if len(groups) == len(runs):
        hidden.add("Runs")
    # What the private runs share is said once, under the table.
    protected = private(runs)
    if protected and shared(runs, "delta") is not None:
        hidden.add("δ")
    if len(set(values_of(protected, "tf_privacy_epsilon"))) < 2:
        hidden.add("TF Privacy's ε")
    differing = _differing(runs)
    rows = [_cells(group, metrics) | _settings(group, differing) for group in groups]
    constant = {SCORE_NAMES[m]: format_score(m, constant_score(runs, m)) for m in metrics}
    if set(constant.values()) - {ABSENT}:
        rows.append(dict.fromkeys(rows[0], "") | {"Setting": baseline_name(runs)} | constant)
    return [{name: cell for name, cell in row.items() if name not in hidden} for row in rows]


def setting_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(setting_text, value[:20])) + (", …" if len(value) > 20 else "")
    return f"{value:.10g}" if isinstance(value, float) else ABSENT if value is None else str(value)


def _differing(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the settings that differ between runs, where no label or other column says so."""

    def is_said(name: str, label: str) -> bool:
        is_compared = name == "clipping" and _COMPARED.search(label)
        return bool(is_compared or re.search(rf"\b{re.escape(_NAMED_BY.get(name, name))}=", label))

    def bears_on(name: str, run: RunRecord) -> bool:
        rule = kind_named(run.summary["clipping"])
        if name in CHOICES:
            return rule.bounds_updates
        return name not in _OF_RULES or (name in rule.fields and not rule.is_constant)

    made = [(run, _made_with(run)) for run in runs]
    return [
        name
        for name in dict.fromkeys(name for _, values in made for name in values)
        if name not in _IN_TABLE
        and len({setting_text(values.get(name)) for run, values in made if bears_on(name, run)}) > 1
        and not all(is_said(name, run.label) for run in runs)
    ]


def _made_with(run: RunRecord) -> dict[str, Any]:
    return {"data": run.summary["data"], "clients": run.summary["clients"]} | run.summary[
        "settings"
    ]


def _settings(group: Repeats, names: list[str]) -> dict[str, str]:
    made = [_made_with(run) for run in group.runs]
    return {n: "; ".join(dict.fromkeys(setting_text(each.get(n)) for each in made)) for n in names}


def _numbers(group: Repeats) -> dict[str, Any]:
    noise_multiplier = shared(group.runs, "noise_multiplier")
    return {
        "label": group.label,
        "runs": len(group.runs),
        **{name: group.final(name).mean() for name in (*SCORE_NAMES, "clip_norm")},
        **{f"{name}_std": group.final(name).std() for name in SCORE_NAMES},
        **{name: group.largest(name) for name in ("epsilon", "nominal_epsilon", "delta")},
        "noise_multiplier": math.nan if noise_multiplier is None else noise_multiplier,
        **{
            name: max(values_of(group.runs, name))
            for name in ("rounds", "client_updates", "bytes_sent")
        },
        "finished": group.finished,
        "diverged": group.diverged,
    }


def _cells(group: Repeats, metrics: list[str]) -> dict[str, str]:
    row = _numbers(group)
    epsilon = format_epsilon(row["epsilon"])
    if not math.isnan(row["nominal_epsilon"]):
        epsilon += f" (nominal {format_epsilon(row['nominal_epsilon'])})"
    second_opinion = group.largest("tf_privacy_epsilon")
    unbounded = math.isnan(row["epsilon"]) and math.isnan(row["nominal_epsilon"])
    return {
        "Setting": group.label,
        "Runs": f"{row['runs']:,}",
        **{SCORE_NAMES[m]: _score_cell(group, m, row) for m in metrics},
        "ε": epsilon,
        "TF Privacy's ε": ABSENT if math.isnan(second_opinion) else format_epsilon(second_opinion),
        "δ": ABSENT if unbounded else format_delta(row["delta"]),
        "Noise multiplier": format_number(row["noise_multiplier"]),
        "Final clip norm": format_number(row["clip_norm"]),
        "Rounds": rounds_done(group.runs),
        "Client updates": f"{row['client_updates']:,}",
        "Sent": format_bytes(row["bytes_sent"]),
    }


def _score_cell(group: Repeats, name: str, row: dict[str, Any]) -> str:
    if group.diverged:
        return "diverged"
    summary, spread = group.runs[0].summary, row[f"{name}_std"]
    if "scores_note" in summary and len(group.runs) == 1 and name in summary["intervals"]:
        spread = max(abs(end - row[name]) for end in summary["intervals"][name] if end is not None)
        return format_score(name, row[name], float(f"{spread:.2g}"))
    text = format_score(name, row[name], spread)
    observed = group.final("mean_label").mean()
    if name == "mean_prediction" and observed > 0:
        return f"{text} ({row[name] / observed - 1:+.0%})"
    return text


def group_table(run: RunRecord) -> list[dict[str, str]]:
    """Returns the scores by class, by client size and for the worst tenth of the test clients."""
    names = [name for name in scores_of([run]) if name != "auc"]
    titles = {
        "class": "Class {}",
        "client size": "Clients of size {}",
        "clients": "The {} of clients",
    }

    def cell(group: dict[str, Any], name: str) -> str:
        beside = group["mean_label"] if name == "mean_prediction" else group["constant"][name]
        return f"{format_score(name, group[name])} ({format_score(name, beside)})"

    def heading(name: str) -> str:
        return f"{SCORE_NAMES[name]} ({'mean label' if name == 'mean_prediction' else 'constant'})"

    return [
        {
            "Test data": titles[group["by"]].format(group["name"]),
            "Examples": f"{group['examples']:,}",
        }
        | {heading(name): cell(group, name) for name in names}
        for group in run.summary.get("groups", [])
    ]


def group_scores_table(run: RunRecord) -> list[dict[str, str]]:
    """Returns the scores for each value of the group column, but for those that none has."""
    groups, rows = run.summary.get("group_scores", []), []
    names = SCORE_NAMES | {"mean_label": "Mean label"}
    shown = [name for name in names if any(group.get(name) is not None for group in groups)]
    for group in groups:
        row = {group["by"]: group["name"], "Share": f"{group['share']:.0%}"}
        for name in shown:
            row[names[name]] = ranged(name, group.get(name), group["intervals"].get(name))
            if (constant := group["constant"].get(name)) is not None:
                row[names[name]] += f", constant {format_score(name, constant)}"
        rows.append(row)
    return rows


def rounds_done(runs: Sequence[RunRecord]) -> str:
    """Returns the rounds of the run that has come least far, marked if it is unfinished."""
    done, planned = min(values_of(runs, "rounds")), max(values_of(runs, "planned_rounds"))
    cause = "" if any(values_of(runs, "diverged")) else " (unfinished)"
    return f"{done:,} of {planned:,}{cause}" if done < planned else f"{done:,}"
