"""The commands and their flags. The library checks the values."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tff_clientdp.runs.declaration import Setting, declared, numbers
from tff_clientdp.runs.settings import Execution, Settings


def names(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


class Flag(NamedTuple):
    """`kind` is bool for a switch. A flag that isn't given is None, and the library decides."""

    name: str
    kind: Callable[[str], Any]
    value: str
    help: str

    @property
    def keyword(self) -> str:
        return self.name.replace("-", "_")


CLIENTS = Flag(
    "clients",
    int,
    "K",
    "the population (digits: 1000; other images: 100), or a table's if it has no ids",
)
DATA = Flag(
    "data",
    str,
    "SOURCE",
    "digits (default), mnist, fashion-mnist, shakespeare, a folder of theirs, or a table",
)
IMAGES = (
    CLIENTS,
    Flag(
        "examples-per-client", int, "N", "how many images a client holds (digits: 20; others: 600)"
    ),
    Flag("partition", str, "shards|iid|dirichlet|writers", "default: shards, two labels a client"),
    Flag("dirichlet-alpha", float, "A", "smaller gives a client fewer labels (default: 0.5)"),
    Flag("validation", bool, "", "score on a held-out sixth of the training images, for tuning"),
)
ENCODING = Flag("encoding", str, "NAME", "a text file's, such as cp1252 (default: utf-8)")
TOKENS = Flag(
    "tokens", str, "characters|words", "what a language model reads (default: characters)"
)
PROTECTION = Flag(
    "protect-everyone",
    bool,
    "",
    "on by default; turning it off makes the held-out clients and the number of clients public",
)
TABLE = (
    Flag("client-column", str, "NAME", "says whose record each row is"),
    Flag("label-column", str, "NAME", "what the model predicts"),
    Flag("test-data", str, "FILE", "public rows to test on and to fit the encoding to"),
    Flag("test-fraction", float, "F", "or score on this share of the clients (0.2)"),
    Flag("task", str, "classification|regression|next-token", "by default the labels decide"),
    Flag("classes", names, "A,B", "the labels, taken as public (default: those many clients hold)"),
    Flag("categorical-columns", names, "A,B", "categories or ids, whatever they look like"),
    Flag("numeric-columns", names, "A,B", "quantities that look like ids"),
    Flag("text-columns", names, "A,B", "free text, to be read as words"),
    Flag("text-encoder", str, "NAME_OR_FOLDER", "a pretrained ONNX encoder for the text columns"),
    Flag("ignore-columns", names, "A,B", "columns that are not features"),
    Flag("public-columns", names, "A,B", "columns whose rare test values may be shared too"),
    Flag("public", str, "FILE", "a JSON file of facts that are public, and so cost nothing"),
    Flag("decimal", str, ".|,", "the decimal mark, where the file leaves doubt"),
    Flag("date-order", str, "dmy|mdy", "for dates like 01/02/2024"),
    ENCODING,
)


def _flags(settings: Mapping[str, Setting]) -> tuple[Flag, ...]:
    return tuple(
        Flag(
            name.replace("_", "-"),
            each.form.parse,
            each.form.placeholder,
            each.help + (f" (default: {each.default_text})" if each.default_text else ""),
        )
        for name, each in settings.items()
    )


PRIVACY = _flags({name: each for name, each in declared(Settings).items() if each.for_planning})
TRAINING = tuple(flag for flag in _flags(declared(Settings)) if flag not in PRIVACY)
*EXECUTION, TENSORBOARD = _flags(declared(Execution))
_OUT = Flag("out", str, "DIR", "the folder to write, or to resume (default: a new one in runs/)")
_JSON = Flag("json", bool, "", "print one JSON object and nothing else")
_QUIET = Flag("quiet", bool, "", "show no progress bar")
_REPEATS = Flag("repeats", int, "N", "runs of each setting; with --seed, it and the next seeds")
_SELECT = (
    Flag(
        "select", bool, "", "try random settings and publish only the best; epsilon covers it all"
    ),
    Flag("expected-runs", float, "N", "with that, the mean number of runs (default: 10)"),
)

