"""The kinds of noise, by their correlation and by who is trusted."""

from tff_clientdp.errors import InputError, check_choice
from tff_clientdp.privacy.noise.banded import Banded
from tff_clientdp.privacy.noise.blt import BLT
from tff_clientdp.privacy.noise.distributed import DistributedNoise
from tff_clientdp.privacy.noise.independent import IndependentNoise, Noise
from tff_clientdp.privacy.noise.local import LocalNoise

_KINDS: tuple[type[Noise], ...] = (IndependentNoise, BLT, Banded, DistributedNoise, LocalNoise)
NOISES = {(kind.correlation, kind.trust): kind for kind in _KINDS}
CORRELATIONS, TRUSTS = (tuple(dict.fromkeys(names)) for names in zip(*NOISES, strict=True))


def noise_named(correlation: str, trust: str) -> type[Noise]:
    check_choice("correlation", correlation, CORRELATIONS)
    check_choice("trust", trust, TRUSTS)
    if (correlation, trust) not in NOISES:
        raise InputError(
            f"No ε is proved for correlation {correlation} with trust {trust}. The nearest that "
            f"have one are correlation {correlation} with trust central, and correlation none "
            f"with trust {trust}."
        )
    return NOISES[correlation, trust]
