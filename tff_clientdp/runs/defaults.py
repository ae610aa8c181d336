"""The defaults that fill in a run's settings. They follow from public and released values alone."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.evaluation.estimates import SCORES
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.accounting.spending import capacity, default_delta, is_sampled, spent
from tff_clientdp.privacy.allocation import CALIBRATION
from tff_clientdp.privacy.choices import PART_FIELDS, parts_of
from tff_clientdp.privacy.clipping import CLIPPINGS, Clipping
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, Allowance, Plan
from tff_clientdp.runs import network_recipe, table_recipe
from tff_clientdp.runs.declaration import declared
from tff_clientdp.runs.scatter_recipe import needs_coarse_features, scatter_recipe, signal_of
from tff_clientdp.runs.settings import MODELS, SCHEDULES, FilledSettings, Settings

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
    if data is not None and data.vocabulary and settings.model == "linear":
        # Words are too many for a table of their contexts.
        settings = replace(settings, model="rnn" if data.vocabulary.unit == "words" else "ngram")
    if data is not None and network_recipe.applies(settings):
        plan = plan_for(_filled(settings, clients, {}), clients, data)
        return _filled(settings, clients, network_recipe.server_defaults(settings, plan))
    # A stored run has its settings already, and may lack the survey.
    is_table = bool(data and data.encoding and data.encoding["version"] > 1)
    if data is None or not table_recipe.applies(settings, is_table) or data.survey is None:
        return _filled(settings, clients, {})
    recipe = table_recipe.privacy_defaults(settings)
    plan = plan_for(_filled(settings, clients, recipe), clients, data)
    return _filled(settings, clients, recipe | table_recipe.training_defaults(settings, plan, data))


def _filled(settings: Settings, clients: int, recipe: dict[str, Any]) -> FilledSettings:
    given = {name: value for name, value in vars(settings).items() if value is not None}
    values = {name: each.default for name, each in declared(Settings).items()}
    rule = example_rule(settings.clipping or values["clipping"])
    values |= {name: getattr(rule, field) for name, field in rule.fields.items()}
    values |= _derived(settings, rule, clients) | recipe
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
    if "max_dropouts" in parts.noise.fields:
        cohort = np.max(
            values["clients_per_round"] or np.multiply(values["sampling_rate"], clients)
        )
        if settings.max_dropouts is None:
            values["max_dropouts"] = _rarely_passed(cohort, values["client_dropout"])
        elif settings.max_dropouts < (expected := cohort * values["client_dropout"]):
            warnings.warn(
                f"About {expected:,.3g} clients a round will drop out, which is above "
                "max_dropouts. So about half of the rounds, or more, will release nothing.",
                stacklevel=4,
            )
    return FilledSettings(**values)


def _rarely_passed(cohort: float, dropout: float) -> int:
    """Returns a number of dropouts that is three deviations above their mean."""
    most = cohort * dropout + 3 * math.sqrt(cohort * dropout * (1 - dropout))
    return max(min(math.ceil(most), round(cohort) - 1), 0)


def example_rule(clipping: str | Clipping) -> Clipping:
    """Returns the rule, at its own defaults if it is only named."""
    return CLIPPINGS[clipping]() if isinstance(clipping, str) else clipping


def has_guarantee(settings: Settings | FilledSettings) -> bool:
    rule = example_rule(settings.clipping or "fixed")
    return not rule.no_guarantee and 0 not in np.ravel([settings.noise_multiplier]).tolist()


def warn_of_unused(runs: Sequence[Settings]) -> None:
    """Warns of each setting that is given, but that the rules of all the runs pass over."""
    noising = {"epsilon", "noise_multiplier", "delta", "correlation", "trust"}
    optional = noising.union(*(kind.fields for kind in CLIPPINGS.values()))
    unused = {name for run in runs for name in optional if getattr(run, name) is not None}
    rules = [with_defaults(replace(run, correlation=None, trust=None), 1).rule for run in runs]
    for rule in rules:
        unused -= {*rule.fields, *(noising if rule.bounds_updates else ())}
    if unused:
        names = " or ".join(dict.fromkeys(rule.name for rule in rules))
        warnings.warn(f"Clipping {names} doesn't use {', '.join(sorted(unused))}.", stacklevel=3)
    passed_over = {name for run in runs for name in PART_FIELDS if getattr(run, name) is not None}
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
) -> Plan:
    """Returns the plan of all that a run on `data` releases.

    Args:
        done: For an extension, the rounds and the releases that have been made.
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
    budget = max(least, spent(plan).epsilon)
    whole, scores = _capacity(plan, budget), ()
    if data.protected and (cost := whole - plan.cost(HELD_OUT)) > 1e-4 * whole:
        scores = (Allowance(SCORES, HELD_OUT, cost),)  # type: ignore[assignment]
    last = (each._replace(after_round=plan.rounds) for each in (*calibration, *scores))
    return replace(plan, allowances=(*made, *last), budget=budget)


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


def _derived(settings: Settings, rule: Clipping, clients: int) -> dict[str, Any]:
    delta = settings.delta or default_delta(clients)
    values: dict[str, Any] = {
        "rounds": 50,
        "delta": delta,
        "clients_per_round": min(clients, round(3 * math.sqrt(clients))),
        "hidden": [64] if settings.model in ("mlp", "rnn", "transformer") else None,
    }
    worth = parts_of(settings.sampling, settings.choices).noise.clients_worth(clients)
    if settings.model == "scatter":
        facts = worth, settings.epsilon or DEFAULT_EPSILON, delta
        # Only a constant norm can take the long steps that it then scales to one length.
        is_constant = settings.clipping is None or rule.is_constant
        values |= scatter_recipe(*facts, clipping="fixed" if is_constant else "adaptive")
        values |= {"clients_per_round": None, "coarse_features": needs_coarse_features(*facts)}
    if rate := network_recipe.CLIENT_LEARNING_RATES.get(str(settings.model)):
        values["client_learning_rate"] = rate
    if network_recipe.applies(settings):
        budget = settings.epsilon or DEFAULT_EPSILON
        values |= network_recipe.first_defaults(settings, clients, signal_of(worth, budget, delta))
    if settings.model not in MODELS:
        values["loss"] = "compiled"
    if settings.client_optimizer in ("adam", "nesterov"):
        values["client_momentum"] = 0.9
    if settings.client_optimizer in ("adam", "rmsprop"):
        values["client_learning_rate"] = 0.001
    if settings.server_optimizer == "adam":
        values |= {"server_learning_rate": 0.03, "server_momentum": 0.9}
    return values
