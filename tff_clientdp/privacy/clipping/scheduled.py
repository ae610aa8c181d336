"""A clip norm for each round, chosen before training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from tff_clientdp.privacy.clipping.rule import Array, Clipping, Released, check_clip_norm
from tff_clientdp.privacy.schedules import Schedule, as_schedule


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
