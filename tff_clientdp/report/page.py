"""A study as HTML: a whole page to hand on, and a fragment for notebooks."""

import base64
import datetime
import functools
from collections.abc import Sequence
from typing import Any

import jinja2

from tff_clientdp.privacy.participation import participation_named
from tff_clientdp.report import overview, statement
from tff_clientdp.report.repeats import by_label, private, values_of
from tff_clientdp.report.tables import group_table, printed_table, setting_text
from tff_clientdp.report.text import counted, format_bytes, format_number
from tff_clientdp.runs.storage.records import RunRecord, Study

_TITLES = {"train": "Training run", "compare": "Comparison of clipping rules", "sweep": "Sweep"}
_SHARP_DPI = 170
_MOST_DETAILED = 8


def as_page(study: Study) -> str:
    from tff_clientdp.report.figures import page_figures

    figures = {
        description: base64.b64encode(figure.png(_SHARP_DPI)).decode()
        for description, figure in page_figures(study).items()
    }
    return _render(
        "page.html.jinja",
        study,
        today=datetime.date.today(),
        title=_TITLES.get(study.kind, "Runs"),
        subtitle=_subtitle(study),
        figures=figures,
        groups={run.label: rows for run in _detailed(study) if (rows := group_table(run))},
        has_noise=any(run.rounds["signal_to_noise"].notna().any() for run in study.runs),
        alerts=statement.alerts(study.runs),
        sections=statement.sections(study.runs),
        settings=_shared_settings(study.runs),
    )


def as_fragment(study: Study) -> str:
    return _render("overview.html.jinja", study)


def _render(name: str, study: Study, **values: Any) -> str:
    # A file's name may hold bytes that are not text.
    return _template(name).render(_overview(study), **values).encode(errors="replace").decode()


@functools.cache
def _template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("tff_clientdp", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(name)


def _overview(study: Study) -> dict[str, Any]:
    run = overview.only_run(study)
    return {
        "facts": overview.run_facts(run) | _cost(run) if run else {},
        "rows": [] if run else printed_table(study.runs, costs=True),
        "notes": [] if run else overview.shared_facts(study.runs),
        "failures": study.failures,
    }


def _detailed(study: Study) -> list[RunRecord]:
    """Returns the first run of each setting, if there are few enough for a table each."""
    groups = by_label(study.runs)
    return [group.runs[0] for group in groups] if len(groups) <= _MOST_DETAILED else []


def _cost(run: RunRecord) -> dict[str, str]:
    summary = run.summary
    updates = counted(summary["client_updates"], "update")
    expected = "" if participation_named(summary["sampling"]).exact_cohorts else " (expected)"
    return {
        "Sent by clients": f"{updates} of {counted(summary['parameters'], 'parameter')}, "
        f"{format_bytes(summary['bytes_sent'])}{expected}"
    }


def _subtitle(study: Study) -> str:
    runs = study.runs
    parts = list(dict.fromkeys(values_of(runs, "data")))
    if clients := values_of(runs, "clients"):
        is_noised = any(run.summary.get("plan", {}).get("is_counted") for run in runs)
        parts.append(f"{format_number(clients)} clients{', by a noised count' * is_noised}")
    if run := overview.only_run(study):
        return " · ".join([run.label, *parts])
    return " · ".join([*parts, f"{counted(len(runs), 'run')}, {len(private(runs)):,} private"])


def _shared_settings(runs: Sequence[RunRecord]) -> dict[str, str]:
    first, *others = values_of(runs, "settings") or [{}]
    return {
        name: setting_text(value)
        for name, value in first.items()
        if value is not None and all(other.get(name) == value for other in others)
    }
