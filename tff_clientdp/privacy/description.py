"""A plan's privacy as JSON values."""

import math
from typing import Any

from tff_clientdp.privacy.accounting.composition import composed
from tff_clientdp.privacy.accounting.events import events_of
from tff_clientdp.privacy.accounting.spending import epsilon_by_round, is_sampled, spent
from tff_clientdp.privacy.plan import TRAINING, Plan
from tff_clientdp.privacy.schedules import compact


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
