"""Starts or resumes a run on a sealed table. All that it decides follows from noised releases."""

import json
import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from tff_clientdp.data.labels import Labels
from tff_clientdp.data.sealed import SealedTable, Unsealed, not_private
from tff_clientdp.data.tables.encoding import Encoding
from tff_clientdp.data.tables.fitting import how_read
from tff_clientdp.data.tables.table import listing, warn
from tff_clientdp.errors import InputError
from tff_clientdp.privacy import ledger as groups
from tff_clientdp.privacy.accounting.spending import default_delta
from tff_clientdp.privacy.ledger import Entry, Ledger
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs import table_recipe
from tff_clientdp.runs.defaults import DEFAULT_EPSILON, plan_for, with_defaults
from tff_clientdp.runs.everyone import purse as needs
from tff_clientdp.runs.everyone.books import SCORES, TRAINING, TUNING, Books, cost_of
from tff_clientdp.runs.everyone.cases import Cases
from tff_clientdp.runs.everyone.fitting import TooFewClientsError, fit
from tff_clientdp.runs.everyone.limits import refuse_unproved
from tff_clientdp.runs.everyone.purse import Purse
from tff_clientdp.runs.everyone.survey import learn_baseline, learn_survey
from tff_clientdp.runs.identity import OTHER_DATA, Identity, conflict, stored_run
from tff_clientdp.runs.settings import FilledSettings, Settings
from tff_clientdp.runs.storage.checkpoint import Checkpoint

# Below the first signal, not even the constant is reliable. Below the second, little else is.
_LEAST_SIGNAL, _WEAK_SIGNAL = 50, 200
_CURVE_POINTS = 5
_DECLARE = (
    "Declare what is public with --public FILE (public=): the label's classes or range, and each "
    'column\'s range or categories, as in {"classes": ["no", "yes"], "columns": {"age": '
    '{"range": [18, 90]}, "city": {"categories": ["Oslo", "Rome"]}}}.'
)


def open_sealed(
    table: SealedTable, settings: Settings, saved: Checkpoint | None
) -> tuple[Unsealed, Identity]:
    refuse_unproved(settings)
    if saved is not None:
        return _resumed(table, settings, saved)
    secret, slots = Secret.from_seed(settings.seed), settings.population
    budget = Ledger(
        settings.epsilon or DEFAULT_EPSILON, settings.delta or default_delta(slots or 1)
    )
    # Bad settings are refused before anything is spent.
    _planned(settings, budget, slots or 1, {})
    purse = Purse(budget, secret, len(table.examples.ids), slots)
    try:
        if purse.signal < _LEAST_SIGNAL and not _declares_all(table):
            raise TooFewClientsError("an encoding")
        return _started(table, settings, purse, secret)
    except TooFewClientsError as error:
        # Where a run stops follows from its releases, so only the whole budget is proved.
        raise InputError(
            f"There are too few clients, about {purse.clients:,} by a noised count, to learn "
            f"{error} at epsilon = {budget.epsilon:g}. {_DECLARE} Or raise --epsilon. Finding "
            f"this out spent ε = {budget.epsilon:g} at most, and another run spends again."
        ) from None


def _started(
    table: SealedTable, settings: Settings, purse: Purse, secret: Secret
) -> tuple[Unsealed, Identity]:
    salt, slots = secret.generator("held out").bytes(32), settings.population or purse.clients
    # Encoding the rows will give these warnings once.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        labels, encoding, shape = fit(table, purse)
    data = table.unsealed(encoding, labels, salt)
    with not_private():
        if settings.population and data.clients > slots:
            warn(f"There are more clients than the population of {slots:,}. All of them train.")
        cases = Cases(data)
        baseline = learn_baseline(purse, cases)
        survey = None
        if table_recipe.applies(settings, data):
            survey = learn_survey(purse, cases, baseline, shape, 1 - table.test_fraction, slots)
    ledger, recipe = purse.ledger(), table_recipe.privacy_defaults(settings) if survey else {}
    if (settings.test_tuning or ("scale" if survey else "none")) != "none":
        ledger = ledger.plus(Entry(TUNING, groups.EVERYONE, purse.cost(needs.TUNING)))
    filled, plan = _planned(settings, ledger, slots, recipe)
    if survey:
        recipe |= table_recipe.defaults_from(survey, settings, plan)
        filled, plan = _planned(settings, ledger, slots, recipe)
    ledger = ledger.plus(
        Entry(TRAINING, groups.TRAINING, cost_of(plan)),
        Entry(SCORES, groups.HELD_OUT, ledger.left(groups.HELD_OUT)),
    )
    data = replace(data, notices=_notices(table, purse, labels, encoding))
    books = Books(ledger, _asked(table), salt, labels, encoding.to_json(), baseline)
    return data, Identity(settings.as_json(), filled, plan, data.fingerprint(), secret, books)


