"""Whitens a table's first features, as far as their second moments show how."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from tff_clientdp.data.tables.embedding import TOTAL_VARIANCE
from tff_clientdp.data.tables.encoding import Encoding, RawRows
from tff_clientdp.data.tables.features import STEPS, Numeric, Tokens
from tff_clientdp.data.tables.table import Table
from tff_clientdp.privacy.allocation import WHITENING, Allocation
from tff_clientdp.privacy.statistics import ClientIndex

MAX_HEAD = 512  # Further quantities are only standardised.
RIDGE = 0.1  # Keeps rare or collinear directions from being blown up.
# How far a covariance usually lies from what the columns' own histograms suggest.
_USUAL_SURPRISE = 0.2
# Finer moments of exact sums would differ with the order of the rows.
_MOMENT_STEPS = 1024


class Known(NamedTuple):
    """A column, with values that stand for a quantity's, or the listed tokens' shares."""

    column: Numeric | Tokens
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
    moments += [_of_quantity(c, sample) for c, sample in by_name if isinstance(c, Numeric)]
    mean = np.concatenate([np.zeros(0), *(each[0] for each in moments)])
    head, beyond = min(len(mean), MAX_HEAD), max(len(mean) - MAX_HEAD, 0)
    covariance = linalg.block_diag(np.zeros((0, 0)), *(each[1] for each in moments))
    mean, covariance = mean[:head], covariance[:head, :head]
    doubt, bound = _USUAL_SURPRISE, math.sqrt(1.3 * np.trace(covariance) + 2)
    width = bound**4 / 2
    if head and learns and allocation.signal_of(WHITENING, width) > 1 / doubt:
        blocks, cost = (
            _centred(RawRows(columns, rows), mean, index),
            allocation.cost(WHITENING, width),
        )
        sums, deviation = allocation.sums.products(WHITENING.name, cost, blocks, head + 1, bound)
        clients = max(sums[-1, -1], allocation.clients / 2)
        shift, noise = sums[-1, :-1] / clients, deviation / clients
        trust = doubt**2 / (doubt**2 + noise**2)
        covariance += trust * (sums[:-1, :-1] / clients - np.outer(shift, shift) - covariance)
        mean, doubt = mean + trust * shift, noise * math.sqrt(trust)
    # The error's own eigenvalues reach about twice this.
    blur = doubt * math.sqrt(head)
    variances, axes = np.linalg.eigh(_coarse(covariance))
    variances = variances.clip(0)
    stretch = 1 / (variances + RIDGE + min(blur / 2, 0.4))
    whitening = axes * np.sqrt(stretch) @ axes.T
    centre, steps = (np.rint(v * STEPS).astype(int).tolist() for v in (_coarse(mean), whitening))
    hashed = sum(1 - each.sample.sum() for each in by_name if getattr(each.column, "buckets", 0))
    top = 1 + hashed / 2 + blur * np.median(np.append(stretch, 1))
    trace = 1 + variances @ stretch + hashed + beyond
    return Encoding(columns, centre, steps), Spectrum(float(top), float(trace))


def spectrum_of_public(encoding: Encoding) -> Spectrum:
    """It was fitted to other data than these clients', so this errs on the safe side."""
    return Spectrum(3.0, 1.0 + len(encoding.centre) / 2 + len(encoding.columns) / 2)


def _of_tokens(column: Numeric | Tokens, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(column, Numeric):
        shares = np.zeros(len(column.ids.listed) if column.ids else 0)
    return shares, np.diag(shares) - np.outer(shares, shares)


def _of_quantity(column: Numeric, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    forms = column.encode(Table("", pd.DataFrame({column.name: sample})), sample).astype(float)
    centred = forms - forms.mean(axis=0)
    return forms.mean(axis=0), centred.T @ centred / len(forms)


def _centred(
    raw: RawRows, mean: np.ndarray, index: ClientIndex
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows, block in raw.blocks():
        centred = block[:, : len(mean)].toarray() - mean
        yield np.pad(centred, [(0, 0), (0, 1)], constant_values=1), index.sizes[index.owners[rows]]


def _coarse(moments: np.ndarray) -> np.ndarray:
    return np.rint(moments.round(9) * _MOMENT_STEPS) / _MOMENT_STEPS
