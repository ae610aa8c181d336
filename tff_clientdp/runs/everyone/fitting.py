"""Decides how a sealed table is encoded, from what is declared and from noised votes alone."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from tff_clientdp.data.labels import MAX_CLASSES, Labels
from tff_clientdp.data.sealed import SealedTable
from tff_clientdp.data.tables.columns import Quantity
from tff_clientdp.data.tables.declared import QUANTITIES
from tff_clientdp.data.tables.encoding import Encoding
from tff_clientdp.data.tables.features import Bend, Numeric, Tokens
from tff_clientdp.data.tables.fitting import MAX_LISTED, MIN_SHARE
from tff_clientdp.runs.everyone import purse as needs
from tff_clientdp.runs.everyone.holdings import Holdings
from tff_clientdp.runs.everyone.kinds import Kind, declared_kind, learn_kinds
from tff_clientdp.runs.everyone.names import CLASSES, OPPOSITES, Common, learn_classes, learn_tokens
from tff_clientdp.runs.everyone.purse import Purse
from tff_clientdp.runs.everyone.scales import COLUMNS, TARGET, Spread, learn_spreads
from tff_clientdp.runs.everyone.whitening import Known, Shape, shape_of_public, whiten

_NORMAL = special.ndtri((np.arange(2000) + 0.5) / 2000)
_TAIL_KURTOSIS = 6
_BUCKETS = {"category": 1024, "text": 4096}
# Below this clarity, not even a value that every client holds would pass the threshold.
_CLARITY_FOR_NAMES = 8
_MOST_UNNAMED = 0.1


class TooFewClientsError(Exception):
    """Its message says what doesn't stand out from the noise."""


class Fitted(NamedTuple):
    labels: Labels
    encoding: Encoding
    shape: Shape


def fit(table: SealedTable, purse: Purse) -> Fitted:
    holdings = Holdings(table.examples.owners)
    kinds = _kinds(table, purse, holdings)
    labels = _labels(table, purse, holdings, kinds.pop(table.options.label))
    if table.declared.encoding:
        encoding = Encoding.from_json(table.declared.encoding)
        return Fitted(labels, encoding, shape_of_public(encoding))
    quantities = {name: kind for name, kind in kinds.items() if kind.name in QUANTITIES}
    known = _quantities(table, purse, holdings, quantities)
    # Hashing needs no knowledge of a column, so it serves for a quantity that wasn't found.
    rest = {
        name: "category" if name in quantities else kind.name
        for name, kind in kinds.items()
        if name not in known
    }
    known |= _tokens(table, purse, holdings, rest)
    columns = [known[name] for name in sorted(known)]
    return Fitted(labels, *whiten(table, purse, holdings, columns))


def _kinds(table: SealedTable, purse: Purse, holdings: Holdings) -> dict[str, Kind]:
    options, declared, label = table.options, table.declared, table.options.label
    names = dict(declared.kinds)
    if declared.classes or options.task:
        names[label] = "number" if options.task == "regression" else "category"
    wanted = [label] if declared.encoding else [*options.features, label]
    kinds = {name: declared_kind(names[name], options) for name in wanted if name in names}
    if unknown := [name for name in wanted if name not in kinds]:
        # Mistaking the label's kind would spoil the whole run.
        weights = {label: max(len(unknown) / 2, 2)} if label in unknown else {}
        cost = purse.cost(needs.KINDS, sum(weights.get(name, 1) for name in unknown))
        rows = table.examples.rows
        kinds |= learn_kinds(purse.curator, cost, rows, holdings, unknown, options, weights)
    return kinds


def _labels(table: SealedTable, purse: Purse, holdings: Holdings, kind: Kind) -> Labels:
    name, declared, rows = table.options.label, table.declared, table.examples.rows
    if declared.classes:
        return Labels(name, tuple(declared.classes))
    if kind.name != "number" or kind.looks_like_classes:
        cost = purse.cost(needs.CLASSES)
        classes = learn_classes(purse.curator, cost, purse.delta_a_list, rows, holdings, name)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise TooFewClientsError("two classes that many clients hold")
        labels = Labels(name, tuple(classes))
        _refuse_if_many_unnamed(table, purse, holdings, labels)
        return labels
    target = Quantity(name, QUANTITIES["number"], kind.notation)
    if name in declared.scales:
        mean, scale = declared.scales[name]
    else:
        readers = {name: functools.partial(target.read, rows)}
        found = learn_spreads(purse.curator, TARGET, purse.cost(needs.TARGET), holdings, readers)
        if name not in found:
            raise TooFewClientsError("the size of the label's values")
        mean, scale = _centre_and_scale(found[name].histogram.sample())
    return Labels(name, target=replace(target, mean=mean, scale=scale))


