"""Turns text into token numbers, and back."""

from __future__ import annotations

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.sums import FEW_CLIENTS
from tff_clientdp.tables.pretrained.pins import CONFIG, TOKENIZER, Pin, Role, settings_in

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

    # The token around each text, the label that doesn't count, and the first that can be written.
    end, padding, first_written = BREAK, PADDING, BREAK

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

    @property
    def window(self) -> int:
        return 16 if self.unit == "words" else 48

    def to_json(self, is_shared: bool = True) -> dict[str, Any]:
        return asdict(self)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens, BREAK + 1)}


LANGUAGE_MODEL = Role(
    "pretrained model", "pretrained", "distilbert/distilgpt2", TOKENIZER, takes_onnx=False
)


@dataclass(frozen=True, repr=False)
class PretrainedVocabulary:
    """A pretrained model's own tokens. They are public, so nothing is learnt of them."""

    pin: Pin

    unit, tokens, window = "pretrained", (), 32
    padding, first_written = -1, 0

    def __repr__(self) -> str:
        return f"PretrainedVocabulary({self.pin.sha256})"

    def __len__(self) -> int:
        return self._config["vocab_size"]

    @property
    def end(self) -> int:
        return int(np.ravel(self._config["eos_token_id"])[0])

    def encode(self, text: str) -> list[int]:
        plain = text.encode(errors="replace").decode()
        found = self._tokenizer.encode(plain, add_special_tokens=False).ids
        return [number for number in found if number < self._config["vocab_size"]]

    def decode(self, numbers: Sequence[int]) -> str:
        parts = itertools.groupby(numbers, self.end.__eq__)
        return "".join(
            "\n" if is_end else self._tokenizer.decode([*part]) for is_end, part in parts
        )

    def to_json(self, is_shared: bool = True) -> dict[str, Any]:
        return {"pretrained": self.pin.to_json() | ({"folder": None} if is_shared else {})}

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        config = settings_in(self.pin.paths(LANGUAGE_MODEL), CONFIG)
        if None in (config.get("vocab_size"), config.get("eos_token_id")):
            raise InputError(
                "The pretrained model has no token that ends a text. Give a causal language model, "
                f"such as {LANGUAGE_MODEL.example}."
            )
        return config

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        try:
            found = tokenizers.Tokenizer.from_buffer(
                self.pin.paths(LANGUAGE_MODEL)[TOKENIZER].read_bytes()
            )
        except ValueError as error:
            raise InputError(f"The pretrained model's tokenizer can't be read: {error}") from None
        found.no_truncation()
        found.no_padding()
        # A text that spells a special token is still only text.
        found.encode_special_tokens = True
        return found


AnyVocabulary = Vocabulary | PretrainedVocabulary


def vocabulary_of(stored: Mapping[str, Any]) -> AnyVocabulary:
    if "pretrained" in stored:
        return PretrainedVocabulary(Pin(**stored["pretrained"]))
    return Vocabulary(stored["unit"], tuple(stored["tokens"]))


def split(text: str, unit: str) -> Sequence[str]:
    """Words are taken in lower case, and any run of spacing as one space."""
    text = unicodedata.normalize("NFC", text)
    return _WORD.findall(text.casefold()) if unit == "words" else re.sub(r"\s+", " ", text)
