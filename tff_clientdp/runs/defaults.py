"""The defaults that fill in a run's settings. They follow from public and released values alone."""

import contextlib
import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tff_clientdp.data.built_in import Loaded
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.schemas import TableSchema
from tff_clientdp.errors import InputError
from tff_clientdp.evaluation.scores import SCORES
from tff_clientdp.models import MODELS, spec_of
from tff_clientdp.models.spec import ADAPTIVE_RATES, Outlook, Values
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.filter import Filter
from tff_clientdp.privacy.accounting.spending import capacity, default_delta, is_sampled, spent
from tff_clientdp.privacy.clipping import CLIPPINGS, Clipping
from tff_clientdp.privacy.mechanisms import PART_FIELDS, parts_of
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, Allowance, Plan
from tff_clientdp.privacy.sums import CALIBRATION
from tff_clientdp.runs.settings import SCHEDULES, FilledSettings, Settings, declared
from tff_clientdp.tables.encoding import is_embedded_photos

DEFAULT_EPSILON = 8.0
# The squared norm of all rounds' noise, in clip norms, beyond which momentum only hurts.
# Fitted on validation splits of MNIST and Fashion-MNIST.
_BEARABLE_NOISE = 2000


def with_defaults(
    settings: Settings, clients: int, data: FederatedData | None = None
) -> FilledSettings:
    """Fills the gaps, but for the one of `default_momentum`."""
    if data is not None and data.statistics and settings.population is None:
        # δ must not follow from a noised count.
        settings = replace(settings, delta=settings.delta or default_delta(1))
    settings = replace(settings, model=model_for(settings, data))
    spec, on_table = spec_of(settings.model), data is not None and is_table(data)
    values = Values({name: value for name, value in vars(settings).items() if value is not None})
    if data is not None and data.parent and data.parent.hidden:
        values.fill(hidden=data.parent.hidden)
    values.fill(clipping=spec.usual_clipping(on_table))
    sites = {"sites": len(data.sites.names)} if data is not None and data.sites else {}
    values.fill(**sites)
    worth = parts_of(settings.sampling, settings.choices | sites).noise.clients_worth(clients)
    budget = settings.epsilon or DEFAULT_EPSILON, settings.delta or default_delta(clients)
    outlook = Outlook(clients, _signal(worth, *budget), example_rule(values["clipping"]), on_table)
    spec.fill_plan(values, outlook)
    if data is not None:
        first = _filled(settings, clients, values)
        spec.fill_steps(values, outlook, data, functools.partial(plan_for, first, clients, data))
    return _filled(settings, clients, values)


def model_for(settings: Settings, data: Loaded | None) -> Any:
    """Returns the model that `auto` stands for. Words are too many for `ngram`'s table."""
    if settings.pretrained:
        return "lora"
    if data is None or settings.model != "auto":
        return settings.model
    if data.parent:
        return data.parent.model
    if isinstance(data, ProtectedData):
        unit, arrays = getattr(data.schema, "unit", None), getattr(data.schema, "columns", {})
    else:
        unit, arrays = data.vocabulary and data.vocabulary.unit, data.array_columns
    usual = "next-character" if "characters" in arrays.values() else "linear"
    usual = "scatter" if any(kind.startswith("photos") for kind in arrays.values()) else usual
    usual = "curves" if is_table(data) else usual
    if isinstance(data, FederatedData) and data.classes and is_embedded_photos(data.encoding):
        return "head"
    return {"words": "rnn", "characters": "ngram"}.get(unit or "", usual)


def is_table(data: Loaded) -> bool:
    if isinstance(data, ProtectedData):
        return isinstance(data.schema, TableSchema)
    return bool(data.encoding and data.encoding["version"] > 1)


def _signal(clients: float, epsilon: float, delta: float) -> float:
    """Returns about clients / z, for the z at which one Gaussian release spends the budget."""
    # The conversion from zCDP, with δ scaled to bring it near the exact answer.
    tail = math.log(delta + 0.05) - math.log(delta)
    return max(clients * math.sqrt(2) * (math.sqrt(tail + epsilon) - math.sqrt(tail)), 1.0)


