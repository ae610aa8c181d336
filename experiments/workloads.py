"""The benchmark's workloads. It imports only NumPy, since the peers run in other environments."""

import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

EXAMPLES, CLASSES = 60_000, 10
CLIP_NORM, NOISE_MULTIPLIER, LEARNING_RATE = 1.0, 1.0, 0.1
# The transformer's.
BLOCKS, WIDTH, HEADS, INNER_WIDTH = 2, 64, 4, 128


class Workload(NamedTuple):
    """Examples are images, unless they have `tokens` from a `vocabulary`."""

    cohort: int
    examples: int
    batch_size: int
    epochs: int = 1
    hidden: tuple[int, ...] = ()
    tokens: int = 0
    vocabulary: int = 0

    @property
    def clients(self) -> int:
        return EXAMPLES // self.examples

    def operations(self, name: str) -> int:
        """Returns those of a client's matrix products, as plain training would do them.

        Going back takes twice as many as going forward, but for the first layer of images.
        """
        if name == "CNN":
            first, rest = 26 * 26 * 9 * 8, 11 * 11 * 72 * 16 + 400 * 32 + 32 * CLASSES
        elif self.hidden:
            first, *others = map(math.prod, itertools.pairwise((784, *self.hidden, CLASSES)))
            rest = sum(others)
        else:
            block = 4 * WIDTH**2 + 2 * WIDTH * INNER_WIDTH + 2 * self.tokens * WIDTH
            by_token = {"GRU": 3 * (16 + 64) * 64, "transformer": BLOCKS * block}.get(name, 0)
            first, rest = 0, self.tokens * by_token + (64 * CLASSES if by_token else 26 * 32)
        return 2 * (2 * first + 3 * rest) * self.examples * self.epochs

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns random examples and labels. Speed doesn't depend on what they show."""
        rng = np.random.default_rng(0)
        labels = rng.integers(CLASSES, size=EXAMPLES, dtype=np.int32)
        if self.tokens:
            return rng.integers(
                self.vocabulary, size=(EXAMPLES, self.tokens), dtype=np.int32
            ), labels
        return rng.random((EXAMPLES, 28, 28, 1), np.float32), labels


WORKLOADS = {
    "paper": Workload(cohort=30, examples=600, batch_size=60, epochs=4, hidden=(600, 100)),
    "cross-device": Workload(cohort=300, examples=20, batch_size=10, hidden=(64,)),
    "CNN": Workload(cohort=100, examples=100, batch_size=20),
    "GRU": Workload(cohort=100, examples=16, batch_size=8, tokens=40, vocabulary=64),
    "embedding": Workload(cohort=300, examples=8, batch_size=8, tokens=20, vocabulary=10_000),
    "transformer": Workload(cohort=100, examples=16, batch_size=8, tokens=40, vocabulary=64),
}


def median_seconds(run_round: Callable[[], object], seconds: float) -> float:
    """Warms up for a round, then times at least one round and at least `seconds`."""
    run_round()
    times: list[float] = []
    while not times or sum(times) < seconds:
        began = time.perf_counter()
        run_round()
        times.append(time.perf_counter() - began)
    return float(np.median(times))
