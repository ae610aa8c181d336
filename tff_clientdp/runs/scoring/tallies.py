"""Scores from each test example's sums, for labels that aren't one class or value an example."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tff_clientdp.runs.scoring.predictions import Predictions, Scores


@dataclass(frozen=True, eq=False)
class Tallies(Predictions):
    """The scores of the output called `output`. `baseline` has the constant guess's sums."""

    sums: dict[str, np.ndarray]
    baseline: dict[str, np.ndarray]
    output: str
    are_tokens: bool

    @property
    def loss_name(self) -> str:  # type: ignore[override]
        return "rmse" if "squared_error" in self._own else "log_loss"

    @property
    def losses(self) -> np.ndarray:
        own = self._own
        return own.get("squared_error", own.get("log_loss")) / np.maximum(own["count"], 1)

    def scores(self, weights: np.ndarray | None = None) -> Scores:
        means = {
            name: np.average(sums.astype(float), weights=weights)
            for name, sums in self._own.items()
        }
        count = means.pop("count") or np.nan
        found = {name: float(mean / count) for name, mean in means.items()}
        if "squared_error" in found:
            return {"rmse": found["squared_error"] ** 0.5}
        return found | (
            {"perplexity": float(np.exp(min(found["log_loss"], 700)))} if self.are_tokens else {}
        )

    def constant(self) -> Predictions:
        return Tallies(self.baseline, self.baseline, self.output, self.are_tokens)

    def curves(self) -> dict[str, Any]:
        return {}

    @property
    def _own(self) -> dict[str, Any]:
        start = f"{self.output}/"
        return {key.removeprefix(start): v for key, v in self.sums.items() if key.startswith(start)}
