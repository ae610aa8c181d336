"""A plan's privacy as JSON values."""

import math
from typing import Any

from tff_clientdp.privacy.accounting.spending import epsilon_by_round, spent
from tff_clientdp.privacy.plan import Plan


def describe_privacy(plan: Plan, rounds: int) -> dict[str, Any]:
    """Returns what the plan's first `rounds` spend, as `--json` prints it."""
    whole = spent(plan)
    so_far = whole.epsilon if rounds == plan.rounds else [0.0, *epsilon_by_round(plan)][rounds]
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
    }


def finite_or_none(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def compact(schedule: tuple[float, ...]) -> float | list[float]:
    return schedule[0] if len(set(schedule)) == 1 else list(schedule)
