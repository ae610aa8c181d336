"""The one secret from which a run draws its cohorts, batches and noise."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import randomgen
from scipy import special


@dataclass(frozen=True)
class Secret:
    """Each purpose gets a stream of its own, which tells nothing about the others.

    Attributes:
        seeded: Whether the value follows from a seed, and so is only as secret as that.
    """

    value: bytes = field(repr=False)
    seeded: bool = False

    @classmethod
    def from_seed(cls, seed: int | None) -> Secret:
        if seed is None:
            return cls(secrets.token_bytes(32))
        return cls(hashlib.sha256(str(seed).encode()).digest(), seeded=True)

    def noise_key(self) -> np.ndarray:
        return np.frombuffer(self._derive("noise"), "<i8", count=2)

    def generator(self, purpose: str) -> np.random.Generator:
        key = int.from_bytes(self._derive(purpose), "little")
        return np.random.Generator(randomgen.ChaCha(key=key, rounds=20))

    def normal(self, purpose: str, size: int) -> np.ndarray:
        """Returns the normal quantiles of odd multiples of 2⁻⁵³, which reach 8.2 deviations."""
        return special.ndtri((self.generator(purpose).integers(2**52, size=size) + 0.5) * 2.0**-52)

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self.value, purpose.encode(), "sha256")


def coins_of(ids: Iterable[object], salt: bytes) -> np.ndarray:
    """Returns a number in [0, 1) for each client, which depends on the salt and its id alone."""
    names = (str(name).encode(errors="surrogatepass") for name in ids)
    coins = b"".join(hmac.digest(salt, name, "sha256")[:8] for name in names)
    return (np.frombuffer(coins, ">u8") >> 11) / 2.0**53
