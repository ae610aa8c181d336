"""Writes the reference of the commands, the settings and the Python API from the code.

Run it after changing a flag, a setting, or a public signature or docstring. It needs TFF.
"""

import argparse
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tff_clientdp as cdp
from tff_clientdp.cli.arguments import parsers
from tff_clientdp.runs.settings import declared

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate_reference.py. Edit the code, and run that script. -->"

COMMANDS = """\
# Commands

Run a command as `tff-clientdp COMMAND`, or as `python -m tff_clientdp COMMAND`. Flags that several
commands share are listed once: the [settings](settings.md) have their own page, and the others
[follow the commands](#shared-flags). [Outputs](outputs.md) has the files and the exit statuses."""

SETTINGS = """\
# Settings

Each flag is also a field of `cdp.Settings`, with underscores: `--clip-norm 0.5` is
`cdp.Settings(clip_norm=0.5)`. The defaults below are the general ones, and a built-in model's
[recipe](../explanation/recipes.md) replaces several of them.

K is the number of clients, m the expected cohort and T the number of rounds. The
[glossary](glossary.md) defines the other terms."""

PYTHON = """\
# Python API

Every name is in the top-level package, which the manual imports with `import tff_clientdp as cdp`.
The examples are taken from the docstrings, and leave out the `cdp.`."""

