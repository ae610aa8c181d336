"""What an audit returns: the claim, an estimate and a lower bound, kept apart."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_clientdp.audits.evidence import Evidence
from tff_clientdp.privacy.description import finite_or_none
from tff_clientdp.privacy.noise import LocalNoise
from tff_clientdp.privacy.participation import PARTICIPATIONS
from tff_clientdp.report.text import format_delta, format_epsilon

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
            "highest_possible_bound": self.evidence.reach(self.confidence),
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
        claim, reach = self.evidence.claimed_epsilon, self.evidence.reach(self.confidence)
        if claim is None:
            return "These settings claim no guarantee, so there is nothing to refute."
        if self.evidence.breaches:
            return "REFUTED: one client's records moved a round by more than the claim assumes."
        if self.refuted:
            return "REFUTED: the lower bound is above the claim."
        if reach <= claim:
            return (
                f"Inconclusive: this many canaries can't show an ε above {_rounded_down(reach)}. "
                "Plant more, or audit a smaller budget."
            )
        verdict = "The lower bound is within the claim. An audit can refute a claim, not prove it."
        sampling = PARTICIPATIONS.get(self.evidence.claim.get("sampling", ""))
        if sampling and sampling.shift > 1:
            verdict += (
                f" Canaries test only part of the shift that {sampling.name} sampling covers."
            )
        if self.evidence.claim.get("trust") == LocalNoise.trust:
            verdict += (
                " Canaries see only the sums, and not each client's message as the server does."
            )
        return verdict


def _rounded_down(bound: float) -> str:
    return f"{math.floor(bound * 100) / 100:.2f}"
