import json

import pytest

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
