"""The entry point: it runs a command, prints its outcome, and sums up its warnings and errors."""

import argparse
import contextlib
import gc
import io
import json
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from tff_clientdp.cli.arguments import build_parser
from tff_clientdp.cli.commands import Outcome
from tff_clientdp.errors import InputError, is_out_of_memory
from tff_clientdp.report.text import SPELL_OUT, counted, without_controls
from tff_clientdp.tables.table import NOT_PRIVATE, CellWarning, DataWarning

_MOST_COLUMNS = 8


@contextlib.contextmanager
def summed_up() -> Iterator[None]:
    about_data: list[Warning] = []

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        if isinstance(message, DataWarning):
            about_data.append(message)
        else:
            print(without_controls(f"warning: {message}"), file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        if lines := _lines(about_data):
            heading = f"warning: {NOT_PRIVATE}what follows may quote the clients' records."
            print(heading, *map(without_controls, lines), sep="\n  ", file=sys.stderr)


def _lines(caught: list[Warning]) -> list[str]:
    """Cells with one problem get one line, however many columns they are in."""
    alike: dict[str, dict[str, Warning]] = {}
    for each in caught:
        text = str(each).removeprefix(NOT_PRIVATE)
        problem = each.problem if isinstance(each, CellWarning) and each.problem else text
        alike.setdefault(problem, {}).setdefault(text, each)
    return [_line(found) for found in alike.values()]


def _line(alike: dict[str, Any]) -> str:
    first, *others = alike
    columns = [f"{alike[text].column!r} ({counted(alike[text].rows, 'row')})" for text in others]
    if len(columns) > _MOST_COLUMNS:
        columns[_MOST_COLUMNS:] = [counted(len(columns) - _MOST_COLUMNS, "more column")]
    return first + (f" The same goes for {', '.join(columns)}." if others else "")


_INTERRUPTED = 130


def run_and_exit() -> NoReturn:
    # TensorFlow makes millions of lasting objects, and searching them for garbage takes seconds.
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    if status == _INTERRUPTED:
        # All is cleaned up. But a TFF thread may be mid-call, and would abort a normal shutdown.
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=SPELL_OUT)
    arguments = build_parser().parse_args(argv)
    try:
        # Whatever a user's model prints must not land in the JSON.

        with summed_up(), contextlib.redirect_stdout(sys.stderr):
            outcome = _run(arguments)
    except (InputError, OSError) as error:
        return _failed(str(error))
    except KeyboardInterrupt:
        print(f"\nInterrupted.{_how_to_resume(arguments)}", file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remedy = "Close other programs, or use fewer --workers, less data or a smaller model."
        return _failed(f"The memory ran out. {remedy}{_how_to_resume(arguments)}")
    text = json.dumps(outcome.json, allow_nan=False) if arguments.json else outcome.text
    try:
        print(without_controls(text), flush=True)
    except OSError as error:
        # Python would try again as it exits.
        with contextlib.suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        saved = f" All is saved in {arguments.out}." if vars(arguments).get("out") else ""
        return _failed(f"Can't write to standard output: {error.strerror}.{saved}")
    return outcome.status


def _failed(message: str) -> int:
    print(without_controls(f"tff-clientdp: error: {message}"), file=sys.stderr)
    return 2


def _how_to_resume(arguments: argparse.Namespace) -> str:
    resumable = arguments.command in ("train", "compare", "sweep", "site join") and arguments.out
    return f" To resume, repeat the command with --out {arguments.out}" if resumable else ""


def _run(arguments: argparse.Namespace) -> Outcome:
    from tff_clientdp.cli import commands  # `--help` shouldn't wait for it.

    own = {
        **dict.fromkeys(("epsilon", "calibrate"), commands.plan_privacy),
        "predict": commands.predict,
        "export": commands.export,
        "budget": commands.budget,
        "site": commands.site,
    }
    return own.get(arguments.command.split()[0], commands.run_command)(arguments)