def _refuse_if_many_unnamed(
    table: SealedTable, purse: Purse, holdings: Holdings, labels: Labels
) -> None:
    """A model could never predict a class that stayed below the threshold."""
    # A pair such as no and yes is nearly always the whole set, so it takes little checking.
    thrift, benefit_of_doubt = (0.1, 3) if labels.classes in OPPOSITES else (1, 0)
    shares = holdings.means(labels.are_unknown(table.examples.rows) * 1.0)
    lost = purse.curator.total(CLASSES, thrift * purse.cost(needs.UNNAMED), shares[:, None])
    if lost.values[0] - benefit_of_doubt * lost.deviation > _MOST_UNNAMED * purse.clients:
        raise TooFewClientsError("the classes of many rows")


def _quantities(
    table: SealedTable, purse: Purse, holdings: Holdings, kinds: dict[str, Kind]
) -> dict[str, Known]:
    known, scales = {}, table.declared.scales
    columns = {n: Numeric(n, QUANTITIES[kind.name], kind.notation) for n, kind in kinds.items()}
    for name in columns.keys() & scales.keys():
        mean, scale = scales[name]
        known[name] = Known(replace(columns[name], mean=mean, scale=scale), mean + scale * _NORMAL)
    rows = table.examples.rows
    if readers := {
        n: functools.partial(c.read, rows) for n, c in columns.items() if n not in known
    }:
        cost = purse.cost(needs.SCALES, len(readers))
        spreads = learn_spreads(purse.curator, COLUMNS, cost, holdings, readers)
        known |= {name: _numeric(columns[name], spread) for name, spread in spreads.items()}
    return known


def _numeric(column: Numeric, spread: Spread) -> Known:
    values = spread.histogram.sample()
    mean, scale = _centre_and_scale(values)
    column = replace(column, mean=mean, scale=scale, flags_missing=spread.missing > 0)
    median = float(np.median(values))
    distances = np.abs(values - median)
    distances = distances[distances > 1e-6 * scale]
    is_flag = np.isin(values.round(6), (0, 1)).all()
    if len(distances) and not is_flag and np.mean(((values - mean) / scale) ** 4) > _TAIL_KURTOSIS:
        bend = Bend(*_rounded(median, float(np.median(distances))))
        bent_mean, bent_scale = _centre_and_scale(bend(values))
        column = replace(column, bend=replace(bend, mean=bent_mean, scale=bent_scale))
    gaps = min(len(values) * spread.missing / (1 - spread.missing), 100 * len(values))
    return Known(column, np.append(values, np.full(round(gaps), np.nan)))


def _centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Where all that was seen is one value, the others may be the rare side of a flag."""
    mean, scale = float(values.mean()), float(values.std())
    return _rounded(mean, scale if scale > 1e-9 * max(abs(mean), 1e-5) else 0.5)


def _rounded(centre: float, scale: float) -> tuple[float, float]:
    """Further digits would only be noise."""
    return round(centre, 2 - math.floor(math.log10(scale))) + 0.0, float(f"{scale:.3g}")


def _tokens(
    table: SealedTable, purse: Purse, holdings: Holdings, kinds: dict[str, str]
) -> dict[str, Known]:
    declared = {name: tokens for name, tokens in table.declared.tokens.items() if name in kinds}
    known = {
        name: Known(Tokens(name, kinds[name], tokens, 0, 1.0), np.ones(len(tokens)) / len(tokens))
        for name, tokens in declared.items()
    }
    if not (kinds := {name: kind for name, kind in kinds.items() if name not in declared}):
        return known
    found = {name: Common("text" if kinds[name] == "phrase" else kinds[name], {}) for name in kinds}
    if purse.clarity(needs.TOKENS, len(kinds)) > _CLARITY_FOR_NAMES:
        cost, delta = purse.cost(needs.TOKENS, len(kinds)), purse.delta_a_list
        rows = table.examples.rows
        found = learn_tokens(purse.curator, cost, delta, rows, holdings, kinds, purse.clients)
    counts = [0.0] * (MAX_LISTED + 1) + [n for each in found.values() for n in each.counts.values()]
    least = max(MIN_SHARE * purse.clients, sorted(counts)[-MAX_LISTED - 1])
    for name, (kind, held) in found.items():
        listed = sorted(token for token, count in held.items() if count > least)
        shares = np.array([held[token] / purse.clients for token in listed])
        # A rare value can't be ruled out, so every column has buckets.
        column = Tokens(name, kind, listed, _BUCKETS[kind], 1.0)
        known[name] = Known(column, shares / max(shares.sum(), 1))
    return known
