"""Turns text into token numbers, and back."""

from __future__ import annotations

import functools
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tff_clientdp.privacy.sums import FEW_CLIENTS

PADDING, UNKNOWN, BREAK = range(3)
TOKEN_UNITS = ("characters", "words")
_MOST_TOKENS = {"characters": 500, "words": 3000}
_ASCII = " " + string.digits + string.ascii_letters + string.punctuation
_WORD = re.compile(r"\w+(?:['’]\w+)*|[^\w\s]")


@dataclass(frozen=True)
class Vocabulary:
    """`tokens` are numbered from 3. Before them come padding, any other token, and a text's end."""

    unit: str
    tokens: tuple[str, ...]

    @classmethod
    def of(cls, unit: str, votes: Mapping[str, float]) -> Vocabulary:
        """Lists what enough clients vote for and, for characters, all of ASCII's."""
        ranked = sorted(votes, key=lambda token: (-round(votes[token]), token))
        common = {
            token for token in ranked[: _MOST_TOKENS[unit]] if round(votes[token]) > FEW_CLIENTS
        }
        return cls(unit, tuple(sorted(common.union(_ASCII if unit == "characters" else ""))))

    def __len__(self) -> int:
        return BREAK + 1 + len(self.tokens)

    def encode(self, text: str) -> list[int]:
        return [self._numbers.get(token, UNKNOWN) for token in split(text, self.unit)]

    def decode(self, numbers: Sequence[int]) -> str:
        names = ("", "?", "\n", *self.tokens)
        return ("" if self.unit == "characters" else " ").join(names[n] for n in numbers)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens, BREAK + 1)}


def split(text: str, unit: str) -> Sequence[str]:
    """Words are taken in lower case, and any run of spacing as one space."""
    text = unicodedata.normalize("NFC", text)
    return _WORD.findall(text.casefold()) if unit == "words" else re.sub(r"\s+", " ", text)
