"""One clip norm, chosen before training."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from tff_clientdp.privacy.clipping.rule import Clipping, check_clip_norm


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
