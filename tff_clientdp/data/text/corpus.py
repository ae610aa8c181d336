"""Clients' texts as windows of tokens, each labelled with the token that comes next."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy import sparse

from tff_clientdp.data.clients import Examples
from tff_clientdp.data.schemas import Encoded, Fitted
from tff_clientdp.data.tables.cells import as_text
from tff_clientdp.data.text.vocabulary import BREAK, PADDING, UNITS, Vocabulary, split
from tff_clientdp.errors import TooFewClientsError, check_choice
from tff_clientdp.privacy.allocation import VOCABULARY, Allocation, Share

TASK = "next-token"
_WINDOWS = {"characters": 48, "words": 16}
_VOTES = 100


@dataclass(frozen=True)
class TextSchema:
    """The texts in one column, for a language model. `tokens` is a declared vocabulary."""

    column: str
    unit: str = UNITS[0]
    tokens: list[str] | None = None

    facts = ("Each client's texts are cut into windows on their own.",)
    remedy = ("Declare a public vocabulary with --classes (classes=)", None)

    def __post_init__(self) -> None:
        check_choice("tokens", self.unit, UNITS)

    @property
    def asked(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def shares(self) -> dict[Share, float]:
        # All of ASCII is in any vocabulary of characters, so few are left to learn.
        return {} if self.tokens else {VOCABULARY: 1 if self.unit == "words" else 0.01}

    def fit(self, examples: Examples, allocation: Allocation) -> Fitted:
        if self.tokens is not None:
            listed = tuple(dict.fromkeys([*self.tokens, *" " * (self.unit != "words")]))
        elif not (listed := Vocabulary.of(self.unit, self._votes(examples, allocation)).tokens):
            raise TooFewClientsError("any word")
        return {"tokens": list(listed)}

    def encode(self, examples: Examples, fitted: Fitted, lenient: bool) -> Encoded:
        vocabulary = self.fields(fitted)["vocabulary"]
        tokens = (_joined(texts, vocabulary) for texts in self._texts_by_client(examples))
        features, labels, sizes = windows(tokens, _WINDOWS[self.unit])
        return Encoded(features, labels, np.arange(len(sizes)).repeat(sizes))

    def fields(self, fitted: Fitted) -> dict[str, Any]:
        vocabulary = Vocabulary(self.unit, tuple(fitted["tokens"]))
        return {"classes": None, "padding": PADDING, "vocabulary": vocabulary}

    def notices(self, fitted: Fitted, source: str) -> list[str]:
        learnt = f"{source}, the vocabulary has {len(fitted['tokens']):,} words."
        return [learnt] if self.unit == "words" and self.tokens is None else []

    def _votes(self, examples: Examples, allocation: Allocation) -> dict[str, float]:
        given = Vocabulary.of(self.unit, {}).tokens
        used = [
            Counter(split(" ".join(each), self.unit)) for each in self._texts_by_client(examples)
        ]
        tokens = sorted(set().union(*used))
        places = {token: place for place, token in enumerate(tokens)}
        # Votes are all but equal, so that a client with too many keeps those that it uses most.
        cells = [
            (client, places[token], 1 + 1e-9 * min(count, 100))
            for client, counts in enumerate(used)
            for token, count in counts.items()
            if allocation.sums.is_exact or token not in given
        ]
        rows, columns, values = np.reshape(cells, (-1, 3)).T
        shape = len(used), len(tokens)
        votes = sparse.csr_matrix((values, (rows.astype(int), columns.astype(int))), shape)
        cost, delta = allocation.cost(VOCABULARY), allocation.names_delta
        return allocation.sums.names(VOCABULARY.name, cost, votes, tokens, _VOTES, delta)

    def _texts_by_client(self, examples: Examples) -> list[list[str]]:
        texts: list[list[str]] = [[] for _ in examples.ids]
        cells = examples.rows.map(self.column, as_text, object)
        for owner, text in zip(examples.owners, cells, strict=True):
            if text:
                texts[owner].append(text)
        return texts


def _joined(texts: list[str], vocabulary: Vocabulary) -> list[int]:
    return [BREAK, *(n for text in texts for n in (*vocabulary.encode(text), BREAK))]


def windows(clients: Iterable[list[int]], length: int) -> tuple[np.ndarray, ...]:
    """Returns the tokens, those that follow them, and each client's number of windows."""
    pairs = []
    for tokens in clients:
        pair = np.array([tokens[:-1], tokens[1:]], np.int32)
        pair = np.pad(pair, [(0, 0), (0, -pair.shape[1] % length)], constant_values=PADDING)
        pairs.append(pair.reshape(2, pair.shape[1] // length, length))
    features, labels = np.concatenate(pairs, axis=1)
    return features.astype(np.float32), labels, np.array([pair.shape[1] for pair in pairs])
