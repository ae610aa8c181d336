"""Readies a user's data for runs: refuses what has no proof, and learns the statistics once."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tff_clientdp.data.built_in import Loaded
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import (
    OTHER_DATA,
    Budget,
    ProtectedData,
    Statistics,
    learn_statistics,
    show,
)
from tff_clientdp.data.schemas import TextSchema
from tff_clientdp.errors import InputError, TooFewClientsError, check_number
from tff_clientdp.models import spec_of
from tff_clientdp.privacy.accounting.spending import default_delta
from tff_clientdp.privacy.mechanisms import parts_of
from tff_clientdp.privacy.mechanisms.sites import SiteNoise, Sites
from tff_clientdp.privacy.participation import MAX_CLIENTS
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.defaults import (
    DEFAULT_EPSILON,
    has_guarantee,
    is_table,
    model_for,
    plan_for,
    with_defaults,
)
from tff_clientdp.runs.settings import SCHEDULES, Settings
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.budget_file import Account, Ledger
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.migrations import fingerprint_of_format_3
from tff_clientdp.runs.storage.stored_tables import as_fitted, with_leafs_columns

OPT_OUT = "--no-protect-everyone (protect_everyone=False)"
# Below this many clients for each deviation of the budget's noise, a model learns little.
_WEAK_SIGNAL = 200


def prepared(
    data: Loaded,
    runs: Sequence[Settings],
    folder: Path | None,
    is_search: bool = False,
    account: Account | None = None,
) -> FederatedData:
    """Returns the data for new runs. Whatever they pay for together is learnt once, and stored."""
    if folder and not (data.sites and data.sites.own):
        storage.refuse_site(folder)
    if data.sites and is_search:
        raise InputError("A private search has no proof across sites. Leave out --select.")
    for settings in runs:
        # Which of a study's runs fail would tell the number of clients, so none may start.
        _check_population(data, settings)
    if isinstance(data, FederatedData) and (data.statistics or data.client_ids is None):
        return data
    runs = _provable(data, runs)
    if isinstance(data, ProtectedData):
        data.keep_features_in(folder)
    terms = _terms(data, runs, is_search)
    if isinstance(data, FederatedData) and (terms is None or terms.population):
        return data
    if folder and (stored := storage.read_statistics(folder)):
        _check_reuse(stored, terms, runs[0].seed is not None)
        return _checked(stored.applied_to(data), stored.data)
    paid: Any = contextlib.nullcontext()
    if account and terms:
        is_sampled = not (_terms(data, runs, is_search=False) or terms).is_gaussian
        if is_sampled and (is_search or any(each.noise_multiplier for each in runs)):
            raise InputError(
                "What sampled rounds cost a budget file is known only after the count, unless "
                "their noise follows from --epsilon in a plain run. Leave out the noise multiplier "
                "or the search, or use --sampling-rate 1."
            )
        terms, paid = _prepaid(account, data, terms, 1 if is_search else len(runs))
    with paid:
        try:
            data = learn_statistics(data, terms, Secret.from_seed(runs[0].seed))
        except TooFewClientsError as error:
            assert isinstance(data, ProtectedData)
            raise TooFewClientsError(_refusal(data, terms, str(error), folder)) from None
        assert data.statistics is not None
        if folder:
            storage.write_statistics(folder, data.statistics)
    show(_notices(data, data.statistics))
    return data


def as_stored(data: Loaded, saved: Checkpoint, folder: Path | None = None) -> FederatedData:
    """Returns the data as a stored run encoded it, and refuses any other. It releases nothing."""
    statistics, records = (
        saved.statistics,
        data if isinstance(data, ProtectedData) else data.records,
    )
    if (records is not None) != bool(statistics and statistics.fitted):
        raise InputError(
            "The folder holds a run whose test data was public. If it held clients out "
            f"unprotected, it goes on only with {OPT_OUT}. Otherwise give its test data again, "
            "or choose another folder."
            if records
            else f"The folder holds a run that protects everyone. Leave out {OPT_OUT} and any "
            "test data to resume it, or choose another folder."
        )
    if statistics is None or records is None:
        assert isinstance(data, FederatedData)
        if statistics and data.client_ids is None:
            raise InputError(f"The folder's run hides the number of clients. Leave out {OPT_OUT}.")
        return _checked(replace(as_fitted(data, saved.fitted), statistics=statistics), saved.data)
    if isinstance(data, FederatedData) and data.statistics and data.statistics.data == saved.data:
        return data
    records.keep_features_in(folder)
    encoded = statistics.applied_to(with_leafs_columns(records, statistics.asked))
    if not statistics.data and fingerprint_of_format_3(encoded) == saved.data:
        return encoded
    return _checked(encoded, saved.data)


def check_provable(data: Loaded, settings: Settings) -> None:
    """Refuses settings with which the clients, or their number, would not be protected."""
    is_protected = isinstance(data, ProtectedData) or data.protected is not None
    hides_count = data.hides_count if isinstance(data, ProtectedData) else bool(data.client_ids)
    participation, noise, _ = parts_of(settings.sampling, settings.choices)
    _check_population(data, settings)
    if not has_guarantee(settings):
        return
    if data.sites or "sites" in noise.fields:
        _check_sites(data, settings)
    needs_slots = hides_count and settings.population is None
    slots = "--population (population=), a public number of slots"
    if noise.by_clients and (is_protected or needs_slots):
        wanted = ["public test data (--test-data, or test=)"] * is_protected + [slots] * needs_slots
        raise InputError(
            f"With {noise.title}, no trusted server can count the clients, or learn the encoding "
            f"and the scores from them. Give {' and '.join(wanted)}. Or use {OPT_OUT}, which "
            "makes the held-out clients and the number of clients public."
        )
    if participation.needs_population and needs_slots:
        raise InputError(
            f"Cohorts of a fixed size would show the number of clients. Give {slots}, or use "
            f"Poisson sampling. Or use {OPT_OUT}."
        )
    if not (is_protected or needs_slots):
        return
    if settings.noise_multiplier is not None and settings.epsilon is None:
        raise InputError(
            "The number of clients, the encoding and the scores are paid for from a budget that "
            "is fixed first. So give --epsilon (epsilon=) beside the noise multiplier, as the "
            f"most that the run may spend. Or use {OPT_OUT}."
        )
    check_number("epsilon", settings.epsilon or 1, at_least=1e-3, at_most=100_000)
    check_number("delta", settings.delta or 0.1, at_least=1e-30, at_most=0.1)


def for_sites(settings: Settings, sites: Sites | None) -> Settings:
    """Fills in what data at sites implies: who adds the noise, and that everyone joins."""
    if sites is None:
        return settings
    is_sampled = settings.clients_per_round is not None or settings.sampling_rate is not None
    everyone: Any = {} if is_sampled else {"sampling_rate": 1.0}
    return replace(settings, trust=settings.trust or SiteNoise.trust, **everyone)


def check_for_sites(settings: Settings, sites: int) -> None:
    """Refuses settings that have no proof across this many sites, whatever the data."""
    if settings.trust != SiteNoise.trust:
        raise InputError("The sites add the noise themselves. Leave out --trust.")
    participation, *_ = parts_of(settings.sampling, settings.choices | {"sites": sites})
    is_plain = participation.name == "poisson" and settings.population is None
    if settings.sampling_rate != 1 or not is_plain:
        raise InputError(
            "Across sites, ε is proved only where every client joins every round. Leave out the "
            "sampling, the cohort's size and the population."
        )
    _try_out(settings)


def _check_sites(data: Loaded, settings: Settings) -> None:
    if data.sites is None:
        raise InputError(
            "trust sites needs data at sites. Give --site-column and --sites, or use the command "
            "site."
        )
    if data.parent:
        raise InputError("A run across sites can't start from another. Leave out --start-from.")
    check_for_sites(settings, len(data.sites.names))


def check_chargeable(data: Loaded, runs: Sequence[Settings], ledger: Ledger) -> None:
    """Refuses what would make a budget file's ε untrue for anyone in the data."""
    if not all(map(has_guarantee, runs)) or any(each.diagnostics for each in runs):
        raise InputError(
            "A budget can't pay for a run without a guarantee, or for diagnostics. Use fixed or "
            "adaptive clipping with noise."
        )
    if not protects_everyone(data):
        raise InputError(f"A budget can't cover unprotected clients. Leave out {OPT_OUT}.")
    if data.parent and {each["model_sha256"] for each in data.parent.ancestors} - {*ledger.models}:
        raise InputError(
            "The run to start from, or one before it, wasn't charged to this budget. Repeat its "
            "command with --budget, which charges it and trains nothing."
        )


