"""The factory's state, which knows the rules that made it, and how to find it in a larger one."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import tensorflow_federated as tff

from tff_clientdp.learning.mechanism import Mechanism, MechanismState


class FactoryState(NamedTuple):
    """The aggregator's state. With a seed it holds the noise key, so keep it secret."""

    mechanism: MechanismState
    sum: Any


@dataclasses.dataclass(frozen=True)
class Rules:
    """All that ε needs to know of a factory."""

    mechanism: Mechanism
    is_seeded: bool
    unchecked_sum: str | None


class Aggregator(NamedTuple):
    """One factory's part of a state. `rules` is None if the state has lost its class."""

    rules: Rules | None
    rounds_done: int
    key: tuple[int, ...]


@functools.cache
def state_class(rules: Rules) -> Any:
    """Returns a twin of `FactoryState` that carries `rules`.

    They ride on the class, which TFF keeps through every process. A further field would stop
    saved states from loading, as TFF wants the same name and fields.
    """
    new_class: Any = collections.namedtuple
    twin = new_class("FactoryState", FactoryState._fields)
    twin.rules = rules
    twin.__reduce__ = lambda state: (_restored, (rules, *state))
    return twin


def _restored(rules: Rules, *members: Any) -> Any:
    return state_class(rules)(*members)


def aggregators_in(state: Any, rules: Rules | None = None) -> Iterator[Aggregator]:
    """Yields every factory's state at any depth, known by its members' names."""
    members = _members(state)
    if members.keys() >= {"rounds_done", "clip_norm", "key"}:
        yield Aggregator(rules, int(members["rounds_done"]), tuple(map(int, members["key"])))
        return
    own = getattr(type(state), "rules", None)
    for member in members.values():
        yield from aggregators_in(member, own if isinstance(own, Rules) else None)


def holds_tffs_own_release(state: Any) -> bool:
    """Whether it holds the state of TFF's quantile estimate or of TFF's private aggregator."""
    members = _members(state)
    return bool(members.keys() & {"current_estimate", "dp_event"}) or any(
        map(holds_tffs_own_release, members.values())
    )


def _members(state: Any) -> Mapping[Any, Any]:
    if isinstance(state, Mapping):
        return state
    if isinstance(state, tff.structure.Struct):
        elements = enumerate(tff.structure.iter_elements(state))
        return {name or index: member for index, (name, member) in elements}
    if isinstance(state, list | tuple):
        return dict(zip(getattr(state, "_fields", range(len(state))), state, strict=True))
    if attrs.has(type(state)):
        return attrs.asdict(state, recurse=False)
    if dataclasses.is_dataclass(type(state)):
        return {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    return {}
