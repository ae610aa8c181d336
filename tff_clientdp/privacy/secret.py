"""The one secret from which a run draws its cohorts, batches and noise."""

from __future__ import annotations

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Secret:
    """Each purpose gets a stream of its own, which tells nothing about the others."""

    value: bytes = field(repr=False)

    @classmethod
    def from_seed(cls, seed: int | None) -> Secret:
        if seed is None:
            return cls(secrets.token_bytes(32))
        return cls(hashlib.sha256(str(seed).encode()).digest())

    def noise_key(self) -> np.ndarray:
        return np.frombuffer(self._derive("noise"), "<i8", count=2)

    def generator(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(int.from_bytes(self._derive(purpose), "little"))

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self.value, purpose.encode(), "sha256")
