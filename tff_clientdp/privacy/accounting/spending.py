"""What a plan spends. There is no accountant to keep in step: ε is a function of the plan.

Every event bounds one client's records against none, those of fixed cohorts too. So they compose
for that change, against any observer who is outside what each of them trusts.
"""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from dp_accounting import DpEvent, GaussianDpEvent, PoissonSampledDpEvent
from scipy.optimize import brentq

from tff_clientdp.errors import InputError, PrivacyWarning, check_count, check_number
from tff_clientdp.privacy.accounting import gaussian, pld, rdp
from tff_clientdp.privacy.accounting.events import (
    MAX_KINDS,
    Events,
    events_of,
    stated_epsilon,
    tf_privacy_obstacle,
)
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.privacy.plan import HELD_OUT, TRAINING, Plan
from tff_clientdp.privacy.schedules import compact

_MAX_KINDS_AT_ALL_ORDERS = 16
# Beyond this, PLD's grid is costly and the figure means nothing anyway.
_MOST_FOR_PLD = 200


class Spent(NamedTuple):
    """An upper bound on ε, and the accountant that really gave it."""

    epsilon: float
    accountant: str


class _Pooled(Events):
    """One entry stands for all the rounds of its kind."""

    @property
    def rounds(self) -> int:
        return math.ceil(sum(self.totals))


def composed(counts: Mapping[DpEvent, float], cost: float, accountant: str, delta: float) -> Spent:
    """Returns the ε of each event as often as `counts` has it, and of Gaussian releases.

    `cost` is the sum of 1/z² over those releases, for their noise multipliers z.
    """
    accountant = accountant if accountant in ("pld", "moments") else "rdp"
    if cost:
        counts = {**counts, GaussianDpEvent(1.0): counts.get(GaussianDpEvent(1.0), 0) + cost}
    return _composed_bound(_pooled(counts), accountant, delta) if counts else Spent(0.0, accountant)


def _pooled(counts: Mapping[DpEvent, float]) -> Events:
    totals = tuple(counts.values())
    return _Pooled(tuple(counts), totals, np.arange(len(counts)), np.array(totals))


@lru_cache(maxsize=8)
def _composed_bound(events: Events, accountant: str, delta: float) -> Spent:
    if accountant == "moments":
        return Spent(rdp.RenyiBound(rdp.MOMENT_ORDERS, True).epsilon(events, delta), accountant)
    is_cheap = accountant == "rdp" and len(events.kinds) <= _MAX_KINDS_AT_ALL_ORDERS
    orders = rdp.ALL_ORDERS if is_cheap else rdp.FEW_ORDERS
    loose = Spent(rdp.RenyiBound(orders).epsilon(events, delta), "rdp")
    if accountant == "rdp" or loose.epsilon > _MOST_FOR_PLD or len(events.kinds) > MAX_KINDS:
        return loose
    return min(loose, Spent(_by_pld(events, delta), "pld"))


def _by_pld(events: Events, delta: float) -> float:
    """All that is not sampled is one Gaussian release, which every client joins."""
    counts = dict(zip(events.kinds, events.totals, strict=True))
    plain = [kind for kind in counts if isinstance(kind, GaussianDpEvent)]
    separation = math.sqrt(sum(counts.pop(kind) / kind.noise_multiplier**2 for kind in plain))
    # A round that every client joins is not sampled either.
    for kind in [each for each in counts if getattr(each, "sampling_probability", None) == 1]:
        cost = counts.pop(kind) / kind.event.noise_multiplier**2
        separation = math.sqrt(separation**2 + cost)
    if not counts:
        return float(gaussian.epsilon_between(separation, delta))
    if not all(isinstance(kind, PoissonSampledDpEvent) for kind in counts):
        return math.inf
    if separation:
        whole = PoissonSampledDpEvent(1.0, GaussianDpEvent(1 / separation))
        counts[whole] = counts.get(whole, 0) + 1
    return pld.epsilon(_pooled({kind: round(count) for kind, count in counts.items()}), delta)


LARGE_EPSILON = 20
# It covers the error of a search for a capacity, and the rounding of sums of costs.
_MARGIN = 1e-6


