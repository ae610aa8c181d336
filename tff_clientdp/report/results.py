"""What `train`, `compare` and `sweep` return, as a page too, and how it is read from folders."""

from __future__ import annotations

import base64
import copy
import dataclasses
import datetime
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.participation import participation_named
from tff_clientdp.report import overview, statement, tables
from tff_clientdp.report.repeats import by_label, private, shared, together, values_of
from tff_clientdp.report.tables import group_scores_table, group_table, printed_table, setting_text
from tff_clientdp.report.text import counted, format_bytes, format_number, printable
from tff_clientdp.runs.model_loading import load_model
from tff_clientdp.runs.storage.folder import (
    make_folder,
    note_page,
    refuse_foreign,
    rounds_shown,
    write_atomically,
)
from tff_clientdp.runs.storage.records import RunRecord, Study, as_path, read_study
from tff_clientdp.runs.trained_model import TrainedModel

if TYPE_CHECKING:
    from tff_clientdp.report.figures import Plot

_TITLES = {"train": "Training run", "compare": "Comparison of clipping rules", "sweep": "Sweep"}
_SHARP_DPI = 170
_MOST_DETAILED = 8


def as_page(study: Study, images: dict[str, bytes]) -> str:
    figures = {name: base64.b64encode(image).decode() for name, image in images.items()}
    return _render(
        "page.html.jinja",
        study,
        today=datetime.date.today(),
        title=_TITLES.get(study.kind, "Runs"),
        subtitle=_subtitle(study),
        figures=figures,
        groups={run.label: rows for run in _detailed(study) if (rows := group_table(run))},
        by_group={run.label: rows for run in _detailed(study) if (rows := group_scores_table(run))},
        has_effects=any(
            "effects" in run.summary for run in filter(None, [overview.only_run(study)])
        ),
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


_SHARED_FACTS = ("epsilon", "delta", "accountant", "noise_multiplier", "rounds")


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A run, a comparison or a sweep. Print it, or leave it as a notebook cell's value.

    Attributes:
        folder: Where it is saved, if it is.
        trained: A single run's model, if it is already in memory. Read it as `model`.
    """

    study: Study
    folder: Path | None = None
    trained: TrainedModel | None = None

    @property
    def table(self) -> pd.DataFrame:
        """One row for each label.

        Over a label's repeats, `accuracy` (or `rmse`) and the final `clip_norm` are means, and
        `accuracy_std` (or `rmse_std`) is the sample standard deviation. `epsilon`, `rounds` and
        the costs are the largest. `epsilon` is NaN where there is no guarantee.
        """
        return tables.results_table(self.study.runs)

    @property
    def rounds(self) -> pd.DataFrame:
        """Every round of every run, with its `label` and its `repeat`, counted from 0."""
        return tables.rounds_table(self.study.runs)

    @property
    def summary(self) -> dict[str, Any]:
        """JSON values: a run's summary, or every run's, what they share and their ε `together`."""
        if run := overview.only_run(self.study):
            return copy.deepcopy(dict(run.summary))
        runs = self.study.runs
        summary = {name: shared(private(runs), name) for name in _SHARED_FACTS}
        summary["together"] = together(runs)._asdict()
        summary["runs"] = [{"label": run.label, **run.summary} for run in runs]
        return copy.deepcopy(summary | {"failures": self.study.failures})

    @functools.cached_property
    def model(self) -> TrainedModel:
        """The model of a single run."""
        runs = self.study.runs
        if len(runs) != 1:
            raise InputError(
                f"These results hold {len(runs):,} runs, so there is no one model. "
                "Give load_model the folder of the run that you want."
            )
        if self.trained is not None:
            return self.trained
        if (folder := runs[0].folder or self.folder) is None:
            raise InputError("This run's model was not kept. Give out, to save it in a folder.")
        self._refuse_if_outdated()
        return load_model(folder)

    @property
    def statement(self) -> str:
        """The privacy statement, as plain text."""
        return printable(statement.as_text(self.study.runs))

    def plot(self) -> Plot:
        """Returns a new figure, which pyplot doesn't know of. Save it with `savefig`."""
        from tff_clientdp.report.figures import main_figure  # matplotlib is slow to import

        return main_figure(self.study)

    def to_html(self) -> str:
        """Returns the report: one page, with no scripts and no outside resources."""
        return as_page(self.study, self._images)

    def to_png(self) -> bytes:
        """Returns the figure of `plot`, as the report shows it."""
        return next(iter(self._images.values())) if self._images else self.plot().png()

    @functools.cached_property
    def _images(self) -> dict[str, bytes]:
        from tff_clientdp.report.figures import page_figures

        return {name: each.png(_SHARP_DPI) for name, each in page_figures(self.study).items()}

    def save_report(self, path: str | Path) -> Path:
        """Writes the report to the file `path`, and returns that path."""
        path = as_path("path", path)
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as {path / 'report.html'}.")
        refuse_foreign(path.parent, path.name)
        self._refuse_if_outdated()
        make_folder(path.parent)
        write_atomically(path, self.to_html().encode())
        for run in self.study.runs:
            if run.folder:
                note_page(run.folder, path)
        return path

    def _refuse_if_outdated(self) -> None:
        for run in self.study.runs:
            if run.folder and rounds_shown(run.folder) > run.summary["rounds"]:
                raise InputError(
                    f"The run in {run.folder} has gone on, so these results understate its ε. "
                    "Read it again with load_results."
                )

    def __repr__(self) -> str:
        return printable(overview.as_text(self.study))

    def _repr_html_(self) -> str:
        return as_fragment(self.study)


def load_results(*folders: str | Path) -> Results:
    """Reads the folders of runs, comparisons or sweeps. A folder given twice counts once.

    With several folders, each label starts with as much of its folder's path as tells it apart.
    """
    if not folders:
        raise InputError("Give at least one folder: the out folder of train, compare or sweep.")
    given = [as_path("Each folder", folder) for folder in folders]
    paths = list(dict.fromkeys(path.resolve() for path in given))
    studies = [read_study(path) for path in paths]
    if len(studies) == 1:
        return Results(studies[0], given[0])
    return Results(_merged(dict(zip(_short_names(paths), studies, strict=True))))


def _short_names(paths: Sequence[Path]) -> list[str]:
    for depth in range(1, max(len(path.parts) for path in paths)):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]


def _merged(studies: dict[str, Study]) -> Study:
    runs = tuple(
        dataclasses.replace(run, label=name if study.kind == "train" else f"{name}/{run.label}")
        for name, study in studies.items()
        for run in study.runs
    )
    failures = {
        f"{name}/{run}": message
        for name, study in studies.items()
        for run, message in study.failures.items()
    }
    return Study("runs", runs, failures)
