"""A clip norm for each layer, so that no layer's update crowds out the others.

The whole update is then within the Euclidean norm of those, and every layer gets the noise for
that. A layer is one tensor of weights.
"""

import math
from dataclasses import dataclass
from typing import Any

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping.adaptive import AdaptiveClipping
from tff_clientdp.privacy.clipping.fixed import FixedClipping
from tff_clientdp.privacy.clipping.rule import Array, Released, check_clip_norm
from tff_clientdp.privacy.schedules import Schedule, as_schedule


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
