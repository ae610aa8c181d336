"""Clients' texts as windows of tokens, each labelled with the token that comes next."""

import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tff_clientdp.data.clients import Examples, TestOrigin
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.rarity import MIN_HOLDERS, Holders
from tff_clientdp.data.tables.cells import as_text
from tff_clientdp.data.text.vocabulary import BREAK, PADDING, UNITS, Vocabulary
from tff_clientdp.errors import InputError, check_choice

TASK = "next-token"
_WINDOWS = {"characters": 48, "words": 16}
_FACT = (
    "The vocabulary is public, or comes only from the test data. Each client's texts are cut into "
    "windows on their own."
)


def next_tokens(
    name: str,
    column: str,
    train: Examples,
    test: Examples,
    origin: TestOrigin,
    unit: str | None,
    public_tokens: list[str] | None = None,
) -> FederatedData:
    check_choice("tokens", unit := unit or UNITS[0], UNITS)
    texts, test_texts = (_texts_by_client(side, column) for side in (train, test))
    if public_tokens is None:
        # Ids that look alike count as one client.
        people = _texts_by_client(replace(test, owners=Holders(test, ()).owners), column)
        vocabulary = Vocabulary.fit(unit, map(" ".join, people), MIN_HOLDERS)
    else:
        vocabulary = Vocabulary(
            unit, tuple(dict.fromkeys([*public_tokens, *" " * (unit != "words")]))
        )
    if not vocabulary.tokens:
        raise InputError(
            f"No word is used by {MIN_HOLDERS} test clients. Give more test data, or a public "
            "vocabulary as the classes."
        )
    (features, labels, sizes), (test_features, test_labels, test_sizes) = (
        windows((_joined(each, vocabulary) for each in side), _WINDOWS[unit])
        for side in (texts, test_texts)
    )
    if not (len(features) and len(test_features)):
        raise InputError(
            f"In the {'test' if len(features) else 'training'} data, {column!r} holds no text."
        )
    for notice in origin.notices:
        print(f"note: {notice}", file=sys.stderr)
    lengths, test_sizes = sizes[:, np.newaxis], test_sizes[test_sizes > 0]
    return FederatedData(
        name,
        features,
        labels,
        Partition(np.arange(len(features)), lengths.cumsum(0) - lengths, lengths),
        test_features,
        test_labels,
        classes=None,
        public_facts=(train.count_fact, origin.fact, _FACT),
        test_owners=np.arange(len(test_sizes)).repeat(test_sizes) if test.has_ids else None,
        notices=origin.notices,
        ids_are_public=origin.ids_are_public,
        padding=PADDING,
        vocabulary=vocabulary,
    )


def _texts_by_client(examples: Examples, column: str) -> list[list[str]]:
    texts: list[list[str]] = [[] for _ in examples.ids]
    for owner, text in zip(
        examples.owners, examples.rows.map(column, as_text, object), strict=True
    ):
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