@lru_cache(maxsize=32)
def spent(plan: Plan) -> Spent:
    """Returns the ε of all the plan's releases at its δ; inf without clipping or noise.

    The `pld` accountant gives way to `rdp` where that is tighter or PLD doesn't apply, as for
    cohorts of fixed size. Under median clipping the ε is nominal: see `Plan.no_guarantee`.

    >>> spent(Plan(100, (30,) * 11, (1.0,) * 11, delta=1e-3))
    Spent(epsilon=4.769..., accountant='pld')
    """
    check_accountant(plan)
    if plan.is_more_than_training and plan.is_noised:
        found = _with_other_releases(plan)
        budget = (plan.search or plan).budget
        return found._replace(epsilon=max(found.epsilon, budget or 0))
    if plan.rounds == 0 or not plan.is_noised:
        return Spent(math.inf if plan.rounds else 0.0, plan.accountant)
    bound = _bound(events_of(plan), plan.accountant, plan.delta)
    if plan.accountant == "tf-privacy":
        # Its statement may round the same bound down.
        return Spent(max(bound.epsilon, stated_epsilon(plan)), plan.accountant)
    return bound


def spent_together(plans: Sequence[Plan]) -> tuple[Spent, float]:
    """Returns the ε and the δ of several plans, for a client who is in all of them.

    They compose by the loosest of their accountants, so that the figure compares with their own.
    A plan that is known only to keep to its budget composes as one Gaussian release, if all of it
    is Gaussian. Otherwise its ε and δ are added, and the accountant is "sum".

    >>> half = Plan(100, (30,) * 5, (1.0,) * 5, delta=1e-3)
    >>> spent_together([half, half])
    (Spent(epsilon=4.5..., accountant='pld'), 0.001)
    """
    added = [plan for plan in plans if plan.is_more_than_training and not _is_gaussian(plan)]
    joined = [plan for plan in plans if plan not in added]
    epsilon, delta = sum(spent(plan).epsilon for plan in added), sum(p.delta for p in added)
    accountant = "sum"
    if joined:
        counts: dict[DpEvent, float] = {}
        cost = 0.0
        for plan, copies in Counter(joined).items():
            if plan.is_more_than_training:
                cost += copies * capacity(spent(plan).epsilon, plan.delta - plan.names_delta)
            elif plan.rounds:
                for kind, count in events_of(plan).counts():
                    counts[kind] = counts.get(kind, 0) + copies * count
        named = {plan.accountant for plan in joined}
        method = "moments" if "moments" in named else "pld" if named == {"pld"} else "rdp"
        # The names' share comes out of the smallest δ, while it leaves half of that.
        least, names = min(plan.delta for plan in joined), sum(p.names_delta for p in joined)
        rest = max(least - names, least / 2)
        found = composed(counts, cost * (1 + 2 * _MARGIN), method, rest)
        epsilon, delta = epsilon + found.epsilon, delta + rest + names
        accountant = accountant if added else found.accountant
    # 15 digits turn three times 1e-5 into 3e-5, which would otherwise print as 3.01e-05.
    return Spent(epsilon, accountant), float(f"{delta:.15g}")


@lru_cache(maxsize=64)
def capacity(epsilon: float, delta: float, accountant: str = "pld") -> float:
    """Returns the sum of 1/z² that Gaussian releases without sampling can have within a budget.

    >>> capacity(4.3772, 1e-5)
    1.000...
    """
    if accountant == "pld":
        apart = brentq(
            lambda x: gaussian.epsilon_between(x, delta) - epsilon, 1e-9, 1e3, xtol=1e-15
        )
        return (1 - _MARGIN) * apart**2
    is_classic = accountant == "moments"
    bound = rdp.RenyiBound(rdp.MOMENT_ORDERS if is_classic else rdp.ALL_ORDERS, is_classic)
    if (cost := bound.largest_cost(epsilon, delta)) <= 0:
        raise InputError(
            f"No noise reaches epsilon = {epsilon:g} by the {accountant} accountant. Raise "
            "epsilon or delta."
        )
    return (1 - _MARGIN) * cost


def _with_other_releases(plan: Plan) -> Spent:
    """The two groups share no client, so the dearer one gives the bound."""
    if plan.search:
        return Spent(Selection(plan.search.expected_runs).epsilon(plan.search.plans), "rdp")
    delta, counts = plan.delta - plan.names_delta, {}
    if plan.rounds:
        counts = dict(events_of(plan).counts())
    training = composed(counts, plan.cost(TRAINING), plan.accountant, delta)
    held_out = composed({}, plan.cost(HELD_OUT), "pld", delta)
    return training._replace(epsilon=plan.pure_epsilon + max(training.epsilon, held_out.epsilon))


