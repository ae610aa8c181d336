"""Turns a model's outputs into labels, probabilities or text, where an example has several."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import special

from tff_clientdp.data.text.corpus import windows
from tff_clientdp.data.text.vocabulary import BREAK, PADDING, Vocabulary
from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.evaluation.predictions import as_probabilities

_LENGTH = 48  # for a model that doesn't fix its input's
_TEXTS_AT_ONCE = 256


def probabilities(outputs: np.ndarray, kind: str | None, are_probabilities: bool) -> np.ndarray:
    """Values, and outputs that only the user's own loss understands, stay as they are."""
    if are_probabilities or kind in ("values", None):
        return outputs
    return special.expit(outputs) if kind == "flags" else special.softmax(outputs, axis=-1)


def labels(outputs: np.ndarray, kind: str | None, are_probabilities: bool) -> np.ndarray:
    """For one-hot labels too, it returns the classes' numbers."""
    if kind in ("tokens", "shares"):
        return outputs.argmax(axis=-1)
    found = probabilities(outputs, kind, are_probabilities)
    found = found[..., 0] if found.shape[-1] == 1 else found
    return (found > 0.5).astype(int) if kind == "flags" else found


def continuation(
    model: Any, vocabulary: Vocabulary, prompt: str, count: int, temperature: float, seed: Any
) -> str:
    from tff_clientdp.learning.features import compiled

    temperature = check_number("temperature", temperature, at_least=0)
    window = np.zeros((1, _length(model)), np.float32)
    forward, rng = compiled(lambda x: model(x, training=False), window), np.random.default_rng(seed)
    tokens = [BREAK, *vocabulary.encode(prompt)]
    for _ in range(count := check_count("tokens", count, at_most=100_000)):
        recent = tokens[-window.shape[1] :]
        window[0, : len(recent)] = recent
        # Neither padding nor the unknown token is ever written.
        shares = as_probabilities(np.asarray(forward(window))[0, len(recent) - 1])[BREAK:]
        draws = np.log(shares + 1e-300) + temperature * rng.gumbel(size=len(shares))
        tokens.append(BREAK + int(draws.argmax()))
    return vocabulary.decode(tokens[-count:])


def log_likelihoods(model: Any, vocabulary: Vocabulary, texts: Iterable[str]) -> np.ndarray:
    """Each text is cut into windows, as a client's only text would be in training."""
    from tff_clientdp.learning.features import outputs_of

    if isinstance(texts, str):
        raise InputError("Give a list of texts, not one text.")
    length, found = _length(model), []
    tokens = [[BREAK, *vocabulary.encode(text)] for text in texts]
    for start in range(0, len(tokens), _TEXTS_AT_ONCE):
        features, labels, sizes = windows(tokens[start : start + _TEXTS_AT_ONCE], length)
        shares = as_probabilities(outputs_of(model, features).reshape(labels.size, -1))
        chosen = shares[np.arange(labels.size), labels.ravel()].reshape(labels.shape)
        logs = np.where(labels == PADDING, 0, np.log(chosen + 1e-300)).sum(axis=1)
        found += np.bincount(np.arange(len(sizes)).repeat(sizes), logs, len(sizes)).tolist()
    return np.array(found)


def _length(model: Any) -> int:
    return getattr(model, "input_shape", [0, 0])[1] or _LENGTH
