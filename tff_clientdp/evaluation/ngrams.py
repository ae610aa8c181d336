"""What counting tokens achieves, as a baseline for a language model."""

import numpy as np
import pandas as pd

from tff_clientdp.data.text.vocabulary import PADDING, UNKNOWN

_DISCOUNT = 0.75


def ngram_scores(
    counted: tuple[np.ndarray, np.ndarray], scored: tuple[np.ndarray, np.ndarray], size: int
) -> dict[str, dict[str, float]]:
    """Takes windows of tokens and their labels. Each order falls back on the one below it."""
    train, test = (_rows(*pair, size) for pair in (counted, scored))
    probabilities, guesses, found = np.full(len(test), 1 / size), np.zeros(len(test)), {}
    for order in range(1, 5):
        context = f"last {order - 1}"
        counts = train.value_counts([context, "next"])
        totals = counts.groupby(context).agg(["sum", "size"]).reindex(test[context]).to_numpy()
        seen = counts.reindex(pd.MultiIndex.from_frame(test[[context, "next"]]), fill_value=0)
        mixed = (seen.to_numpy() - _DISCOUNT).clip(0) + _DISCOUNT * totals[:, 1] * probabilities
        probabilities = np.where(totals[:, 0] > 0, mixed / totals[:, 0], probabilities)
        likeliest = counts.reset_index().query(f"next != {UNKNOWN}").drop_duplicates(context)
        guess = likeliest.set_index(context)["next"].reindex(test[context]).to_numpy()
        guesses = np.where(np.isnan(guess), guesses, guess)
        found[f"{order}-gram"] = {
            "accuracy": float(np.mean(guesses == test["next"])),
            "perplexity": float(np.exp(-np.log(probabilities).mean())),
        }
    return {name: scores for name, scores in found.items() if name != "1-gram"}


def across_halves(features: np.ndarray, labels: np.ndarray, owners: np.ndarray, size: int) -> dict:
    """Counts on half of the test clients and scores on the others, reading no protected text."""
    half = owners % 2 == 0
    if half.all():
        return {}
    return ngram_scores((features[half], labels[half]), (features[~half], labels[~half]), size)


def _rows(features: np.ndarray, labels: np.ndarray, size: int) -> pd.DataFrame:
    """Numbers each token's contexts, which end at its window's start."""
    tokens, contexts = features.astype(np.int64), [np.zeros_like(labels, np.int64)]
    for back in range(3):
        earlier = np.pad(tokens, [(0, 0), (back, 0)])[:, : tokens.shape[1]]
        contexts.append(contexts[-1] * size + earlier)
    columns = {f"last {n}": each for n, each in enumerate(contexts)} | {"next": labels}
    return pd.DataFrame({name: each[labels != PADDING] for name, each in columns.items()})
