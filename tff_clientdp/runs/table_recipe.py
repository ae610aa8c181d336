"""Training settings for a linear model on a table, from the plan and the data's survey.

Every client sends its summed gradient in every round. Clipping that at the median would cut nearly
every client with a rare outcome or a large cost, so the norm is set as high as the noise allows.
The constants affect only accuracy. docs/results.md says which tables they were fitted on.
"""

import math
from typing import Any

import numpy as np

from tff_clientdp.data.population import WHOLE_CLIENT, FederatedData
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.settings import Settings

# These say how to step, so with any of them the recipe's other steps would be wrong.
_OWN_STEPS = (
    *("client_optimizer", "client_momentum", "max_steps", "max_examples"),
    *("batch_size", "local_epochs", "client_loss", "client_learning_rate"),
    *("client_learning_rate_decay", "server_learning_rate"),
)
# Bias and noise balance when the share that is clipped is about this many times the noise's norm.
_CLIPPED_PER_NOISE = 6
_LEAST_QUANTILE = 0.3
# The share of the constant's loss that the noise may add.
_BEARABLE_HARM = 1 / 50
# The most that whitening stretches a feature, squared.
_WHITENED_SCALE = 10


def applies(settings: Settings, is_table: bool) -> bool:
    is_plain = settings.model == "linear" and settings.server_optimizer in (None, "sgd")
    return is_table and is_plain and not has_own_steps(settings)


def has_own_steps(settings: Settings) -> bool:
    return any(getattr(settings, name) is not None for name in _OWN_STEPS)


def privacy_defaults(settings: Settings) -> dict[str, Any]:
    """Returns what the plan needs. A setting of adaptive clipping still asks for that rule."""
    adaptive = settings.clip_norm, settings.target_quantile, settings.clip_learning_rate
    clipping = "fixed" if adaptive == (None, None, None) else "adaptive"
    return {
        "clients_per_round": None,
        "sampling_rate": 1.0,
        "clipping": clipping,
        "test_tuning": "scale",
    }


def training_defaults(settings: Settings, plan: Plan, data: FederatedData) -> dict[str, Any]:
    """It reads only public test data and released values. For values, the loss is ½ error²."""
    seen, rounds, outputs = data.survey, plan.rounds, len(data.classes or [0])
    assert seen is not None and data.encoding is not None
    # Of the loss's Hessian in the outputs, at the constant: the largest eigenvalue, and the trace.
    curvature, total_curvature, constant_loss = 1.0, 1.0, 0.5
    if outputs > 1:
        shares = data.baseline.shares
        curvature = float(min(2 * np.max(shares * (1 - shares)), shares.max()))
        total_curvature, constant_loss = float(1 - shares @ shares), float(-shares @ np.log(shares))
    training = float(plan.clients)
    if data.protected and data.statistics:
        training = data.statistics.clients * (1 - data.protected.test_fraction)
    rows, has_clients = training * seen.mean_size, data.test_owners is not None or data.protected
    mean_size = rows / plan.clients
    # That of the mean over all rounds, in clip norms.
    noise = min(math.hypot(*plan.deviations / plan.clients_per_round) / rounds, 1e6)
    clipped = _CLIPPED_PER_NOISE * noise * math.sqrt(seen.trace * max(outputs - 1, 1))
    quantile = max(1 - clipped * plan.clients / training, _LEAST_QUANTILE)
    clip_norm = max(float(2 ** seen.norms.quantile(quantile)) / mean_size, 1e-3)
    # Without test clients to size them by, clients send their mean, which is shorter than a row's.
    clip_norm = _rounded(clip_norm if has_clients else clip_norm / 2)
    is_ours = settings.clip_norm is None and "clip_norm" in plan.clipping.fields
    used = clip_norm if is_ours else float(np.linalg.norm(plan.clipping.first_clip_norm(2)))

    # How far the weights may move in all stands in for a penalty: that of ridge regression with
    # the usual weight of 1, or more where the noise would otherwise do harm.
    hashed = max(_largest_bucket(column) for column in data.encoding["columns"])
    rows = max(rows, 4 * len(data.test_labels))
    distance = rows / max(_WHITENED_SCALE, hashed**2) / min(outputs, 2)
    if noise:
        harm = seen.trace * total_curvature * (noise * used / curvature) ** 2 / 2
        bearable = _BEARABLE_HARM * max(constant_loss, 1e-6)
        distance = min(distance, (bearable / max(harm, 1e-30)) ** 0.75 / curvature)
    momentum = settings.server_momentum
    momentum = min(max(1 - 10 / rounds, 0), 0.9) if momentum is None else momentum
    stable = 1 / (curvature * seen.top)
    return {
        "batch_size": WHOLE_CLIENT,
        "client_loss": "sum" if has_clients else "mean",
        # The slope of a squared error is twice the error.
        "client_learning_rate": float(1 / mean_size / (1 if outputs > 1 else 2)),
        "server_learning_rate": _rounded(min(stable, distance * (1 - momentum) / rounds)),
        "server_momentum": momentum,
        "averaging": max(1 - 3 / rounds, 0),
        # A norm that the user chose keeps its bias, for `compare` to show.
        "test_tuning": "bias-and-scale" if is_ours and plan.clipping.is_constant else "scale",
        **({"clip_norm": clip_norm} if is_ours else {}),
    }


def _largest_bucket(column: dict[str, Any]) -> float:
    tokens = column.get("ids") or column
    return tokens["scale"] if tokens.get("buckets") else 0.0


def _rounded(value: float) -> float:
    """Three digits hide the last bits, which differ by machine."""
    return float(f"{value:.3g}")
