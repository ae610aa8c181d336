"""A clip norm that follows a quantile of the updates' norms (Andrew et al., 2021)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tff_clientdp.errors import check_number
from tff_clientdp.privacy.clipping.rule import Array, Clipping, Released, check_clip_norm


@dataclass(frozen=True)
class AdaptiveClipping(Clipping):
    """Moves the clip norm towards a quantile of the updates' norms (Andrew et al., 2021).

    The noised count that steers it is paid for out of `noise_multiplier`, so ε is the same as
    with fixed clipping.
    """

    initial_clip_norm: float = 0.1
    target_quantile: float = 0.5
    learning_rate: float = 0.2

    name = "adaptive"
    sentence = "Each update is clipped to a norm that a noised count steers. ε includes that count."
    fields: ClassVar[Mapping[str, str]] = {
        "clip_norm": "initial_clip_norm",
        "target_quantile": "target_quantile",
        "clip_learning_rate": "learning_rate",
    }

    def __post_init__(self) -> None:
        check_clip_norm("initial_clip_norm", self.initial_clip_norm)
        check_number("target_quantile", self.target_quantile, at_least=0, at_most=1)
        check_number("learning_rate", self.learning_rate, above=0)

    def first_clip_norm(self, layers: int) -> float | list[float]:
        return self.initial_clip_norm

    def statistic_bound(self, clip_norms: int) -> float:
        return max(self.target_quantile, 1 - self.target_quantile) * math.sqrt(clip_norms)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return 1.0, self.votes(xp.sqrt(xp.sum(norms * norms)), released, xp)

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        too_few = float(self.target_quantile) - self._unclipped_shares(means, xp)
        return released.clip_norm * xp.exp(float(self.learning_rate) * too_few)

    def measurements(self, means: Array, xp: Any) -> dict[str, Array]:
        return {"unclipped_share": xp.mean(self._unclipped_shares(means, xp))}

    def votes(self, norms: Array, released: Released, xp: Any) -> Array:
        """Votes are centred on the target, so that clients who abstain don't move the norm."""
        return xp.asarray(norms <= released.clip_norm, "float64") - float(self.target_quantile)

    def _unclipped_shares(self, means: Array, xp: Any) -> Array:
        return xp.minimum(xp.maximum(float(self.target_quantile) + means, 0.0), 1.0)
