import numpy as np
import pytest
import tensorflow_federated as tff

import tff_clientdp as cdp

AGGREGATORS = tff.aggregators
SECURE = AGGREGATORS.SecureSumFactory
UNIT = cdp.FixedClipping(1.0)
VECTOR = tff.TensorType(np.float32, [4])
ESTIMATE = AGGREGATORS.PrivateQuantileEstimationProcess.no_noise(1.0, 0.9, 1.0)
QUANTISED = AGGREGATORS.EncodedSumFactory.quantize_above_threshold(8, 0)


def test_a_secure_adaptive_round_has_no_plain_sum_and_equals_the_plain_round():
    clipping = cdp.AdaptiveClipping(1.0, target_quantile=0.8)
    secure, plain = (
        cdp.ClientDPFactory(0.1, 4, clipping, seed=0, sum_factory=inner).create(VECTOR)
        for inner in (SECURE(2.0), None)
    )
    tff.test.assert_not_contains_unsecure_aggregation(secure.next)
    tff.test.assert_not_contains_secure_aggregation(plain.next)
    for cohort in ([[3.0, -4.0, 0.0, 0.0], [0.1] * 4, [-0.2] * 4, [0.0] * 4], []):
        ours, theirs = (process.next(process.initialize(), cohort) for process in (secure, plain))
        np.testing.assert_allclose(ours.result, theirs.result, atol=1e-6)
        assert ours.measurements == pytest.approx(theirs.measurements, abs=1e-5)
        assert ours.state.mechanism.clip_norm == pytest.approx(theirs.state.mechanism.clip_norm)


def test_a_secure_sums_rounding_stays_within_the_clip_norm():
    # In steps of 0.3, four values of ½ would round to a norm of 1.2.
    coarse = SECURE(0.15 * 2**32)
    process = cdp.ClientDPFactory(0, 1, UNIT, sum_factory=coarse).create(VECTOR)
    tff.test.assert_not_contains_unsecure_aggregation(process.next)
    state = process.initialize()
    assert 0.5 < np.linalg.norm(process.next(state, [[0.5] * 4]).result) <= 1
    assert not process.next(state, [[0.0] * 4]).result.any()


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        ("text", "unweighted aggregation factory"),
        ("", "unweighted aggregation factory"),
        (AGGREGATORS.SumFactory, "unweighted aggregation factory"),
        (AGGREGATORS.MeanFactory(), "unweighted aggregation factory"),
        (AGGREGATORS.UnweightedMeanFactory(), "UnweightedMeanFactory"),
        (QUANTISED, "EncodedSumFactory"),
        (AGGREGATORS.HadamardTransformFactory(QUANTISED), "EncodedSumFactory"),
        (AGGREGATORS.concat_factory(QUANTISED), "EncodedSumFactory"),
        (AGGREGATORS.clipping_factory(1.0, QUANTISED), "EncodedSumFactory"),
        (AGGREGATORS.zeroing_factory(ESTIMATE, AGGREGATORS.SumFactory()), "learns a threshold"),
        (SECURE(ESTIMATE), "learns its bounds"),
        (SECURE(2.0, 1.0), "have 0 between"),
        (SECURE(1), "1.0, not as 1"),
    ],
)
def test_a_sum_without_a_proof_is_refused_at_once(inner, cause):
    with pytest.raises(cdp.InputError, match=cause):
        cdp.ClientDPFactory(1, 10, sum_factory=inner)


def test_a_users_own_sum_is_taken_on_trust_with_a_warning():
    class OwnSum(AGGREGATORS.SumFactory):
        pass

    factory = cdp.ClientDPFactory(1, 10, sum_factory=OwnSum())
    state = factory.create(VECTOR).initialize()
    with pytest.warns(cdp.PrivacyWarning, match="OwnSum enlarges no"):
        assert factory.epsilon(state, 100, 1e-3, sampling="poisson") == 0
