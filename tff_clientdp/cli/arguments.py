"""The commands and their flags. The library checks the values."""

import argparse
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tff_clientdp.data.built_in import SOURCES, load_data
from tff_clientdp.data.table_loader import from_table
from tff_clientdp.runs.settings import Execution, Setting, Settings, declared, numbers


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


# By a word in a parameter's type: how its flag is parsed, and what stands for its value.
_FORMS: dict[str, tuple[Callable[[str], Any], str]] = {
    "Iterable": (names, "A,B"),
    "bool": (bool, ""),
    "float": (float, "F"),
    "int": (int, "N"),
    "Path": (str, "PATH"),
    "": (str, "NAME"),
}


def _options(loader: Callable[..., Any]) -> dict[str, Flag]:
    """A loader's signature and docstring are the one declaration of its options."""
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(loader) or "", re.M)
    described, flags = {name: " ".join(text.split()) for name, text in entries}, {}
    for name, each in list(inspect.signature(loader).parameters.items())[1:]:
        form = next(_FORMS[word] for word in _FORMS if word in str(each.annotation))
        flag = "test-data" if name == "test" else name.replace("_", "-")
        flags[name] = Flag(flag, *form, described.get(name, "").removesuffix("."))
    return flags


_OF_TABLES, _OF_SOURCES = _options(from_table), _options(load_data)
CLIENTS = Flag("clients", int, "K", "The number of simulated clients, or of those to plan for")
DATA = Flag("data", str, "SOURCE", f"A table, a folder, or one of {', '.join(SOURCES)}")
TOKENS, PROTECTION = _OF_TABLES.pop("tokens"), _OF_TABLES.pop("protect_everyone")
IMAGES = tuple(flag for name, flag in _OF_SOURCES.items() if name != "tokens")
TABLE = tuple(flag for name, flag in _OF_TABLES.items() if name != "clients")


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
_BUDGET = Flag("budget", str, "FILE", "a budget file to charge; see the command budget")
_START = (
    Flag(
        "start-from", str, "RUN", "begin with that run's encoding and weights; its epsilon counts"
    ),
    Flag("public-start", bool, "", "declare that run's data public, so that it doesn't count"),
)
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

