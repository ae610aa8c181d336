import pytest

import tff_clientdp as cdp


@pytest.fixture(scope="module", autouse=True)
def worker():
    with cdp.tff_worker():
        yield
