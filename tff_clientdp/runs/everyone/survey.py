"""Learns the constant guess, and all else that the training settings follow from."""

import math

import numpy as np

from tff_clientdp.runs.everyone import purse as needs
from tff_clientdp.runs.everyone.books import Baseline
from tff_clientdp.runs.everyone.cases import Cases
from tff_clientdp.runs.everyone.histograms import bound_for, octaves
from tff_clientdp.runs.everyone.purse import Purse
from tff_clientdp.runs.everyone.whitening import Shape
from tff_clientdp.runs.table_recipe import LEAST_QUANTILE, Survey

_CONSTANT, _NORMS = "the clients' sizes and the constant guess", "the clip norm"
# The target's centre is usually within this many deviations of its mean.
_CENTRE_DOUBT = 0.3


def learn_baseline(purse: Purse, cases: Cases) -> Baseline:
    curator, holdings, cost = purse.curator, cases.holdings, purse.cost(needs.CONSTANT)
    sizes = octaves(curator, _CONSTANT, purse.cost(needs.SIZES), holdings.sizes, 32, reach=5)
    cap = max(bound_for(sizes, cost / 4), 1.0)
    least = purse.clients / (10 * cap)
    if cases.width > 1:
        found = curator.total(_CONSTANT, cost, holdings.shares(cases.labels, cases.width, cap))
        # A class that the noise may hide must not look impossible.
        counts = (found.values + np.hypot(found.values, 2 * found.deviation)) / 2
        weight = max(float(counts.sum()), least)
        outputs = np.log(counts / counts.sum()).tolist()
        return Baseline(outputs, cap, weight, 1.0, found.deviation / weight)
    count = curator.total(_CONSTANT, cost / 5, holdings.means(np.ones((len(cases.labels), 1)), cap))
    weight, parts = max(count.values[0], least, count.deviation), holdings.means(cases.labels, cap)
    bound = max(bound_for(octaves(curator, _CONSTANT, cost / 5, np.abs(parts), 1), cost), 0.5)
    found = curator.total(_CONSTANT, cost * 3 / 5, parts[:, None], bound)
    noise = found.deviation / weight
    trust = _CENTRE_DOUBT**2 / (_CENTRE_DOUBT**2 + noise**2)
    mean = float(trust * found.values[0] / weight)
    return Baseline([mean], cap, float(weight), bound, float(noise * math.sqrt(trust)))


def learn_survey(
    purse: Purse, cases: Cases, baseline: Baseline, shape: Shape, training: float, slots: int
) -> Survey:
    """`training` is the share of clients who train, and `slots` the plan's clients."""
    curvature, total, loss = 1.0, 1.0, 0.5
    if cases.width > 1:
        shares = baseline.shares
        total, loss = float(1 - shares @ shares), float(-shares @ baseline.outputs)
        curvature = float(2 * np.max(shares * (1 - shares)))
    rows = baseline.cap * baseline.weight
    guess = math.sqrt(shape.trace * total * rows / purse.clients)
    norms = cases.gradient_norms(cases.everywhere(np.array(baseline.outputs)))
    spread = octaves(purse.curator, _NORMS, purse.cost(needs.NORMS), norms, guess)
    mean_size = training * rows / slots

    def clip_norm_for(clipped: float) -> float:
        share = clipped * slots / (training * purse.clients)
        return float(2 ** spread.quantile(max(1 - share, LEAST_QUANTILE))) / mean_size

    return Survey(
        *shape,
        hashed=1.0,
        outputs=cases.width,
        rows=training * rows,
        mean_size=mean_size,
        has_clients=True,
        clip_norm_for=clip_norm_for,
        curvature=curvature,
        total_curvature=total,
        constant_loss=loss,
    )