_OPERANDS = {
    "report": " DIR [DIR ...]",
    "predict": " RUN --data FILE --out FILE.csv",
    "export": " RUN --out FILE.onnx",
    "budget": " FILE",
    "site key": " --out FILE",
    "site plan": " A.pub B.pub [...] --exchange FOLDER_OR_URL --out PLAN",
    "site show": " PLAN",
    "site join": " PLAN --key FILE --data FILE --out RUN",
}
_EXCHANGE = Flag(
    "exchange", str, "FOLDER_OR_URL", "an empty folder, or s3://BUCKET/FOLDER, that all sites reach"
)
PLANNED = tuple(
    flag
    for flag in (*TABLE, TOKENS)
    if flag.name not in ("site-column", "sites", "encoding", "features-in")
)
JOINING = (
    Flag("key", str, "FILE", "this site's secret key"),
    Flag("plan-hash", str, "HASH", "refuse any plan but the one with this hash"),
    _EXCHANGE._replace(help="where this site reaches the exchange, if not where the plan says"),
    _OF_TABLES["encoding"],
    Flag("model", str, "FILE.py:FUNCTION", "this site's copy of the plan's own model"),
    Flag("test-data", str, "FILE", "this site's copy of the plan's public test data"),
    Flag("text-encoder", str, "NAME_OR_FOLDER", "where this site finds the plan's text encoder"),
    Flag("image-encoder", str, "NAME_OR_FOLDER", "the same for its image encoder"),
    Flag("pretrained", str, "NAME_OR_FOLDER", "the same for its pretrained language model"),
    Flag("wait", float, "SECONDS", "give up after waiting this long for one step"),
    _BUDGET._replace(help="this site's own budget file, to charge"),
)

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
            "running": (*_RUNNING, _BUDGET, TENSORBOARD),
        },
    ),
    "train": (
        "Train one model, or resume it.",
        {**_RUN, "running": (*_RUNNING, _BUDGET, TENSORBOARD), "an earlier run": _START},
    ),
    "epsilon": (
        "Print the privacy that given settings spend.",
        {**_PLANNING, "delta": (Flag("delta-at", float, "E", "also print delta at this epsilon"),)},
    ),
    "calibrate": ("Find the noise, or the rounds, that a budget allows.", _PLANNING),
    "sweep": (
        "Train a grid of settings, or search it privately for the best.",
        {"sweep": (_REPEATS, *_SELECT), **_RUN, "running": (*_RUNNING, _BUDGET, TENSORBOARD)},
    ),
    "report": (
        "Write one HTML page for runs, comparisons or sweeps.",
        {
            "output": (
                Flag("out", str, "PATH", "a .html file, or its folder (default: the first DIR)"),
                _JSON,
            )
        },
    ),
    "predict": (
        "Write a trained model's prediction for each row of a table.",
        {
            "files": (
                Flag(
                    "data",
                    str,
                    "FILE",
                    "the rows, or a folder of photos; they need no client or label",
                ),
                *(_OF_TABLES[name] for name in ("encoding", "decimal", "date_order")),
                Flag("text-encoder", str, "NAME_OR_FOLDER", "where the model's encoder is now"),
                Flag("image-encoder", str, "NAME_OR_FOLDER", "the same for its image encoder"),
                Flag("pretrained", str, "NAME_OR_FOLDER", "the same for its pretrained model"),
                Flag("model", str, "FILE.py:FUNCTION", "builds your own PyTorch module"),
                Flag("out", str, "FILE.csv", "gets one row for each row, in order"),
                Flag("prompt", str, "TEXT", "instead, have a language model continue this"),
                _JSON,
            )
        },
    ),
    "export": (
        "Write a table's model as ONNX, which runs without this package.",
        {
            "files": (
                Flag("out", str, "FILE.onnx", "the file to write"),
                Flag(
                    "categories",
                    str,
                    "FILE",
                    "a table of public values that hashed columns will have",
                ),
                _JSON,
            )
        },
    ),
    "budget": (
        "Make a budget over many runs, or show what has been charged to it.",
        {
            "the file": (
                Flag("epsilon", float, "E", "make the file, with this lifetime epsilon"),
                Flag("delta", float, "D", "and this delta (default: 1e-5)"),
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
    "site key": (
        "Write a site's secret key to FILE, and its public key to FILE.pub.",
        {"output": (Flag("out", str, "FILE", "its name becomes the site's"), _JSON)},
    ),
    "site plan": (
        "Write the plan that all sites agree on.",
        {
            "the plan": (_EXCHANGE, Flag("out", str, "PLAN", "the file to write"), _JSON),
            "the sites' tables": PLANNED,
            "privacy": PRIVACY,
            "training": TRAINING,
        },
    ),
    "site show": ("Print a plan and its hash.", {"output": (_JSON,)}),
    "site join": (
        "Take one site's part in a run, or resume it.",
        {
            "this site": (
                Flag("data", str, "FILE", "this site's own table"),
                Flag("out", str, "RUN", "the folder to write, or to resume"),
                *JOINING,
                *(flag for flag in EXECUTION if flag.name == "workers"),
                _JSON,
                _QUIET,
            )
        },
    ),
}


def build_parser() -> argparse.ArgumentParser:
    return parsers()[""]


def parsers() -> dict[str, argparse.ArgumentParser]:
    """Returns each command's by its name, and the program's under the empty one."""
    parser = argparse.ArgumentParser(
        prog="tff-clientdp",
        description="Federated learning with client-level differential privacy.",
        epilog="Start with: tff-clientdp compare",
    )
    levels = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    found = {"": parser}
    for name, (summary, groups) in COMMANDS.items():
        level, _, word = name.rpartition(" ")
        if level not in levels:
            about = "Train across real sites, each on its own machine."
            group = levels[""].add_parser(level, help=about, description=about)
            levels[level] = group.add_subparsers(required=True, metavar="COMMAND")
        command = found[name] = levels[level].add_parser(
            word,
            help=summary,
            description=summary,
            usage=f"tff-clientdp {name}{_OPERANDS.get(name, '')} [options]",
            allow_abbrev=False,
        )
        command.set_defaults(command=name)
        for title, flags in groups.items():
            _add_flags(command.add_argument_group(title), flags)
    found["report"].add_argument("folders", nargs="+", metavar="DIR")
    for name in ("predict", "export"):
        found[name].add_argument("run", metavar="RUN")
    found["budget"].add_argument("file", metavar="FILE")
    found["site plan"].add_argument("keys", nargs="+", metavar="KEY.pub")
    for name in ("site show", "site join"):
        found[name].add_argument("plan", metavar="PLAN")
    found["sweep"].add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="FLAG=A,B",
        help="values to try, as in --grid epsilon=1,8; repeatable. Part lists with ; instead",
    )
    return found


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
