"""What a run is asked to do, and the defaults that fill in the rest. No TensorFlow."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.privacy.accounting import default_delta
from tff_clientdp.privacy.calibration import make_plan
from tff_clientdp.privacy.clipping import (
    AdaptiveClipping,
    Clipping,
    FixedClipping,
    MedianClipping,
)
from tff_clientdp.privacy.plan import ACCOUNTANTS, SAMPLINGS, Plan, Schedule, as_schedule
from tff_clientdp.runs.recipe import needs_coarse_features, scatter_recipe

CLIPPINGS = ("adaptive", "fixed", "median", "none")
MODELS = ("linear", "mlp", "cnn", "scatter")
SERVER_OPTIMIZERS = ("sgd", "adam")
DEFAULT_EPSILON = 8.0
SCHEDULES = ("noise_multiplier", "clients_per_round", "sampling_rate")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that changes a run's result. None takes a default made from public facts.

    Two of `rounds`, `noise_multiplier` and `epsilon` give the third; with all three, the run
    stops at whichever limit comes first. docs/reference.md describes each field.

    >>> Settings(epsilon=2, clipping=FixedClipping(0.5)).clip_norm
    0.5
    """

    rounds: int | None = None
    noise_multiplier: Schedule | None = None
    epsilon: float | None = None
    delta: float | None = None
    accountant: str = "pld"

    clients_per_round: Schedule | None = None
    sampling_rate: Schedule | None = None
    sampling: str = "poisson"

    clipping: str | Clipping | None = None
    clip_norm: float | None = None
    target_quantile: float | None = None
    clip_learning_rate: float | None = None

    model: str | Callable[..., Any] = "linear"
    hidden: Sequence[int] | None = None

    batch_size: int | None = None
    local_epochs: int | None = None
    client_learning_rate: float | None = None
    client_learning_rate_decay: float | None = None
    server_optimizer: str | None = None
    server_learning_rate: float | None = None
    server_momentum: float | None = None
    averaging: float | None = None

    eval_every: int | None = None
    diagnostics: bool = False
    seed: int | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name, value in (given | _rule_fields(self.clipping)).items():
            object.__setattr__(self, name, _checked(name, value))
        if self.clients_per_round is not None and self.sampling_rate is not None:
            raise InputError("Give only one of clients_per_round and sampling_rate.")
        if self.hidden is not None and self.model != "mlp":
            raise InputError("hidden sets the layers of the mlp model. Set the model to mlp.")

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as JSON values, naming a model function without its folder."""
        if isinstance(self.model, str):
            model = self.model.replace("\\", "/").rpartition("/")[2]
        else:
            model = getattr(self.model, "__name__", type(self.model).__name__)
        fields = vars(self) | {"model": model}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in fields.items()}


def with_defaults(settings: Settings, clients: int) -> dict[str, Any]:
    """Returns `settings.as_json()` with the gaps filled. Only the population's size is used."""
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
        # Momentum lengthens the noise's steps too, which a small cohort can't afford.
        "server_momentum": round(min(0.9, max(0.0, 1 - 5 / math.sqrt(clients))), 2),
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


def clipping_rule(values: dict[str, Any]) -> Clipping | None:
    match values["clipping"]:
        case "adaptive":
            return AdaptiveClipping(
                values["clip_norm"], values["target_quantile"], values["clip_learning_rate"]
            )
        case "fixed":
            return FixedClipping(values["clip_norm"])
        case "median":
            return MedianClipping()
    return None


def plan_for(values: dict[str, Any], clients: int, done: Plan | None = None) -> Plan:
    """Returns the privacy plan for settings whose gaps are filled."""
    return make_plan(
        clients=clients,
        clients_per_round=values["clients_per_round"],
        sampling_rate=values["sampling_rate"],
        rounds=values["rounds"],
        noise_multiplier=values["noise_multiplier"],
        epsilon=values["epsilon"],
        delta=values["delta"],
        sampling=values["sampling"],
        clipping=clipping_rule(values),
        accountant=values["accountant"],
        done=done,
    )


def _rule_fields(clipping: object) -> dict[str, Any]:
    match clipping:
        case FixedClipping(clip_norm):
            return {"clipping": "fixed", "clip_norm": clip_norm}
        case AdaptiveClipping(clip_norm, quantile, learning_rate):
            return {
                "clipping": "adaptive",
                "clip_norm": clip_norm,
                "target_quantile": quantile,
                "clip_learning_rate": learning_rate,
            }
        case MedianClipping():
            return {"clipping": "median"}
    return {}


_CHOICES = {
    "accountant": ACCOUNTANTS,
    "sampling": SAMPLINGS,
    "clipping": CLIPPINGS,
    "server_optimizer": SERVER_OPTIMIZERS,
}


def _checked(name: str, value: Any) -> Any:
    """Returns one field as plain Python values, or refuses it by name."""
    match name:
        case _ if name in _CHOICES:
            check_choice(name, value, _CHOICES[name])
        case _ if name in SCHEDULES:
            schedule = as_schedule(name, value)
            return schedule if len(schedule) > 1 else schedule[0]
        case "rounds" | "batch_size" | "local_epochs" | "eval_every":
            return check_count(name, value, at_most=10**9)
        case "seed":
            return check_count(name, value, at_least=0, at_most=2**53)
        case "hidden":
            widths = as_schedule(name, value)
            return tuple(check_count(name, width, at_most=100_000) for width in widths)
        case "server_momentum" | "averaging":
            return check_number(name, value, at_least=0, below=1)
        case "target_quantile":
            return check_number(name, value, at_least=0, at_most=1)
        case "client_learning_rate_decay":
            return check_number(name, value, above=0, at_most=1)
        case "diagnostics":
            return bool(value)
        case "model":
            if not (callable(value) or ".py:" in str(value)):
                check_choice(name, value, (*MODELS, "FILE.py:FUNCTION"))
        case _:
            return check_number(name, value, above=0)
    return value
