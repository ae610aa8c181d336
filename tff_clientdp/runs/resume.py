"""Decides whether a request starts a run, resumes it, extends it, or conflicts with it."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.storage.checkpoint import Checkpoint, Identity
from tff_clientdp.runs.defaults import default_momentum, with_defaults
from tff_clientdp.runs.settings import SCHEDULES, Settings, plan_for

_LIMITS = ("rounds", "epsilon")
_MOST_EXTRA_NOISE = 5
_REMEDY = "Use the first settings to resume, more rounds to extend, or another folder."


def identify(data: FederatedData, settings: Settings, saved: Checkpoint | None) -> Identity:
    slots = public_slots(data, settings)
    asked, values = settings.as_json(), with_defaults(settings, slots)
    source = _model_source(settings)
    asked, values = asked | source, values | source
    if saved is None:
        plan = plan_for(values, slots)
        return Identity(asked, values, plan, data.fingerprint(), Secret.from_seed(settings.seed))
    old = saved.identity
    if old.data != data.fingerprint():
        # The old noise on new data would cancel in the difference between the two runs.
        raise InputError(
            "The folder holds a run on other data: its clients or their examples differ. Use the "
            "same data to resume, or another folder."
        )
    changed = [
        name
        for name in asked | old.asked
        if asked.get(name) != old.asked.get(name)
        and values.get(name) != old.values.get(name)
        and name != "eval_every"
    ]
    new = _extended(old, asked, changed, saved.rounds_done) if changed else old
    return replace(new, values=new.values | {"eval_every": asked["eval_every"]})


def public_slots(data: FederatedData, settings: Settings) -> int:
    """Returns the population that the plan and the defaults follow from."""
    if settings.population is None:
        return data.clients
    # Neither message gives the real number, since a sweep keeps its runs' errors.
    if data.clients > settings.population:
        raise InputError(
            f"There are more clients than the population of {settings.population:,}. Raise it to "
            "a number that you can publish, and that doesn't follow from the real one."
        )
    if data.ids_are_public:
        raise InputError(
            "population can't hide who is on the list, since so few clients were held out that "
            "one was moved. Give test data, or another test_fraction."
        )
    return settings.population


def for_model(identity: Identity, parameters: int) -> Identity:
    """Fills in the default that depends on the model's size. A resumed run has it already."""
    if identity.values["server_momentum"] is not None:
        return identity
    momentum = default_momentum(identity.plan, parameters)
    return replace(identity, values=identity.values | {"server_momentum": momentum})


def check_architecture(saved: Checkpoint, architecture: list[str]) -> None:
    if architecture != saved.architecture:
        gone = [f"was {line}" for line in saved.architecture if line not in architecture]
        new = [f"now {line}" for line in architecture if line not in saved.architecture]
        lines = "\n  ".join(gone + new) or "its layers come in another number or order"
        raise InputError(f"The folder holds a run of another model:\n  {lines}\n{_REMEDY}")


def _model_source(settings: Settings) -> dict[str, str]:
    """A model file's hash counts as a setting, so that editing the file is noticed."""
    file = Path(settings.model.rpartition(":")[0]) if isinstance(settings.model, str) else None
    if file is None or not file.is_file():
        return {}
    return {"model_file_hash": hashlib.sha256(file.read_bytes()).hexdigest()[:16]}


def _extended(old: Identity, asked: dict[str, Any], changed: list[str], done: int) -> Identity:
    """Returns the run with more rounds, which is the only change allowed."""
    conflicts = [
        n for n in changed if n not in _LIMITS and not _continues(old.plan, n, asked.get(n))
    ]
    if conflicts or (asked["rounds"] or old.plan.rounds + 1) <= old.plan.rounds:
        raise _conflict(old, asked, conflicts or changed)
    values = old.values | {name: asked[name] for name in (*_LIMITS, "noise_multiplier")}
    values |= {name: asked[name] for name in changed if asked[name] is not None}
    if values["noise_multiplier"] is None and None in (asked["rounds"], asked["epsilon"]):
        values["noise_multiplier"] = old.plan.noise_multipliers[-1]
    scheduled = any(isinstance(values[name], list) for name in SCHEDULES)
    if not (scheduled or values["rounds"] or values["epsilon"]):
        values["rounds"] = old.plan.rounds
    plan = plan_for(values, old.plan.clients, done=old.plan.first(done))
    if plan.rounds <= old.plan.rounds and plan != old.plan:
        raise _conflict(old, asked, changed)
    before, after = old.plan.noise_multipliers[-1], plan.noise_multipliers[-1]
    if values["noise_multiplier"] is None and after > _MOST_EXTRA_NOISE * before:
        raise InputError(
            f"The budget of epsilon = {values['epsilon']:g} is nearly spent: more rounds would "
            f"need a noise_multiplier of {after:g}, up from {before:g}, and ruin the model. "
            "Raise epsilon, or leave it out to go on with the same noise."
        )
    return replace(old, asked=asked, values=values, plan=plan)


def _continues(plan: Plan, name: str, value: Any) -> bool:
    """Whether `value` keeps a schedule as it was planned, and at most adds to its end."""
    if name == "noise_multiplier" and not isinstance(value, list):
        return value in (None, plan.noise_multipliers[-1])
    planned = {
        "noise_multiplier": plan.noise_multipliers,
        "clients_per_round": plan.clients_per_round,
    }
    return isinstance(value, list) and tuple(value[: plan.rounds]) == planned.get(name)


def _conflict(old: Identity, asked: dict[str, Any], names: list[str]) -> InputError:
    def difference(name: str) -> str:
        if name == "seed":
            return "seed: differs"
        was = old.plan.noise_multipliers[-1] if name == "noise_multiplier" else None
        was = was if old.values.get(name) is None else old.values[name]
        now = "not given" if asked.get(name) is None else asked[name]
        return f"{name}: was {'not given' if was is None else was}, now {now}"

    lines = "\n  ".join(map(difference, names))
    return InputError(f"The folder holds a run with other settings:\n  {lines}\n{_REMEDY}")
