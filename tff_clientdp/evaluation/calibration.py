"""Mends the bias and the scale that clipping and noise left in a dense last layer, by a step each.

The result lies on the line from the constant guess through the trained weights.
"""

import math

import numpy as np

from tff_clientdp.data.baseline import Baseline, ByClient
from tff_clientdp.privacy.statistics import bound_for, octaves
from tff_clientdp.privacy.sums import CALIBRATION, Sums

# What is believed before the step: the bias is in deviations of the label.
_BIAS_DEVIATION, _USUAL_SCALE, _SCALE_DEVIATION = 0.1, 0.8, 0.5
_MOST_SCALE, _FEW_CLIENTS = 1.5, 30

# The kernels and biases of a stack of dense layers.
Tensors = list[np.ndarray]


def constant_start(tensors: Tensors, baseline: Baseline) -> np.ndarray:
    """Returns weights that give the constant guess, and whose hidden layers keep a row's length."""
    *body, kernel, _ = tensors
    body = [
        each * math.sqrt(2 / each.shape[1]) / each.std() if each.std() else each for each in body
    ]
    return _joined([*body, 0 * kernel, np.array(baseline.outputs)])


def calibrated(tensors: Tensors, baseline: Baseline, calibration: list[float]) -> np.ndarray:
    (scale, *shift), (*body, kernel, bias) = calibration, tensors
    bias = baseline.outputs + scale * (bias + (shift or 0) - baseline.outputs)
    return _joined([*body, scale * kernel, bias])


def learn_calibration(
    tensors: Tensors, examples: ByClient, baseline: Baseline, sums: Sums, mends_bias: bool
) -> list[float]:
    """Returns how far along the line to go, and then what to add to the bias beforehand."""
    outputs, shift, cost = examples.dense_outputs(tensors), np.zeros(examples.width), sums.allowance
    if mends_bias:
        shift, cost = _shift(sums, cost * 0.4, examples, baseline, outputs), cost * 0.6
    return [_scale(sums, cost, examples, baseline, outputs + shift), *shift.tolist()]


def _joined(tensors: Tensors) -> np.ndarray:
    return np.concatenate([each.ravel() for each in tensors]).astype(np.float32)


def _shift(
    sums: Sums, cost: float, examples: ByClient, baseline: Baseline, outputs: np.ndarray
) -> np.ndarray:
    parts = examples.index.means(examples.errors(outputs), baseline.cap)
    totals, deviation = sums.total(CALIBRATION.name, cost, parts, baseline.bound)
    # The classes' errors add up to 0, so any rest is noise.
    totals = totals - totals.mean() * (examples.width > 1)
    spread = baseline.shares * (1 - baseline.shares) if examples.width > 1 else 1
    # Training has mended about half of the constant's own error.
    variance = _BIAS_DEVIATION**2 * spread + baseline.standard_error**2 / 4
    noise = (deviation**2 + _sampling(sums, parts)) / baseline.weight**2
    gap = totals / baseline.weight * variance / (variance + noise)
    return -gap if examples.width == 1 else -np.log1p((gap / baseline.shares).clip(-0.7, 2))


def _scale(
    sums: Sums, cost: float, examples: ByClient, baseline: Baseline, outputs: np.ndarray
) -> float:
    """Finds where the loss's slope along the line crosses 0, from the slopes at its ends."""
    ends = map(examples.errors, (examples.everywhere(baseline.outputs), outputs))
    first, last = (np.sum(errors * (outputs - baseline.outputs), axis=1) for errors in ends)
    parts = examples.index.means(np.column_stack([last, last - first]), baseline.cap)
    sizes = octaves(sums, CALIBRATION.name, cost / 4, np.linalg.norm(parts, axis=1), 1 / 16, 8)
    bound = bound_for(sizes, cost * 3 / 4)
    (slope, rise), deviation = sums.total(CALIBRATION.name, cost * 3 / 4, parts, bound)
    rise, prior = max(rise, 0), (deviation / _SCALE_DEVIATION) ** 2 or 1e-300
    scale = (rise * (rise - slope) + prior * _USUAL_SCALE) / (rise**2 + prior)
    if not math.isfinite(scale):
        return 0.0
    return float(np.clip(scale, 0, _MOST_SCALE)) * (1 if sums.is_exact else _caution(baseline))


def _sampling(sums: Sums, parts: np.ndarray) -> np.ndarray | float:
    """Public test clients are others than those who trained, so their sum varies by chance."""
    return sums.total(CALIBRATION.name, math.inf, parts**2).values if sums.is_exact else 0.0


def _caution(baseline: Baseline) -> float:
    """The slopes come from the clients who trained, so few of them flatter the model."""
    if len(shares := baseline.shares) == 1:
        return 1.0
    telling = baseline.weight * min(2 * float(1 - shares @ shares), 1)
    return telling**2 / (telling**2 + _FEW_CLIENTS**2)
