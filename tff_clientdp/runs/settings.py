"""What a run is asked to do, and the privacy plan that follows. No TensorFlow."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tff_clientdp.errors import InputError, check_choice, check_count, check_number
from tff_clientdp.privacy.accounting.calibration import make_plan
from tff_clientdp.privacy.clipping import (
    AdaptiveClipping,
    Clipping,
    FixedClipping,
    MedianClipping,
)
from tff_clientdp.privacy.plan import (
    ACCOUNTANTS,
    MAX_CLIENTS,
    SAMPLINGS,
    Plan,
    Schedule,
    as_schedule,
)

CLIPPINGS = ("adaptive", "fixed", "median", "none")
MODELS = ("linear", "mlp", "cnn", "scatter")
SERVER_OPTIMIZERS = ("sgd", "adam")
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

    population: int | None = None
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
            if value not in (True, False):
                raise InputError(f"{name} must be True or False, not {value!r}.")
            return bool(value)
        case "population":
            return check_count(name, value, at_most=MAX_CLIENTS)
        case "model":
            if not (callable(value) or ".py:" in str(value)):
                check_choice(name, value, (*MODELS, "FILE.py:FUNCTION"))
        case _:
            return check_number(name, value, above=0)
    return value