def _planned(
    settings: Settings, ledger: Ledger, slots: int, recipe: dict[str, Any]
) -> tuple[FilledSettings, Plan]:
    """Gives training all that the ledger leaves."""
    gaps = recipe | {"sampling_rate": 1.0, "epsilon": ledger.epsilon, "delta": ledger.delta}
    given = {name: value for name, value in vars(settings).items() if value is not None}
    filled = with_defaults(Settings(**gaps | given), slots)
    rounds = filled.rounds or 1
    filled = replace(filled, eval_every=filled.eval_every or math.ceil(rounds / _CURVE_POINTS))
    noise = ledger.noise_for(rounds)
    return filled, plan_for(replace(filled, epsilon=None, noise_multiplier=noise), slots)


def _resumed(
    table: SealedTable, settings: Settings, saved: Checkpoint
) -> tuple[Unsealed, Identity]:
    if saved.books is None:
        raise InputError("The folder holds a run without --protect-everyone. Choose another.")
    books, asked = Books.from_json(saved.books), settings.as_json()
    if changed := [
        name
        for name in asked
        if asked[name] not in (saved.asked.get(name), saved.settings.get(name))
    ]:
        remedy = (
            "A run that protects everyone commits its whole budget at the start, so it can't be "
            "extended. Use the first settings to resume, or another folder."
        )
        raise conflict(saved, asked, changed, remedy)
    if books.asked != _asked(table):
        raise InputError(
            "The folder holds a run with other columns, table options or public facts. Use the "
            "first ones to resume, or another folder."
        )
    data = table.unsealed(Encoding.from_json(books.encoding), books.labels, books.salt)
    if data.fingerprint() != saved.data:
        raise InputError(OTHER_DATA)
    # The cost of the scores was shared out by the first `eval_every`.
    now = replace(settings, eval_every=saved.settings["eval_every"])
    filled, plan = stored_run(saved, with_defaults(now, saved.clients))
    return data, Identity(
        saved.asked, filled, plan, saved.data, Secret.from_seed(settings.seed), books
    )


def _asked(table: SealedTable) -> dict[str, Any]:
    return json.loads(json.dumps(table.asked()))


def _declares_all(table: SealedTable) -> bool:
    declared, options = table.declared, table.options
    has_label = bool(declared.classes) or options.label in declared.scales
    listed = declared.scales.keys() | declared.tokens.keys()
    return has_label and bool(declared.encoding or listed >= set(options.features))


def _notices(
    table: SealedTable, purse: Purse, labels: Labels, encoding: Encoding
) -> tuple[str, ...]:
    kinds = {column.name: getattr(column, "kind", "") for column in encoding.columns}
    task = f"the classes {listing(labels.classes)}" if labels.classes else "a value, by regression"
    notices = [
        how_read("By noised votes and what is declared", table.options.features, kinds, {}),
        f"The model predicts {task}. To overrule that, use --task or --classes.",
    ]
    if purse.signal < _WEAK_SIGNAL:
        advice = "" if _declares_all(table) else f" {_DECLARE}"
        notices.append(
            f"About {purse.clients:,} clients are too few for this budget to teach much, so the "
            f"model may be no better than a constant.{advice}"
        )
    return tuple(notices)
