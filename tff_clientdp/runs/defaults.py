"""The defaults that fill in a run's settings. They follow from public facts alone."""

import math
from typing import Any

from tff_clientdp.privacy.accounting.spending import default_delta
from tff_clientdp.privacy.clipping import AdaptiveClipping
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.recipe import needs_coarse_features, scatter_recipe
from tff_clientdp.runs.settings import SCHEDULES, Settings

DEFAULT_EPSILON = 8.0
# The squared norm of all rounds' noise, in clip norms, beyond which momentum only hurts.
# Fitted on validation splits of MNIST and Fashion-MNIST.
_BEARABLE_NOISE = 2000


def with_defaults(settings: Settings, clients: int) -> dict[str, Any]:
    """Returns `settings.as_json()` with the gaps filled, but for the one of `default_momentum`."""
    asked = settings.as_json()
    given = {name: value for name, value in asked.items() if value is not None}
    delta = given.get("delta", default_delta(clients))
    defaults = _defaults(given, clients, delta) | {"delta": delta}
    if "clients_per_round" in given or "sampling_rate" in given:
        defaults |= {"clients_per_round": None, "sampling_rate": None}
    scheduled = any(isinstance(given.get(name), list) for name in SCHEDULES)
    budgeted = "noise_multiplier" in given and "epsilon" in given
    if scheduled or (budgeted and given.get("clipping") != "none"):
        defaults["rounds"] = None
    if "noise_multiplier" not in given:
        defaults["epsilon"] = DEFAULT_EPSILON
    return asked | defaults | given


def default_momentum(plan: Plan, parameters: int) -> float:
    """Returns the server's momentum, which has to wait for the plan and the model's size.

    Momentum β makes steps 1 / (1 - β) times as long, the noise's too. Heavy noise damages the
    model, which lengthens the updates, which raises an adaptive clip norm and so the noise.
    """
    rounds = zip(plan.noise_multipliers, plan.clients_per_round, strict=True)
    deviations = [multiplier / cohort for multiplier, cohort in rounds]
    noise = parameters * sum(each * each for each in deviations)  # `**` raises on overflow
    # A small population's cohorts differ too much for long steps, even without noise.
    gain = min(10, math.sqrt(plan.clients) / 5, _BEARABLE_NOISE / noise if noise else math.inf)
    return round(1 - 1 / max(gain, 1), 2)


def _defaults(given: dict[str, Any], clients: int, delta: float) -> dict[str, Any]:
    is_fixed = given.get("clipping") == "fixed"
    defaults = {
        "rounds": 50,
        "clients_per_round": min(clients, round(3 * math.sqrt(clients))),
        "clipping": "adaptive",
        "clip_norm": 1.0 if is_fixed else AdaptiveClipping.initial_clip_norm,
        "target_quantile": AdaptiveClipping.target_quantile,
        "clip_learning_rate": AdaptiveClipping.learning_rate,
        "hidden": [64] if given["model"] == "mlp" else None,
        "coarse_features": False,
        "batch_size": 100,
        "local_epochs": 1,
        "client_learning_rate": 0.1,
        "client_learning_rate_decay": 1.0,
        "server_optimizer": "sgd",
        "server_learning_rate": 1.0,
        "averaging": 0.0,
    }
    if given["model"] == "scatter":
        facts = clients, given.get("epsilon", DEFAULT_EPSILON), delta
        # Only fixed clipping can take the long steps that it then scales to one norm.
        rule = "fixed" if given.get("clipping", "fixed") == "fixed" else "adaptive"
        defaults |= scatter_recipe(*facts, clipping=rule)
        defaults |= {"clients_per_round": None, "coarse_features": needs_coarse_features(*facts)}
    if given.get("server_optimizer") == "adam":
        defaults |= {"server_learning_rate": 0.03, "server_momentum": 0.9}
    return defaults
