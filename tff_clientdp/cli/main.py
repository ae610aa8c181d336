"""The entry point: it runs a command, prints its outcome, and turns errors into messages."""

import argparse
import contextlib
import gc
import io
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tff_clientdp.cli.arguments import build_parser
from tff_clientdp.cli.outcome import Outcome
from tff_clientdp.errors import InputError
from tff_clientdp.report.text import SPELL_OUT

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
        from tff_clientdp.cli.warnings import summed_up  # too slow an import for `--help`

        with summed_up(), contextlib.redirect_stdout(sys.stderr):
            outcome = _run(arguments)
    except (InputError, OSError) as error:
        print(f"tff-clientdp: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        resumable = arguments.command in ("train", "compare", "sweep") and arguments.out
        hint = f" To resume, repeat the command with --out {arguments.out}" if resumable else ""
        print(f"\nInterrupted.{hint}", file=sys.stderr)
        return _INTERRUPTED
    print(json.dumps(outcome.json, allow_nan=False) if arguments.json else outcome.text)
    return outcome.status


def _run(arguments: argparse.Namespace) -> Outcome:
    if arguments.command in ("epsilon", "calibrate"):
        from tff_clientdp.cli.planning import plan_privacy

        return plan_privacy(arguments)
    if arguments.command == "predict":
        from tff_clientdp.cli.predicting import predict

        return predict(arguments)
    from tff_clientdp.cli.running import run_command

    return run_command(arguments)
