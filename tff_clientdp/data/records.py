"""A user's records become examples: beside public test data, or with everyone protected.

Then the number of clients and their encoding are statistics, which are paid for before training.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np

from tff_clientdp.data.arrays import parts_of, shape_of
from tff_clientdp.data.baseline import (
    Baseline,
    GradientStatistics,
    learn_baseline,
    learn_gradient_statistics,
)
from tff_clientdp.data.clients import Examples, TestOrigin
from tff_clientdp.data.population import FederatedData, Parent, Partition, Protected, Subject
from tff_clientdp.data.schemas import Encoded, Fitted, Schema
from tff_clientdp.errors import InputError, TooFewClientsError, check_number
from tff_clientdp.jsonable import as_json
from tff_clientdp.privacy.accounting.spending import capacity
from tff_clientdp.privacy.mechanisms.sites import Sites, SiteSums
from tff_clientdp.privacy.plan import EVERYONE, Allowance
from tff_clientdp.privacy.secret import Secret, coins_of
from tff_clientdp.privacy.sums import (
    CLASSES,
    CONSTANT,
    FEW_CLIENTS,
    GROUPS,
    NORMS,
    SIZES,
    TOKENS,
    UNITS,
    VOCABULARY,
    Allocation,
    NoisedSums,
    Share,
    pure_count,
)
from tff_clientdp.tables import cells
from tff_clientdp.tables.encoding import pins_in
from tff_clientdp.tables.sparse_rows import Features, SparseRows
from tff_clientdp.tables.table import CellWarning, not_private

STAND_INS = 16
OTHER_OPTIONS = (
    "The folder holds a run on other data: its columns, options or public facts differ. Use the "
    "first ones to resume, or another folder."
)
_FROM_TEST_DATA = (
    "The encoding, the task and the labels come only from the test data and the settings, and "
    "are public."
)
_HELD_OUT = (
    "Each client was held out with probability {:g}, by a secret coin of its own. A held-out "
    "client counts as empty in training, and gives noised scores instead, under the same guarantee."
)
_NONE_HELD_OUT = "No client was held out, so there are no scores."
_IN_LEDGER = "All that was learnt of the encoding and the labels is in the ledger."
_NOT_YET = (
    "Every client is protected, so only a run learns {}, and results.model then has it. To have "
    "it now, load with test= or with protect_everyone=False."
)
_WITHHELD_LABELS = (
    f"Labels that fewer than {FEW_CLIENTS + 1} test clients hold are named only in "
    "private/model.json. If they may be shared, list all labels in --classes (classes=)."
)


@dataclass(frozen=True, eq=False)
class Records:
    """The clients' records, as they were read.

    Attributes:
        subject: None for a built-in data set.
        hides_count: Whether the number of clients may be published only with noise.
        facts: For the statement: what the loader takes as public.
    """

    name: str
    examples: Examples = field(repr=False)
    schema: Schema = field(repr=False)
    subject: Subject | None = field(repr=False)
    hides_count: bool = field(repr=False)
    facts: tuple[str, ...] = field(default=(), repr=False)
    labels_are_text: bool = field(default=True, repr=False)
    parent: Parent | None = field(default=None, repr=False)
    sites: Sites | None = field(default=None, repr=False)
    features_in: Path | None = field(default=None, repr=False)

    def beside(self, test: Examples, origin: TestOrigin, lenient: bool) -> FederatedData:
        """Fits the public test data, and encodes both sides."""
        people = replace(test, owners=test.people)
        try:
            with warnings.catch_warnings(action="ignore", category=CellWarning):  # Encoding warns.
                fitted = self.schema.fit(people, Allocation.exact(len(set(people.owners))))
        except TooFewClientsError as error:
            raise InputError(
                f"The test data doesn't show {error}. {self.schema.remedy[0]}. Or use more of it."
            ) from None

        source = BesideTestData(self, test, origin, lenient)
        data = source.encoded(fitted)
        notices = (*origin.notices, *self.schema.notices(fitted, "By the test data"))
        if "classes" in data.shareable and data.shareable["classes"] != list(data.classes or ()):
            notices += (_WITHHELD_LABELS,)
        show(notices)
        return replace(data, notices=notices)

    def keep_features_in(self, folder: Path | None) -> None:
        """Has whatever is still to be computed from the cells kept under a run's `private/`."""
        for each in self.schema.computed:
            each.folder = self.features_in or folder

    def population(
        self, train: Encoded, test_features: Features, test_labels: np.ndarray, fitted: Fitted
    ) -> FederatedData:
        fields, shareable = self.schema.fields(fitted), {}
        if pins := pins_in(fields.get("encoding")):
            shared = {key: pin | {"folder": None} for key, pin in pins.items()}
            shareable = {"encoding": fields["encoding"] | shared}
        return FederatedData(
            self.name,
            train.features,
            train.labels,
            Partition.of(train.owners, len(self.examples.ids)),
            test_features,
            test_labels,
            **fields,
            subject=self.subject,
            client_ids=self.examples.ids if self.hides_count else None,
            shareable=shareable,
            fitted=fitted,
            weights=train.weights,
            labels_are_text=self.labels_are_text,
            groups=train.groups,
            parent=self.parent,
            sites=self.sites,
        )


