"""What makes a run this run and no other, and whether a request goes on with a stored one."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.plan import Plan, Search
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.defaults import DEFAULT_EPSILON, default_momentum, plan_for, with_defaults
from tff_clientdp.runs.protection import check_provable
from tff_clientdp.runs.settings import SCHEDULES, FilledSettings, Settings
from tff_clientdp.runs.storage.checkpoint import Checkpoint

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
) -> RunSpec:
    """Decides whether a request starts a run, resumes it, extends it, or conflicts with it.

    Args:
        data: As `prepared` gives it for a new run, or `as_stored` for the one in `saved`.
        search: The one that the run is part of.
    """
    if saved is None:
        check_provable(data, settings)
    slots, source = public_slots(data, settings), _model_file_hash(settings)
    asked = settings.as_json() | {"model_file_hash": source}
    if saved is None:
        filled = replace(with_defaults(settings, slots, data), model_file_hash=source)
        plan = plan_for(filled, slots, data)
        # A later release may optimise otherwise, so the run keeps the parts that it got.
        filled = replace(filled, **plan.choices())
    else:
        asked, filled, plan = _resumed(data, saved, settings, asked)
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
    file = Path(settings.model.rpartition(":")[0]) if isinstance(settings.model, str) else None
    if file is None or not file.is_file():
        return None
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _resumed(
    data: FederatedData, saved: Checkpoint, settings: Settings, asked: dict[str, Any]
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
    return asked, *_extended(data, saved, old, plan, asked, changed)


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
    plan = plan_for(new, planned.clients, data, done)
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
