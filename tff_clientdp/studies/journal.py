"""A search's secret record, from which it resumes: its draws, and how far it has come."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tff_clientdp.errors import InputError
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.records import (
    FORMAT,
    SEARCH_FILE,
    STUDY_FILE,
    SUMMARY_FILE,
    read_json,
)


@dataclass
class Journal:
    """Once the winner is published, only `asked` is kept.

    Attributes:
        asked: All that makes it this search and no other, as JSON values.
        draws: Each run's place in the grid.
        done: How many of them have ended.
        best: The number of the best of those, whose rank is `rank`.
        failure: The first failed run's message.
    """

    asked: dict[str, Any]
    draws: list[int]
    done: int = 0
    best: int | None = None
    rank: list[float] | None = None
    failure: str | None = None

    @property
    def is_published(self) -> bool:
        return not self.draws

    @classmethod
    def read(cls, folder: Path) -> Journal | None:
        """Returns the search in `folder`, if one has started there, and refuses other runs."""
        if not (folder / SEARCH_FILE).exists():
            held = (SUMMARY_FILE, STUDY_FILE, storage.CHECKPOINT, storage.BACKUP)
            if any((folder / name).exists() for name in held):
                raise InputError(f"{folder} holds other runs. Give a search a folder of its own.")
            return None
        kinds = {"asked": dict, "draws": list[int], "done": int, "best": int | None}
        kinds |= {"rank": list[float] | None, "failure": str | None}
        stored = read_json(folder / SEARCH_FILE, **kinds)
        return cls(**{name: stored[name] for name in kinds})

    def check(self, asked: dict[str, Any], folder: Path) -> None:
        """Refuses another search."""
        # Without a run's checkpoint, the encoding of a search that had no such key is unknown.
        unknown = ["data"] if "is_protected" not in self.asked and self.is_published else []
        if changed := [n for n in asked if asked[n] != self.asked.get(n) and n not in unknown]:
            raise InputError(
                f"{folder} holds a search that differs in its {changed[0]}. Repeat the first "
                "command to resume it. Another folder makes another search, with an ε of its own."
            )

    def save(self, folder: Path | None) -> None:
        if folder:
            storage.make_private_folder(folder)
            storage.write_json(folder / SEARCH_FILE, {"format": FORMAT, **asdict(self)}, 0o600)
