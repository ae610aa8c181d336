"""What makes a run this run, whether a request goes on with a stored one, and its summary."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.evaluation.scorer import verdict
from tff_clientdp.privacy.accounting.filter import Filter
from tff_clientdp.privacy.accounting.spending import (
    describe_privacy,
    epsilon_by_round,
    finite_or_none,
    tf_privacy_epsilon,
)
from tff_clientdp.privacy.plan import Plan, Search
from tff_clientdp.privacy.schedules import compact
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.defaults import DEFAULT_EPSILON, default_momentum, plan_for, with_defaults
from tff_clientdp.runs.parents import with_ancestors
from tff_clientdp.runs.protection import check_provable
from tff_clientdp.runs.settings import SCHEDULES, FilledSettings, Settings
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.records import DIAGNOSTICS, FORMAT, Summary

# A cohort's row numbers take some 50 bytes each while they are shuffled.
MAX_ROWS_A_ROUND = 200_000_000
_LIMITS = ("rounds", "epsilon")
_MOST_EXTRA_NOISE = 5
_REMEDY = "Use the first settings to resume, more rounds to extend, or another folder."


@dataclass(frozen=True)
class RunSpec:
    """A run, but for its model and its progress.

    Attributes:
        asked: The settings as they were given, as JSON values.
        data: The data's fingerprint.
        secret: Never stored. Without a seed each start draws its own, so none can replay noise.
    """

    asked: dict[str, Any]
    settings: FilledSettings
    plan: Plan
    data: str
    secret: Secret

    def with_gaps_filled(self, values: dict[str, Any]) -> "RunSpec":
        gaps = {name: value for name, value in values.items() if self.asked.get(name) is None}
        return replace(self, settings=replace(self.settings, **gaps))

    def for_model(self, parameters: int) -> "RunSpec":
        """Fills in the default that depends on the model's size. A resumed run has it already."""
        if self.settings.server_momentum is not None:
            return self
        momentum = default_momentum(self.plan, parameters)
        return replace(self, settings=replace(self.settings, server_momentum=momentum))


def identify(
    data: FederatedData,
    settings: Settings,
    saved: Checkpoint | None = None,
    search: Search | None = None,
    budget: Filter | None = None,
) -> RunSpec:
    """Decides whether a request starts a run, resumes it, extends it, or conflicts with it.

    Args:
        data: As `prepared` gives it for a new run, or `as_stored` for the one in `saved`.
        search: The one that the run is part of.
        budget: That of the file that it is charged to.
    """
    if saved is None:
        check_provable(data, settings)
    elif settings.model == "auto" and saved.asked["model"] == "linear":
        # That was the default when the run was stored.
        settings = replace(settings, model=saved.settings["model"])
    slots, source = public_slots(data, settings), _model_file_hash(settings)
    asked = settings.as_json() | {"model_file_hash": source}
    if saved is None:
        filled = replace(with_defaults(settings, slots, data), model_file_hash=source)
        plan = plan_for(filled, slots, data, budget=budget)
        # A later release may optimise otherwise, so the run keeps the parts that it got.
        filled = replace(filled, **plan.choices())
    else:
        asked, filled, plan = _resumed(data, saved, settings, asked, budget)
    rows = max(plan.clients_per_round) / slots * data.partition.lengths.sum()
    # A user's own examples are in memory already, and their number is not public.
    if data.subject is None and rows > MAX_ROWS_A_ROUND:
        raise InputError(
            f"A round would train on more than the limit of {MAX_ROWS_A_ROUND:,} examples. Sample "
            "fewer clients a round, or give each fewer examples."
        )
    fingerprint = saved.data if saved else data.fingerprint()
    plan = replace(plan, search=search) if search else plan
    return RunSpec(asked, filled, plan, fingerprint, Secret.from_seed(settings.seed))


def public_slots(data: FederatedData, settings: Settings) -> int:
    """Returns the population that the plan and the defaults follow from."""
    return settings.population or (data.statistics or data).clients


