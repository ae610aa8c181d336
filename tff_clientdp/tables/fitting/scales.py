"""Learns where each quantity lies, first its magnitude and then ever finer, and whitens them.

Every edge comes from a fixed grid and from the sums, so none is any client's value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from tff_clientdp.privacy.statistics import ClientIndex, Histogram, bins_of, poll
from tff_clientdp.privacy.sums import WHITENING, Allocation, Noised, Sums
from tff_clientdp.tables.embedded import TOTAL_VARIANCE
from tff_clientdp.tables.encoding import Encoding, RawRows
from tff_clientdp.tables.features import STEPS, AsinhTransform, NumericFeatures, TokenFeatures
from tff_clientdp.tables.table import Table

_POWERS = 4.0 ** np.arange(-24, 33)
# 0 and 1 have bins of their own, so that a flag needs no closer look.
_EDGES = np.sort([*-_POWERS, *_POWERS, 1 + 1e-9])
_ZERO, _ONE = bins_of(np.array([0.0, 1.0]), _EDGES)
_IS_POINT = np.isin(np.arange(len(_EDGES) - 1), [_ZERO, _ONE])
_IS_USUAL = (_EDGES[:-1] >= 4.0**-2) & (_EDGES[:-1] <= 4.0**8) | _IS_POINT
_PARTS = 16
# The shares of the cost for the magnitudes and for each closer look, if every column needs it.
_LOOKS = (0.45, 0.3, 0.12, 0.08, 0.05)
_TAIL_KURTOSIS = 6
_QUANTILES = 32
_MOST_IN_A_BIN = 0.7
# A stray bin lies this many times the width of the bulk away from it.
_FAR = 12


class Spread(NamedTuple):
    """Where a column's values lie, and the share that is missing, if that is clearly any."""

    histogram: Histogram
    missing: float


def learn_spreads(
    sums: Sums,
    release: str,
    cost: float,
    index: ClientIndex,
    readers: Mapping[str, Callable[[], np.ndarray]],
) -> dict[str, Spread]:
    """Leaves out the columns in which nothing stands out from the noise."""
    if sums.is_exact:
        found_exactly = {name: _by_value(sums, index, read()) for name, read in readers.items()}
        return {name: each for name, each in found_exactly.items() if each.missing < 1}
    votes = {}
    for name, read in readers.items():
        # A missing value's bin comes last.
        votes[name] = index.shares(bins_of(read(), _EDGES) % len(_EDGES), len(_EDGES))
    found = poll(sums, release, _LOOKS[0] * cost, votes)
    known = {name: each for name in found if (each := _magnitudes(found[name]))}
    noise = {name: found[name].deviation for name in known}
    for look, share in enumerate(_LOOKS[1:]):
        coarse = {name: _coarse(known[name], noise[name], not look) for name in known}
        if not (coarse := {name: bins for name, bins in coarse.items() if len(bins)}):
            break
        votes = {
            name: index.shares(_parts_of(readers[name](), known[name], bins), _PARTS * len(bins))
            for name, bins in coarse.items()
        }
        # Fewer columns need less of the budget for the same noise.
        share = min(share, _LOOKS[0] * len(votes) / len(readers))
        for name, parts in poll(sums, release, share * cost, votes).items():
            refined = _refined(known[name], coarse[name], parts, noise[name])
            noise[name] = parts.deviation
            known[name] = _without_strays(refined, max(parts.deviation, found[name].deviation))
    return {name: Spread(each, _missing(found[name], each)) for name, each in known.items()}


