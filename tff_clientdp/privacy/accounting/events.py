"""A plan as the accountants see it: a few kinds of event, or TensorFlow Privacy's arguments."""

import importlib.util
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from dp_accounting import DpEvent, GaussianDpEvent, PoissonSampledDpEvent

from tff_clientdp.privacy.participation import PoissonSampling
from tff_clientdp.privacy.plan import Plan

# The accountants' time follows the number of kinds, not the number of rounds.
MAX_KINDS = 200
# More noise than this is charged as this much, which keeps the arithmetic in range.
MAX_NOISE_MULTIPLIER = 1e6


@dataclass(frozen=True)
class Events:
    """A plan's distinct events, each round's index among them, and how often each round counts.

    Those that differ only in their order are equal, as is their ε. Only a sampled event needs a
    whole count: the others' costs are linear in it.
    """

    kinds: tuple[DpEvent, ...]
    totals: tuple[float, ...]
    by_round: np.ndarray = field(compare=False)
    charges: np.ndarray = field(compare=False)

    @property
    def rounds(self) -> int:
        return len(self.by_round)

    @property
    def are_poisson(self) -> bool:
        return all(isinstance(kind, PoissonSampledDpEvent) for kind in self.kinds)

    @property
    def are_gaussian(self) -> bool:
        return all(isinstance(kind, GaussianDpEvent) for kind in self.kinds)

    def counts(self, start: int = 0, stop: int | None = None) -> list[tuple[DpEvent, Any]]:
        """Returns how often each kind occurs in a span of rounds."""
        counts = np.bincount(self.by_round[start:stop], self.charges[start:stop])
        counts = counts.astype(self.charges.dtype)
        return [(self.kinds[index], counts[index].item()) for index in np.flatnonzero(counts)]


@lru_cache(maxsize=4)
def events_of(plan: Plan) -> Events:
    """Groups the rounds of a plan whose every round has noise.

    Past `MAX_KINDS`, cohorts are rounded up and noise down until few enough kinds are left.
    That can only raise ε.
    """
    cohorts = np.array(plan.clients_per_round)
    noises = np.minimum(plan.noise_multipliers, MAX_NOISE_MULTIPLIER)
    firsts, by_round = _distinct_pairs(cohorts, noises)
    octaves = 2.0**-10
    while len(firsts) > MAX_KINDS:
        cohorts, noises = _largest_nearby(cohorts, octaves), -_largest_nearby(-noises, octaves)
        firsts, by_round = _distinct_pairs(cohorts, noises)
        octaves *= 2
    # A nominal ε is the paper's, which treats every cohort as Poisson.
    participation = PoissonSampling() if plan.clipping.no_guarantee else plan.participation
    pairs = zip(noises[firsts].tolist(), cohorts[firsts].tolist(), strict=True)
    plan.check_proof()
    kinds = tuple(plan.noise.event(z, participation, plan.clients, m) for z, m in pairs)
    # Below this floor ε is infinite anyway, and the charges' ratios would underflow.
    charges = plan.noise.charges(participation, np.maximum(noises, 1e-100))
    return Events(kinds, tuple(np.bincount(by_round, charges).tolist()), by_round, charges)


def _distinct_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each distinct pair first stands, and each pair's number among those."""
    rows, columns = (np.unique(values, return_inverse=True)[1] for values in (left, right))
    return np.unique(rows * len(right) + columns, return_index=True, return_inverse=True)[1:]


def _largest_nearby(values: np.ndarray, octaves: float) -> np.ndarray:
    """Replaces each value with the largest in its cell of a logarithmic grid."""
    cells, cell_of = np.unique(np.log2(np.abs(values)) // octaves, return_inverse=True)
    largest = np.full(len(cells), -np.inf)
    np.maximum.at(largest, cell_of, values)
    return largest[cell_of]


_MIN_NOISE_MULTIPLIER = 0.01


def tf_privacy_obstacle(plan: Plan) -> str | None:
    """Returns why TensorFlow Privacy can't account for a plan and what to do, or None."""
    if not events_of(plan).are_poisson or not plan.noise.is_plain:
        return (
            "The tf-privacy accountant covers only Poisson sampling, with independent noise. "
            "Use poisson sampling, or the rdp accountant."
        )
    if len(set(plan.clients_per_round)) > 1 or len(set(plan.noise_multipliers)) > 1:
        return (
            "The tf-privacy accountant needs the same cohort size and noise multiplier in every "
            "round. Use the pld or rdp accountant for a schedule."
        )
    if 0 < min(plan.noise_multipliers, default=0) < _MIN_NOISE_MULTIPLIER:
        return (
            f"The tf-privacy accountant needs a noise_multiplier of at least "
            f"{_MIN_NOISE_MULTIPLIER}. Raise it, or use the rdp accountant."
        )
    if importlib.util.find_spec("tensorflow_privacy") is None:
        return (
            "The tf-privacy accountant needs tensorflow-privacy, which needs Python 3.11. There, "
            "run `pip install tensorflow-privacy==0.9.0`; or use the rdp accountant, which "
            "computes the same bound."
        )
    return None


@lru_cache(maxsize=32)
def stated_epsilon(plan: Plan) -> float:
    """Returns the figure in its privacy statement, which is rounded to three decimals."""
    import tensorflow_privacy

    cohort = plan.clients_per_round[0]
    statement = tensorflow_privacy.compute_dp_sgd_privacy_statement(
        number_of_examples=plan.clients,
        batch_size=cohort,
        # It rounds epochs up to whole steps, so a whole number of rounds could cost one more.
        num_epochs=(plan.rounds - 0.5) * cohort / plan.clients,
        noise_multiplier=min(plan.noise_multipliers[0], MAX_NOISE_MULTIPLIER),
        delta=plan.delta,
        used_microbatching=False,  # or it halves the noise
    )
    (figure,) = re.findall(r"Epsilon assuming Poisson sampling \(\*\):\s*(\S+)", statement)
    return float(figure)