def protects_everyone(data: Loaded) -> bool:
    """Whether a user's data was loaded with the protection on. Built-in data has no other way."""
    if isinstance(data, ProtectedData) or data.subject is None or data.source is None:
        return True
    return data.source.lenient


def _prepaid(account: Account, data: Loaded, terms: Budget, runs: int) -> tuple[Budget, Any]:
    """Returns the terms within the budget file's δ, and the block that learns under them."""
    costs = account.filter
    count, whole = (
        costs.of_pure(terms.most_pure_epsilon),
        costs.of_budget(terms.epsilon, terms.delta),
    )
    if not account.has_prepaid:
        account.file.check_room(count + runs * whole)
    # Each run gets the share of the δ for names that it takes of the budget, less some rounding.
    share = 0.9 * costs.names_delta * whole / costs.capacity
    terms = replace(terms, most_names_delta=min(share, terms.most_names_delta))
    names_delta = terms.names_delta(data.schema.shares if isinstance(data, ProtectedData) else ())
    return terms, account.prepaid(count + whole, names_delta)


def _check_population(data: Loaded, settings: Settings) -> None:
    """It reads the exact number of clients, so it must come before any release."""
    if (population := settings.population) is None:
        return
    most_empty = parts_of(settings.sampling, settings.choices).noise.most_empty_slots
    if data.clients > population:
        raise InputError(
            f"There are more clients than the population of {population:,}. Raise it to "
            "a number that you can publish, and that doesn't follow from the real one."
        )
    if population - data.clients > most_empty:
        raise InputError(
            "A slot that nobody holds adds no noise that the server doesn't know. Give the real "
            "number of clients as the population, or raise --max-colluders to the number of "
            "slots that may be empty."
        )
    if isinstance(data, FederatedData) and data.ids_are_public:
        raise InputError(
            "population can't hide who is on the list, since who was held out depends on the "
            "other clients. Give test data, another test_fraction, or a dict in place of a list."
        )


