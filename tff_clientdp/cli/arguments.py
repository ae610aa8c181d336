"""The commands and their flags. The library checks the values, so `--help` imports none of it."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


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


CLIENTS = Flag("clients", int, "K", "the population (digits: 1000; other images: 100)")
DATA = Flag(
    "data", str, "SOURCE", "digits (default), mnist, fashion-mnist, an IDX folder or a table"
)
IMAGES = (
    CLIENTS,
    Flag("examples-per-client", int, "N", "digits: 20; other images: 600"),
    Flag("partition", str, "shards|iid|dirichlet", "default: shards, two labels a client"),
    Flag("dirichlet-alpha", float, "A", "smaller gives a client fewer labels (default: 0.5)"),
    Flag("validation", bool, "", "score on a held-out sixth of the training images, for tuning"),
)
TABLE = (
    Flag("client-column", str, "NAME", "says whose record each row is"),
    Flag("label-column", str, "NAME", "what the model predicts"),
    Flag("test-data", str, "FILE", "unprotected rows to test on and to fit the encoding to"),
    Flag("test-fraction", float, "F", "or hold out this share of clients, unprotected (0.2)"),
    Flag("task", str, "classification|regression", "by default the test labels decide"),
    Flag("classes", names, "A,B", "the labels, taken as public (default: those in the test data)"),
    Flag("categorical-columns", names, "A,B", "categories that look like numbers or dates"),
    Flag("ignore-columns", names, "A,B", "columns that are not features"),
    Flag("public-columns", names, "A,B", "columns whose rare test values may be shared too"),
    Flag("decimal", str, ".|,", "the decimal mark, where the file leaves doubt"),
    Flag("date-order", str, "dmy|mdy", "for dates like 01/02/2024"),
)
PRIVACY = (
    Flag("rounds", int, "T", "two of rounds, noise multiplier and epsilon give the third"),
    Flag("noise-multiplier", numbers, "Z[,Z...]", "noise over clip norm, or one for each round"),
    Flag("epsilon", float, "E", "the budget; with all three, the first limit reached stops"),
    Flag("delta", float, "D", "default: 1e-5, or 0.1/K if that is smaller"),
    Flag("population", int, "N", "public slots, at least the real number, which stays hidden"),
    Flag("clients-per-round", numbers, "M[,M...]", "the expected cohort, or one for each round"),
    Flag("sampling-rate", numbers, "Q", "or the cohort as a share of the population"),
    Flag("sampling", str, "poisson|fixed", "default: poisson; fixed cohorts cost far more"),
    Flag("accountant", str, "pld|rdp|moments|tf-privacy", "default: pld, the tightest"),
    Flag("clipping", str, "adaptive|fixed|median|none", "median and none give no guarantee"),
)
TRAINING = (
    Flag("clip-norm", float, "C", "the fixed norm (1), or the first adaptive one (0.1)"),
    Flag("target-quantile", float, "P", "the share that adaptive clipping leaves whole (0.5)"),
    Flag("clip-learning-rate", float, "R", "how fast the adaptive norm moves (0.2)"),
    Flag("model", str, "linear|mlp|cnn|scatter|FILE.py:FUNCTION", "default: linear"),
    Flag("hidden", numbers, "600,100", "the layers of mlp (64)"),
    Flag("batch-size", int, "B", "default: 100"),
    Flag("local-epochs", int, "N", "default: 1"),
    Flag("client-learning-rate", float, "R", "default: 0.1"),
    Flag("client-learning-rate-decay", float, "F", "its factor from round to round (1)"),
    Flag("server-optimizer", str, "sgd|adam", "default: sgd"),
    Flag("server-learning-rate", float, "R", "default: 1, or 0.03 for adam"),
    Flag("server-momentum", float, "B", "default: up to 0.9, less under noise; for adam, 0.9"),
    Flag("averaging", float, "F", "score and save a moving average with this decay (0: off)"),
    Flag("eval-every", int, "N", "rounds between scores (default: about 50 scores a run)"),
    Flag("diagnostics", bool, "", "also record exact facts about clients: NOT PRIVATE"),
    Flag("seed", int, "N", "for experiments only: whoever knows it can remove the noise"),
)
EXECUTION = (
    Flag("engine", str, "fast|tff", "default: fast; both give the same results"),
    Flag("workers", int, "N", "threads, or Ray workers (default: one for each core)"),
    Flag("ray", str, "local|ADDRESS", "spread the runs, or one run's cohort, over Ray"),
)
TENSORBOARD = Flag("tensorboard", bool, "", "log the rounds to tensorboard/ in the run's folder")
_OUT = Flag("out", str, "DIR", "the folder to write, or to resume (default: a new one in runs/)")
_JSON = Flag("json", bool, "", "print one JSON object and nothing else")
_QUIET = Flag("quiet", bool, "", "show no progress bar")
_REPEATS = Flag("repeats", int, "N", "runs of each setting; with --seed, it and the next seeds")

_RUN = {"images": (DATA, *IMAGES), "a table": TABLE, "privacy": PRIVACY, "training": TRAINING}
_RUNNING = (*EXECUTION, _OUT, _JSON, _QUIET)
_PLANNING = {"privacy": (CLIENTS, *PRIVACY), "output": (_JSON,)}

COMMANDS: dict[str, tuple[str, dict[str, tuple[Flag, ...]]]] = {
    "compare": (
        "Compare fixed with adaptive clipping at one budget, beside no privacy.",
        {
            "comparison": (Flag("clip-norms", numbers, "C,C", "default: 0.01,0.1,1,10"), _REPEATS),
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
        "Train a grid of settings, skipping finished runs.",
        {"sweep": (_REPEATS,), **_RUN, "running": (*_RUNNING, TENSORBOARD)},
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
    "audit": (
        "Measure epsilon with canary clients. Exits with 1 if the claim is refuted.",
        {
            "audit": (
                Flag("canaries", int, "N", "how many to plant (default: up to 10000)"),
                Flag("confidence", float, "P", "that of the lower bound (0.95)"),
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
            usage=f"tff-clientdp {name}{' DIR [DIR ...]' * (name == 'report')} [options]",
            allow_abbrev=False,
        )
        for title, flags in groups.items():
            _add_flags(command.add_argument_group(title), flags)
    subparsers.choices["report"].add_argument("folders", nargs="+", metavar="DIR")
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
        if flag.kind is bool:
            group.add_argument(f"--{flag.name}", action="store_true", default=None, help=flag.help)
        else:
            group.add_argument(f"--{flag.name}", type=flag.kind, metavar=flag.value, help=flag.help)


def given(arguments: argparse.Namespace, *flags: Flag | str) -> dict[str, Any]:
    """Returns those of `flags` that the user gave, as keyword arguments."""
    keywords = [flag if isinstance(flag, str) else flag.keyword for flag in flags]
    return {key: value for key in keywords if (value := vars(arguments).get(key)) is not None}
