"""A user's own clipping rule."""

import hashlib
import inspect
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping.rule import Array, Clipping, Released, check_clip_norm
from tff_clientdp.user_code import from_file


class ClippingRule(Clipping):
    """Subclass this for a rule of your own, and override any of four methods.

    - `first_clip_norm(layers)`: one norm, or one for each layer.
    - `at_client(norms, released, xp)`: a scale for each layer, and any statistics or 0, from
      one client's norms by layer. It may keep no state.
    - `statistic_bound(clip_norms)`: the most that those statistics measure, as a Euclidean norm.
    - `at_server(means, released, xp)`: the next clip norm, from the statistics' noised means.

    `released` has `clip_norm` and `rounds_done`, and `xp` has NumPy's functions. Whatever the
    rule returns, updates are held to the clip norm and statistics to their bound, and both are
    noised inside the round's one event. So ε is the same as with fixed clipping.
    """

    def first_clip_norm(self, layers: int) -> float | list[float]:
        return 1.0


@dataclass(frozen=True, eq=False)
class CustomClipping(Clipping):
    """Passes on only those four methods, so that a rule has no say in anything else."""

    rule: Clipping
    description: str

    name = "custom"
    sentence = (
        "Each update is scaled by the user's own rule, and then held to the clip norm. ε includes "
        "the rule's statistics, but not any data from which its code was written."
    )

    @classmethod
    def of(cls, given: Any) -> "CustomClipping":
        """Takes a rule, its class, or FILE.py:CLASS."""
        if isinstance(given, str) and ".py:" in given:
            given = from_file(given, "clipping", "class")
        if isinstance(given, type) and issubclass(given, Clipping):
            try:
                given = given()
            except TypeError as error:
                raise InputError(f"The clipping rule can't be made by itself: {error}") from error
        if not isinstance(given, Clipping):
            raise InputError(
                "clipping must be a rule such as AdaptiveClipping() or FixedClipping(1.0), or one "
                f"of your own that subclasses ClippingRule, not {given!r}."
            )
        return given if type(given) is cls else cls(given, _describe(given))

    def first_clip_norm(self, layers: int) -> float | list[float]:
        first = np.array(self.rule.first_clip_norm(layers))
        for norm in first.ravel().tolist():
            check_clip_norm("The clipping rule's first_clip_norm", norm)
        return first.tolist()

    def statistic_bound(self, clip_norms: int) -> float:
        return self.rule.statistic_bound(clip_norms)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        try:
            scales, statistics = self.rule.at_client(norms, released, xp)
        except Exception as error:
            raise InputError(
                "The clipping rule's at_client must return scales and statistics, computed with "
                f"xp and with no `if` on a norm. It failed with: {error!r}"
            ) from error
        if not self.statistic_bound(math.prod(released.clip_norm.shape)) and _is_set(statistics):
            raise InputError("The clipping rule returns statistics, so give it a statistic_bound.")
        return scales, statistics

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        return self.rule.at_server(means, released, xp)

    def as_settings(self) -> dict[str, Any]:
        return {"clipping": self.name, "clipping_rule": self.description}


def _describe(rule: Clipping) -> str:
    """The rule's values and code count as a setting, so that an edit is noticed."""
    members = inspect.getmembers(rule, lambda m: _is_plain(m) or inspect.ismethod(m))
    own = {n: m for n, m in members if n[0] != "_" or n in vars(rule)}
    parts = [
        (name, _code_of(member) if callable(member) else member)
        for name, member in own.items()
        if not callable(member) or not str(member.__module__).startswith("tff_clientdp.")
    ]
    return f"{type(rule).__name__}, {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def _is_set(statistics: Array) -> bool:
    return not isinstance(statistics, int | float) or statistics != 0


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float | tuple | list | np.ndarray)


def _code_of(method: Any) -> tuple[object, ...]:
    code = method.__code__
    return code.co_code, code.co_names, [each for each in code.co_consts if _is_plain(each)]