def _is_gaussian(plan: Plan) -> bool:
    return not (plan.search or plan.pure_epsilon or is_sampled(plan))


def is_sampled(plan: Plan) -> bool:
    return not (set(plan.clients_per_round) == {plan.clients} or events_of(plan).are_gaussian)


@lru_cache(maxsize=8)
def epsilon_by_round(plan: Plan) -> np.ndarray:
    """Returns a read-only bound on ε after each round. It never falls, and ends at `spent`.

    A plan of more than training commits all of its ε before the first round.
    """
    bounds = np.full(plan.rounds, np.inf)
    noises = plan.noise_multipliers
    if plan.is_more_than_training:
        bounds[:] = spent(plan).epsilon
    elif 0 in noises:
        bounds[: noises.index(0)] = epsilon_by_round(plan.first(noises.index(0)))
    elif plan.rounds > 0 and plan.is_noised:
        total, events = spent(plan), events_of(plan)
        bounds = _renyi(total.accountant, events).epsilon_by_round(events, plan.delta)
        if plan.accountant == "pld":
            bounds = np.minimum(bounds, _tightest(events).epsilon_by_round(events, plan.delta))
        bounds[-1] = total.epsilon
        # What bounds a later round also bounds an earlier one.
        bounds = np.minimum.accumulate(bounds[::-1])[::-1]
    bounds.flags.writeable = False
    return bounds


def delta_at(plan: Plan, epsilon: float) -> float:
    """Returns the δ of all the plan's rounds at `epsilon`, as the paper tracks it."""
    epsilon = check_number("epsilon", epsilon, at_least=0)
    check_accountant(plan)
    if plan.rounds == 0:
        return 0.0
    if not plan.is_noised:
        return 1.0
    events = events_of(plan)
    if plan.accountant != "pld":
        return _renyi(plan.accountant, events).delta(events, epsilon)
    return min(
        _renyi("rdp", events).delta(events, epsilon), _tightest(events).delta(events, epsilon)
    )


def tf_privacy_epsilon(plan: Plan) -> float | None:
    """Returns TensorFlow Privacy's figure, or None where it doesn't apply or isn't installed."""
    if plan.no_guarantee or plan.is_more_than_training or tf_privacy_obstacle(plan):
        return None
    return stated_epsilon(plan) if plan.rounds > 0 else 0.0


def check_accountant(plan: Plan) -> None:
    """Refuses a plan that has no proof, or that its accountant can't follow."""
    if not (plan.is_noised and plan.rounds):
        return
    events_of(plan)
    if plan.accountant == "tf-privacy" and (why := tf_privacy_obstacle(plan)):
        raise InputError(why)


def default_delta(clients: int) -> float:
    """Returns 1e-5, or a tenth of one over the population where that is smaller."""
    return min(1e-5, 0.1 / check_count("clients", clients))


def warn_if_weak(plan: Plan, checks_turns: bool = True) -> None:
    """Warns where a plan's guarantee is true but means little. Silent where there is none."""
    if plan.no_guarantee:
        return
    if checks_turns and (
        concern := plan.participation.concern(plan.clients, plan.clients_per_round)
    ):
        _warn(concern)
    if plan.delta >= 1 / plan.clients:
        _warn(
            f"δ = {plan.delta:g} is not below 1/{plan.clients:,}, one over the number of clients. "
            "Publishing one random client's data in full would meet such a δ. "
            f"Use a delta of {default_delta(plan.clients):.2g} or less."
        )
    if (epsilon := spent(plan).epsilon) > LARGE_EPSILON:
        _warn(
            f"ε = {epsilon:.3g} promises almost nothing: it lets an observer's odds that a client "
            "took part grow by a factor of e^ε. Use more noise, fewer rounds or a lower "
            f"sampling rate. {cost_of_replacement(plan) or ''}".strip()
        )


def cost_of_replacement(plan: Plan) -> str | None:
    """Explains why a published ε for the same settings may be far smaller."""
    if (shift := plan.participation.shift) == 1 or plan.no_guarantee or not plan.rounds:
        return None
    plan = plan.training
    noises = tuple(shift * z for z in plan.noise_multipliers)
    which = f"z = {noises[0]:g}" if len(set(noises)) == 1 else f"{shift} times the noise"
    return (
        f"Under {plan.participation.name} sampling, replacing a client moves the sum by {shift}C, "
        f"for the clip norm C. Tables that assume C give the ε of {which}, which is "
        f"{spent(replace(plan, noise_multipliers=noises)).epsilon:.3g}."
    )


