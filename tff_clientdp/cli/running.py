"""The commands that train or report: flags in, one library call, an outcome out."""

import argparse
import secrets
import time
from pathlib import Path
from typing import Any

from tff_clientdp import api
from tff_clientdp.cli.arguments import (
    EXECUTION,
    IMAGES,
    PRIVACY,
    TABLE,
    TENSORBOARD,
    TRAINING,
    given,
)
from tff_clientdp.cli.outcome import Outcome
from tff_clientdp.data.images.sources import load_data
from tff_clientdp.data.loaders import from_table
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.report.results import Results, load_results
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.settings import Settings
from tff_clientdp.runs.storage.folder import write_json
from tff_clientdp.runs.storage.records import FIGURE_FILE, FORMAT, REPORT_FILE


def run_command(arguments: argparse.Namespace) -> Outcome:
    if arguments.command == "report":
        return _report(arguments)
    settings = Settings(**given(arguments, *PRIVACY, *TRAINING))
    execution = Execution(**given(arguments, *EXECUTION, TENSORBOARD), progress=not arguments.quiet)
    data = _data(arguments)
    stamp = f"{arguments.command}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    out = arguments.out = Path(arguments.out or Path("runs", stamp)).expanduser()
    options = given(arguments, "clip_norms", "repeats", "canaries", "confidence")
    match arguments.command:
        case "train":
            results = api.train(data, settings, out=out, execution=execution)
        case "compare":
            results = api.compare(data, settings, out=out, execution=execution, **options)
        case "sweep":
            grid: dict[str, list[Any]] = {}
            for name, values in map(_grid_values, arguments.grid):
                grid.setdefault(name, []).extend(values)
            results = api.sweep(data, grid, settings, out=out, execution=execution, **options)
        case _:
            return _saved_audit(api.audit(data, settings, execution=execution, **options), out)
    return _outcome(results, f"Report: {out / REPORT_FILE}\nFigure: {out / FIGURE_FILE}")


def _outcome(results: Results, files: str) -> Outcome:
    status = 1 if results.summary.get("failures") else 0
    return Outcome(f"{results}\n\n{files}", results.summary, status)


def _report(arguments: argparse.Namespace) -> Outcome:
    results = load_results(*arguments.folders)
    folder = Path(arguments.out or arguments.folders[0]).expanduser()
    page = folder if folder.suffix == ".html" else folder / REPORT_FILE
    return _outcome(results, f"Report: {results.save_report(page)}")._replace(status=0)


def _saved_audit(audit: api.Audit, out: Path) -> Outcome:
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "audit.json", {"format": FORMAT, **audit.summary})
    audit.plot().savefig(out / "audit.png", dpi=120)
    return Outcome(f"{audit}\n\nFigure: {out / 'audit.png'}", audit.summary, int(audit.refuted))


def _data(arguments: argparse.Namespace) -> FederatedData:
    images, table = given(arguments, *IMAGES), given(arguments, *TABLE)
    source = arguments.data or "digits"
    if not table and not Path(source).is_file():
        return load_data(source, **images)
    if arguments.data is None or not {"client_column", "label_column"} <= table.keys():
        raise InputError("A table needs --data FILE, --client-column and --label-column.")
    if images:
        flag = next(iter(images)).replace("_", "-")
        raise InputError(f"--{flag} is for images. A table's clients come from --client-column.")
    return from_table(source, test=table.pop("test_data", None), **table)


def _grid_values(text: str) -> tuple[str, list[Any]]:
    name, _, listed = text.partition("=")
    flags = {flag.keyword: flag for flag in (*PRIVACY, *TRAINING) if flag.kind is not bool}
    if (flag := flags.get(name.strip().lstrip("-").replace("-", "_"))) is None:
        options = ", ".join(flag.name for flag in flags.values() if flag.name != "seed")
        raise InputError(f"--grid can't vary {name!r}. It can vary: {options}.")
    try:
        values = listed.split(";" if ";" in listed else ",")
        return flag.keyword, [flag.kind(value.strip()) for value in values]
    except ValueError:
        raise InputError(f"--grid {text}: give values as in {flag.name}=1,2.") from None
