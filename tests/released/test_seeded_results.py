"""With a seed, a new run gives what it gave in release 0.1.0."""

import importlib.metadata

import pytest

import tff_clientdp as cdp

from . import cases

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", cases.SEEDED)
def test_a_seeded_run_keeps_its_weights_clip_norms_and_epsilon(name, expected, assert_same):
    if "model" in cases.SEEDED[name] and not importlib.metadata.version("keras").startswith("2."):
        pytest.skip("the recorded run began from the random weights of Keras 2")
    assert_same(cases.seeded_run(name), expected["runs"][name])


@pytest.mark.tff
def test_a_seeded_factory_keeps_its_results_and_measurements(expected, assert_same):
    with cdp.tff_worker():
        found = {name: cases.seeded_factory(name) for name in cases.SEEDED_FACTORIES}
    assert_same(found, expected["factories"])