# A public name that is not listed here goes under "Other names".
TOPICS = {
    "Data": "from_table from_arrays from_client_data load_data",
    "Training": "train compare sweep Settings Execution load_results load_model",
    "scikit-learn": "PrivateClassifier PrivateRegressor",
    "Accounting": "epsilon delta calibrate_noise calibrate_rounds budget",
    "Sites": "site_key site_plan site_join",
    "Audits": "audit audit_factory",
    "Clipping rules": "AdaptiveClipping FixedClipping PerLayerAdaptiveClipping "
    "PerLayerFixedClipping ScheduledClipping MedianClipping ClippingRule",
    "TensorFlow Federated": "ClientDPFactory dp_aggregator build_learning_process tff_worker "
    "poisson_cohort TurnSampler CyclicSampler BLT Banded DistributedNoise",
    "Errors": "InputError PrivacyWarning",
}
METHODS = {
    "PrivateClassifier": ["fit"],
    "ClientDPFactory": ["epsilon"],
    "TurnSampler": ["cohort"],
    "CyclicSampler": ["cohort"],
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def values(placeholder: str) -> str:
    """A bar would end a table's cell, so choices are listed with commas."""
    return ", ".join(f"`{each}`" for each in placeholder.split("|") if each)


def flag_table(actions: Iterable[argparse.Action]) -> str:
    rows = (
        (
            ", ".join(f"`{name}`" for name in action.option_strings),
            values(str(action.metavar or "")),
            action.help or "",
        )
        for action in actions
    )
    return table(("Flag", "Value", "Meaning"), rows)


def flags_by_group(command: argparse.ArgumentParser) -> dict[str, list[argparse.Action]]:
    """Leaves out `--help` and the operands. argparse has no public way to list its groups."""
    groups = {
        str(group.title): [a for a in group._group_actions if a.option_strings and a.dest != "help"]
        for group in command._action_groups
    }
    return {title: actions for title, actions in groups.items() if actions}


def commands_page() -> Iterator[str]:
    commands = {name: parser for name, parser in parsers().items() if name}
    settings = declared(cdp.Settings)
    shared = {
        title: [action for action in actions if action.dest not in settings]
        for title, actions in flags_by_group(commands["train"]).items()
    }
    yield COMMANDS
    yield table(
        ("Command", "Job"),
        ((f"[`{n}`](#{n.replace(' ', '-')})", c.description) for n, c in commands.items()),
    )
    for name, command in commands.items():
        yield f"## `{name}`\n\n{command.description}\n\n`{command.usage}`"
        own, links = [], []
        for title, actions in flags_by_group(command).items():
            # These commands' flags are no settings, though some have the name of one.
            others = [
                a
                for a in actions
                if a.dest not in settings or name in ("budget", "predict", "site join")
            ]
            if len(others) < len(actions):
                links.append(f"the [{title} settings](settings.md#{title})")
            common = [action.dest for action in shared.get(title, [])]
            if others and [action.dest for action in others] == common:
                links.append(f"the flags for [{title}](#for-{title.replace(' ', '-')})")
            else:
                own += others
        if own:
            yield flag_table(own)
        if links:
            yield "It also takes:" if own else "It takes:"
            yield "\n".join(f"- {link}" for link in links)
    yield "## Shared flags"
    for title, actions in shared.items():
        if actions:
            yield f"### For {title}\n\n{flag_table(actions)}"


def settings_page() -> Iterator[str]:
    settings = declared(cdp.Settings)
    sections = {
        "Privacy\n\nε depends on these, so `epsilon` and `calibrate` take them too.": {
            name: each for name, each in settings.items() if each.for_planning
        },
        "Training": {name: each for name, each in settings.items() if not each.for_planning},
        "Execution\n\nThese are fields of `cdp.Execution`. They change no result beyond rounding, "
        "so they may change when a run resumes.": declared(cdp.Execution),
    }
    yield SETTINGS
    for heading, section in sections.items():
        rows = (
            (f"`{flag_of(name)}`", values(each.form.placeholder), each.default_text, each.help)
            for name, each in section.items()
        )
        yield f"## {heading}\n\n{table(('Flag', 'Value', 'Default', 'Meaning'), rows)}"


class Shown(str):
    """A default that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def signature(name: str, function: Any) -> str:
    """Leaves out the annotations, which name internal types."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = each.default
        if dataclasses.is_dataclass(default):
            default = Shown(f"{type(default).__name__}()")
        if each.name != "self":
            parameters.append(each.replace(annotation=each.empty, default=default))
    text = textwrap.fill(f"{name}{inspect.Signature(parameters)}", 96, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def docstring(thing: Any) -> Iterator[str]:
    """Turns the paragraphs of a docstring in Google's style into Markdown."""
    for paragraph in filter(None, (inspect.getdoc(thing) or "").split("\n\n")):
        title, _, rest = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(rest))
            parts = (" ".join(entry.split()).partition(": ") for entry in entries)
            yield "\n".join(f"- `{name}`: {meaning}" for name, _, meaning in parts)
        elif title in ("Returns:", "Raises:", "Yields:"):
            yield f"**{title}** {' '.join(rest.split())}"
        else:
            yield paragraph


def members(owner: type, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        member = getattr(owner, name)
        yield f"#### `{owner.__name__}.{name}`"
        if inspect.isfunction(member):
            yield signature(name, member)
        yield from docstring(member)


def returned_by(function: Any) -> type:
    returned = inspect.signature(function).return_annotation
    return function.__globals__[returned] if isinstance(returned, str) else returned


def python_page() -> Iterator[str]:
    topics = {title: names.split() for title, names in TOPICS.items()}
    listed = {name for names in topics.values() for name in names}
    if others := sorted(set(cdp.__all__) - listed):
        topics["Other names"] = others
    yield PYTHON
    for title, names in topics.items():
        yield f"## {title}"
        for name in names:
            thing = getattr(cdp, name)
            yield f"### `{name}`"
            if thing is cdp.Settings:
                yield "[Settings](settings.md) lists its fields, which are all keyword arguments."
            elif not (inspect.isclass(thing) and issubclass(thing, Exception)):
                yield signature(name, thing)
            yield from docstring(thing)
            yield from members(thing, METHODS.get(name, []))
    yield "## What the functions return"
    for owner in map(returned_by, (cdp.load_results, cdp.load_model, cdp.audit)):
        yield f"### `{owner.__name__}`"
        yield from docstring(owner)
        fields = inspect.get_annotations(owner)
        public = (name for name in vars(owner) if name[0] != "_" and name not in fields)
        yield from members(owner, public)


def pages() -> dict[Path, str]:
    parts = {"commands": commands_page(), "settings": settings_page(), "python": python_page()}
    return {
        FOLDER / f"{name}.md": "\n\n".join([*page, NOTICE]) + "\n" for name, page in parts.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