@dataclass(frozen=True, eq=False)
class BesideTestData:
    """The records and their public test data, which a stored run may have encoded otherwise."""

    records: Records
    test: Examples
    origin: TestOrigin
    lenient: bool

    def encoded(self, fitted: Fitted) -> FederatedData:
        records, schema = self.records, self.records.schema
        tested = schema.encode(self.test, fitted, lenient=False)
        with not_private():
            train = schema.encode(records.examples, fitted, self.lenient)
        _check_alike(train, tested)
        data = records.population(train, tested.features, tested.labels, fitted)
        shareable, options = data.shareable, fitted.get("options", {})
        if data.classes:
            public = [*options["public"], *[options["label"]] * bool(options["classes"])]
            shareable |= {"classes": self.masked(options["label"], data.classes, public)}
        owners = np.unique(tested.owners, return_inverse=True)[1]
        return replace(
            data,
            public_facts=(*records.facts, self.origin.fact, _FROM_TEST_DATA, *schema.facts),
            test_owners=owners if self.test.has_ids else None,
            ids_are_public=self.origin.ids_are_public,
            shareable=shareable,
            source=self,
            test_weights=tested.weights,
            test_groups=tested.groups,
        )

    def masked(self, column: str, names: Sequence[str], public: Collection[str]) -> list[str]:
        """Returns the names, with a placeholder for each that few test clients hold."""
        if column in public:
            return list(names)
        codes, distinct = self.test.rows.distinct(column)
        keys, merged = np.unique(
            np.array([*map(cells.category, distinct)], object), return_inverse=True
        )
        held = np.unique(np.column_stack([merged[codes], self.test.people]), axis=0)[:, 0]
        rare = set(keys[np.bincount(held, minlength=len(keys)) <= FEW_CLIENTS]) - {""}
        # Categories are in lower case, so no cell is ever taken for a placeholder.
        return [
            f"Withheld {position}" if rare & {name, cells.category(name)} else name
            for position, name in enumerate(names)
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class ProtectedData(Records):
    """A user's data of which no client is unprotected. It has been split into rows, and no more.

    A run, or a study, pays from its budget to learn the encoding.
    """

    test_fraction: float = field(repr=False)
    notices = ()

    def __post_init__(self) -> None:
        # Where each site is one client, they are too few to hold any out.
        if self.test_fraction or not self.sites:
            check_number("test_fraction", self.test_fraction, above=0, below=1)

    @property
    def clients(self) -> int:
        """Their exact number, which is not for sharing."""
        return len(self.examples.ids)

    @property
    def classes(self) -> tuple[str, ...]:
        """Those that were declared."""
        asked = self.schema.asked
        if declared := asked.get("declared", asked).get("classes"):
            return tuple(declared)
        raise AttributeError(_NOT_YET.format("the classes"))

    @property
    def features(self) -> NoReturn:
        raise AttributeError(_NOT_YET.format("the encoding"))

    encoding = labels = test_features = test_labels = features

    @property
    def public_facts(self) -> tuple[str, ...]:
        held_out = _HELD_OUT.format(self.test_fraction) if self.test_fraction else _NONE_HELD_OUT
        return (*self.facts, held_out, _IN_LEDGER, *self.schema.facts)

    @property
    def asked(self) -> dict[str, Any]:
        return self.schema.asked | {"test_fraction": self.test_fraction}

    def encoded(self, fitted: Fitted, salt: bytes) -> FederatedData:
        """Encodes the records by what was learnt privately, and holds out some clients.

        The test data, which any code may read, is only made-up examples to build a model on.
        """
        with not_private():
            train = self.schema.encode(self.examples, fitted, lenient=True)
        held = coins_of(self.examples.ids, salt) < self.test_fraction
        features, labels = _stand_in_features(train.features), _stand_in_labels(train, fitted)
        data = self.population(train, features, labels, fitted)
        return replace(
            data,
            partition=replace(data.partition, lengths=data.partition.lengths * ~held[:, None]),
            public_facts=self.public_facts,
            protected=Protected(train.owners, held[train.owners], self.test_fraction),
        )


def show(notices: Sequence[str]) -> None:
    for notice in notices:
        # Not a warning, which a program may have turned into an error, or off.
        print(f"note: {notice}", file=sys.stderr)


def _check_alike(train: Encoded, test: Encoded) -> None:
    for what in ("features", "labels"):
        ours, theirs = (shape_of(getattr(side, what)) for side in (train, test))
        if ours != theirs:
            raise InputError(
                f"The clients' {what} have the shape {ours}, but those of the test data have "
                f"{theirs}. Pad them to one shape."
            )
    if train.labels.dtype != test.labels.dtype:
        raise InputError(
            f"The clients' labels are {train.labels.dtype}, but the test data's are "
            f"{test.labels.dtype}."
        )
    if not (len(train.labels) and len(test.labels)):
        side = "test" if len(train.labels) else "training"
        raise InputError(f"No row of the {side} data has a label, or holds any text.")


def _stand_in_features(like: Features) -> Features:
    """Zeros and ones pass for pixels, numbers, tokens and text alike."""
    rng = np.random.default_rng(0)
    if isinstance(like, SparseRows):
        raw = SparseRows.of(rng.integers(2, size=(STAND_INS, min(like.shape[1], 64)))).raw
        raw.resize(STAND_INS, like.shape[1])
        return replace(like, raw=raw)
    features = np.zeros((STAND_INS, *like.shape[1:]), like.dtype)
    for part in parts_of(features).values():
        flags = rng.integers(2, size=part.shape)
        part[...] = np.array([b"0", b"1"], object)[flags] if part.dtype == object else flags
    return features


def _stand_in_labels(like: Encoded, fitted: Fitted) -> np.ndarray:
    """They have the form that was learnt, from which a model's loss follows."""
    labels = np.zeros((STAND_INS, *like.labels.shape[1:]), like.labels.dtype)
    for name, part in parts_of(labels).items():
        form, steps = fitted.get("targets", {}).get(name), np.arange(part.size).reshape(part.shape)
        kinds = (
            form["kinds"]
            if form
            else ["whole"]
            if fitted.keys() & {"tokens", "pretrained"}
            else ["flags"]
        )
        if "shares" in kinds:
            part[..., 0] = 1
        elif "flags" in kinds:
            part[1::2] = 1
        else:
            part[...] = 1 + steps % 2 + (0 if "whole" in kinds else 0.5)
    return labels


COUNT = "the number of clients"
OTHER_DATA = (
    "The folder holds a run on other data: its clients or their examples differ. Use the same "
    "data to resume, or another folder."
)
_DELTA_FOR_NAMES = 0.1
_NAMING = (CLASSES, GROUPS, TOKENS, UNITS, VOCABULARY)
# The shares of the budget for the count, and for a second one if the first was too rough.
_GAUSSIAN_COUNTS, _PURE_COUNTS = (0.003, 0.045), (0.01, 0.07)
_RECOUNT_BELOW = 14
# The most that the statistics may take in all, where training gets what they leave or doesn't.
_MOST_IF_RETURNED, _MOST_IF_FIXED = 0.84, 0.6


@dataclass(frozen=True)
class Budget:
    """The budget from which the statistics are paid. It follows from the settings alone.

    Attributes:
        is_gaussian: Whether all that follows is Gaussian and unsampled. Then costs add up even
            where each is chosen by earlier answers, and training gets whatever is left. Otherwise
            the count is paid for by a pure ε, and all other costs follow from it alone.
        colluders: How many of the data's sites, if it has any, may know their share of the noise.
    """

    epsilon: float
    delta: float
    accountant: str
    population: int | None
    is_gaussian: bool
    most_names_delta: float = 1.0
    colluders: int = 0

    @property
    def most_pure_epsilon(self) -> float:
        """That of the count."""
        return 0.0 if self.is_gaussian or self.population else sum(_PURE_COUNTS) * self.epsilon

    def names_delta(self, needs: Collection[Share]) -> float:
        is_needed = any(share in needs for share in _NAMING)
        return min(_DELTA_FOR_NAMES * self.delta, self.most_names_delta) * is_needed


class Statistics(msgspec.Struct, frozen=True, eq=False):
    """All of them are released values, but for `salt` and `data`.

    Attributes:
        terms: None where no run has a guarantee, so that the sums were exact.
        clients: Their noised number, unless that is public.
        salt: Decides each client's coins. It is hexadecimal.
        asked: The options under which the records were read.
        data: The fingerprint of the records as they were encoded.
        seeded: Whether their noise follows from a seed.
    """

    terms: Budget | None
    clients: int
    allowances: tuple[Allowance, ...]
    names_delta: float
    salt: str
    asked: dict[str, Any] | None = None
    fitted: dict[str, Any] | None = None
    baseline: Baseline | None = None
    gradients: GradientStatistics | None = msgspec.field(name="survey", default=None)
    data: str = ""
    seeded: bool = False

    @property
    def signal(self) -> float:
        """The clients, in deviations of the noise of a count that took the whole budget."""
        whole = capacity(self.terms.epsilon, self.terms.delta) if self.terms else math.inf
        return self.clients * math.sqrt(whole)

    def applied_to(self, data: ProtectedData | FederatedData) -> FederatedData:
        """Returns the records as these statistics encode them. It releases nothing."""
        if isinstance(data, ProtectedData):
            # An option that is newer than the statistics has the value that changes nothing.
            asked = {k: v for k, v in as_json(data.asked).items() if v or k in (self.asked or {})}
            if self.asked != asked or self.fitted is None:
                raise InputError(OTHER_OPTIONS)
            return replace(
                data.encoded(self.fitted, bytes.fromhex(self.salt)), statistics=self, records=data
            )
        return replace(data, statistics=self)


def learn_statistics(
    data: ProtectedData | FederatedData, terms: Budget | None, secret: Secret
) -> FederatedData:
    """Returns the data with its statistics. Beside public test data, those are just the count.

    Without `terms` nothing is noised. It raises `TooFewClientsError` by noised sums alone.
    """
    needs = data.schema.shares if isinstance(data, ProtectedData) else {}
    is_public = isinstance(data, ProtectedData) and not data.hides_count
    allocation = Allocation.exact(data.clients)
    counted: list[Allowance] = []
    if terms is not None:
        allocation, counted = _allocated(data.clients, is_public, needs, terms, secret, data.sites)
    salt = ((data.sites and data.sites.coins) or secret.generator("coins").bytes(32)).hex()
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
    statistics = msgspec.structs.replace(
        statistics, allowances=tuple(counted), data=data.fingerprint()
    )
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
    statistics = msgspec.structs.replace(
        statistics, asked=as_json(records.asked), fitted=as_json(fitted)
    )
    data, needs = statistics.applied_to(records), records.schema.shares
    with not_private():
        if CONSTANT in needs:
            baseline = learn_baseline(data.for_statistics, allocation)
            statistics = msgspec.structs.replace(statistics, baseline=baseline)
        if NORMS in needs:
            gradients = learn_gradient_statistics(
                data.for_statistics, allocation, baseline, fitted["spectrum"]
            )
            statistics = msgspec.structs.replace(statistics, gradients=gradients)
    return data, statistics


def _allocated(
    clients: int,
    is_public: bool,
    needs: dict[Share, float],
    terms: Budget,
    secret: Secret,
    sites: Sites | None,
) -> tuple[Allocation, list[Allowance]]:
    """Counts the clients, and sets each statistic's limit from that count and the header."""
    names_delta = terms.names_delta(needs)
    known, pure = clients if is_public else terms.population, 0.0
    if known is None and not terms.is_gaussian:
        known, pure = _pure_count(clients, terms.epsilon, secret)
    whole = capacity(terms.epsilon - pure, terms.delta - names_delta, terms.accountant)
    sums = NoisedSums(secret, "statistics", whole, names_delta)
    if sites:
        sums = SiteSums(secret, "statistics", whole, EVERYONE, sites, terms.colluders)
    counted = known if pure or is_public else None
    if known is None:
        counted = known = _gaussian_count(clients, sums, whole, _GAUSSIAN_COUNTS)
    worth = known / math.sqrt(sums.gain)
    limits = {share: share.of(whole, worth, columns) for share, columns in needs.items()}
    most = (_MOST_IF_RETURNED if terms.is_gaussian else _MOST_IF_FIXED) * whole
    squeeze = most / max(sum(limits.values()), most)
    limits = {share: squeeze * limit for share, limit in limits.items()}
    if counted is None:
        # The fitter needs to know how many of the public slots are in use.
        share = SIZES.of(whole, known) / whole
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