def _provable(data: Loaded, runs: Sequence[Settings]) -> list[Settings]:
    """Bad settings are found before anything is spent. In a study, each fails in its own time."""
    sound: list[Settings] = []
    errors = []
    for settings in runs:
        try:
            check_provable(data, settings)
            if isinstance(data, ProtectedData):
                is_text = isinstance(data.schema, TextSchema)
                spec_of(model_for(settings, data)).check_kind(is_table(data), is_text)
            if not sound:
                _try_out(settings)
            sound.append(settings)
        except InputError as error:
            errors.append(error)
    if not sound:
        raise errors[0]
    return sound


def _try_out(settings: Settings) -> None:
    """Any large population and any noise show what is wrong whatever the count."""
    cohort = max(np.max(settings.clients_per_round or 0), 100)
    spacing = max(settings.bands or 0, settings.min_separation or 0, 100)
    clients = settings.population or min(int(cohort * spacing), MAX_CLIENTS)
    filled = with_defaults(settings, clients)
    is_scheduled = any(isinstance(getattr(filled, name), tuple) for name in SCHEDULES)
    rounds, noise = filled.rounds or (None if is_scheduled else 1), filled.noise_multiplier
    plan_for(replace(filled, rounds=rounds, noise_multiplier=noise or 1.0, epsilon=None), clients)


