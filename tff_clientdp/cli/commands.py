"""The commands: flags in, one library call, an outcome out."""

import argparse
import csv
import re
import secrets
import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from tff_clientdp import api
from tff_clientdp.cli.arguments import (
    CLIENTS,
    EXECUTION,
    IMAGES,
    JOINING,
    PLANNED,
    PRIVACY,
    PROTECTION,
    TABLE,
    TENSORBOARD,
    TOKENS,
    TRAINING,
    given,
)
from tff_clientdp.data.built_in import SOURCES, Data, Source
from tff_clientdp.data.table_loader import from_table
from tff_clientdp.data.text import shakespeare
from tff_clientdp.errors import InputError
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import (
    cost_of_replacement,
    default_delta,
    delta_at,
    describe_privacy,
    finite_or_none,
    warn_if_weak,
)
from tff_clientdp.report.overview import mechanism_of
from tff_clientdp.report.results import Results, load_results
from tff_clientdp.report.statement import in_three_lines
from tff_clientdp.report.text import counted, format_delta, format_epsilon
from tff_clientdp.runs.defaults import example_rule
from tff_clientdp.runs.model_loading import load_model
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage.folder import (
    locked,
    make_folder,
    refuse_foreign,
    write_atomically,
    write_json,
)
from tff_clientdp.runs.storage.records import FIGURE_FILE, FORMAT, REPORT_FILE
from tff_clientdp.tables.reading import is_photo_folder, read_table, table_files
from tff_clientdp.tables.table import PHOTO_COLUMN


class Outcome(NamedTuple):
    text: str
    json: Mapping[str, Any]
    status: int = 0


def plan_privacy(arguments: argparse.Namespace) -> Outcome:
    if arguments.command == "calibrate" and arguments.epsilon is None:
        raise InputError("Give --epsilon, the budget, with --rounds or --noise-multiplier.")
    options = given(arguments, CLIENTS, *PRIVACY)
    # ε doesn't depend on a rule's parameters.
    rule = example_rule(Settings(clipping=options.pop("clipping", "adaptive")).clipping or "")
    if (population := options.pop("population", None)) is not None:
        if options.get("clients", 0) > population:
            raise InputError(f"There are more clients than the population of {population:,}.")
        options["clients"] = population
    options.setdefault("delta", default_delta(options.get("clients", 1)))
    plan = make_plan(clipping=rule, **options)
    warn_if_weak(plan)
    facts = describe_privacy(plan, plan.rounds)
    lines = [*_lines(facts), *filter(None, [cost_of_replacement(plan)])]
    if mechanism_of(facts) and plan.is_noised and (plan.clients > 1 or not plan.noise.by_clients):
        facts["running_sum_noise"] = finite_or_none(plan.running_sum_noise)
        lines.append(f"noise in the running sum: {plan.running_sum_noise:.4g} clip norms")
    if (epsilon := vars(arguments).get("delta_at")) is not None:
        nominal = "nominal_" if plan.no_guarantee else ""
        facts[f"{nominal}delta_at_epsilon"] = delta = delta_at(plan, epsilon)
        lines.append(f"{nominal.replace('_', ' ')}δ = {format_delta(delta)} at ε = {epsilon:g}")
    return Outcome("\n".join(lines), facts)


def _lines(facts: dict[str, Any]) -> list[str]:
    noise = facts["noise_multiplier"]
    schedule = ",".join(f"{value:g}" for value in (noise if isinstance(noise, list) else [noise]))
    method = f"{facts['accountant']} accountant, {facts['sampling']} sampling"
    terms = f"at δ = {format_delta(facts['delta'])} ({method})"
    lines = [f"noise multiplier {schedule}, {facts['rounds']:,} rounds"]
    if mechanism := mechanism_of(facts):
        lines.append(mechanism)
    if facts["epsilon"] is not None:
        lines.append(f"ε = {format_epsilon(facts['epsilon'])} {terms}")
    else:
        lines.append(facts["no_guarantee"] or "No finite ε holds at this δ.")
    if facts["nominal_epsilon"] is not None:
        lines.append(f"nominal ε = {format_epsilon(facts['nominal_epsilon'])} {terms}")
    return lines


# A spreadsheet runs what starts so, unless it is a plain number.
_FORMULA = re.compile(r"^(?![-+]?[\d.]+$)(?=[-+=@\t\r])")


def predict(arguments: argparse.Namespace) -> Outcome:
    needed = given(arguments, "text_encoder", "image_encoder", "pretrained", "model")
    if arguments.prompt is not None:
        text = load_model(arguments.run, **needed).continue_text(arguments.prompt)
        return Outcome(text, {"continuation": text})
    if not (arguments.data and arguments.out):
        raise InputError("Give --data, the rows, and --out, the CSV file to write, or a --prompt.")
    out = Path(arguments.out).expanduser()
    refuse_foreign(out.parent, out.name, kind="predictions")
    model = load_model(arguments.run, **needed)
    if model.encoding is None and not model.array_columns:
        raise InputError(
            f"{arguments.run} was not trained on a table. Predict in Python, with "
            "load_model(folder).predict(examples)."
        )
    reading = given(arguments, "encoding", "decimal", "date_order")
    table = replace(model, labels_are_text=True).predict_table(arguments.data, **reading)
    if model.classes:
        as_text = {name: _FORMULA.sub("'", name) for name in model.classes}
        table["prediction"] = table["prediction"].map(as_text)
    names = list(model.classes or ())
    if is_photo_folder(arguments.data):
        # A folder has no order that the user knows.
        paths = read_table(arguments.data, ()).frame[PHOTO_COLUMN]
        names += (paths := [_FORMULA.sub("'", path) for path in paths])
        table[PHOTO_COLUMN] = paths
    make_folder(out.parent)
    # The csv module quotes a line feed, but not a carriage return.
    is_plain = all(name.isprintable() for name in names)
    quoting = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_ALL
    text = table.to_csv(index=False, float_format="%.9g", quoting=quoting, lineterminator="\n")
    write_atomically(out, text.encode(errors="replace"))
    facts = {"rows": len(table), "columns": list(table), "out": str(out)}
    return Outcome(f"Wrote {counted(len(table), 'prediction')} to {out}", facts)


