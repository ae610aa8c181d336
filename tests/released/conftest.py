import hmac
import json

import numpy as np
import pytest

from tff_clientdp.privacy.mechanisms.gaussian import Mechanism, philox_draws
from tff_clientdp.privacy.secret import Secret

from . import cases


@pytest.fixture(scope="session")
def expected():
    """What release 0.1.0 gave, as `capture.py` recorded it."""
    return json.loads((cases.HERE / "expected.json").read_text())


@pytest.fixture(scope="session")
def assert_same():
    """Returns a check that each recorded figure is there, to within what CPUs differ by."""

    def check(found, recorded, where=""):
        if isinstance(recorded, dict):
            for key, value in recorded.items():
                check(found[key], value, f"{where}/{key}")
        elif isinstance(recorded, list):
            for index, pair in enumerate(zip(found, recorded, strict=True)):
                check(*pair, f"{where}/{index}")
        elif isinstance(recorded, float):
            assert found == pytest.approx(recorded, rel=2e-3, abs=1e-4), where
        else:
            assert found == recorded, where

    return check


@pytest.fixture
def recorded_streams(monkeypatch):
    """Draws as the recorded releases did from a seed, so that a resume can be checked exactly."""
    import tensorflow as tf

    def generator(secret, purpose):
        key = hmac.digest(secret.value, purpose.encode(), "sha256")
        return np.random.default_rng(int.from_bytes(key, "little"))

    def draws(mechanism, secret, index, present):
        key, index = tf.constant(secret.noise_key()), tf.constant(index, tf.int64)
        return philox_draws(key, index, mechanism.draw_size)

    monkeypatch.setattr(Secret, "generator", generator)
    monkeypatch.setattr(Mechanism, "draws", draws)
