"""The mechanism's bounds, whatever the rule, and the traps of TensorFlow that it avoids."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import tff_clientdp as cdp
from tff_clientdp.backends.keras.updates import Updates
from tff_clientdp.privacy.clipping import MAX_CLIP_NORM, MIN_CLIP_NORM, Released, as_rule
from tff_clientdp.privacy.mechanisms import gaussian
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism, RoundSums
from tff_clientdp.privacy.secret import Secret

ROUNDING = 1 + 1e-6
quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
clip_norms = st.floats(MIN_CLIP_NORM, MAX_CLIP_NORM)


def norm(vector):
    return np.linalg.norm(np.asarray(vector, float))


def mechanism_for(rule, layers=1):
    return Mechanism(as_rule(rule), (0.0,), (1.0,), layers)


def weighed(rule, norms, clip_norm=1.0):
    released = Released(tf.constant(0, tf.int64), tf.constant(clip_norm, tf.float64))
    return mechanism_for(rule, len(norms)).weigh(released, tf.constant(norms, tf.float64))


def rule_that(at_client, bound=1.0):
    methods = {"at_client": staticmethod(at_client), "statistic_bound": lambda *_: bound}
    return type("Rule", (cdp.ClippingRule,), methods)()


def clipped_sum(updates, clip_norm, rule=None):
    scales = [
        weighed(rule or cdp.FixedClipping(), row, clip_norm)[0] for row in updates.norms.numpy()
    ]
    return updates.scaled_sum(tf.stack(scales)).numpy()


@quick
@given(arrays(np.float32, (2, 1, 3)), arrays(np.float64, (2, 2)), clip_norms)
@example(np.full((2, 1, 3), 3e38, np.float32), np.ones((2, 2)), 1.0)
@example(np.full((2, 1, 3), 1e-30, np.float32), np.full((2, 2), 1e36), 1.0)
def test_whatever_a_client_and_a_rule_ask_for_stays_within_the_bounds(layers, asked, clip_norm):
    rule, updates = rule_that(lambda *_: asked), Updates.from_layers(tf.unstack(layers))
    assert norm(clipped_sum(updates, clip_norm, rule)) <= clip_norm * ROUNDING
    assert norm(weighed(rule, updates.norms.numpy()[0])[1]) <= ROUNDING


@pytest.mark.parametrize(("value", "vote"), [(0, 0), (np.nan, 0), (0.5, 0.1), (2, -0.9)])
def test_a_vote_is_centred_on_the_target_and_an_empty_client_abstains(value, vote):
    _, in_units_of_the_bound = weighed(cdp.AdaptiveClipping(target_quantile=0.9), [value])
    assert 0.9 * in_units_of_the_bound.numpy() == pytest.approx([vote])


def test_a_rule_sees_one_client_of_many():
    rules = mechanism_for(rule_that(lambda norms, _, xp: (1.0, xp.sum(norms) / 100)), layers=2)
    norms = tf.constant([[1, 2], [3, 4], [0, 0]], tf.float64)
    _, statistics = rules.weigh(rules.initial_state.released, norms)
    assert statistics.numpy().ravel() == pytest.approx([0.03, 0.07, 0])


@pytest.mark.parametrize(
    ("at_client", "bound", "cause"),
    [
        (lambda n, *_: (1.0, SEEN.assign_add(n[0])), 1, "runs AssignAddVariableOp"),
        (lambda n, *_: (1.0, tf.numpy_function(abs, [n], n.dtype, stateful=False)), 1, "PyFunc"),
        (lambda n, *_: (1.0, 1.0 if n[0] > 1 else 0.0), 1, "no `if` on a norm"),
        (lambda n, *_: (1.0, n), 0, "give it a statistic_bound"),
        (lambda n, *_: (1.0, n), np.nan, "statistic_bound must be a finite number"),
    ],
)
def test_a_rule_that_keeps_state_or_has_no_bound_is_refused(at_client, bound, cause):
    global SEEN
    SEEN = tf.Variable(0, dtype=tf.float64)
    with pytest.raises(cdp.InputError, match=cause):
        rules = mechanism_for(rule_that(at_client, bound))
        _ = rules.statistics, rules.statistic_bound


def factored(inputs, coefficients):
    gram = tf.matmul(inputs, inputs, transpose_b=True)
    return Updates.from_factors(tf.constant(inputs), gram, tf.constant(coefficients), [])


@quick
@given(
    arrays(
        np.float32, (1, 3, 4), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)
    ),
    arrays(np.float32, (1, 3, 2)),
    clip_norms,
)
def test_a_factored_update_is_bounded_too(inputs, coefficients, clip_norm):
    assert norm(clipped_sum(factored(inputs, coefficients), clip_norm)) <= clip_norm * ROUNDING


@pytest.mark.parametrize("width", [4, 384, 100_000])
@pytest.mark.parametrize("rest", [1.7e-4, 1e-2, 1])
def test_a_factored_norm_is_a_close_upper_bound_where_rows_cancel(width, rest):
    inputs = np.full((1, 2, width), rest, np.float32) * np.float32([[1], [-1]])
    inputs[..., 0] = 1
    true = 2 * norm(inputs[0, 0, 1:])
    assert true / ROUNDING <= factored(inputs, np.float32([[[1], [-1]]])).norms <= true * 1.002


@pytest.mark.parametrize("seeded", [False, True])
def test_noise_is_normal(seeded):
    noise = (
        Mechanism(cdp.FixedClipping(), (1,), (1,), size=400_000)
        .draws(Secret(b"0", seeded), 0, 0)
        .numpy()
    )
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert stats.kstest(noise / 1.02, "norm").pvalue < 1e-4


def test_a_runs_noise_reaches_past_eight_deviations(monkeypatch):
    ends = SimpleNamespace(integers=lambda count, size: np.array([0, count - 1]))
    monkeypatch.setattr(Secret, "generator", lambda *_: ends)
    assert Secret(b"0").normal("noise", 2) == pytest.approx([-8.2, 8.2], abs=0.02)


def test_the_factorys_noise_reaches_past_eight_deviations():
    extremes = gaussian.standard_normal(tf.constant([0, 1 - 2.0**-52], tf.float64))
    assert extremes.numpy() == pytest.approx([-8.2, 8.2], abs=0.02)


def test_without_a_seed_the_generator_is_chacha20():
    generator = Secret.from_seed(None).generator("noise").bit_generator
    assert (type(generator).__name__, generator.state["state"]["rounds"]) == ("ChaCha", 20)


def test_every_bit_of_the_key_matters():
    keys = tf.constant([[1, 2], [1 + 2**40, 2], [1, 2 + 2**62]], tf.int64)
    assert len({float(gaussian.philox_draws(key, np.int64(0), 1)[0]) for key in keys}) == 3


@pytest.mark.parametrize(
    ("votes", "expected"), [(1, MIN_CLIP_NORM), (-1, MAX_CLIP_NORM), (np.nan, 0.1)]
)
def test_the_clip_norm_has_a_floor_and_a_ceiling(votes, expected):
    rules = mechanism_for(cdp.AdaptiveClipping(learning_rate=1e4))
    sums = RoundSums(tf.zeros([1]), tf.constant([votes], tf.float64))
    state, _ = rules.release(rules.initial_state, sums, tf.zeros([2], tf.float64))
    assert state.clip_norm == expected
