import asyncio
import dataclasses
import math
import pickle
import warnings

import attrs
import numpy as np
import pytest
import tensorflow_federated as tff

import tff_clientdp as cdp
from tff_clientdp.backends.tff.states import FactoryState, state_class
from tff_clientdp.privacy.mechanisms.gaussian import MechanismState

FACTORY = cdp.ClientDPFactory(1, 30)
SCALAR = tff.TensorType(np.float32)


def after(rounds, factory=FACTORY, key=(1, 2)):
    own = MechanismState(np.int64(rounds), np.float64(1), np.int64(key))
    return state_class(factory.rules)(own, ())


def epsilon(state, factory=FACTORY):
    return factory.epsilon(state, 100, 1e-3, sampling="poisson")


def expected(noise, rounds):
    return pytest.approx(cdp.epsilon(noise, 0.3, rounds, 1e-3))


@pytest.mark.parametrize(
    "hold",
    [
        attrs.make_class("Holder", ["inner"], slots=True),
        dataclasses.make_dataclass("Holder", ["inner"]),
        lambda state: {"a": [np.zeros(3), "text", (state,)]},
        lambda state: tff.structure.Struct([(None, state)]),
        lambda state: tff.structure.from_container(state, recursive=True),
        lambda state: state.mechanism,
    ],
)
def test_the_state_is_found_in_any_container(hold):
    assert epsilon(hold(after(3))) == expected(1, 3)


def test_it_warns_only_when_it_has_to_assume_the_sampling():
    with pytest.warns(cdp.PrivacyWarning, match="assumes Poisson") as caught:
        assumed = FACTORY.epsilon(after(3), 100, 1e-3)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error", cdp.PrivacyWarning)
        assert epsilon(after(3)) == assumed


def test_aggregators_of_one_cohort_are_one_gaussian_event():
    first, second = cdp.ClientDPFactory([3, 15, 1], 30), cdp.ClientDPFactory([4, 20], 30)
    both = pickle.loads(pickle.dumps((after(2, first), after(2, second))))
    assert epsilon(both, first) == epsilon(both, second) == expected([2.4, 12], 2)
    assert epsilon((after(3), after(3))) == expected(0.5**0.5, 3)
    assert epsilon((after(0), after(0))) == 0


def test_a_factory_with_more_noise_does_not_understate_anothers_state():
    assert epsilon(after(3), cdp.ClientDPFactory(5, 30)) == expected(1, 3)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({}, "holds no state"),
        ((after(3), after(2)), "different numbers of rounds"),
        ((after(3), after(3, cdp.ClientDPFactory(1, 20))), "differ in clients_per_round"),
        ((after(3), FactoryState(*after(3))), "which factories"),
    ],
)
def test_what_cannot_be_composed_is_refused(state, cause):
    with pytest.raises(cdp.InputError, match=cause):
        epsilon(state)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (cdp.ClientDPFactory(0, 30), "no noise"),
        (cdp.ClientDPFactory(1, 30, cdp.MedianClipping()), "Median"),
    ],
)
def test_one_aggregator_without_a_guarantee_leaves_none(other, cause):
    with pytest.warns(cdp.PrivacyWarning, match=cause):
        assert epsilon((after(3), after(3, other))) == math.inf


def test_aggregators_with_one_seed_have_no_guarantee():
    seeded = cdp.ClientDPFactory(1, 30, seed=0)
    with pytest.warns(cdp.PrivacyWarning, match="same seed"):
        assert epsilon((after(3, seeded), after(3, seeded)), seeded) == math.inf
    assert epsilon((after(3, seeded), after(3, seeded, (5, 6))), seeded) == expected(0.5**0.5, 3)


def test_adaptive_zeroing_and_tffs_private_aggregator_are_not_covered():
    estimate = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.9, 1.0)
    stock = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(1.0, 30.0, 1.0)
    for process in (estimate, stock.create(SCALAR)):
        with pytest.warns(cdp.PrivacyWarning, match="of TFF's own"):
            assert epsilon((after(3), process.initialize())) == math.inf


def test_a_state_saved_without_its_rules_loads_and_goes_on(tmp_path):
    process, saved = FACTORY.create(SCALAR), FactoryState(*after(2))
    manager = tff.program.FileProgramStateManager(tmp_path)
    asyncio.run(manager.save(saved, 1))
    loaded = asyncio.run(manager.load(1, process.initialize()))
    asyncio.run(manager.save(loaded, 2))
    for state in (saved, loaded, asyncio.run(manager.load(2, loaded))):
        assert epsilon(state) == expected(1, 2)
        assert epsilon(process.next(state, [1.0]).state) == expected(1, 3)


@pytest.mark.parametrize(
    "place",
    [
        "learning.federated.factory FactoryState",
        "learning.tff.states _restored",
        "learning.mechanism MechanismState",
        "learning.noising.secure SecureMechanism",
        "privacy.clipping.adaptive AdaptiveClipping",
        "privacy.noise.blt BLT",
    ],
)
def test_a_state_that_an_earlier_release_pickled_finds_its_classes(place):
    module, name = place.split()
    assert pickle.loads(f"ctff_clientdp.{module}\n{name}\n.".encode()).__name__ == name
