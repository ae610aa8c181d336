"""Turns a run's plan and measurements into what may be shared of it."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.population import FederatedData
from tff_clientdp.evaluation.verdict import verdict
from tff_clientdp.privacy.accounting.spending import epsilon_by_round, tf_privacy_epsilon
from tff_clientdp.privacy.description import describe_privacy, finite_or_none
from tff_clientdp.privacy.schedules import compact
from tff_clientdp.runs.run_spec import RunSpec
from tff_clientdp.runs.storage.records import DIAGNOSTICS, FORMAT, Summary

_SHOWN = ("clip_norm", "signal_to_noise", "accuracy", "rmse", "log_loss")


def rounds_table(run_spec: RunSpec, done: int, history: Mapping[str, np.ndarray]) -> pd.DataFrame:
    plan = run_spec.plan
    epsilon = epsilon_by_round(plan)[:done].copy()
    if np.nansum(history.get("diverged", 0)):
        # Where a run stops depends on the clients, so it pays for its whole plan.
        epsilon[-1] = epsilon_by_round(plan)[-1]
    privacy = {
        "round": np.arange(1, done + 1),
        "epsilon": np.nan if plan.no_guarantee else epsilon,
        "nominal_epsilon": epsilon if plan.no_guarantee else np.nan,
    }
    shown = (*_SHOWN, *(DIAGNOSTICS if run_spec.settings.diagnostics else ()))
    shown += tuple(sorted(name for name in history if name.endswith(("_low", "_high"))))
    if plan.search:
        privacy["training_epsilon"] = epsilon_by_round(plan.training)[:done]
    table = pd.DataFrame(privacy | {name: history.get(name, np.nan) for name in shown})
    table.loc[np.equal(plan.noise_multipliers[:done], 0), "signal_to_noise"] = np.nan
    return table.replace(np.inf, np.nan)


def summarise(
    run_spec: RunSpec,
    data: FederatedData,
    rounds: pd.DataFrame,
    scores: dict[str, Any],
    *,
    parameters: int,
    statistic_bound: float,
    facts: list[str],
) -> Summary:
    plan, settings, done = run_spec.plan, run_spec.settings, len(rounds)
    # Until the end, the scores are those of the last round that was evaluated.
    is_over = done == plan.rounds or scores["diverged"]
    last = (rounds if is_over else rounds.ffill()).iloc[-1] if done else {}
    split = plan.noise.split(
        plan.noise_multipliers[done - 1], plan.clients_per_round[done - 1], statistic_bound
    )
    client_updates = round(
        plan.participation.places_filled(plan.clients, plan.clients_per_round[:done])
    )
    summary: Any = {
        "format": FORMAT,
        **describe_privacy(plan, done, scores["diverged"]),
        "tf_privacy_epsilon": tf_privacy_epsilon(plan) if done == plan.rounds else None,
        "update_noise_multiplier": split.update_multiplier,
        "count_noise_stddev": split.count_stddev,
        "planned_rounds": plan.rounds,
        "accuracy": finite_or_none(last.get("accuracy")),
        "rmse": finite_or_none(last.get("rmse")),
        "log_loss": finite_or_none(last.get("log_loss")),
        "clipping": plan.clipping.name,
        "clip_norm": finite_or_none(last.get("clip_norm")),
        "clients": plan.clients,
        "clients_per_round": compact(plan.clients_per_round[: done or 1]),
        "client_updates": client_updates,
        "parameters": parameters,
        "bytes_sent": plan.noise.bytes_an_update(parameters) * client_updates,
        "data": data.name,
        "public_facts": [_count_fact(run_spec), *data.public_facts, *facts],
        "seeded": settings.seed is not None,
        "settings": {name: value for name, value in settings.as_json().items() if name != "seed"},
        "version": version("tff-clientdp"),
        "plan": plan.to_json(),
        **({"subject": data.subject._asdict()} if data.subject else {}),
        **({"protects_everyone": True} if data.protected and not plan.no_guarantee else {}),
        **scores,
    }
    return summary | {"verdict": verdict(summary)}


def _count_fact(run_spec: RunSpec) -> str:
    plan = run_spec.plan
    if run_spec.settings.population is not None:
        return (
            f"There are {plan.clients:,} public slots. How many of them hold a client reaches "
            "these results only through noised sums, which still show its rough size."
        )
    if plan.is_counted:
        return "The number of clients is not public. A noised count stands for it in every figure."
    return f"The number of protected clients, {plan.clients:,}, is public."
