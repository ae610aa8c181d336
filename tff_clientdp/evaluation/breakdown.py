"""What only public test data can afford: scores by group, curves, and n-gram baselines."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.text import PADDING, UNKNOWN
from tff_clientdp.evaluation.scores import Terms
from tff_clientdp.privacy.statistics import ClientIndex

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


_SIZE_GROUPS, _MOST_CLASSES = 3, 20
_BINS, _ROC_POINTS = 10, 60

# By what, its name, and which examples are in it.
Group = tuple[str, str, np.ndarray]


def by_class(labels: np.ndarray, names: Sequence[str]) -> list[Group]:
    counts = np.bincount(labels, minlength=len(names))
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])
    return [("class", names[n], labels == n) for n in commonest if counts[n]]


def by_client(terms: Terms, index: ClientIndex) -> list[Group]:
    sizes, groups = index.sizes, []
    thirds = np.searchsorted(np.quantile(sizes, np.arange(1, _SIZE_GROUPS) / _SIZE_GROUPS), sizes)
    for third in np.unique(thirds):
        ends = dict.fromkeys(f"{end(sizes[thirds == third]):,}" for end in (np.min, np.max))
        groups.append(("client size", " to ".join(ends), (thirds == third)[index.owners]))
    losses = index.totals(terms.losses) / np.maximum(index.totals(terms.units), 1)
    worst = np.argsort(-losses, kind="stable")[: math.ceil(len(sizes) / 10)]
    return [*groups, ("clients", "worst tenth", np.isin(index.owners, worst))]


def scores_by_group(
    groups: list[Group], model: Terms, constant: Terms, score: Callable[..., dict[str, float]]
) -> list[dict[str, Any]]:
    return [
        {"by": by, "name": name, "examples": int(rows.sum())}
        | score(model, rows)
        | {"constant": score(constant, rows)}
        for by, name, rows in groups
    ]


def curves_of_values(labels: np.ndarray, values: np.ndarray) -> dict[str, Any]:
    errors = labels - values
    edges = np.histogram_bin_edges(np.quantile(errors, [0.005, 0.995]), 3 * _BINS)
    counts, _ = np.histogram(errors.clip(edges[0], edges[-1]), edges)
    residuals = [(edges[:-1] + edges[1:]) / 2, counts / len(errors)]
    return {"calibration": _binned(values, labels), "residuals": residuals}


def curves_of_classes(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    if probabilities.shape[1] > 2:
        is_right = probabilities.argmax(axis=1) == labels
        return {"calibration": _binned(probabilities.max(axis=1), is_right)}
    curves = {"calibration": _binned(probabilities[:, 1], labels)}
    if len(np.unique(labels)) < 2:
        return curves
    from sklearn.metrics import roc_curve  # slow to import

    roc = np.array(roc_curve(labels, probabilities[:, 1], drop_intermediate=False)[:2])
    shown = np.searchsorted(roc.sum(axis=0), np.linspace(0, 2, _ROC_POINTS))
    return curves | {"roc": roc[:, np.unique(shown.clip(max=roc.shape[1] - 1))]}


def _binned(predicted: np.ndarray, observed: np.ndarray) -> Any:
    """Returns the means of both, over tenths of the examples in order of prediction."""
    edges = np.quantile(predicted, np.linspace(0, 1, _BINS + 1)[1:-1])
    bins = np.unique(np.searchsorted(edges, predicted), return_inverse=True)[1]
    return [np.bincount(bins, each) / np.bincount(bins) for each in (predicted, observed)]
