"""Training settings for a linear model on a table, from the plan and the unprotected test data.

Every client sends its summed gradient in every round. Clipping that at the median would cut nearly
every client with a rare outcome or a large cost, so the norm is set as high as the noise allows.
The constants affect only accuracy. docs/results.md says which tables they were fitted on.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.data.population import WHOLE_CLIENT, FederatedData
from tff_clientdp.data.sparse_rows import SparseRows
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.held_out import HeldOut
from tff_clientdp.runs.settings import Settings

# These say how to step, so with any of them the recipe's other steps would be wrong.
_OWN_STEPS = (
    *("client_optimizer", "client_momentum", "max_steps", "max_examples"),
    *("batch_size", "local_epochs", "client_loss", "client_learning_rate"),
    *("client_learning_rate_decay", "server_learning_rate"),
)
# Bias and noise balance when the share that is clipped is about this many times the noise's norm.
_CLIPPED_PER_NOISE = 6
LEAST_QUANTILE = 0.3
# The share of the constant's loss that the noise may add.
_BEARABLE_HARM = 1 / 50
# The most that whitening stretches a feature, squared.
_WHITENED_SCALE = 10


def applies(settings: Settings, data: FederatedData) -> bool:
    """A run that was stored under an earlier encoding keeps the defaults of its time."""
    is_whitened = data.encoding is not None and data.encoding["version"] > 1
    is_plain = settings.model == "linear" and settings.server_optimizer in (None, "sgd")
    return is_whitened and is_plain and not has_own_steps(settings)


def has_own_steps(settings: Settings) -> bool:
    return any(getattr(settings, name) is not None for name in _OWN_STEPS)


def privacy_defaults(settings: Settings) -> dict[str, Any]:
    """Returns what the plan needs. A setting of adaptive clipping still asks for that rule."""
    adaptive = settings.clip_norm, settings.target_quantile, settings.clip_learning_rate
    clipping = "fixed" if adaptive == (None, None, None) else "adaptive"
    return {"clients_per_round": None, "sampling_rate": 1.0, "clipping": clipping}


class Survey(NamedTuple):
    """What the recipe needs to know of the clients, from the test data or from noised sums.

    Attributes:
        top: The largest eigenvalue of the rows' second moment, whose trace is `trace`.
        hashed: The largest value that a hashed feature takes.
        rows: How many there are to train on.
        mean_size: Those over the plan's clients, or 1 where that isn't known.
        clip_norm_for: From a share of the plan's clients to the norm that their gradients pass.
        curvature: This and the next two are as in `HeldOut`.
    """

    top: float
    trace: float
    hashed: float
    outputs: int
    rows: float
    mean_size: float
    has_clients: bool
    clip_norm_for: Callable[[float], float]
    curvature: float
    total_curvature: float
    constant_loss: float


def training_defaults(settings: Settings, plan: Plan, data: FederatedData) -> dict[str, Any]:
    held, features = HeldOut(data), data.test_features
    norms = held.gradient_norms(held.constant)
    survey = Survey(
        *held.spread(),
        hashed=features.largest_in_tail() if isinstance(features, SparseRows) else 0,
        outputs=held.outputs,
        rows=max(plan.clients * held.sizes.mean(), 4 * len(held.rows)),
        mean_size=held.sizes.mean(),
        has_clients=data.test_owners is not None,
        clip_norm_for=lambda clipped: np.quantile(norms, max(1 - clipped, LEAST_QUANTILE)),
        curvature=held.curvature,
        total_curvature=held.total_curvature,
        constant_loss=held.constant_loss,
    )
    return defaults_from(survey, settings, plan)


def defaults_from(seen: Survey, settings: Settings, plan: Plan) -> dict[str, Any]:
    rounds, trace = plan.rounds, seen.trace
    # That of the mean over all rounds, in clip norms.
    noise = min(math.hypot(*plan.deviations / plan.clients_per_round) / rounds, 1e6)

    clipped = _CLIPPED_PER_NOISE * noise * math.sqrt(trace * max(seen.outputs - 1, 1))
    clip_norm = max(seen.clip_norm_for(clipped), 1e-3)
    # Without test clients to size them by, clients send their mean, which is shorter than a row's.
    clip_norm = _rounded(clip_norm if seen.has_clients else clip_norm / 2)
    is_ours = settings.clip_norm is None and "clip_norm" in plan.clipping.fields
    used = clip_norm if is_ours else float(np.linalg.norm(plan.clipping.first_clip_norm(2)))

    # How far the weights may move in all stands in for a penalty: that of ridge regression with
    # the usual weight of 1, or more where the noise would otherwise do harm.
    distance = seen.rows / max(_WHITENED_SCALE, seen.hashed**2) / min(seen.outputs, 2)
    if noise:
        harm = trace * seen.total_curvature * (noise * used / seen.curvature) ** 2 / 2
        bearable = _BEARABLE_HARM * max(seen.constant_loss, 1e-6)
        distance = min(distance, (bearable / max(harm, 1e-30)) ** 0.75 / seen.curvature)
    momentum = settings.server_momentum
    momentum = min(max(1 - 10 / rounds, 0), 0.9) if momentum is None else momentum
    stable = 1 / (seen.curvature * seen.top)
    return {
        "batch_size": WHOLE_CLIENT,
        "client_loss": "sum" if seen.has_clients else "mean",
        # The slope of a squared error is twice the error.
        "client_learning_rate": float(1 / seen.mean_size / (1 if seen.outputs > 1 else 2)),
        "server_learning_rate": _rounded(min(stable, distance * (1 - momentum) / rounds)),
        "server_momentum": momentum,
        "averaging": max(1 - 3 / rounds, 0),
        # A norm that the user chose keeps its bias, for `compare` to show.
        "test_tuning": "bias-and-scale" if is_ours and plan.clipping.is_constant else "scale",
        **({"clip_norm": clip_norm} if is_ours else {}),
    }


def _rounded(value: float) -> float:
    """Three digits hide the last bits, which differ by machine, and any one test client's norm."""
    return float(f"{value:.3g}")
