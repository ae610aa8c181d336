"""Training settings for the scatter model, chosen from public facts alone.

The constants were fitted on a validation split of MNIST's training images, with two digits a
client. They affect only accuracy: the noise is calibrated afterwards, for whatever they give.
"""

import math
from typing import Any

from tff_clientdp.errors import check_choice, check_count, check_number

_CLIP_NORM = 0.1
_WHOLE_CLIENT = 1_000_000


def scatter_recipe(
    clients: int, epsilon: float, delta: float, *, clipping: str = "fixed"
) -> dict[str, Any]:
    """Returns settings for a zero-initialised linear head on `Scattering`'s features.

    Each client takes one full-batch step. Under fixed clipping, which does best, the step is so
    long that nearly every update is scaled to the clip norm. Under adaptive clipping it is sized
    to keep the median update near `clip_norm`, which is then the first clip norm.

    >>> recipe = scatter_recipe(100, 8.0, 1e-3)
    >>> recipe["rounds"], recipe["sampling_rate"], recipe["clipping"]
    (50, 1.0, 'fixed')
    """
    check_choice("clipping", clipping, ("fixed", "adaptive"))
    signal = signal_of(clients, epsilon, delta)
    rounds = round(min(max(10 * signal**0.3, 10), 200))
    # Larger cohorts cost time and gain next to nothing.
    client_updates = 600 * math.sqrt(clients)
    # How far the weights may move in all. While privacy is what limits accuracy, this leaves
    # noise of deviation 2 to 4 on each logit.
    distance = 2.3 / (1 / (signal + 25) + 1 / 6000)
    momentum = max(1 - 20 / rounds, 0.0)
    return {
        "rounds": rounds,
        "sampling_rate": min(client_updates / rounds / clients, 1.0),
        "batch_size": _WHOLE_CLIENT,
        "local_epochs": 1,
        "client_learning_rate": _CLIP_NORM * (1e4 if clipping == "fixed" else distance / 20),
        "server_optimizer": "sgd",
        "server_learning_rate": distance * (1 - momentum) / (rounds * _CLIP_NORM),
        "server_momentum": momentum,
        "averaging": 1 - 1 / (0.15 * rounds),
        "clip_norm": _CLIP_NORM,
        "clipping": clipping,
    }


def needs_coarse_features(clients: int, epsilon: float, delta: float) -> bool:
    """Says whether the noise is so heavy that `Scattering(coarse=True)` does better.

    >>> needs_coarse_features(100, 1.0, 1e-3), needs_coarse_features(100, 8.0, 1e-3)
    (True, False)
    """
    return signal_of(clients, epsilon, delta) < 60


def signal_of(clients: int, epsilon: float, delta: float) -> float:
    """Returns about clients / z, for the z at which one Gaussian release spends the budget."""
    clients = check_count("clients", clients)
    epsilon = check_number("epsilon", epsilon, above=0)
    delta = check_number("delta", delta, above=0, below=1)
    # The conversion from zCDP, with δ scaled to bring it near the exact answer.
    tail = math.log(delta + 0.05) - math.log(delta)
    return max(clients * math.sqrt(2) * (math.sqrt(tail + epsilon) - math.sqrt(tail)), 1.0)
