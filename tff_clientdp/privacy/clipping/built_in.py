"""The built-in clipping rules. Adaptive clipping is that of Andrew et al. (arXiv 1905.03871).

Under a rule with a norm for each layer, a layer is one tensor of weights. The whole update is
then within the Euclidean norm of those norms, and every layer gets the noise for that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tff_clientdp.errors import InputError, check_number
from tff_clientdp.privacy.clipping.rule import Array, Clipping, Released, check_clip_norm
from tff_clientdp.privacy.schedules import Schedule, as_schedule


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


@dataclass(frozen=True)
class ScheduledClipping(Clipping):
    """Takes a clip norm for each round. The last one holds for any rounds that follow."""

    clip_norms: Schedule = 1.0

    name = "scheduled"
    sentence = "Each update is clipped to a norm that was chosen for its round before training."
    fields: ClassVar[Mapping[str, str]] = {"clip_norm": "clip_norms"}

    def __post_init__(self) -> None:
        norms = as_schedule("clip_norms", self.clip_norms)
        object.__setattr__(
            self, "clip_norms", tuple(check_clip_norm("clip_norms", c) for c in norms)
        )

    def first_clip_norm(self, layers: int) -> float:
        return as_schedule("clip_norms", self.clip_norms)[0]

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        norms = as_schedule("clip_norms", self.clip_norms)
        return xp.asarray(norms, "float64")[xp.minimum(released.rounds_done + 1, len(norms) - 1)]


@dataclass(frozen=True)
class MedianClipping(Clipping):
    """Clips to the median of the round's norms (Geyer et al., 2017).

    The median is released without noise, so this rule gives no guarantee.
    """

    name = "median"
    sentence = "Each update is clipped to the median of the round's norms."
    reads_norms = True
    no_guarantee = (
        "Median clipping releases the median norm without noise, so there is no privacy "
        "guarantee and its ε is only nominal."
    )

    def first_clip_norm(self, layers: int) -> float:
        return 1.0  # used only until the first client comes

    def from_norms(self, norms: Array, released: Released, xp: Any) -> Array:
        count = xp.size(norms)
        middle = xp.sort(norms)[(count - 1) // 2 : count // 2 + 1]
        return xp.where(count > 0, xp.mean(middle), released.clip_norm)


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


@dataclass(frozen=True)
class FixedClipping(Clipping):
    """Clips every update to one norm, chosen before training."""

    clip_norm: float = 1.0

    name = "fixed"
    sentence = "Each update is clipped to one fixed norm."
    fields: ClassVar[Mapping[str, str]] = {"clip_norm": "clip_norm"}
    is_constant = True

    def __post_init__(self) -> None:
        check_clip_norm("clip_norm", self.clip_norm)

    def first_clip_norm(self, layers: int) -> float | list[float]:
        return self.clip_norm


@dataclass(frozen=True)
class PerLayerFixedClipping(FixedClipping):
    """Takes a clip norm for each layer, or one for the whole update, to be shared out equally."""

    clip_norm: Schedule = 1.0  # type: ignore[assignment]

    name = "per-layer-fixed"
    sentence = "Each layer of an update is clipped to a fixed norm of its own."

    def __post_init__(self) -> None:
        norms = tuple(
            check_clip_norm("clip_norm", c) for c in as_schedule("clip_norm", self.clip_norm)
        )
        object.__setattr__(self, "clip_norm", norms if len(norms) > 1 else norms[0])

    def first_clip_norm(self, layers: int) -> list[float]:
        norms = as_schedule("clip_norm", self.clip_norm)
        if len(norms) not in (1, layers):
            raise InputError(
                f"clip_norm has {len(norms)} values, but an update has {layers} tensors. Give one "
                "for each, or one for the whole."
            )
        return list(norms) if len(norms) > 1 else _shared_out(norms[0], layers)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return _scales(norms, released, xp), 0.0


@dataclass(frozen=True)
class PerLayerAdaptiveClipping(AdaptiveClipping):
    """Each layer's clip norm follows a quantile of its own, from a share of the initial norm."""

    name = "per-layer-adaptive"
    sentence = (
        "Each layer of an update is clipped to a norm that a noised count of its own steers. "
        "ε includes all those counts."
    )

    def first_clip_norm(self, layers: int) -> list[float]:
        return _shared_out(self.initial_clip_norm, layers)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return _scales(norms, released, xp), self.votes(norms, released, xp)


KINDS = (PerLayerFixedClipping, PerLayerAdaptiveClipping)


def _shared_out(clip_norm: float, layers: int) -> list[float]:
    return [clip_norm / math.sqrt(layers)] * layers


def _scales(norms: Array, released: Released, xp: Any) -> Array:
    return 1 / xp.maximum(norms / released.clip_norm, 1.0)
