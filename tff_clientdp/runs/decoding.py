"""Turns a model's outputs into labels, probabilities or text, where an example has several."""

from typing import Any

import numpy as np
from scipy import special

from tff_clientdp.data.text.vocabulary import BREAK, Vocabulary
from tff_clientdp.errors import check_count, check_number
from tff_clientdp.runs.scoring.predictions import as_probabilities

_LENGTH = 48  # for a model that doesn't fix its input's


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
    window = np.zeros((1, getattr(model, "input_shape", [0, 0])[1] or _LENGTH), np.float32)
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
