"""The paper's rule, which has no guarantee."""

from dataclasses import dataclass
from typing import Any

from tff_clientdp.privacy.clipping.rule import Array, Clipping, Released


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