def _filled(settings: Settings, clients: int, recipe: dict[str, Any]) -> FilledSettings:
    given = {name: value for name, value in vars(settings).items() if value is not None}
    values = {name: each.default for name, each in declared(Settings).items()}
    rule = example_rule(recipe["clipping"])
    values |= {name: getattr(rule, field) for name, field in rule.fields.items()}
    values |= _derived(settings, clients) | recipe
    if "sampling_rate" in recipe:
        values["clients_per_round"] = None
    if "clients_per_round" in given or "sampling_rate" in given:
        values |= {"clients_per_round": None, "sampling_rate": None}
    scheduled = any(isinstance(given.get(name), tuple) for name in SCHEDULES)
    if scheduled or ("noise_multiplier" in given and "epsilon" in given and rule.bounds_updates):
        values["rounds"] = None
    if "noise_multiplier" not in given:
        values["epsilon"] = DEFAULT_EPSILON
    parts = parts_of(settings.sampling, settings.choices)
    values |= given | dict.fromkeys(parts.unused) | {"sampling": parts.participation.name}
    if not given.keys() & {"clients_per_round", "sampling_rate"}:
        usual = values["clients_per_round"] or values["sampling_rate"] * clients
        limits = parts.choices | {"rounds": values["rounds"]}
        if (cohort := parts.participation.usual_cohort(limits, clients, usual)) != usual:
            values |= {"clients_per_round": cohort, "sampling_rate": None}
    cohort = np.max(values["clients_per_round"] or np.multiply(values["sampling_rate"], clients))
    values |= parts.noise.defaults(parts.choices, cohort, values["client_dropout"])
    return FilledSettings(**values)


def example_rule(clipping: str | Clipping) -> Clipping:
    """Returns the rule, at its own defaults if it is only named."""
    return CLIPPINGS[clipping]() if isinstance(clipping, str) else clipping


def has_guarantee(settings: Settings | FilledSettings) -> bool:
    rule = example_rule(settings.clipping or "fixed")
    return not rule.no_guarantee and 0 not in np.ravel([settings.noise_multiplier]).tolist()


def warn_of_unused(runs: Sequence[Settings], data: Loaded | None = None) -> None:
    """Warns of each setting that is given, but that the rules of all the runs pass over."""
    noising = {"epsilon", "noise_multiplier", "delta", "correlation", "trust"}
    optional = noising.union(*(kind.fields for kind in CLIPPINGS.values()))
    unused = {name for run in runs for name in optional if getattr(run, name) is not None}
    on_table = data is not None and is_table(data)
    rules = [
        example_rule(run.clipping or spec_of(model_for(run, data)).usual_clipping(on_table))
        for run in runs
    ]
    for rule in rules:
        unused -= {*rule.fields, *(noising if rule.bounds_updates else ())}
    if unused:
        names = " or ".join(dict.fromkeys(rule.name for rule in rules))
        warnings.warn(f"Clipping {names} doesn't use {', '.join(sorted(unused))}.", stacklevel=3)
    passed_over = {name for run in runs for name in PART_FIELDS if run.choices[name] is not None}
    for run in runs:
        # A run that has no proof is refused in its own time.
        with contextlib.suppress(InputError):
            parts = parts_of(run.sampling, run.choices)
            passed_over -= parts.choices.keys() - parts.unused
    if passed_over:
        names = ", ".join(sorted(passed_over))
        warnings.warn(f"This sampling and noise don't use {names}.", stacklevel=3)


