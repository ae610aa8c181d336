"""Each kind of noise as TensorFlow functions. Its mathematics is in `privacy.noise`."""

from tff_clientdp.learning.mechanism import Mechanism
from tff_clientdp.learning.noising.correlated import CorrelatedMechanism
from tff_clientdp.learning.noising.local import LocalMechanism
from tff_clientdp.learning.noising.secure import SecureMechanism
from tff_clientdp.privacy.noise import DistributedNoise, IndependentNoise, LocalNoise, Noise
from tff_clientdp.privacy.noise.correlated import CorrelatedNoise

_MECHANISMS = {
    IndependentNoise: Mechanism,
    CorrelatedNoise: CorrelatedMechanism,
    LocalNoise: LocalMechanism,
    DistributedNoise: SecureMechanism,
}


def mechanism_for(noise: Noise) -> type[Mechanism]:
    return next(made for kind, made in _MECHANISMS.items() if isinstance(noise, kind))
