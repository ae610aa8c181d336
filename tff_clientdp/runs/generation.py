"""Writes and scores texts with a trained language model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tff_clientdp.backends.protocol import Saved
from tff_clientdp.data.schemas import windows
from tff_clientdp.data.text import AnyVocabulary
from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.evaluation.scores import as_probabilities

_LOGITS_AT_ONCE = 2**23


def continuation(
    network: Saved,
    vocabulary: AnyVocabulary,
    prompt: str,
    count: int,
    temperature: float,
    seed: Any,
) -> str:
    temperature = check_number("temperature", temperature, at_least=0)
    rng = np.random.default_rng(seed)
    read = network.reader((network.input_shape or [vocabulary.window])[0])
    tokens, first = [vocabulary.end, *vocabulary.encode(prompt)], vocabulary.first_written
    for _ in range(count := check_count("tokens", count, at_most=100_000)):
        shares = as_probabilities(read(tokens))[first:]
        draws = np.log(shares + 1e-300) + temperature * rng.gumbel(size=len(shares))
        tokens.append(first + int(draws.argmax()))
    return vocabulary.decode(tokens[-count:])


def log_likelihoods(network: Saved, vocabulary: AnyVocabulary, texts: Iterable[str]) -> np.ndarray:
    """Each text is cut into windows, as a client's only text would be in training."""
    if isinstance(texts, str):
        raise InputError("Give a list of texts, not one text.")
    if not (tokens := [[vocabulary.end, *vocabulary.encode(text)] for text in texts]):
        return np.zeros(0)
    (length,) = network.input_shape or [min(vocabulary.window, max(map(len, tokens)))]
    features, labels, sizes = windows(tokens, length, vocabulary.padding)
    logs, step = np.zeros(labels.shape), max(_LOGITS_AT_ONCE // (length * len(vocabulary)), 1)
    for rows in (slice(start, start + step) for start in range(0, len(labels), step)):
        shares = as_probabilities(network.outputs(features[rows]))
        logs[rows] = np.log(np.take_along_axis(shares, labels[rows, :, None], 2)[..., 0] + 1e-300)
    by_window = np.where(labels == vocabulary.padding, 0, logs).sum(axis=1)
    return np.bincount(np.arange(len(sizes)).repeat(sizes), by_window, len(sizes))
