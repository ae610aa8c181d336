"""The factory's state, which knows the rules that made it, and the ε of all such in a state."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import attrs
import numpy as np
import tensorflow_federated as tff

from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import spent, warn_if_weak
from tff_clientdp.privacy.mechanisms import USUAL_SAMPLING, check_as_drawn
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism, MechanismState
from tff_clientdp.privacy.participation import turns_in
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.schedules import MAX_ROUNDS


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


class Drawn(NamedTuple):
    """What the user says of the cohorts."""

    clients: int
    sampling: str | None
    turns: dict[str, Any]
    log: Sequence[Iterable[Hashable]] | None

    def limits(self, rounds: int) -> dict[str, Any]:
        if self.log is None:
            return self.turns
        if any(self.turns.values()) or len(self.log) != rounds:
            raise InputError(
                f"log must list each of the state's {rounds:,} rounds, empty ones too. It gives "
                "min_separation and max_participations, so leave those out."
            )
        limits = turns_in(self.log, self.clients)
        if limits["max_participations"] == 1:
            # Single turns keep any separation, even where the log is shorter than the bands.
            limits["min_separation"] = MAX_ROUNDS
        return limits


def epsilon_of(state: Any, own: Rules, drawn: Drawn, delta: float, accountant: str) -> float:
    """Returns what `ClientDPFactory.epsilon` does, for the factory whose rules are `own`."""
    all_rules, rounds = _rules_and_rounds(state, own)
    limits = drawn.limits(rounds)
    sampling = USUAL_SAMPLING if drawn.sampling is None else drawn.sampling

    def plan_of(mechanism: Mechanism) -> Plan:
        noise = mechanism.noise
        choices = limits | {"trust" if noise.by_clients else "correlation": noise}
        check_as_drawn(sampling, choices)
        return make_plan(
            clients=drawn.clients,
            clients_per_round=mechanism.clients_per_round,
            noise_multiplier=mechanism.noise_multipliers,
            rounds=max(rounds, 1),
            delta=delta,
            sampling=sampling,
            clipping=mechanism.clipping,
            accountant=accountant,
            **choices,
        ).first(rounds)

    plans = [plan_of(rules.mechanism) for rules in all_rules]
    plan = plans[0] if len(plans) == 1 else _together(plans)
    if own not in all_rules:
        # Another factory made this state. Either may be the one meant, so the worse one counts.
        plan = max(plan, plan_of(own.mechanism), key=lambda p: (bool(p.no_guarantee), spent(p)))
    if reason := plan.no_guarantee or _uncovered(state):
        nominal = spent(plan).epsilon
        _warn(reason + (f" Nominal ε: {nominal:.3f}." if math.isfinite(nominal) else ""))
        return math.inf
    if drawn.sampling is drawn.log is None:
        name = plan.participation.name
        _warn(
            f"This ε assumes {name.replace('poisson', 'Poisson')} sampling. Other cohorts, such as "
            "random ones of a fixed size, may cost far more. Say how you drew them, as in "
            f"sampling='{name}' or sampling='fixed'."
        )
    for unchecked in {rules.unchecked_sum for rules in all_rules} - {None}:
        _warn(
            f"This ε assumes that the sum_factory {unchecked} enlarges no client's vector, and "
            "keeps nothing of it for later rounds. Only TFF's own factories are checked."
        )
    # A log's cohorts were filled, whatever their planned size.
    warn_if_weak(plan, checks_turns=drawn.log is None)
    return spent(plan).epsilon


def _rules_and_rounds(state: Any, own: Rules) -> tuple[list[Rules], int]:
    found = list(aggregators_in(state))
    if not found:
        raise InputError(
            "state holds no state of a ClientDPFactory. Pass what initialize() returned, or the "
            ".state of what next() returned."
        )
    if len(found) == 1:
        return [found[0].rules or own], found[0].rounds_done
    all_rules = [aggregator.rules for aggregator in found if aggregator.rules]
    if len(all_rules) < len(found) or own not in all_rules:
        raise InputError(
            f"state holds {len(found)} private aggregators, but doesn't say which factories made "
            "them, or this is none of them. Ask one of those factories, with the state just as "
            "next() returned it."
        )
    if len(rounds := sorted({aggregator.rounds_done for aggregator in found})) > 1:
        raise InputError(
            f"state holds private aggregators that have run different numbers of rounds, {rounds}. "
            "They have one ε only if each round runs them all, on one cohort."
        )
    return all_rules, rounds[0]


def _together(plans: Sequence[Plan]) -> Plan:
    """Releases from one cohort are one Gaussian event inside the sampling: z⁻² = Σ zᵢ⁻²."""
    if len({plan.clients_per_round for plan in plans}) > 1:
        raise InputError(
            "The private aggregators in state share each cohort, but differ in clients_per_round. "
            "Give them all the expected size of the cohorts that you draw."
        )
    if len({(plan.noise, plan.participation) for plan in plans}) > 1:
        raise InputError(
            "The private aggregators in state differ in their correlation or trust, and no ε is "
            "proved for them together. Give them all the same."
        )
    with np.errstate(divide="ignore", over="ignore"):
        noise = np.sum(np.array([plan.noise_multipliers for plan in plans]) ** -2.0, axis=0) ** -0.5
    weakest = max(plans, key=lambda plan: bool(plan.no_guarantee))
    return replace(weakest, noise_multipliers=tuple(noise.tolist()))


def _uncovered(state: Any) -> str | None:
    """Says what the process releases that its aggregators' noise doesn't cover."""
    keys = [found.key for found in aggregators_in(state) if found.rules and found.rules.is_seeded]
    if len(set(keys)) < len(keys):
        return (
            "Two aggregators have the same seed, so their noise cancels in a difference and there "
            "is no privacy guarantee. Give each a factory with its own seed, or with none."
        )
    if holds_tffs_own_release(state):
        return (
            "The process also holds an adaptive threshold or a private aggregator of TFF's own. "
            "This ε can't count those, so there is no privacy guarantee. Use a constant "
            "threshold, and ClientDPFactory for every aggregator."
        )
    return None


def _warn(message: str) -> None:
    warnings.warn(message, PrivacyWarning, stacklevel=4)
