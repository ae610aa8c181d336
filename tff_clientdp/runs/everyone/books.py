"""What a run that protects everyone has released, so that a resume releases none of it again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.data.labels import Labels
from tff_clientdp.privacy.ledger import Ledger
from tff_clientdp.privacy.plan import Plan

TRAINING, TUNING, SCORES = "training", "the model's scale and bias", "the scores and curves"


class Baseline(NamedTuple):
    """Released values. A client's weight is its rows over `cap`, but at most 1.

    Attributes:
        outputs: The constant guess's.
        weight: That of all clients.
        bound: For a client's weighted mean error.
        doubt: The deviation of the noise in the constant's mean error.
    """

    outputs: list[float]
    cap: float
    weight: float
    bound: float
    doubt: float

    @property
    def shares(self) -> np.ndarray:
        return np.exp(self.outputs)


@dataclass(eq=False)
class Books:
    """They are saved in the checkpoint. The last two are filled in as the run goes.

    Attributes:
        asked: The table's options, and what was declared.
        salt: Decides who is held out.
        tuned: The linear model's last weights are on a line from the constant: how far along, and
            then what is added to the bias.
        scores: The finished model's.
    """

    ledger: Ledger
    asked: dict[str, Any]
    salt: bytes
    labels: Labels
    encoding: dict[str, Any]
    baseline: Baseline
    tuned: list[float] | None = None
    scores: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Books:
        parts = {
            "ledger": Ledger.from_json(stored["ledger"]),
            "salt": bytes.fromhex(stored["salt"]),
            "labels": Labels.from_json(stored["labels"]),
            "baseline": Baseline(**stored["baseline"]),
        }
        return cls(**stored | parts)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "ledger": self.ledger.to_json(),
            "salt": self.salt.hex(),
            "labels": self.labels.to_json(),
            "baseline": self.baseline._asdict(),
        }

    def describe(self, plan: Plan, rounds: int) -> dict[str, Any]:
        """Returns keys of the summary. The whole budget is committed before the first round."""
        ledger = self.ledger
        others = [line for line in ledger.lines() if line["release"] != TRAINING]
        return {
            "epsilon": ledger.epsilon,
            "training_epsilon": ledger.epsilon_of(cost_of(plan.first(rounds))),
            "tf_privacy_epsilon": None,
            "accountant": "pld",
            "ledger": ledger.lines(),
            "ledger_noise": {line["release"]: line["noise_multiplier"] for line in others},
            "protects_everyone": True,
        }


def cost_of(plan: Plan) -> float:
    """Every client joins every round, and each round is one Gaussian release."""
    return float(np.sum(np.array(plan.noise_multipliers) ** -2.0))