def plan_for(
    settings: FilledSettings,
    clients: int,
    data: FederatedData | None = None,
    done: Plan | None = None,
    budget: Filter | None = None,
) -> Plan:
    """Returns the plan of all that a run on `data` releases.

    Args:
        done: For an extension, the rounds and the releases that have been made.
        budget: A budget file's, against which noise is calibrated too.
    """
    statistics = data.statistics if data else None
    is_counted = bool(data and statistics and data.client_ids and settings.population is None)
    cohorts = settings.clients_per_round
    if is_counted and cohorts is not None:
        cohorts = np.minimum(cohorts, clients).tolist()  # The noised count may fall short.

    def planned(allowances: tuple[Allowance, ...] = (), names_delta: float = 0.0) -> Plan:
        plan = make_plan(
            clients=clients,
            clients_per_round=cohorts,
            sampling_rate=settings.sampling_rate,
            rounds=settings.rounds,
            noise_multiplier=settings.noise_multiplier,
            epsilon=settings.epsilon,
            delta=settings.delta,
            sampling=settings.sampling,
            clipping=settings.rule,
            accountant=settings.accountant,
            done=done,
            allowances=allowances,
            names_delta=names_delta,
            **settings.choices,
        )
        if budget and settings.epsilon and settings.noise_multiplier is None:
            plan = budget.with_enough_noise(plan, settings.epsilon, done.rounds if done else 0)
        return replace(plan, is_counted=done.is_counted if done else is_counted)

    if data is None or statistics is None or not has_guarantee(settings):
        return planned()
    if statistics.terms is None:
        raise InputError("This data was encoded without noise, so no run on it has a guarantee.")
    made = done.allowances if done else statistics.allowances
    before = Plan(1, (), (), settings.delta, allowances=made, names_delta=statistics.names_delta)
    least = settings.epsilon or (done and done.budget) or 0.0
    calibration: tuple[Allowance, ...] = ()
    if data.protected and settings.test_tuning != "none":
        whole = _capacity(before, least)
        room = (whole - before.cost(HELD_OUT)) / 4 if settings.epsilon else math.inf
        # Beside a population, the count is a Gaussian release, which may not decide any cost.
        known = statistics.terms.population or statistics.clients
        if (cost := min(CALIBRATION.of(whole, known), room)) > 1e-4 * whole:
            calibration = (Allowance(CALIBRATION.name, EVERYONE, cost),)
    plan = planned((*made, *calibration), statistics.names_delta)
    if statistics.terms.is_gaussian and is_sampled(plan):
        raise InputError("The count was paid for as if no run were sampled, so this has no proof.")
    # The held-out clients don't train, so the scores get all that the statistics left.
    epsilon = max(least, spent(plan).epsilon)
    whole, scores = _capacity(plan, epsilon), ()
    holds_out = data.protected and data.protected.test_fraction
    if holds_out and (cost := whole - plan.cost(HELD_OUT)) > 1e-4 * whole:
        scores = (Allowance(SCORES, HELD_OUT, cost),)  # type: ignore[assignment]
    last = (replace(each, after_round=plan.rounds) for each in (*calibration, *scores))
    return replace(plan, allowances=(*made, *last), budget=epsilon)


def _capacity(plan: Plan, epsilon: float) -> float:
    if epsilon <= plan.pure_epsilon:
        raise InputError(f"epsilon = {epsilon:g} doesn't even cover the count of the clients.")
    return capacity(epsilon - plan.pure_epsilon, plan.delta - plan.names_delta)


def default_momentum(plan: Plan, parameters: int) -> float:
    """Returns the server's momentum, which has to wait for the plan and the model's size.

    Momentum β makes steps 1 / (1 - β) times as long, the noise's too. Heavy noise damages the
    model, which lengthens the updates, which raises an adaptive clip norm and so the noise.
    """
    rounds = zip(plan.deviations.tolist(), plan.clients_per_round, strict=True)
    deviations = [multiplier / cohort for multiplier, cohort in rounds]
    noise = parameters * sum(each * each for each in deviations)  # `**` raises on overflow
    # A small population's cohorts differ too much for long steps, even without noise.
    gain = min(10, math.sqrt(plan.clients) / 5, _BEARABLE_NOISE / noise if noise else math.inf)
    return round(1 - 1 / max(gain, 1), 2)


def _derived(settings: Settings, clients: int) -> dict[str, Any]:
    """Returns the general defaults that are no plain values."""
    values: dict[str, Any] = {
        "rounds": 50,
        "delta": default_delta(clients),
        "clients_per_round": min(clients, round(3 * math.sqrt(clients))),
        "hidden": spec_of(settings.model).hidden,
    }
    if settings.model not in MODELS:
        values["loss"] = "compiled"
    if settings.client_optimizer in ("adam", "nesterov"):
        values["client_momentum"] = 0.9
    if settings.client_optimizer in ADAPTIVE_RATES:
        values["client_learning_rate"] = ADAPTIVE_RATES[str(settings.client_optimizer)]
    if settings.server_optimizer == "adam":
        values |= {"server_learning_rate": 0.03, "server_momentum": 0.9}
    return values
