"""The commands that train or report: flags in, one library call, an outcome out."""

import argparse
import secrets
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from tff_clientdp import api
from tff_clientdp.cli.arguments import (
    EXECUTION,
    IMAGES,
    PRIVACY,
    PROTECTION,
    TABLE,
    TENSORBOARD,
    TOKENS,
    TRAINING,
    given,
)
from tff_clientdp.cli.planning import Outcome
from tff_clientdp.data.sources import SOURCES, Data, Source
from tff_clientdp.data.table_loader import from_table
from tff_clientdp.data.tables.files import table_files
from tff_clientdp.data.text import shakespeare
from tff_clientdp.errors import InputError
from tff_clientdp.report.results import load_results
from tff_clientdp.report.statement import in_three_lines
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage.folder import locked, write_atomically, write_json
from tff_clientdp.runs.storage.records import FIGURE_FILE, FORMAT, REPORT_FILE

_AUDIT_FILE, _AUDIT_FIGURE = "audit.json", "audit.png"
_OWN_OPTIONS = (
    "clip_norms",
    "include_no_privacy",
    "repeats",
    "select",
    "expected_runs",
    "canaries",
    "confidence",
)


def run_command(arguments: argparse.Namespace) -> Outcome:
    if arguments.command == "report":
        return _report(arguments)
    settings = Settings(**given(arguments, *PRIVACY, *TRAINING))
    execution = Execution(**given(arguments, *EXECUTION, TENSORBOARD), progress=not arguments.quiet)
    grid: dict[str, list[Any]] = {}
    for name, values in map(_grid_values, vars(arguments).get("grid", ())):
        grid.setdefault(name, []).extend(values)
    _warn_of_unused(arguments, grid)
    data = _data(arguments)
    out = arguments.out = Path(arguments.out or Path("runs", _new_name(arguments))).expanduser()
    options = given(arguments, *_OWN_OPTIONS)
    match arguments.command:
        case "train":
            results = api.train(data, settings, out=out, execution=execution)
        case "compare":
            results = api.compare(data, settings, out=out, execution=execution, **options)
        case "sweep":
            results = api.sweep(data, grid, settings, out=out, execution=execution, **options)
        case _:
            with locked(out, _AUDIT_FILE, _AUDIT_FIGURE):
                return _saved_audit(api.audit(data, settings, execution=execution, **options), out)
    # The folder may hold the runs of an earlier grid as well.
    stored = load_results(out)
    text = f"{stored}\n\nReport: {out / REPORT_FILE}\nFigure: {out / FIGURE_FILE}"
    text += f"\n\n{in_three_lines(stored.study.runs)}".rstrip()
    return Outcome(text, results.summary, 1 if results.study.failures else 0)


def _new_name(arguments: argparse.Namespace) -> str:
    """The report shows the name, and an hour in it would tell how long the run took."""
    return f"{arguments.command}-{time.strftime('%Y%m%d')}-{secrets.token_hex(3)}"


def _warn_of_unused(arguments: argparse.Namespace, grid: dict[str, list[Any]]) -> None:
    """A warning, as scripts may pass one set of flags to several commands."""
    reasons = dict.fromkeys(given(arguments, *grid), "--grid sets it")
    if "dirichlet" not in grid.get("partition", [arguments.partition]):
        reasons["dirichlet_alpha"] = "it needs --partition dirichlet"
    if arguments.test_data:
        reasons["test_fraction"] = "with --test-data, no client is held out"
    if arguments.command == "audit":
        unused = ("averaging", "eval_every", "diagnostics")
        reasons |= dict.fromkeys(unused, "an audit keeps no model and no scores")
    for name, reason in reasons.items():
        if name in grid or given(arguments, name):
            warnings.warn(f"--{name.replace('_', '-')} is not used: {reason}.", stacklevel=2)


def _report(arguments: argparse.Namespace) -> Outcome:
    results = load_results(*arguments.folders)
    folder = Path(arguments.out or arguments.folders[0]).expanduser()
    page = results.save_report(folder if folder.suffix == ".html" else folder / REPORT_FILE)
    text = f"{results}\n\nReport: {page}\n\n{in_three_lines(results.study.runs)}"
    return Outcome(text.rstrip(), results.summary)


def _saved_audit(audit: api.Audit, out: Path) -> Outcome:
    figure: Any = audit.plot()
    write_json(out / _AUDIT_FILE, {"format": FORMAT, **audit.summary})
    write_atomically(out / _AUDIT_FIGURE, figure.png())
    return Outcome(f"{audit}\n\nFigure: {out / _AUDIT_FIGURE}", audit.summary, int(audit.refuted))


def _data(arguments: argparse.Namespace) -> Data:
    images, table = given(arguments, *IMAGES), given(arguments, *TABLE)
    source, tokens = arguments.data or "digits", given(arguments, TOKENS)
    if source == shakespeare.NAME or shakespeare.plays_in(Path(source).expanduser()):
        table = {} if table == {"task": "next-token"} else table
    if not table and not _holds_table(Path(source).expanduser(), source):
        if arguments.protect_everyone:
            unused = "--protect-everyone is not used: a built-in data set's test data is public."
            warnings.warn(unused, stacklevel=2)
        return Source(source, images | tokens)
    if arguments.data is None:
        raise InputError("A table needs --data FILE, --client-column and --label-column.")
    clients = images.pop("clients", None)
    if images:
        flag = next(iter(images)).replace("_", "-")
        raise InputError(f"--{flag} is for images. A table's clients come from --client-column.")
    print(
        "note: Notes, warnings and progress, on standard error, are not private.", file=sys.stderr
    )
    options = table | tokens | given(arguments, PROTECTION)
    return from_table(source, test=options.pop("test_data", None), clients=clients, **options)


def _holds_table(path: Path, name: str) -> bool:
    """A folder of images may well hold a README.txt too."""
    is_images = name in SOURCES or (path.is_dir() and any(path.glob("*[iI][dD][xX]*")))
    return path.is_file() or (
        not (is_images or shakespeare.plays_in(path)) and bool(table_files(path))
    )


def _grid_values(text: str) -> tuple[str, list[Any]]:
    name, _, listed = text.partition("=")
    flags = {flag.keyword: flag for flag in (*PRIVACY, *TRAINING, *IMAGES) if flag.kind is not bool}
    if (flag := flags.get(name.strip().lstrip("-").replace("-", "_"))) is None:
        options = ", ".join(flag.name for flag in flags.values() if flag.name != "seed")
        raise InputError(f"--grid can't vary {name!r}. It can vary: {options}.")
    try:
        values = listed.split(";" if ";" in listed else ",")
        return flag.keyword, [flag.kind(value.strip()) for value in values]
    except ValueError:
        raise InputError(f"--grid {text}: give values as in {flag.name}=1,2.") from None
