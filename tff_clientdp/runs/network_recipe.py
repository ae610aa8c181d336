"""Training settings for the built-in cnn and language models, from public facts alone.

Each client takes one step, so long that nearly every update is scaled to the clip norm. The server
then moves as far as the noise allows. The constants affect only accuracy, and
docs/natural_clients.md says what they were fitted on.
"""

import math
from typing import Any, NamedTuple

from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.settings import Settings
from tff_clientdp.runs.table_recipe import has_own_steps


class _Fit(NamedTuple):
    """The rounds and the distance, in clip norms, are those at a signal of 1,000.

    The signal is the number of all updates, over the deviation of their sum's noise.
    """

    rounds: float
    distance: float
    examples: int
    client_updates: int
    client_learning_rate: float = 100.0


_FITS = {
    "cnn": _Fit(70, 90, 64, 40_000),
    "ngram": _Fit(50, 900, 256, 30_000, 1000.0),
    "rnn": _Fit(150, 300, 32, 60_000),
    "transformer": _Fit(150, 300, 32, 60_000),
}
# For where the recipe doesn't apply. A mean over many tokens has a short gradient.
CLIENT_LEARNING_RATES = {"ngram": 30.0, "rnn": 1.0, "transformer": 0.3}


def applies(settings: Settings) -> bool:
    """The cnn keeps version 0.1.0's form and defaults where the user says how to step or clip."""
    clips = (
        settings.clipping,
        settings.clip_norm,
        settings.target_quantile,
        settings.clip_learning_rate,
    )
    is_free = not has_own_steps(settings) and settings.server_optimizer is None
    return settings.model in _FITS and is_free and clips == (None,) * len(clips)


def first_defaults(settings: Settings, clients: int, signal: float) -> dict[str, Any]:
    """Returns all but the server's step. `signal` need only be roughly that of the plan."""
    fit = _FITS[str(settings.model)]
    rounds = settings.rounds or round(fit.rounds * min(max(signal / 1000, 0.02), 3) ** 0.55)
    return {
        "rounds": rounds,
        "clients_per_round": None,
        "sampling_rate": min(fit.client_updates / rounds / clients, 1.0),
        "clipping": "fixed",
        "clip_norm": 1.0,
        "max_examples": fit.examples,
        "batch_size": fit.examples,
        "client_learning_rate": fit.client_learning_rate,
        "normalised_cnn": settings.model == "cnn",
    }


def server_defaults(settings: Settings, plan: Plan) -> dict[str, Any]:
    fit, rounds = _FITS[str(settings.model)], plan.rounds
    signal = sum(plan.clients_per_round) / max(math.hypot(*plan.deviations), 1e-9) / 1000
    momentum = settings.server_momentum
    momentum = min(max(1 - 8 / rounds, 0), 0.8) if momentum is None else momentum
    # Longer steps than this are unstable, even without noise.
    step = min(fit.distance * max(signal, 1e-9) / rounds, 2 * fit.distance / fit.rounds)
    return {
        "server_learning_rate": float(f"{step * (1 - momentum):.3g}"),
        "server_momentum": momentum,
        "averaging": max(1 - 1 / (0.1 * rounds + 1), 0),
        "eval_every": math.ceil(rounds / 10),
    }
