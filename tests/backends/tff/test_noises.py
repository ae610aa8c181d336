"""Correlated noise and clients' own noise in the factory."""

import numpy as np
import pytest
import tensorflow_federated as tff
from scipy import linalg

import tff_clientdp as cdp
from tff_clientdp.privacy.clipping import CustomClipping

SIZE = 20_000
UNIT, ZERO = cdp.FixedClipping(1.0), np.zeros(SIZE, np.float32)


def rounds(factory, *cohorts):
    process = factory.create(tff.TensorType(np.float32, [SIZE]))
    state, outputs = process.initialize(), []
    for cohort in cohorts:
        outputs.append(process.next(state, cohort))
        state = outputs[-1].state
    return process, outputs


@pytest.mark.parametrize("noise", [cdp.BLT(5, 2, 3), cdp.Banded(5, 3)], ids=["blt", "banded"])
def test_correlated_noise_has_its_covariance_and_ends_with_its_rounds(noise):
    factory = cdp.ClientDPFactory(2.0, 1, UNIT, seed=0, correlation=noise)
    process, outputs = rounds(factory, *[[ZERO]] * 5)
    results = np.array([output.result for output in outputs])
    whitened = linalg.toeplitz(noise.column(5), np.zeros(5)) @ results / 2
    assert np.abs(np.cov(whitened) - np.eye(5)).max() < 0.04 < -np.corrcoef(results)[0, 1]
    stated = [output.measurements["noise_stddev"] for output in outputs]
    assert results.std(axis=1) == pytest.approx(stated, rel=0.03)
    spent = factory.epsilon(outputs[-1].state, 100, 1e-5, sampling=noise.samplings[0])
    assert spent == cdp.epsilon(2.0, 0.01, 5, correlation=noise)
    with pytest.raises(Exception, match="made for 5 rounds"):
        process.next(outputs[-1].state, [ZERO])


def test_the_vote_is_paid_at_each_turn(monkeypatch):
    """It goes through the same filter, and shares one multiplier with the update."""

    class Counting(cdp.ClippingRule):
        def statistic_bound(self, clip_norms):
            return 1.0

        def at_client(self, norms, released, xp):
            return 1.0, xp.zeros(5000)

    monkeypatch.setattr(CustomClipping, "measurements", lambda self, means, xp: {"means": means})
    blt = cdp.BLT(4, 2, 2)
    _, outputs = rounds(cdp.ClientDPFactory(2.0, 1, Counting(), 0, correlation=blt), *[[ZERO]] * 4)
    found = [(each.result, each.measurements["means"]) for each in outputs]
    unfilter = linalg.toeplitz(blt.column(4), np.zeros(4))
    updates, votes = (np.cov(unfilter @ np.array(each)) for each in zip(*found, strict=True))
    assert np.abs(votes / votes.diagonal().mean() - np.eye(4)).max() < 0.08
    assert 1 / updates.diagonal() + 1 / votes.diagonal() == pytest.approx(2.0**-2, rel=0.04)


def test_a_log_of_who_joined_gives_the_limits():
    factory = cdp.ClientDPFactory(3.0, 1, UNIT, correlation=cdp.BLT(4, 2, 2))
    state = rounds(factory, *[[ZERO]] * 4)[1][-1].state
    planned = factory.epsilon(state, 2, 1e-5, sampling="min-separation")
    assert factory.epsilon(state, 2, 1e-5, log=[["a"], ["b"], ["a"], ["b"]]) == planned
    assert factory.epsilon(state, 2, 1e-5, log=[["a"], ["a"], ["a"], ["b"]]) > 1.2 * planned
    with pytest.raises(cdp.InputError, match="min-separation"):
        factory.epsilon(state, 2, 1e-5, sampling="poisson")
    for log in ([[object()] for _ in range(4)], [["a"], ["b"], ["c"], ["d"]]):
        with pytest.raises(cdp.InputError, match="ids"):
            factory.epsilon(state, 2, 1e-5, log=log)


def test_banded_noise_takes_turns_that_are_at_least_its_bands_apart():
    factory = cdp.ClientDPFactory(3.0, 1, UNIT, correlation=cdp.Banded(4, 3))
    states = [output.state for output in rounds(factory, *[[ZERO]] * 4)[1]]
    once, twice = (cdp.epsilon(3.0, 1.0, turns) for turns in (1, 2))
    log = [["a"], ["b"], ["c"], ["a"]]
    for drawn in ({"log": log}, {"sampling": "min-separation"}):
        assert factory.epsilon(states[3], 3, 1e-5, **drawn) == pytest.approx(twice, rel=1e-3)
    assert factory.epsilon(states[1], 3, 1e-5, log=log[:2]) == pytest.approx(once, rel=1e-3)
    for drawn in ({"log": [["a"], ["b"], ["a"], ["c"]]}, {"min_separation": 2}):
        with pytest.raises(cdp.InputError, match="at most 2 bands"):
            factory.epsilon(states[3], 3, 1e-5, **drawn)


def test_a_thousand_bands_run_if_their_buffers_fit():
    factory = cdp.ClientDPFactory(8.35, 1, UNIT, correlation=cdp.Banded(2000, 1000))
    process = factory.create(tff.TensorType(np.float32, [3]))
    state = process.next(process.initialize(), []).state
    assert len(state.mechanism.buffers) == 999 and state.mechanism.buffers[0].all()
    with pytest.raises(cdp.InputError, match=r"7\.99 GB.* at most 200 bands"):
        factory.create(tff.TensorType(np.float32, [1_000_000]))


@pytest.mark.parametrize(("trust", "deviation"), [("local", 2.0), ("distributed", 1.0)])
def test_each_client_adds_noise_of_its_own(trust, deviation):
    long = np.float32(np.ones(SIZE))
    _, outputs = rounds(cdp.ClientDPFactory(0.1, 4, UNIT, trust=trust), *[[long] * 4] * 2)
    noise = 4 * (np.array([output.result for output in outputs]) - long / np.sqrt(SIZE)) / 0.1
    # It has no seed, so the tolerance is seven standard errors.
    assert np.abs(np.cov(noise) / deviation**2 - np.eye(2)).max() < 0.07
    assert abs(noise.mean()) < 0.04 * deviation


def test_the_secure_sum_leaves_nothing_in_the_clear_and_needs_its_cohort():
    noise = cdp.DistributedNoise(max_dropouts=1)
    process, (enough, too_few) = rounds(
        cdp.ClientDPFactory(1, 4, trust=noise), [ZERO] * 3, [ZERO] * 2
    )
    tff.test.assert_not_contains_unsecure_aggregation(process.next)
    assert enough.result.any() and not too_few.result.any()
    assert too_few.state.mechanism.clip_norm == enough.state.mechanism.clip_norm
    with pytest.raises(AssertionError):
        tff.test.assert_not_contains_unsecure_aggregation(rounds(cdp.ClientDPFactory(1, 4))[0].next)
