"""What is learnt of protected clients before any training: their number, and their encoding."""

from __future__ import annotations

import json
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.data.fitting.survey import Baseline, Survey, learn_baseline, learn_survey
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import OTHER_OPTIONS, ProtectedData
from tff_clientdp.data.tables.table import not_private
from tff_clientdp.errors import InputError, TooFewClientsError
from tff_clientdp.privacy import allocation as shares
from tff_clientdp.privacy.accounting.spending import capacity
from tff_clientdp.privacy.allocation import Allocation
from tff_clientdp.privacy.plan import EVERYONE, Allowance
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.sums import NoisedSums, pure_count

COUNT = "the number of clients"
OTHER_DATA = (
    "The folder holds a run on other data: its clients or their examples differ. Use the same "
    "data to resume, or another folder."
)
_DELTA_FOR_NAMES = 0.1
_NAMING = (shares.CLASSES, shares.TOKENS, shares.UNITS, shares.VOCABULARY)
# The shares of the budget for the count, and for a second one if the first was too rough.
_GAUSSIAN_COUNTS, _PURE_COUNTS = (0.003, 0.045), (0.01, 0.07)
_RECOUNT_BELOW = 14
# The most that the statistics may take in all, where training gets what they leave or doesn't.
_MOST_IF_RETURNED, _MOST_IF_FIXED = 0.84, 0.6


class Terms(NamedTuple):
    """The budget from which the statistics are paid. It follows from the settings alone.

    Attributes:
        is_gaussian: Whether all that follows is Gaussian and unsampled. Then costs add up even
            where each is chosen by earlier answers, and training gets whatever is left. Otherwise
            the count is paid for by a pure ε, and all other costs follow from it alone.
    """

    epsilon: float
    delta: float
    accountant: str
    population: int | None
    is_gaussian: bool


@dataclass(frozen=True, eq=False)
class Statistics:
    """All of them are released values, but for `salt` and `data`.

    Attributes:
        terms: None where no run has a guarantee, so that the sums were exact.
        clients: Their noised number, unless that is public.
        salt: Decides each client's coins.
        asked: The options under which the records were read.
        data: The fingerprint of the records as they were encoded.
        seeded: Whether their noise follows from a seed.
    """

    terms: Terms | None
    clients: int
    allowances: tuple[Allowance, ...]
    names_delta: float
    salt: bytes
    asked: dict[str, Any] | None = None
    fitted: dict[str, Any] | None = None
    baseline: Baseline | None = None
    survey: Survey | None = None
    data: str = ""
    seeded: bool = False

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Statistics:
        terms, baseline, survey = (stored[name] for name in ("terms", "baseline", "survey"))
        parts = {
            "terms": terms and Terms(**terms),
            "allowances": tuple(Allowance(**each) for each in stored["allowances"]),
            "salt": bytes.fromhex(stored["salt"]),
            "baseline": baseline and Baseline(**baseline),
            "survey": survey and Survey.from_json(survey),
        }
        return cls(**stored | parts)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "terms": self.terms and self.terms._asdict(),
            "allowances": [each._asdict() for each in self.allowances],
            "salt": self.salt.hex(),
            "baseline": self.baseline and self.baseline._asdict(),
            "survey": self.survey and self.survey.to_json(),
        }

    @property
    def signal(self) -> float:
        """The clients, in deviations of the noise of a count that took the whole budget."""
        whole = capacity(self.terms.epsilon, self.terms.delta) if self.terms else math.inf
        return self.clients * math.sqrt(whole)

    def applied_to(self, data: ProtectedData | FederatedData) -> FederatedData:
        """Returns the records as these statistics encode them. It releases nothing."""
        if isinstance(data, ProtectedData):
            if self.asked != _as_json(data.asked) or self.fitted is None:
                raise InputError(OTHER_OPTIONS)
            return replace(data.encoded(self.fitted, self.salt), statistics=self, records=data)
        return replace(data, statistics=self)