def check_model(stored: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuses a model whose fingerprint differs in what the stored one records."""
    lines = [f"was {line}" for line in stored["layers"] if line not in now["layers"]]
    lines += [f"now {line}" for line in now["layers"] if line not in stored["layers"]]
    if stored["layers"] != now["layers"]:
        lines = lines or ["its layers come in another number or order"]
    elif "given weights" in stored:
        before, after = stored["given weights"], now["given weights"]
        lines = [f"{n} is given otherwise" for n in before | after if before.get(n) != after.get(n)]
        for name, old in stored.get("responses", {}).items():
            new = now.get("responses", {}).get(name, old)
            if not np.allclose(new, old, rtol=0, atol=1e-3 * np.abs(old).max()):
                lines.append(f"its {name} differ, at the same weights")
    if lines:
        listed = "\n  ".join(lines[:10])
        raise InputError(f"The folder holds a run of another model:\n  {listed}\n{_REMEDY}")


def _model_file_hash(settings: Settings) -> str | None:
    """It counts as a setting, so that an edit is noticed without running the file."""
    file = settings.model_file
    if file is None or not file.is_file():
        return None
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _resumed(
    data: FederatedData,
    saved: Checkpoint,
    settings: Settings,
    asked: dict[str, Any],
    budget: Filter | None,
) -> tuple[dict[str, Any], FilledSettings, Plan]:
    if data.statistics and settings.epsilon is None:
        # These defaults only tell a conflict, and on such data they need a budget.
        settings = replace(settings, epsilon=saved.plan.budget, noise_multiplier=None)
    now = with_defaults(settings, public_slots(data, settings), data)
    values = now.as_json() | {"model_file_hash": asked["model_file_hash"]}
    values |= {name: asked[name] for name in ("epsilon", "noise_multiplier") if asked[name]}
    if asked["epsilon"] is None:
        values["epsilon"] = DEFAULT_EPSILON if asked["noise_multiplier"] is None else None
    changed = [
        name
        for name in asked | saved.asked
        if asked.get(name) != saved.asked.get(name)
        and values.get(name) != saved.settings.get(name)
        and name != "eval_every"
    ]
    if conflicts := [n for n in changed if n not in _LIMITS and not _continues(saved, n, asked)]:
        raise _conflict(saved, asked, conflicts)
    old, plan = _stored_run(saved, now)
    if not changed:
        return saved.asked, old, plan
    return asked, *_extended(data, saved, old, plan, asked, changed, budget)


def _stored_run(saved: Checkpoint, now: FilledSettings) -> tuple[FilledSettings, Plan]:
    # The user's own model and rule are objects, which only the request can give.
    stored = {name: value for name, value in saved.settings.items() if name in vars(now)}
    stored |= {"model": now.model, "eval_every": now.eval_every}
    old = FilledSettings(
        **stored | ({} if isinstance(now.clipping, str) else {"clipping": now.rule})
    )
    return old, replace(saved.plan, clipping=old.rule)


def _extended(
    data: FederatedData,
    saved: Checkpoint,
    old: FilledSettings,
    planned: Plan,
    asked: dict[str, Any],
    changed: list[str],
    budget: Filter | None,
) -> tuple[FilledSettings, Plan]:
    """Returns the run with more rounds, which is the only change allowed."""
    if (asked["rounds"] or planned.rounds + 1) <= planned.rounds:
        raise _conflict(saved, asked, changed)
    if data.statistics and planned.budget and asked["epsilon"] is None:
        raise InputError(
            "This run's noise follows from what it learnt of the clients, so more rounds need a "
            "budget that is fixed first. Give a larger --epsilon (epsilon=) too."
        )
    given = [*_LIMITS, "noise_multiplier", *(name for name in changed if asked[name] is not None)]
    new, before = (
        replace(old, **{name: asked[name] for name in given}),
        planned.noise_multipliers[-1],
    )
    if new.noise_multiplier is None and None in (new.rounds, new.epsilon):
        new = replace(new, noise_multiplier=before)
    if not (new.rounds or new.epsilon or any(isinstance(vars(new)[n], tuple) for n in SCHEDULES)):
        new = replace(new, rounds=planned.rounds)
    # What was set aside for after the last round, and hasn't been released, is free again.
    released = saved.final["rounds"] if saved.final else 0
    made = tuple(each for each in planned.allowances if each.after_round <= released)
    done = replace(planned.first(saved.rounds_done), allowances=made)
    plan = plan_for(new, planned.clients, data, done, budget)
    if plan.rounds <= planned.rounds:
        if plan.training != replace(planned.training, is_extended=False):
            raise _conflict(saved, asked, changed)
        return new, planned
    after = plan.noise_multipliers[-1]
    if new.noise_multiplier is None and after > _MOST_EXTRA_NOISE * before:
        raise InputError(
            f"The budget of epsilon = {new.epsilon:g} is nearly spent: more rounds would "
            f"need a noise_multiplier of {after:g}, up from {before:g}, and ruin the model. "
            "Raise epsilon, or leave it out to go on with the same noise."
        )
    return new, replace(plan, is_extended=True)


def _continues(saved: Checkpoint, name: str, asked: dict[str, Any]) -> bool:
    """Whether the request keeps a schedule as it was planned, and at most adds to its end."""
    value, rounds = asked.get(name), len(saved.plan.noise_multipliers)
    if name == "noise_multiplier" and not isinstance(value, list):
        return value in (None, saved.plan.noise_multipliers[-1])
    planned = {
        "noise_multiplier": saved.plan.noise_multipliers,
        "clients_per_round": saved.plan.clients_per_round,
    }
    return isinstance(value, list) and tuple(value[:rounds]) == planned.get(name)


def _conflict(saved: Checkpoint, asked: dict[str, Any], names: list[str]) -> InputError:
    def difference(name: str) -> str:
        if name == "seed":
            return "seed: differs"
        was = saved.settings.get(name)
        if was is None:
            was = saved.plan.noise_multipliers[-1] if name == "noise_multiplier" else "not given"
        return f"{name}: was {was}, now {'not given' if asked.get(name) is None else asked[name]}"

    lines = "\n  ".join(map(difference, names))
    return InputError(f"The folder holds a run with other settings:\n  {lines}\n{_REMEDY}")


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
        "bytes_sent": plan.noise.bytes_sent(parameters, client_updates, done),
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
    if data.parent:
        summary |= with_ancestors(summary, data.parent)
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
