"""What every clipping rule is: a half that runs at one client, and a half at the server."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tff_clientdp.errors import InputError, check_number

# Inside these, neither a norm nor the noise can underflow or overflow in float32.
MIN_CLIP_NORM = 1e-10
MAX_CLIP_NORM = 1e10

# Float64 values, of NumPy or of TensorFlow. A rule computes on them through `xp`, which is
# `numpy` or `tf.experimental.numpy`.
Array: TypeAlias = Any


class Released(NamedTuple):
    """What is public when a round starts.

    Attributes:
        clip_norm: The rule's state: one norm, or one for each layer. The mechanism holds the
            whole update to their Euclidean norm.
    """

    rounds_done: Array
    clip_norm: Array


class Clipping:
    """A rule only proposes. Whatever it returns, the mechanism enforces the bounds that ε needs.

    Attributes:
        sentence: For the statement.
        fields: The field that each setting fills, by the setting's name.
        is_constant: Whether the clip norm is the same in every round.
        bounds_updates: If not, there is no noise either.
        reads_norms: Whether `from_norms` sets the clip norm, from every norm and without noise.
        no_guarantee: Why there is none, where either of those two breaks it.
    """

    name: ClassVar[str]
    sentence: ClassVar[str]
    fields: ClassVar[Mapping[str, str]] = {}
    is_constant: ClassVar[bool] = False
    bounds_updates: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = False
    no_guarantee: ClassVar[str | None] = None

    def first_clip_norm(self, layers: int) -> float | list[float]:
        raise NotImplementedError

    def statistic_bound(self, clip_norms: int) -> float:
        """Returns the most that one client's statistics measure, as a Euclidean norm."""
        return 0.0

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        """Returns scales for the layers and any statistics, from one update's norms by layer."""
        return 1.0, 0.0

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        """Returns the next clip norm, from the statistics' noised means."""
        return released.clip_norm

    def measurements(self, means: Array, xp: Any) -> dict[str, Array]:
        return {}

    def from_norms(self, norms: Array, released: Released, xp: Any) -> Array:
        raise NotImplementedError

    def denominator(self, expected_cohort: Array, statistics: Array) -> Array:
        """The real cohort's size would reveal a client."""
        return expected_cohort

    def as_settings(self) -> dict[str, Any]:
        values = {setting: getattr(self, field) for setting, field in self.fields.items()}
        return {"clipping": self.name, **values}


def check_clip_norm(name: str, value: object) -> float:
    if isinstance(value, list | tuple):
        raise InputError(
            f"{name} must be one number under this clipping. One for each round needs scheduled "
            "clipping, and one for each layer per-layer-fixed."
        )
    return check_number(name, value, at_least=MIN_CLIP_NORM, at_most=MAX_CLIP_NORM)