_RUN = {
    "data": (DATA,),
    "images": IMAGES,
    "a table": (*TABLE, PROTECTION),
    "text": (TOKENS,),
    "privacy": PRIVACY,
    "training": TRAINING,
}
_RUNNING = (*EXECUTION, _OUT, _JSON, _QUIET)
_PLANNING = {"privacy": (CLIENTS, *PRIVACY), "output": (_JSON,)}

_OPERANDS = {"report": " DIR [DIR ...]", "predict": " RUN --data FILE --out FILE.csv"}

COMMANDS: dict[str, tuple[str, dict[str, tuple[Flag, ...]]]] = {
    "compare": (
        "Compare fixed with adaptive clipping at one budget.",
        {
            "comparison": (
                Flag(
                    "clip-norms", numbers, "C,C", "the fixed norms to try (default: 0.01,0.1,1,10)"
                ),
                Flag("include-no-privacy", bool, "", "on your own data, add a run without privacy"),
                _REPEATS,
            ),
            **_RUN,
            "running": (*_RUNNING, TENSORBOARD),
        },
    ),
    "train": ("Train one model, or resume it.", {**_RUN, "running": (*_RUNNING, TENSORBOARD)}),
    "epsilon": (
        "Print the privacy that given settings spend.",
        {**_PLANNING, "delta": (Flag("delta-at", float, "E", "also print delta at this epsilon"),)},
    ),
    "calibrate": ("Find the noise, or the rounds, that a budget allows.", _PLANNING),
    "sweep": (
        "Train a grid of settings, or search it privately for the best.",
        {"sweep": (_REPEATS, *_SELECT), **_RUN, "running": (*_RUNNING, TENSORBOARD)},
    ),
    "report": (
        "Write one HTML page for runs, comparisons or sweeps.",
        {
            "output": (
                Flag("out", str, "DIR", "where report.html goes (default: the first DIR)"),
                _JSON,
            )
        },
    ),
    "predict": (
        "Write a trained model's prediction for each row of a table.",
        {
            "files": (
                Flag("data", str, "FILE", "the rows; they need no client and no label"),
                ENCODING,
                Flag("text-encoder", str, "NAME_OR_FOLDER", "where the model's encoder is now"),
                Flag("out", str, "FILE.csv", "gets one row for each row, in order"),
                Flag("prompt", str, "TEXT", "instead, have a language model continue this"),
                _JSON,
            )
        },
    ),
    "audit": (
        "Measure epsilon with canary clients. Exits with 1 if the claim is refuted.",
        {
            "audit": (
                Flag("canaries", int, "N", "how many to plant (default: up to 10000)"),
                Flag("confidence", float, "P", "how sure the lower bound is (default: 0.95)"),
            ),
            **_RUN,
            "running": _RUNNING,
        },
    ),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tff-clientdp",
        description="Federated learning with client-level differential privacy.",
        epilog="Start with: tff-clientdp compare",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, groups) in COMMANDS.items():
        command = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"tff-clientdp {name}{_OPERANDS.get(name, '')} [options]",
            allow_abbrev=False,
        )
        for title, flags in groups.items():
            _add_flags(command.add_argument_group(title), flags)
    subparsers.choices["report"].add_argument("folders", nargs="+", metavar="DIR")
    subparsers.choices["predict"].add_argument("run", metavar="RUN")
    subparsers.choices["sweep"].add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="FLAG=A,B",
        help="values to try, as in --grid epsilon=1,8; repeatable. Part lists with ; instead",
    )
    return parser


def _add_flags(group: Any, flags: tuple[Flag, ...]) -> None:
    for flag in flags:
        if flag is PROTECTION:
            group.add_argument(
                f"--{flag.name}", action=argparse.BooleanOptionalAction, help=flag.help
            )
        elif flag.kind is bool:
            group.add_argument(f"--{flag.name}", action="store_true", default=None, help=flag.help)
        else:
            group.add_argument(f"--{flag.name}", type=flag.kind, metavar=flag.value, help=flag.help)


def given(arguments: argparse.Namespace, *flags: Flag | str) -> dict[str, Any]:
    """Returns those of `flags` that the user gave, as keyword arguments."""
    keywords = [flag if isinstance(flag, str) else flag.keyword for flag in flags]
    return {key: value for key in keywords if (value := vars(arguments).get(key)) is not None}
