"""Turns a run's plan and measurements into what may be shared of it."""

from pathlib import Path

import numpy as np
import pandas as pd

from tff_clientdp.data.population import FederatedData
from tff_clientdp.privacy.accounting.spending import epsilon_by_round, tf_privacy_epsilon
from tff_clientdp.privacy.clipping import split_noise
from tff_clientdp.privacy.description import compact, describe_privacy, finite_or_none
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.records import DIAGNOSTICS, FORMAT, RunRecord, Summary

# The columns of a checkpoint's `history`, in their order on disk.
MEASURED = ("clip_norm", "signal_to_noise", "accuracy", "rmse", *DIAGNOSTICS)


def record_of(
    checkpoint: Checkpoint, data: FederatedData, label: str, folder: Path | None
) -> RunRecord:
    plan, values = checkpoint.identity.plan, checkpoint.identity.values
    done, rounds = checkpoint.rounds_done, _rounds_table(checkpoint)
    # Until the end, the scores are those of the last round that was evaluated.
    last = (rounds if done == plan.rounds else rounds.ffill()).iloc[-1] if done else {}
    split = split_noise(
        plan.clipping, plan.noise_multipliers[done - 1], plan.clients_per_round[done - 1]
    )
    client_updates = round(sum(plan.clients_per_round[:done]))
    parameters = len(checkpoint.arrays["weights"])
    summary: Summary = {
        "format": FORMAT,
        **describe_privacy(plan, done),  # type: ignore[typeddict-item]
        "tf_privacy_epsilon": tf_privacy_epsilon(plan) if done == plan.rounds else None,
        "update_noise_multiplier": split.update_multiplier,
        "count_noise_stddev": split.count_stddev,
        "planned_rounds": plan.rounds,
        "accuracy": finite_or_none(last.get("accuracy")),
        "rmse": finite_or_none(last.get("rmse")),
        "clipping": values["clipping"],
        "clip_norm": finite_or_none(last.get("clip_norm")),
        "clients": plan.clients,
        "clients_per_round": compact(plan.clients_per_round[: done or 1]),
        "client_updates": client_updates,
        "parameters": parameters,
        "bytes_sent": 4 * parameters * client_updates,
        "data": data.name,
        "public_facts": _public_facts(data, values.get("population")),
        "seeded": values["seed"] is not None,
        "settings": {name: value for name, value in values.items() if name != "seed"},
    }
    return RunRecord(label, summary, rounds, folder)


def _public_facts(data: FederatedData, population: int | None) -> list[str]:
    if population is None:
        return list(data.public_facts)
    slots = (
        f"There are {population:,} public slots. How many of them hold a client reaches these "
        "results only through noised sums, which still show its rough size."
    )
    return [slots, *data.public_facts[1:]]


def _rounds_table(checkpoint: Checkpoint) -> pd.DataFrame:
    plan, done = checkpoint.identity.plan, checkpoint.rounds_done
    epsilon = pd.Series(epsilon_by_round(plan)[:done]).replace(np.inf, np.nan)
    privacy = {
        "round": np.arange(1, done + 1),
        "epsilon": np.nan if plan.no_guarantee else epsilon,
        "nominal_epsilon": epsilon if plan.no_guarantee else np.nan,
    }
    measured = pd.DataFrame(checkpoint.arrays["history"], columns=MEASURED)
    measured.loc[np.equal(plan.noise_multipliers[:done], 0), "signal_to_noise"] = np.nan
    table = pd.DataFrame(privacy).join(measured)
    return (
        table if checkpoint.identity.values["diagnostics"] else table.drop(columns=[*DIAGNOSTICS])
    )
