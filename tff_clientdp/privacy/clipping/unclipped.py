"""Plain federated averaging, to compare with."""

import math
from dataclasses import dataclass
from typing import Any

from tff_clientdp.privacy.clipping.rule import Array, Clipping, Released


@dataclass(frozen=True)
class NoClipping(Clipping):
    """Averages over the clients who came, who count themselves. A round with none is skipped."""

    name = "none"
    sentence = "Updates are not clipped."
    bounds_updates = False
    no_guarantee = "Updates are neither clipped nor noised, so there is no privacy guarantee."

    def first_clip_norm(self, layers: int) -> float:
        return math.inf

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return 1.0, 1.0

    def denominator(self, expected_cohort: Array, statistics: Array) -> Array:
        return statistics[0]
