"""Whitens a sealed table's first features, as far as noised second moments show how."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg

from tff_clientdp.data.sealed import SealedTable
from tff_clientdp.data.tables.encoding import Encoding, RawRows
from tff_clientdp.data.tables.features import STEPS, Numeric, Tokens
from tff_clientdp.data.tables.table import Table
from tff_clientdp.data.tables.whitening import MAX_HEAD, RIDGE
from tff_clientdp.runs.everyone.holdings import Holdings
from tff_clientdp.runs.everyone.purse import WHITENING, Purse

RELEASE = "the whitening"
# How far a covariance usually lies from what the columns' own histograms suggest.
_USUAL_SURPRISE = 0.2


class Known(NamedTuple):
    """A column, with values that stand for a quantity's, or the listed tokens' shares."""

    column: Numeric | Tokens
    sample: np.ndarray


class Shape(NamedTuple):
    """The largest eigenvalue and the trace of the encoded rows' second moment, with a bias."""

    top: float
    trace: float


def whiten(
    table: SealedTable, purse: Purse, holdings: Holdings, known: Sequence[Known]
) -> tuple[Encoding, Shape]:
    columns = [each.column for each in known]
    # In a row, the tokens come before the quantities.
    ordered = sorted(known, key=lambda each: isinstance(each.column, Numeric))
    means, blocks = zip(*map(_moments, ordered), strict=True)
    mean = np.concatenate(means)
    head, beyond = min(len(mean), MAX_HEAD), max(len(mean) - MAX_HEAD, 0)
    mean, covariance = mean[:head], linalg.block_diag(*blocks)[:head, :head]
    doubt, bound = _USUAL_SURPRISE, math.sqrt(1.3 * np.trace(covariance) + 2)
    width = bound**4 / 2
    if head and table.declared.whitens and purse.clarity(WHITENING, width) > 1 / doubt:
        rows = _centred(RawRows(columns, table.examples.rows), mean, holdings)
        cost = purse.cost(WHITENING, width)
        sums, deviation = purse.curator.products(RELEASE, cost, rows, head + 1, bound)
        clients = max(sums[-1, -1], purse.clients / 2)
        shift, noise = sums[-1, :-1] / clients, deviation / clients
        trust = doubt**2 / (doubt**2 + noise**2)
        covariance += trust * (sums[:-1, :-1] / clients - np.outer(shift, shift) - covariance)
        mean, doubt = mean + trust * shift, noise * math.sqrt(trust)
    # The error's own eigenvalues reach about twice this.
    blur = doubt * math.sqrt(head)
    variances, axes = np.linalg.eigh(covariance)
    variances = variances.clip(0)
    stretch = 1 / (variances + RIDGE + min(blur / 2, 0.4))
    whitening = axes * np.sqrt(stretch) @ axes.T
    centre, steps = (np.rint(v * STEPS).astype(int).tolist() for v in (mean, whitening))
    hashed = sum(1 - each.sample.sum() for each in known if getattr(each.column, "buckets", 0))
    top = 1 + hashed / 2 + blur * np.median(np.append(stretch, 1))
    return Encoding(columns, centre, steps), Shape(top, 1 + variances @ stretch + hashed + beyond)


def shape_of_public(encoding: Encoding) -> Shape:
    """It was fitted to other data than these clients', so this errs on the safe side."""
    return Shape(3.0, 1.0 + len(encoding.centre) / 2 + len(encoding.columns) / 2)


def _moments(known: Known) -> tuple[np.ndarray, np.ndarray]:
    column, sample = known
    if isinstance(column, Tokens):
        return sample, np.diag(sample) - np.outer(sample, sample)
    with warnings.catch_warnings(action="ignore"):
        forms = column.encode(Table("", pd.DataFrame({column.name: sample})), sample).astype(float)
    centred = forms - forms.mean(axis=0)
    return forms.mean(axis=0), centred.T @ centred / len(forms)


def _centred(
    raw: RawRows, mean: np.ndarray, holdings: Holdings
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows, block in raw.blocks():
        centred = block[:, : len(mean)].toarray() - mean
        yield (
            np.pad(centred, [(0, 0), (0, 1)], constant_values=1),
            holdings.sizes[holdings.owners[rows]],
        )
