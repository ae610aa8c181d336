"""Shakespeare's 37 plays, from MIT's edition. A client is a role in a play."""

import re
from importlib import resources
from pathlib import Path

import pandas as pd

from tff_clientdp.data.clients import group_rows
from tff_clientdp.data.downloads import Download
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import Records
from tff_clientdp.data.schemas import TextSchema
from tff_clientdp.data.text import TOKEN_UNITS
from tff_clientdp.errors import InputError
from tff_clientdp.tables.table import Table

NAME = "shakespeare"

_LISTED = resources.files(__package__).joinpath("plays.txt").read_text().split()

PLAYS = Download(
    NAME,
    (
        "https://raw.githubusercontent.com/TheMITTech/shakespeare/"
        "6b82db852c7322dd33e95db347f0ddfc812c6409/",
    ),
    checksums=tuple(_LISTED[1::2]),
    files=tuple(_LISTED[::2]),
)

_SPEAKER = re.compile(r"<a name=speech\d+><b>(.*?)</b>", re.I)

_LINE = re.compile(r"<a name=[\d.]+>(.*?)</a>", re.I)

_HELD_OUT = 0.2


def plays_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/full.html"))


def speeches(paths: list[Path]) -> pd.DataFrame:
    """Returns the columns role and text, without stage directions."""
    rows = []
    for path in paths:
        _, *parts = _SPEAKER.split(path.read_text("latin-1"))
        for speaker, speech in zip(parts[::2], parts[1::2], strict=True):
            role = f"{path.parent.name}: {' '.join(speaker.upper().split())}"
            rows.append((role, " ".join(_LINE.findall(speech))))
    if not rows:
        raise InputError(f"{paths[0]} holds no speeches. Give the plays of MIT's edition.")
    return pd.DataFrame(rows, columns=["role", "text"])


def by_role(paths: list[Path], tokens: str | None, validation: bool) -> FederatedData:
    """Tests on a fifth of the roles. For `validation`, the next fifth takes their place."""
    table = Table(NAME, speeches(paths))
    train, test, origin = group_rows(table, "role").split(_HELD_OUT)
    if validation:
        train, test, origin = train.split(2 * _HELD_OUT)
    schema = TextSchema("text", tokens or TOKEN_UNITS[0])
    return Records(NAME, train, schema, None, hides_count=False).beside(test, origin, lenient=False)