def export(arguments: argparse.Namespace) -> Outcome:
    if not arguments.out:
        raise InputError("Give --out, the ONNX file to write.")
    out = load_model(arguments.run).export(arguments.out, arguments.categories)
    return Outcome(f"Wrote the model to {out}", {"out": str(out)})


def budget(arguments: argparse.Namespace) -> Outcome:
    file = api.budget(arguments.file, arguments.epsilon, arguments.delta)
    return Outcome(repr(file), file.summary)


_AUDIT_FILE, _AUDIT_FIGURE = "audit.json", "audit.png"
_OWN_OPTIONS = (
    "clip_norms",
    "include_no_privacy",
    "repeats",
    "select",
    "expected_runs",
    "canaries",
    "confidence",
    "budget",
    "start_from",
    "public_start",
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
    out = arguments.out = Path(arguments.out or Path("runs", _new_name(arguments))).expanduser()
    data = _data(arguments)
    options = given(arguments, *_OWN_OPTIONS)
    match arguments.command:
        case "train":
            results = api.train(data, settings, out=out, execution=execution, **options)
        case "compare":
            results = api.compare(data, settings, out=out, execution=execution, **options)
        case "sweep":
            results = api.sweep(data, grid, settings, out=out, execution=execution, **options)
        case _:
            with locked(out, _AUDIT_FILE, _AUDIT_FIGURE):
                return _saved_audit(api.audit(data, settings, execution=execution, **options), out)
    return _shown(results, out)


def _shown(results: Results, out: Path) -> Outcome:
    # The folder may hold the runs of an earlier grid as well.
    stored = load_results(out)
    text = f"{stored}\n\nReport: {out / REPORT_FILE}\nFigure: {out / FIGURE_FILE}"
    text += f"\n\n{in_three_lines(stored.study.runs)}".rstrip()
    return Outcome(text, results.summary, 1 if results.study.failures else 0)


def site(arguments: argparse.Namespace) -> Outcome:
    from tff_clientdp.sites import joining, keys, plan

    needed = {
        "site key": ["out"],
        "site plan": ["exchange", "out"],
        "site join": ["key", "data", "out"],
    }
    for name in needed.get(arguments.command, ()):
        if not given(arguments, name):
            raise InputError(f"{arguments.command} needs --{name}.")
    options = given(arguments, *PLANNED if arguments.command == "site plan" else JOINING)
    options["test"] = options.pop("test_data", None)
    match arguments.command:
        case "site key":
            public = keys.site_key(arguments.out)
            mark = keys.fingerprint(keys.read_public(public))
            text = f"Keep {arguments.out} secret, and share {public}. Its fingerprint is {mark}."
            return Outcome(text, {"public": str(public), "fingerprint": mark})
        case "site join":
            _say_what_is_private()
            execution = Execution(workers=arguments.workers, progress=not arguments.quiet)
            out = Path(arguments.out).expanduser()
            asked = arguments.plan, arguments.data
            return _shown(joining.site_join(*asked, out=out, execution=execution, **options), out)
        case "site plan":
            settings = Settings(**given(arguments, *PRIVACY, *TRAINING))
            options |= given(arguments, "exchange", "out")
            agreed = plan.site_plan(arguments.keys, settings, **options)
        case _:
            agreed = plan.SitePlan.read(Path(arguments.plan).expanduser())
    return Outcome(repr(agreed), {"hash": agreed.hash, **as_json(agreed)})


def _say_what_is_private() -> None:
    print(
        "note: Notes, warnings and progress, on standard error, are not private.", file=sys.stderr
    )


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
    _say_what_is_private()
    options = table | tokens | given(arguments, PROTECTION)
    if arguments.pretrained:
        options.setdefault("task", "next-token")
    if options.keys() & {"text_encoder", "image_column", "image_encoder"} or is_photo_folder(
        source
    ):
        # Beside test data, the features are computed before the run has begun.
        refuse_foreign(arguments.out, "private")
        options.setdefault("features_in", arguments.out)
    return from_table(source, test=options.pop("test_data", None), clients=clients, **options)


def _holds_table(path: Path, name: str) -> bool:
    """A folder of images may well hold a README.txt too."""
    is_images = name in SOURCES or (path.is_dir() and any(path.glob("*[iI][dD][xX]*")))
    return (
        path.is_file()
        or (name not in SOURCES and is_photo_folder(path))
        or (not (is_images or shakespeare.plays_in(path)) and bool(table_files(path)))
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
