"""Fits the map that gives a table's first features one scale in every direction."""

import numpy as np

from tff_clientdp.data.tables.encoding import RawRows
from tff_clientdp.data.tables.features import STEPS

MAX_HEAD = 512  # Further quantities are only standardised.
RIDGE = 0.1  # Keeps rare or collinear directions from being blown up.
# Finer moments would give away the other cells of a row that is alone in having some feature.
_MOMENT_STEPS = 128


def fit_whitening(test: RawRows) -> tuple[list[int], list[list[int]]]:
    """Returns the head's mean, and (covariance + RIDGE)^-½, both in units of 1 / STEPS."""
    head = min(test.width - test.buckets, MAX_HEAD)
    count, sums, products = 0, np.zeros(head), np.zeros((head, head), np.int64)
    for _, block in test.blocks():
        # Sums of whole numbers are exact, so the order of the rows can't move them.
        steps = block[:, :head].toarray().astype(np.float64) * STEPS
        count, sums = count + len(steps), sums + steps.sum(axis=0)
        products += (steps.T @ steps).astype(np.int64)
    mean = sums / count / STEPS
    variances, axes = np.linalg.eigh(_coarse(products / count / STEPS**2 - np.outer(mean, mean)))
    whitening = axes / np.sqrt(variances.clip(0) + RIDGE) @ axes.T
    centre, whitening = (np.rint(v * STEPS).astype(int) for v in (_coarse(mean), whitening))
    return centre.tolist(), whitening.tolist()


def _coarse(moments: np.ndarray) -> np.ndarray:
    return np.rint(moments * _MOMENT_STEPS) / _MOMENT_STEPS
