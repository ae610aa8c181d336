"""A finished model's scores: beside the constant's, with intervals, and for whom it does worst."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.runs.scoring.predictions import Predictions

_RESAMPLES = 400
_FEWER_RESAMPLES, _MANY_EXAMPLES = 100, 50_000
_SIZE_GROUPS = 3
# A smaller share of the constant's loss is no gain, however sure it is.
_LEAST_GAIN = 1e-3


def appraise(model: Predictions, owners: np.ndarray | None) -> dict[str, Any]:
    """Returns keys of the summary. Without `owners`, each test example stands for a client."""
    constant, has_clients = model.constant(), owners is not None
    owners = np.arange(len(model.losses)) if owners is None else owners
    resamples = [(model.scores(w), constant.scores(w)) for w in _resampled(owners)]
    ours, theirs = (pd.DataFrame(side) for side in zip(*resamples, strict=True))
    gains = [1 - ours[model.loss_name] / theirs[model.loss_name] - _LEAST_GAIN]
    if "accuracy" in ours:
        # An overconfident model can be right far more often, and still have the larger loss.
        gains.append(ours["accuracy"] - theirs["accuracy"])
    groups = [("class", name, rows) for name, rows in model.classes().items()]
    groups += _client_groups(model, owners) if has_clients else []
    return as_json(
        model.scores()
        | {
            "mean_of": model.mean_of,
            "constant": constant.scores(),
            "intervals": ours.quantile([0.025, 0.975]).to_dict("list"),
            "test_examples": len(owners),
            "test_clients": int(owners.max()) + 1 if has_clients else None,
            "learnt_nothing": not any(gain.quantile(0.025) > 0 for gain in gains),
            "groups": [
                {"by": by, "name": name, "examples": int(rows.sum())}
                | model.scores(rows)
                | {"constant": constant.scores(rows)}
                for by, name, rows in groups
            ],
            "curves": model.curves(),
        }
    )


def _resampled(owners: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the examples' weights when the clients are drawn again, with replacement."""
    rng, clients = np.random.default_rng(0), owners.max() + 1
    for _ in range(_RESAMPLES if len(owners) < _MANY_EXAMPLES else _FEWER_RESAMPLES):
        yield np.bincount(rng.integers(clients, size=clients), minlength=clients)[owners]


def _client_groups(model: Predictions, owners: np.ndarray) -> list[tuple[str, str, np.ndarray]]:
    sizes = np.bincount(owners)
    thirds = np.searchsorted(np.quantile(sizes, np.arange(1, _SIZE_GROUPS) / _SIZE_GROUPS), sizes)
    groups = []
    for third in np.unique(thirds):
        ends = dict.fromkeys(f"{end(sizes[thirds == third]):,}" for end in (np.min, np.max))
        groups.append(("client size", " to ".join(ends), (thirds == third)[owners]))
    by_loss = np.argsort(-np.bincount(owners, model.losses) / sizes, kind="stable")
    worst = by_loss[: math.ceil(len(sizes) / 10)]
    return [*groups, ("clients", "worst tenth", np.isin(owners, worst))]


def as_json(value: Any) -> Any:
    """Returns plain values, with None for a number that isn't finite."""
    if isinstance(value, dict):
        return {name: as_json(each) for name, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return [as_json(each) for each in value]
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else None
    return value
