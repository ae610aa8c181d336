"""Random directions for canary clients, orthogonal so that no canary hides another."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy import stats

from tff_clientdp.errors import check_count

MIN_CANARIES = 20
MAX_CANARIES = 100_000
# An absent canary costs no training, and rare false positives are what bound a large ε.
_ABSENT_PER_PRESENT = 10
WIDTH = 16


@dataclass(frozen=True, eq=False)
class Canaries:
    """Canary i points along row i % 16 of `basis`, in row i // 16 of two tensors.

    It points forwards in one and backwards in the other. So it gains from clipping by tensor or
    by value, and from noise that the two tensors share.
    """

    basis: np.ndarray
    blocks: int
    present: np.ndarray

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator, least_absent: int = 0) -> Canaries:
        count = check_count("canaries", count, at_least=MIN_CANARIES, at_most=MAX_CANARIES)
        blocks = math.ceil((count + max(count * _ABSENT_PER_PRESENT, least_absent)) / WIDTH)
        basis = (stats.ortho_group.rvs(WIDTH, random_state=rng) / math.sqrt(2)).astype(np.float32)
        return cls(basis, blocks, rng.choice(blocks * WIDTH, count, replace=False))

    def direction(self, canary: int) -> tuple[np.ndarray, np.ndarray]:
        forwards = np.zeros([self.blocks, WIDTH], np.float32)
        forwards[canary // WIDTH] = self.basis[canary % WIDTH]
        return forwards, -forwards

    def project(self, tensors: np.ndarray) -> np.ndarray:
        """Returns how far the two tensors reach along each canary's direction."""
        forwards, backwards = np.reshape(tensors, [2, self.blocks, WIDTH]).astype(float)
        return ((forwards - backwards) @ self.basis.T).ravel()

    def split(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores of the present canaries, and those of the absent ones."""
        return scores[self.present], np.delete(scores, self.present)
