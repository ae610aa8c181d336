"""Who joins each round, by name."""

from tff_clientdp.errors import check_choice
from tff_clientdp.privacy.participation.base import MAX_CLIENTS as MAX_CLIENTS
from tff_clientdp.privacy.participation.base import Participation
from tff_clientdp.privacy.participation.cyclic import CyclicPoisson
from tff_clientdp.privacy.participation.sampled import FixedCohorts, PoissonSampling
from tff_clientdp.privacy.participation.sampled import poisson_cohort as poisson_cohort
from tff_clientdp.privacy.participation.turns import TakingTurns

PARTICIPATIONS: dict[str, Participation] = {
    kind.name: kind for kind in (PoissonSampling(), FixedCohorts(), TakingTurns(), CyclicPoisson())
}


def participation_named(name: str) -> Participation:
    check_choice("sampling", name, PARTICIPATIONS)
    return PARTICIPATIONS[name]