def learn_statistics(
    data: ProtectedData | FederatedData, terms: Terms | None, secret: Secret
) -> FederatedData:
    """Returns the data with its statistics. Beside public test data, those are just the count.

    Without `terms` nothing is noised. It raises `TooFewClientsError` by noised sums alone.
    """
    needs = data.schema.shares if isinstance(data, ProtectedData) else {}
    is_public = isinstance(data, ProtectedData) and not data.hides_count
    allocation = Allocation.exact(data.clients)
    counted: list[Allowance] = []
    if terms is not None:
        allocation, counted = _allocated(data.clients, is_public, needs, terms, secret)
    salt = secret.generator("coins").bytes(32)
    statistics = Statistics(
        terms, allocation.clients, (), allocation.names_delta, salt, seeded=secret.seeded
    )
    if isinstance(data, ProtectedData):
        data, statistics = _fitted(data, statistics, allocation)
    sums = allocation.sums
    if terms is not None and isinstance(sums, NoisedSums):
        costs = dict(sums.costs)
        if not terms.is_gaussian and (rest := sums.allowance - sum(costs.values())) > 0:
            costs["statistics that weren't needed"] = rest
        counted += [Allowance(name, EVERYONE, cost, is_shared=True) for name, cost in costs.items()]
    statistics = replace(statistics, allowances=tuple(counted), data=data.fingerprint())
    return replace(data, statistics=statistics)


def _fitted(
    records: ProtectedData, statistics: Statistics, allocation: Allocation
) -> tuple[FederatedData, Statistics]:
    try:
        # Encoding the rows will give these warnings once.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            fitted = records.schema.fit(records.examples, allocation)
    except TooFewClientsError as error:
        raise TooFewClientsError(
            f"There are too few clients, about {allocation.clients:,}, to learn {error}"
        ) from None
    statistics = replace(statistics, asked=_as_json(records.asked), fitted=_as_json(fitted))
    data, needs = statistics.applied_to(records), records.schema.shares
    with not_private():
        if shares.CONSTANT in needs:
            baseline = learn_baseline(data.surveyed, allocation)
            statistics = replace(statistics, baseline=baseline)
        if shares.NORMS in needs:
            survey = learn_survey(data.surveyed, allocation, baseline, fitted["spectrum"])
            statistics = replace(statistics, survey=survey)
    return data, statistics


def _allocated(
    clients: int, is_public: bool, needs: dict[shares.Share, float], terms: Terms, secret: Secret
) -> tuple[Allocation, list[Allowance]]:
    """Counts the clients, and sets each statistic's limit from that count and the header."""
    names_delta = _DELTA_FOR_NAMES * terms.delta * any(share in needs for share in _NAMING)
    known, pure = clients if is_public else terms.population, 0.0
    if known is None and not terms.is_gaussian:
        known, pure = _pure_count(clients, terms.epsilon, secret)
    whole = capacity(terms.epsilon - pure, terms.delta - names_delta, terms.accountant)
    sums = NoisedSums(secret, "statistics", whole, names_delta)
    counted = known if pure or is_public else None
    if known is None:
        counted = known = _gaussian_count(clients, sums, whole, _GAUSSIAN_COUNTS)
    limits = {share: share.of(whole, known, columns) for share, columns in needs.items()}
    most = (_MOST_IF_RETURNED if terms.is_gaussian else _MOST_IF_FIXED) * whole
    squeeze = most / max(sum(limits.values()), most)
    limits = {share: squeeze * limit for share, limit in limits.items()}
    if counted is None:
        # The fitter needs to know how many of the public slots are in use.
        share = shares.SIZES.of(whole, known) / whole
        counted = min(_gaussian_count(clients, sums, whole, (share,)), known)
    sums.allowance = sum(sums.costs.values()) + sum(limits.values())
    allowances = [Allowance(COUNT, EVERYONE, epsilon=pure, is_shared=True)] if pure else []
    return Allocation(sums, counted, whole, limits, names_delta), allowances


def _gaussian_count(clients: int, sums: NoisedSums, whole: float, parts: tuple[float, ...]) -> int:
    counts: list[float] = []
    for share in parts:
        found = sums.total(COUNT, share * whole, np.ones((clients, 1)))
        counts.append(found.values[0])
        if found.values[0] > _RECOUNT_BELOW * found.deviation:
            break
    return max(round(float(np.average(counts, weights=parts[: len(counts)]))), 1)


def _pure_count(clients: int, budget: float, secret: Secret) -> tuple[int, float]:
    """Returns the count and its ε. Whatever it spends, the rest of the budget is what remains."""
    rng, counts, spent = secret.generator("count"), [], []
    for share in _PURE_COUNTS:
        spent.append(share * budget)
        counts.append(pure_count(clients, spent[-1], rng))
        if counts[-1] * spent[-1] > _RECOUNT_BELOW:
            break
    return max(round(float(np.average(counts, weights=np.square(spent)))), 1), sum(spent)


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values))