def _warn(message: str) -> None:
    warnings.warn(message, PrivacyWarning, stacklevel=4)


@lru_cache(maxsize=256)
def _bound(events: Events, accountant: str, delta: float) -> Spent:
    if accountant == "pld":
        tight = _tightest(events).epsilon(events, delta)
        if tight < _renyi("pld", events).epsilon(events, delta):
            return Spent(tight, "pld")
        accountant = "rdp"
    return Spent(_renyi(accountant, events).epsilon(events, delta), accountant)


def _tightest(events: Events) -> ModuleType:
    """Without sampling, the privacy loss is normal, and needs no grid."""
    return gaussian if events.are_gaussian else pld


def _renyi(accountant: str, events: Events) -> rdp.RenyiBound:
    """Returns an accountant's Rényi bound. For `pld` it is only a cheap second opinion."""
    if accountant == "moments":
        return rdp.RenyiBound(rdp.MOMENT_ORDERS, classic=True)
    if accountant == "pld":
        return rdp.RenyiBound(rdp.WHOLE_ORDERS)
    many = len(events.kinds) > _MAX_KINDS_AT_ALL_ORDERS
    return rdp.RenyiBound(rdp.FEW_ORDERS if many else rdp.ALL_ORDERS)


def describe_privacy(plan: Plan, rounds: int, has_diverged: bool = False) -> dict[str, Any]:
    """Returns what the plan's first `rounds` spend, as `--json` prints it.

    Where a run diverges depends on the clients, so such a run pays for its whole plan.
    """
    whole = spent(plan)
    so_far = _after(plan, plan.rounds if has_diverged else rounds)
    return {
        "epsilon": None if plan.no_guarantee else finite_or_none(so_far),
        "no_guarantee": plan.no_guarantee,
        "nominal_epsilon": finite_or_none(so_far) if plan.no_guarantee else None,
        "delta": plan.delta,
        "accountant": whole.accountant,
        "noise_multiplier": compact(plan.noise_multipliers[: rounds or 1]),
        "rounds": rounds,
        "sampling": plan.participation.name,
        **plan.participation.facts(rounds),
        **plan.noise.facts(),
        **(_ledger(plan, rounds) if plan.is_more_than_training and not plan.no_guarantee else {}),
    }


def _after(plan: Plan, rounds: int) -> float:
    if rounds == plan.rounds or plan.is_more_than_training:
        return spent(plan).epsilon
    return [0.0, *epsilon_by_round(plan)][rounds]


def _ledger(plan: Plan, rounds: int) -> dict[str, Any]:
    """Lists each release, with the ε that it would have on its own."""
    described: dict[str, Any] = {"training_epsilon": _after(plan.training, rounds)}
    if not plan.allowances:
        return described
    lines = [
        {
            "release": each.name,
            "clients": each.clients,
            "epsilon": each.epsilon + composed({}, each.cost, "pld", plan.delta).epsilon,
            "delta": plan.delta if each.cost else 0.0,
            "noise_multiplier": each.cost**-0.5 if each.cost else None,
        }
        for each in plan.allowances
    ]
    costs: dict[str, float] = {}
    for each in filter(lambda each: each.cost, plan.allowances):
        costs[each.name] = costs.get(each.name, 0.0) + each.cost
    training = {
        "release": "training",
        "clients": TRAINING,
        "epsilon": spent(plan.training).epsilon,
        "delta": plan.delta,
        "noise_multiplier": _as_one_release(plan),
    }
    lines.insert(sum(each.is_shared for each in plan.allowances), training)
    return described | {"ledger": lines, "ledger_noise": {n: c**-0.5 for n, c in costs.items()}}


def _as_one_release(plan: Plan) -> float | None:
    """Returns the noise multiplier of one Gaussian release that costs as much as all the rounds."""
    events = events_of(plan)
    if not plan.rounds or is_sampled(plan) or not (events.are_gaussian or events.are_poisson):
        return None
    rounds = ((getattr(kind, "event", kind), count) for kind, count in events.counts())
    return float(sum(count / event.noise_multiplier**2 for event, count in rounds) ** -0.5)


def finite_or_none(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
