"""The mechanism's functions, and the traps of TensorFlow that they avoid."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import tff_clientdp as cdp
from tff_clientdp.learning import mechanism
from tff_clientdp.learning.fast.updates import Updates
from tff_clientdp.privacy.clipping import MAX_CLIP_NORM, MIN_CLIP_NORM
from tff_clientdp.privacy.secret import Secret

KEY = tf.constant([1, 2], tf.int64)
ROUNDING = 1 + 1e-6
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
clip_norms = st.floats(MIN_CLIP_NORM, MAX_CLIP_NORM).map(lambda c: tf.constant(c, tf.float64))


def norm(vector):
    return np.linalg.norm(np.asarray(vector, float))


def first_state(clipping=None, key=KEY):
    return mechanism.Mechanism(clipping, (1.0,), (1.0,)).initial_state(key)


@quick
@given(arrays(st.sampled_from([np.float32, np.float64]), 5), clip_norms)
@example(np.full(5, 3e38, np.float32), tf.constant(1.0, tf.float64))
@example(np.float32([np.nan, 1, 1, 1, 1]), tf.constant(1.0, tf.float64))
def test_whatever_a_client_sends_it_contributes_at_most_the_clip_norm(update, clip_norm):
    rules = mechanism.Mechanism(cdp.AdaptiveClipping(), (1.0,), (1.0,))
    clipped, vote = rules.contribution(tf.constant(update), clip_norm)
    assert norm(clipped) <= clip_norm * ROUNDING
    assert abs(vote) <= 0.5


@pytest.mark.parametrize(("value", "vote"), [(0, 0), (np.nan, 0), (0.5, 0.1), (2, -0.9)])
def test_a_vote_is_centred_on_the_target_and_an_empty_client_abstains(value, vote):
    rules = mechanism.Mechanism(cdp.AdaptiveClipping(target_quantile=0.9), (1.0,), (1.0,))
    _, found = rules.contribution(tf.constant([value], tf.float32), tf.constant(1, tf.float64))
    assert found.numpy() == pytest.approx(vote)


@quick
@given(arrays(np.float32, (4, 3)), st.integers(0, 3), clip_norms)
def test_removing_any_client_moves_the_sum_by_at_most_the_clip_norm(updates, gone, clip_norm):
    everyone, rest = (
        Updates.from_vectors(tf.constant(cohort)).clipped_sum(clip_norm).numpy()
        for cohort in (updates, np.delete(updates, gone, axis=0))
    )
    assert norm(everyone.astype(float) - rest) <= clip_norm * (1 + 1e-5)


@quick
@given(
    arrays(
        np.float32, (1, 3, 4), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
    ),
    arrays(np.float32, (1, 3, 2)),
    clip_norms,
)
@example(  # examples that nearly cancel, whose Gram matrix rounds to one that cancels wholly
    np.float32([[[1e4, 0, 0, 0], [1e4, 1, 0, 0], [0] * 4]]),
    np.float32([[[9, 0], [-9, 0], [0, 0]]]),
    tf.constant(1.0, tf.float64),
)
def test_a_factored_update_is_bounded_too(inputs, coefficients, clip_norm):
    gram = tf.matmul(inputs, inputs, transpose_b=True)
    updates = Updates.from_factors(
        tf.zeros([1, 0]), tf.constant(inputs), gram, tf.constant(coefficients)
    )
    assert norm(updates.clipped_sum(clip_norm)) <= clip_norm * 1.001


@pytest.mark.parametrize("cryptographic", [False, True])
def test_noise_is_normal(cryptographic):
    noise = mechanism.draw_noise(first_state(), 400_000).update.numpy()
    if cryptographic:
        noise = mechanism.as_noise(tf.constant(Secret(b"0").uniform("", 400_000))).update.numpy()
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert stats.kstest(noise / 1.02, "norm").pvalue < 1e-4


def test_noise_reaches_past_eight_deviations():
    extremes = tf.constant([0, 1 - 2.0**-52, 0.5], tf.float64)
    assert mechanism.as_noise(extremes).update.numpy() == pytest.approx([-8.2, 8.2], abs=0.02)


def test_every_bit_of_the_key_matters():
    keys = [KEY, KEY + tf.constant([2**40, 0]), KEY + tf.constant([0, 2**62])]
    assert len({float(mechanism.draw_noise(first_state(key=key), 1).vote) for key in keys}) == 3


def test_the_clip_norm_has_a_floor_and_a_ceiling():
    with pytest.raises(cdp.InputError, match="clip_norm"):
        cdp.FixedClipping(1e-25)
    rule = cdp.AdaptiveClipping(learning_rate=1e4)
    rules, state = mechanism.Mechanism(rule, (0.0,), (1.0,)), first_state(rule)
    noise = mechanism.draw_noise(state, 1)
    bounds = [rules.release(state, [0.0], vote, noise).state.clip_norm for vote in (0.5, -0.5)]
    assert bounds == [MIN_CLIP_NORM, MAX_CLIP_NORM]
    assert mechanism.median_clip_norm(state, tf.zeros([3], tf.float64)) == MIN_CLIP_NORM
