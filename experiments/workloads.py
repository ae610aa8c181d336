"""The benchmark's workloads. It imports only NumPy, since pfl runs in another environment."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

IMAGES = 60_000
CLIP_NORM, NOISE_MULTIPLIER, LEARNING_RATE = 1.0, 1.0, 0.1


class Workload(NamedTuple):
    hidden: tuple[int, ...] | None  # None is the small CNN
    cohort: int
    examples: int
    batch_size: int
    epochs: int

    @property
    def clients(self) -> int:
        return IMAGES // self.examples

    def flops(self) -> float:
        """Returns the matrix work in one client's plain backpropagation; NaN for the CNN."""
        if self.hidden is None:
            return float("nan")
        widths = np.array([784, *self.hidden, 10])
        weights = widths[:-1] * widths[1:]
        # The first layer needs no gradient for its inputs.
        return 2.0 * self.examples * self.epochs * (3 * weights.sum() - weights[0])


WORKLOADS = {
    "paper": Workload((600, 100), cohort=30, examples=600, batch_size=60, epochs=4),
    "cross-device": Workload((64,), cohort=300, examples=20, batch_size=10, epochs=1),
    "cnn": Workload(None, cohort=100, examples=100, batch_size=20, epochs=1),
}


def images() -> tuple[np.ndarray, np.ndarray]:
    """Returns noise in MNIST's shape. Speed doesn't depend on what the images show."""
    rng = np.random.default_rng(0)
    return rng.random((IMAGES, 28, 28, 1), np.float32), rng.integers(
        10, size=IMAGES, dtype=np.int32
    )


def median_seconds(run_round: Callable[[], object], seconds: float) -> float:
    """Warms up for a round, then times at least one round and at least `seconds`."""
    run_round()
    times: list[float] = []
    while not times or sum(times) < seconds:
        began = time.perf_counter()
        run_round()
        times.append(time.perf_counter() - began)
    return float(np.median(times))
