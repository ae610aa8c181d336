"""Canary clients, and what an attack's scores on them show about ε (arXiv 2302.03098).

Their directions are orthogonal, so that no canary hides another. The claim, an estimate and a
lower bound are kept apart.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from tff_clientdp.errors import check_count
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.accounting.spending import finite_or_none
from tff_clientdp.privacy.mechanisms import noise_of
from tff_clientdp.privacy.participation import PARTICIPATIONS
from tff_clientdp.report.text import format_delta, format_epsilon

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_CANARIES = 20
MAX_CANARIES = 100_000
# An absent canary costs no training, and rare false positives are what bound a large ε.
_ABSENT_PER_PRESENT = 10
WIDTH = 16


@dataclass(frozen=True, eq=False)
class Canaries:
    """Canary i points along row i % 16 of `basis`, in row i // 16 of two tensors.

    It points forwards in one and backwards in the other. So it gains from clipping by tensor or
    by value, and from noise that the two tensors share.
    """

    basis: np.ndarray
    blocks: int
    present: np.ndarray

    @classmethod
    def draw(cls, count: int, rng: np.random.Generator, least_absent: int = 0) -> Canaries:
        count = check_count("canaries", count, at_least=MIN_CANARIES, at_most=MAX_CANARIES)
        blocks = math.ceil((count + max(count * _ABSENT_PER_PRESENT, least_absent)) / WIDTH)
        basis = (stats.ortho_group.rvs(WIDTH, random_state=rng) / math.sqrt(2)).astype(np.float32)
        return cls(basis, blocks, rng.choice(blocks * WIDTH, count, replace=False))

    def direction(self, canary: int) -> tuple[np.ndarray, np.ndarray]:
        forwards = np.zeros([self.blocks, WIDTH], np.float32)
        forwards[canary // WIDTH] = self.basis[canary % WIDTH]
        return forwards, -forwards

    def project(self, tensors: np.ndarray) -> np.ndarray:
        """Returns how far the two tensors reach along each canary's direction."""
        forwards, backwards = np.reshape(tensors, [2, self.blocks, WIDTH]).astype(float)
        return ((forwards - backwards) @ self.basis.T).ravel()

    def split(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores of the present canaries, and those of the absent ones."""
        return scores[self.present], np.delete(scores, self.present)


# The attack says "took part" above the scores of all but this share of absent canaries.
_FALSE_POSITIVE_RATES = (0, 1e-4, 1e-3, 1e-2, 1e-1)
_MAX_SEPARATION = 1000.0
# Float32 sums of a few hundred updates round by less than this.
_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False)
class Evidence:
    """The scores of canaries that took part and that didn't, and the claim that they test.

    Attributes:
        claim: JSON values, among them `epsilon` and `delta`.
        shifts: How far each canary made of records moved a round, over the bound that is claimed.
    """

    claim: dict[str, Any]
    scores_in: np.ndarray
    scores_out: np.ndarray
    shifts: dict[str, float] = field(default_factory=dict)

    @property
    def claimed_epsilon(self) -> float | None:
        return self.claim["epsilon"]

    @property
    def delta(self) -> float:
        return self.claim["delta"]

    @property
    def breaches(self) -> list[str]:
        """The canaries that moved a round by more than the claim assumes."""
        return [name for name, shift in self.shifts.items() if shift > 1 + _ROUNDING]

    def estimate(self) -> float:
        """Returns the ε of the Gaussian mechanism that separates the scores as well. No bound."""
        gap = self.scores_in.mean() - self.scores_out.mean()
        spread = math.sqrt((self.scores_in.var() + self.scores_out.var()) / 2)
        if gap <= 0:
            return 0.0
        if gap > _MAX_SEPARATION * spread:
            return math.inf
        return float(epsilon_between(gap / spread, self.delta))

    def lower_bound(self, confidence: float) -> float:
        """Returns a value that the true ε is at least, if the canaries' scores are independent.

        Any test has a true positive rate of at most e^ε × its false positive rate + δ. Both rates
        get exact bounds, and all of those share the allowed error.
        """
        error = (1 - confidence) / (2 * len(_FALSE_POSITIVE_RATES))
        present, absent = len(self.scores_in), np.sort(self.scores_out)[::-1]
        bound = 0.0
        for rate in _FALSE_POSITIVE_RATES:
            above = int(rate * len(absent))
            caught = int(np.sum(self.scores_in > absent[above]))
            false_rate = stats.beta.isf(error, above + 1, len(absent) - above)
            true_rate = stats.beta.ppf(error, caught, present - caught + 1) if caught else 0.0
            if true_rate > self.delta:
                bound = max(bound, math.log((true_rate - self.delta) / false_rate))
        return bound

    def highest_bound(self, confidence: float) -> float:
        """Returns the highest lower bound that this many canaries could give."""
        perfect = np.ones_like(self.scores_in), np.zeros_like(self.scores_out)
        return Evidence(self.claim, *perfect).lower_bound(confidence)


_SHIFTS = (
    "A clipped client's shift is 1, and only more refutes. Shifts come from exact records, so they "
    "are not private."
)


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """An attack's result. It can refute a claim, but never prove one."""

    evidence: Evidence
    confidence: float

    @functools.cached_property
    def estimate(self) -> float:
        """The ε of a Gaussian mechanism that the attack would do as well against. No bound."""
        return self.evidence.estimate()

    @functools.cached_property
    def lower_bound(self) -> float:
        """With probability `confidence`, the true ε is at least this."""
        return self.evidence.lower_bound(self.confidence)

    @property
    def refuted(self) -> bool:
        """Whether the lower bound is above the claim, or a canary moved a sum past its bound."""
        claim = self.evidence.claimed_epsilon
        return claim is not None and (self.lower_bound > claim or bool(self.evidence.breaches))

    @property
    def summary(self) -> dict[str, Any]:
        """JSON values. `epsilon` is the claim; the estimate is None if nothing hid the canaries."""
        return {
            **self.evidence.claim,
            "estimate": finite_or_none(self.estimate),
            "lower_bound": self.lower_bound,
            "confidence": self.confidence,
            "highest_possible_bound": self.evidence.highest_bound(self.confidence),
            "refuted": self.refuted,
            "canaries_in": len(self.evidence.scores_in),
            "canaries_out": len(self.evidence.scores_out),
            "shifts": {name: finite_or_none(x) for name, x in self.evidence.shifts.items()},
        }

    def plot(self) -> Figure:
        """Returns histograms of the scores of the canaries that took part, and of the others."""
        from tff_clientdp.report.figures import Plot  # matplotlib is slow to import

        figure = Plot(figsize=(7.5, 3.6), layout="constrained")
        axes = figure.add_subplot(yscale="log", xlabel="Attack score", ylabel="Density")
        groups = {"took part": self.evidence.scores_in, "didn't": self.evidence.scores_out}
        bins = np.histogram_bin_edges(np.concatenate(list(groups.values())), 80)
        for (name, scores), colour in zip(groups.items(), ("#d55e00", "#0072b2"), strict=True):
            label = f"{len(scores):,} canaries that {name}"
            axes.hist(scores, list(bins), density=True, alpha=0.55, color=colour, label=label)
        axes.set_title(
            f"Claimed ε {format_epsilon(self.evidence.claimed_epsilon)}, "
            f"estimate {self.estimate:.2f}, lower bound {_rounded_down(self.lower_bound)}"
        )
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
        return figure

    def __repr__(self) -> str:
        evidence = self.evidence
        return "\n".join(
            [
                "Audit by random canary clients (Andrew et al., arXiv 2302.03098): "
                f"{len(evidence.scores_in):,} in, {len(evidence.scores_out):,} out",
                f"Claimed ε    {format_epsilon(evidence.claimed_epsilon)} "
                f"at δ = {format_delta(evidence.delta)}",
                f"Estimate     {self.estimate:.2f} (a Gaussian fit to the scores; not a bound)",
                f"Lower bound  {_rounded_down(self.lower_bound)} "
                f"with {self.confidence * 100:g}% confidence",
                *(
                    f"Shift        {shift:.3f} of the bound, by a client with {name}"
                    for name, shift in evidence.shifts.items()
                ),
                *[_SHIFTS] * bool(evidence.shifts),
                self._verdict(),
            ]
        )

    def _verdict(self) -> str:
        claim, highest = self.evidence.claimed_epsilon, self.evidence.highest_bound(self.confidence)
        if claim is None:
            return "These settings claim no guarantee, so there is nothing to refute."
        if self.evidence.breaches:
            return "REFUTED: one client's records moved a round by more than the claim assumes."
        if self.refuted:
            return "REFUTED: the lower bound is above the claim."
        if highest <= claim:
            return (
                f"Inconclusive: this many canaries can't show an ε above {_rounded_down(highest)}. "
                "Plant more, or audit a smaller budget."
            )
        verdict = "The lower bound is within the claim. An audit can refute a claim, not prove it."
        sampling = PARTICIPATIONS.get(self.evidence.claim.get("sampling", ""))
        if sampling and sampling.shift > 1:
            verdict += (
                f" Canaries test only part of the shift that {sampling.name} sampling covers."
            )
        return f"{verdict} {noise_of(self.evidence.claim).unaudited}".strip()


def _rounded_down(bound: float) -> str:
    return f"{math.floor(bound * 100) / 100:.2f}"