def _terms(data: Loaded, runs: Sequence[Settings], is_search: bool) -> Budget | None:
    """The statistics must fit into the smallest budget of the runs that share them."""
    if not (runs := list(filter(has_guarantee, runs))):
        return None

    def is_sampled(settings: Settings) -> bool:
        rate, spec = settings.sampling_rate, spec_of(settings.model)
        if rate is settings.clients_per_round is None and spec.takes_every_client(is_table(data)):
            rate = 1
        return parts_of(settings.sampling, settings.choices).participation.is_sampled(rate)

    populations, accountants = ({getattr(s, n) for s in runs} for n in ("population", "accountant"))
    is_tight = accountants == {"pld"} and not is_search
    return Budget(
        epsilon=min(each.epsilon or DEFAULT_EPSILON for each in runs),
        delta=min(each.delta or default_delta(each.population or 1) for each in runs),
        accountant="moments" if "moments" in accountants else "pld" if is_tight else "rdp",
        population=None if None in populations else min(populations),
        is_gaussian=not (is_search or any(map(is_sampled, runs))),
        most_names_delta=0.0 if data.sites else 1.0,
        colluders=max(each.max_colluders or 1 for each in runs) if data.sites else 0,
    )


def _check_reuse(statistics: Statistics, wanted: Budget | None, is_seeded: bool) -> None:
    if wanted is None:
        return
    stored = statistics.terms
    if stored is None:
        cause = "without noise, for runs that have no guarantee"
    elif statistics.seeded and not is_seeded:
        cause = "with a seed, from which their noise follows"
    elif wanted.epsilon < stored.epsilon or wanted.delta < stored.delta:
        cause = f"for ε = {stored.epsilon:g} and δ = {stored.delta:g}, which is above this budget"
    elif stored.is_gaussian and not wanted.is_gaussian:
        cause = "for runs without sampling"
    elif stored.colluders < wanted.colluders:
        cause = "for fewer colluding sites"
    elif stored.population and not wanted.population:
        cause = "for a given population"
    else:
        return
    raise InputError(f"The folder's count and encoding were learnt {cause}. Choose another folder.")


def _checked(data: FederatedData, fingerprint: str) -> FederatedData:
    if data.fingerprint() != fingerprint:
        # The old noise on new data would cancel in the difference between the two runs.
        raise InputError(OTHER_DATA)
    return data


def _refusal(data: ProtectedData, terms: Budget | None, cause: str, folder: Path | None) -> str:
    """Where a run stops follows from its releases, so only the whole budget is proved."""
    declare, template = data.schema.remedy
    if template and folder:
        with contextlib.suppress(InputError):
            declare += f". Fill in what you know in {storage.write_template(folder, template)}"
    if terms is None:
        return f"{cause}. {declare}."
    opt_out = (
        "Bring in more sites"
        if data.sites
        else f"Leave the held-out clients unprotected, with {OPT_OUT}"
    )
    return (
        f"{cause} at epsilon = {terms.epsilon:g}. There are four ways on.\n"
        f"  {declare}.\n"
        "  Give public test data to learn from instead, with --test-data (test=).\n"
        "  Raise --epsilon.\n"
        f"  {opt_out}.\n"
        f"Finding this out spent ε = {terms.epsilon:g} at most, and another run spends again."
    )


def _notices(data: FederatedData, statistics: Statistics) -> list[str]:
    if data.records is None or statistics.fitted is None:
        return []
    source = "By noised votes and what is declared" if statistics.terms else "By all the records"
    notices = data.records.schema.notices(statistics.fitted, source)
    if statistics.terms and statistics.signal < _WEAK_SIGNAL:
        notices.append(
            f"About {statistics.clients:,} clients are too few for this budget to teach much, so "
            "the model may be no better than a constant. Whatever you declare as public leaves "
            "more of the budget for training."
        )
    return notices
