"""Each client noises its own update, and trusts nobody."""

from __future__ import annotations

import math

import numpy as np

from tff_clientdp.privacy.noise.independent import Noise


class LocalNoise(Noise):
    trust = "local"
    sentence = (
        "Nobody else is trusted: each client adds Gaussian noise to its own update and keeps to "
        "its own turns, even if it has no records. ε holds against the server and all other "
        "clients together. Between any two sets of records, it is that of half the noise "
        "multiplier. The clients are simulated in one program, which holds all of their records. "
        "A deployment must give each client a cryptographic generator of its own."
    )
    samplings = ("min-separation",)
    by_clients = True

    def gains(self, cohorts: np.ndarray) -> np.ndarray:
        return cohorts

    def clients_worth(self, clients: int) -> int:
        return math.isqrt(clients)
