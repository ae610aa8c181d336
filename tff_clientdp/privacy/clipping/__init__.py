"""The clipping rules, by name."""

import dataclasses
from typing import Any

from tff_clientdp.privacy.clipping.built_in import (
    KINDS,
    AdaptiveClipping,
    FixedClipping,
    MedianClipping,
    NoClipping,
    ScheduledClipping,
)
from tff_clientdp.privacy.clipping.custom import CustomClipping
from tff_clientdp.privacy.clipping.rule import Clipping

_BUILT_IN: tuple[type[Clipping], ...] = (
    AdaptiveClipping,
    FixedClipping,
    *KINDS,
    ScheduledClipping,
    MedianClipping,
    NoClipping,
)
CLIPPINGS = {kind.name: kind for kind in _BUILT_IN}


def kind_named(name: str) -> type[Clipping]:
    return CLIPPINGS.get(name, CustomClipping)


def as_rule(given: Any) -> Clipping:
    """Returns a built-in rule as its own class, and any other rule behind a guard.

    A subclass of a built-in rule counts as that rule, unless it overrides one of its methods.
    """
    kind: Any = next((each for each in type(given).__mro__ if each in _BUILT_IN), None)
    if kind is not None:
        methods = [name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))]
        if all(getattr(type(given), name) is getattr(kind, name) for name in methods):
            return kind(**{f.name: getattr(given, f.name) for f in dataclasses.fields(kind)})
    return CustomClipping.of(given)