def as_numeric(column: NumericFeatures, spread: Spread) -> tuple[NumericFeatures, np.ndarray]:
    """Returns the column with its scale and any transform, and values that stand for its own."""
    values = spread.histogram.sample()
    mean, scale = centre_and_scale(values)
    column = replace(column, mean=mean, scale=scale, flags_missing=spread.missing > 0)
    median = float(np.median(values))
    distances = np.abs(values - median)
    distances = distances[distances > 1e-6 * scale]
    if len(distances) and has_long_tail(values) and not np.isin(values.round(6), (0, 1)).all():
        bend = AsinhTransform(*_rounded(median, float(np.median(distances))))
        bent_mean, bent_scale = centre_and_scale(bend(values))
        column = replace(column, bend=replace(bend, mean=bent_mean, scale=bent_scale))
    width = min(scale, column.bend.width if column.bend else scale)
    quantiles = [_rounded(each, width)[0] for each in _quantiles(spread.histogram)]
    column = replace(column, quantiles=quantiles)
    gaps = min(len(values) * spread.missing / (1 - spread.missing), 100 * len(values))
    return column, np.append(values, np.full(round(gaps), np.nan))


def _quantiles(known: Histogram) -> list[float]:
    """A narrow bin that stands alone around a whole number holds only that."""
    quantiles = known.quantile((np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    bins, masses = bins_of(quantiles, known.edges), np.pad(known.masses, 1)
    whole, ends = np.ceil(known.edges[bins] - 1e-6), known.edges[bins + 1]
    is_alone = masses[bins] + masses[bins + 2] < masses[bins + 1] / 4
    return np.where(is_alone & (whole < ends) & (ends <= whole + 1), whole, quantiles).tolist()


def centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """Where all that was seen is one value, the others may be the rare side of a flag."""
    mean, scale = float(values.mean()), float(values.std())
    return _rounded(mean, scale if scale > 1e-8 * max(abs(mean), 1e-5) else max(abs(mean) / 2, 0.5))


def has_long_tail(values: np.ndarray) -> bool:
    mean, scale = centre_and_scale(values)
    return bool(np.mean(((values - mean) / scale) ** 4) > _TAIL_KURTOSIS)


def _rounded(centre: float, scale: float) -> tuple[float, float]:
    """Further digits would only be noise."""
    return round(centre, 2 - math.floor(math.log10(scale))) + 0.0, float(f"{scale:.3g}")


def _by_value(sums: Sums, index: ClientIndex, values: np.ndarray) -> Spread:
    """Exact sums can afford a bin of no width for each value."""
    known = ~np.isnan(values)
    distinct, codes = np.unique(values[known]), np.full(len(values), -1)
    codes[known] = 2 * distinct.searchsorted(values[known])
    masses = sums.total("", math.inf, index.shares(codes, 2 * len(distinct))).values.round(9)
    missing = sums.total("", math.inf, index.means(1.0 * ~known)[:, None]).values[0] / len(index)
    return Spread(Histogram(distinct.repeat(2), masses[:-1]), round(float(missing), 9))


def _missing(found: Noised, known: Histogram) -> float:
    count = found.values[-1]
    return float(count / (count + known.masses.sum())) if count > 3 * found.deviation else 0.0


def _magnitudes(found: Noised) -> Histogram | None:
    """A stray bin far out would ruin the scale, so a bin needs less only where it is likely."""
    counts = found.values[:-1]
    scores = counts / found.deviation
    is_clear = scores > np.select([_IS_POINT, _IS_USUAL], [2.5, 4], 5)
    if not is_clear.any():
        is_clear = _IS_USUAL & (scores > 3) & (scores == scores[_IS_USUAL].max())
    if not is_clear.any():
        return None
    is_likely = _beside(is_clear & ~_IS_POINT)
    # Counts go on from 1, and a signed value has both signs.
    is_likely[_ONE + 1] |= is_clear[_ONE]
    is_likely[_ONE - 1] |= is_clear[_ONE + 1]
    mirrored = bins_of(-(_EDGES[:-1] + _EDGES[1:])[is_clear] / 2, _EDGES)
    is_kept = is_clear | is_likely & (scores > 2.3)
    is_kept[mirrored] |= scores[mirrored] > 2.5
    return Histogram(_EDGES, np.where(is_kept, counts, 0))


def _beside(flags: np.ndarray) -> np.ndarray:
    return np.convolve(flags, [1, 1, 1], "same") > 0


def _coarse(known: Histogram, noise: float, is_first: bool) -> np.ndarray:
    """Returns the bins that are wide for the values' spread, and hold enough to look into."""
    widths, masses = np.diff(known.edges), known.masses
    is_point = widths <= 2e-9 * np.maximum(np.abs(known.edges[1:]), 1e-5)
    spread, shares = known.sample().std(), masses / masses.sum()
    # Stray mass far out can make any bin look narrow, but not one that holds most of the rest.
    is_wide = (widths > (0.25 if is_first else 1) * spread) | (shares > _MOST_IN_A_BIN)
    # A light bin matters too, if its width alone makes much of the spread.
    matters = is_first | (shares > 1 / 4) | (shares * widths**2 > 2 * spread**2)
    return np.flatnonzero(is_wide & matters & (masses > 4 * noise) & ~is_point)


def _edges_within(known: Histogram, number: int) -> np.ndarray:
    return np.linspace(known.edges[number], known.edges[number + 1], _PARTS + 1)


def _parts_of(values: np.ndarray, known: Histogram, bins: np.ndarray) -> np.ndarray:
    codes = np.full(len(values), -1)
    for place, each in enumerate(bins):
        edges = _edges_within(known, each)
        inside = (edges[0] <= values) & (values < edges[-1])
        codes[inside] = place * _PARTS + bins_of(values[inside], edges)
    return codes


def _refined(known: Histogram, bins: np.ndarray, found: Noised, noise: float) -> Histogram:
    """Gives each bin's clear parts their own mass, and spreads any clear rest over the others."""
    edges, masses = [[each] for each in known.edges], [[each] for each in known.masses]
    for each, parts in zip(bins, found.values.reshape(-1, _PARTS), strict=True):
        is_clear = parts > 3 * found.deviation
        is_kept = _beside(is_clear) & (parts > 1.5 * found.deviation)
        rest = known.masses[each] - parts[is_kept].sum()
        error = math.hypot(noise, found.deviation * math.sqrt(is_kept.sum()))
        rest *= not is_kept.any() or rest > 3 * error
        edges[each] = list(_edges_within(known, each)[:-1])
        masses[each] = list(np.where(is_kept, parts, rest / max(_PARTS - is_kept.sum(), 1)))
    return Histogram(np.concatenate(edges), np.concatenate(masses))


def _without_strays(known: Histogram, noise: float) -> Histogram:
    """Drops what lies far from the bulk, if noise could have made it. It would ruin the scale."""
    low, high = known.quantile(np.array([0.15, 0.85]))
    middles = (known.edges[:-1] + known.edges[1:]) / 2
    is_far = np.abs(middles - (low + high) / 2) > _FAR * (high - low)
    # Where the bulk is one value, such as 0, the rest is all that the column has to say.
    is_stray = known.masses[is_far].sum() < 5 * noise and high - low > 1e-8 * max(abs(high), 1e-5)
    return known._replace(masses=np.where(is_far & is_stray, 0, known.masses))


MAX_HEAD = 512  # Further quantities are only standardised.
RIDGE = 0.1  # Keeps rare or collinear directions from being blown up.
# How far a covariance usually lies from what the columns' own histograms suggest.
_USUAL_SURPRISE = 0.2
# Finer moments of exact sums would differ with the order of the rows.
_MOMENT_STEPS = 1024


class Known(NamedTuple):
    """A column, with values that stand for a quantity's, or the listed tokens' shares."""

    column: NumericFeatures | TokenFeatures
    sample: np.ndarray


class Spectrum(NamedTuple):
    """The largest eigenvalue and the trace of the encoded rows' second moment, with a bias."""

    top: float
    trace: float

    def with_text(self, width: int) -> Spectrum:
        """Of an encoded text's variance, the first direction seldom has more than this."""
        share = max(0.12, 4 / width)
        return Spectrum(self.top + share * TOTAL_VARIANCE, self.trace + TOTAL_VARIANCE)


def whiten(
    rows: Table,
    index: ClientIndex,
    allocation: Allocation,
    known: Mapping[str, Known],
    learns: bool,
) -> tuple[Encoding, Spectrum]:
    """Unless it `learns` the covariances, the columns count as independent."""
    by_name = [known[name] for name in sorted(known)]
    columns = [each.column for each in by_name]
    # In a row, the tokens come before the quantities.
    moments = [_of_tokens(*each) for each in by_name]
    moments += [_of_quantity(c, sample) for c, sample in by_name if isinstance(c, NumericFeatures)]
    mean = np.concatenate([np.zeros(0), *(each[0] for each in moments)])
    head, beyond = min(len(mean), MAX_HEAD), max(len(mean) - MAX_HEAD, 0)
    covariance = linalg.block_diag(np.zeros((0, 0)), *(each[1] for each in moments))
    mean, covariance = mean[:head], covariance[:head, :head]
    error, bound = _USUAL_SURPRISE, math.sqrt(1.3 * np.trace(covariance) + 2)
    width = bound**4 / 2
    if head and learns and allocation.signal_of(WHITENING, width) > 1 / error:
        blocks, cost = (
            _centred(RawRows(columns, rows), mean, index),
            allocation.cost(WHITENING, width),
        )
        sums, deviation = allocation.sums.products(WHITENING.name, cost, blocks, head + 1, bound)
        clients = max(sums[-1, -1], allocation.clients / 2)
        shift, noise = sums[-1, :-1] / clients, deviation / clients
        trust = error**2 / (error**2 + noise**2)
        covariance += trust * (sums[:-1, :-1] / clients - np.outer(shift, shift) - covariance)
        mean, error = mean + trust * shift, noise * math.sqrt(trust)
    # The error's own eigenvalues reach about twice this.
    blur = error * math.sqrt(head)
    variances, axes = np.linalg.eigh(_on_steps(covariance))
    variances = variances.clip(0)
    stretch = 1 / (variances + RIDGE + min(blur / 2, 0.4))
    whitening = axes * np.sqrt(stretch) @ axes.T
    centre, steps = (np.rint(v * STEPS).astype(int).tolist() for v in (_on_steps(mean), whitening))
    hashed = sum(1 - each.sample.sum() for each in by_name if getattr(each.column, "buckets", 0))
    top = 1 + hashed / 2 + blur * np.median(np.append(stretch, 1))
    trace = 1 + variances @ stretch + hashed + beyond
    return Encoding(columns, centre, steps), Spectrum(float(top), float(trace))


def spectrum_of_public(encoding: Encoding) -> Spectrum:
    """It was fitted to other data than these clients', so this errs on the safe side."""
    return Spectrum(3.0, 1.0 + len(encoding.centre) / 2 + len(encoding.columns) / 2)


def _of_tokens(
    column: NumericFeatures | TokenFeatures, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(column, NumericFeatures):
        shares = np.zeros(len(column.ids.listed) if column.ids else 0)
    return shares, np.diag(shares) - np.outer(shares, shares)


def _of_quantity(column: NumericFeatures, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    forms = column.encode(Table("", pd.DataFrame({column.name: sample})), sample).astype(float)
    centred = forms - forms.mean(axis=0)
    return forms.mean(axis=0), centred.T @ centred / len(forms)


def _centred(
    raw: RawRows, mean: np.ndarray, index: ClientIndex
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows, block in raw.blocks():
        centred = block[:, : len(mean)].toarray() - mean
        yield np.pad(centred, [(0, 0), (0, 1)], constant_values=1), index.sizes[index.owners[rows]]


def _on_steps(moments: np.ndarray) -> np.ndarray:
    return np.rint(moments.round(9) * _MOMENT_STEPS) / _MOMENT_STEPS
