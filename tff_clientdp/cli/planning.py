"""The `epsilon` and `calibrate` commands. They import no TensorFlow unless for its accountant."""

import argparse
from collections.abc import Mapping
from typing import Any, NamedTuple

from tff_clientdp.cli.arguments import CLIENTS, PRIVACY, given
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import (
    cost_of_replacement,
    default_delta,
    delta_at,
    warn_if_weak,
)
from tff_clientdp.privacy.description import describe_privacy, finite_or_none
from tff_clientdp.report.overview import mechanism_of
from tff_clientdp.report.text import format_delta, format_epsilon
from tff_clientdp.runs.defaults import example_rule
from tff_clientdp.runs.settings import Settings


class Outcome(NamedTuple):
    text: str
    json: Mapping[str, Any]
    status: int = 0


def plan_privacy(arguments: argparse.Namespace) -> Outcome:
    if arguments.command == "calibrate" and arguments.epsilon is None:
        raise InputError("Give --epsilon, the budget, with --rounds or --noise-multiplier.")
    options = given(arguments, CLIENTS, *PRIVACY)
    # ε doesn't depend on a rule's parameters.
    rule = example_rule(Settings(clipping=options.pop("clipping", "adaptive")).clipping or "")
    if (population := options.pop("population", None)) is not None:
        if options.get("clients", 0) > population:
            raise InputError(f"There are more clients than the population of {population:,}.")
        options["clients"] = population
    options.setdefault("delta", default_delta(options.get("clients", 1)))
    plan = make_plan(clipping=rule, **options)
    warn_if_weak(plan)
    facts = describe_privacy(plan, plan.rounds)
    lines = [*_lines(facts), *filter(None, [cost_of_replacement(plan)])]
    if mechanism_of(facts) and plan.is_noised and (plan.clients > 1 or not plan.noise.by_clients):
        facts["running_sum_noise"] = finite_or_none(plan.running_sum_noise)
        lines.append(f"noise in the running sum: {plan.running_sum_noise:.4g} clip norms")
    if (epsilon := vars(arguments).get("delta_at")) is not None:
        nominal = "nominal_" if plan.no_guarantee else ""
        facts[f"{nominal}delta_at_epsilon"] = delta = delta_at(plan, epsilon)
        lines.append(f"{nominal.replace('_', ' ')}δ = {format_delta(delta)} at ε = {epsilon:g}")
    return Outcome("\n".join(lines), facts)


def _lines(facts: dict[str, Any]) -> list[str]:
    noise = facts["noise_multiplier"]
    schedule = ",".join(f"{value:g}" for value in (noise if isinstance(noise, list) else [noise]))
    method = f"{facts['accountant']} accountant, {facts['sampling']} sampling"
    terms = f"at δ = {format_delta(facts['delta'])} ({method})"
    lines = [f"noise multiplier {schedule}, {facts['rounds']:,} rounds"]
    if mechanism := mechanism_of(facts):
        lines.append(mechanism)
    if facts["epsilon"] is not None:
        lines.append(f"ε = {format_epsilon(facts['epsilon'])} {terms}")
    else:
        lines.append(facts["no_guarantee"] or "No finite ε holds at this δ.")
    if facts["nominal_epsilon"] is not None:
        lines.append(f"nominal ε = {format_epsilon(facts['nominal_epsilon'])} {terms}")
    return lines
