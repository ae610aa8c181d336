"""Each check passes on the real fast engine, and fails once the mechanism is broken in its way."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.learning import mechanism
from tff_clientdp.learning.algorithm import Cohort, Algorithm
from tff_clientdp.learning.fast.local_pool import Sums
from tff_clientdp.learning.fast.fast_engine import FastEngine
from tff_clientdp.learning.fast.updates import Updates
from tff_clientdp.learning.optimizer import ServerOptimizer
from tff_clientdp.learning.runtime import Cores

SIZE = 20_000  # two tensors of half this
FIXED = cdp.FixedClipping(2.0)


class GivenUpdates:
    """Stands in for local training only: a client's "row" picks the update that it sends."""

    def __init__(self, updates):
        self.updates = np.float32(updates).reshape(-1, SIZE)

    def sums(self, work, clip_norms):
        updates = Updates.from_vectors(tf.constant(self.updates[work.cohort.rows]))
        clipped = updates.clipped_sum(tf.constant(clip_norms[0], tf.float64))
        return Sums(clipped.numpy()[None], updates.norms.numpy())


def released(updates, noise, rounds=1, clipping=FIXED, cohort=10):
    """Returns each round's released mean, and each round's measurements."""
    rules = mechanism.Mechanism(clipping, (noise,), (cohort,))
    algorithm, pool = Algorithm(rules, ServerOptimizer(), 1, 1, 1.0), GivenUpdates(updates)
    clients = Cohort(np.arange(len(pool.updates)), np.ones(len(pool.updates), int), None)
    state, steps = algorithm.initial_state(tf.zeros([SIZE]), np.array([1, 2])), []
    with Cores(1) as cores:
        engine = FastEngine(pool, algorithm, SIZE, cores, diagnostics=False)
        for _ in range(rounds):
            state, measured = engine.step(
                state, clients, partial(mechanism.draw_noise, state.mechanism, SIZE)
            )
            steps.append((state.optimizer.velocity.numpy(), measured))
    return zip(*steps, strict=True)


def noise_has_its_scale():
    (mean,), _ = released(np.zeros([10, SIZE]), noise=1.5)
    assert mean.std() == pytest.approx(0.3, rel=0.02)


def large_updates_are_clipped_whole():
    (mean,), _ = released(np.ones(SIZE), noise=0)
    assert np.linalg.norm(mean) == pytest.approx(0.2, rel=1e-3)


def small_updates_pass_and_are_divided_by_the_expected_cohort():
    (mean,), _ = released(np.full([4, SIZE], 0.001), noise=0)
    assert mean == pytest.approx(0.0004)


def noise_is_fresh_each_round():
    means, _ = released(np.zeros(SIZE), noise=1, rounds=2)
    assert abs(np.corrcoef(means)[0, 1]) < 0.05


def noise_is_fresh_for_each_tensor():
    (mean,), _ = released(np.zeros(SIZE), noise=1)
    assert abs(np.corrcoef(mean.reshape(2, -1))[0, 1]) < 0.05


def the_count_is_noised():
    rule = cdp.AdaptiveClipping(1.0, learning_rate=1e-6)
    half_clipped = np.stack([np.full(SIZE, 1e-5), np.ones(SIZE)])
    _, measured = released(half_clipped, noise=1, rounds=300, clipping=rule, cohort=100)
    assert np.std([m["unclipped_share"] for m in measured]) == pytest.approx(0.05, rel=0.12)


def an_empty_round_is_noised():
    (mean,), _ = released([], noise=1)
    assert mean.std() == pytest.approx(0.2, rel=0.02)


def wrap(owner, name, change):
    """Returns a breakage that calls `change(original, *arguments)` in place of `owner.name`."""
    original = getattr(owner, name)
    return lambda patch: patch.setattr(owner, name, lambda *arguments: change(original, *arguments))


def with_noise(change):
    return wrap(mechanism, "as_noise", lambda as_noise, uniform: change(as_noise(uniform)))


def per_tensor(clipped_sum, updates, clip_norm):
    halves = tf.split(updates.formed, 2, axis=1)
    return tf.concat([clipped_sum(Updates.from_vectors(half), clip_norm) for half in halves], 0)


def by_real_cohort(sums, engine, state, work):
    found = sums(engine, state, work)
    return found._replace(clipped=found.clipped * 10 / len(work.cohort))


def repeated(noise):
    return noise._replace(update=tf.tile(noise.update[: noise.update.shape[0] // 2], [2]))


BREAKAGES = {
    "half the noise": (with_noise(lambda n: n._replace(update=n.update / 2)), noise_has_its_scale),
    "no clipping": (
        wrap(mechanism, "clip_scale", lambda _, norms, bound: tf.ones_like(norms)),
        large_updates_are_clipped_whole,
    ),
    "clipping per tensor": (
        wrap(Updates, "clipped_sum", per_tensor),
        large_updates_are_clipped_whole,
    ),
    "the clip inverted": (
        wrap(mechanism, "clip_scale", lambda _, norms, bound: tf.maximum(bound / norms, 1)),
        small_updates_pass_and_are_divided_by_the_expected_cohort,
    ),
    "the same noise every round": (
        wrap(
            mechanism,
            "draw_noise",
            lambda draw, state, size: draw(state._replace(rounds_done=0 * state.rounds_done), size),
        ),
        noise_is_fresh_each_round,
    ),
    "the same noise in equal tensors": (with_noise(repeated), noise_is_fresh_for_each_tensor),
    "dividing by the real cohort": (
        wrap(FastEngine, "_sums", by_real_cohort),
        small_updates_pass_and_are_divided_by_the_expected_cohort,
    ),
    "a count without noise": (
        with_noise(lambda n: n._replace(vote=0 * n.vote)),
        the_count_is_noised,
    ),
    "an empty round skipped": (
        wrap(
            FastEngine,
            "step",
            lambda step, engine, state, cohort, noise: (
                step(engine, state, cohort, noise) if cohort else (state, {})
            ),
        ),
        an_empty_round_is_noised,
    ),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_named_check_catches(name, monkeypatch):
    breakage, check = BREAKAGES[name]
    check()
    breakage(monkeypatch)
    with pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize("name", ["half the noise", "no clipping"])
def test_the_audit_catches(name, monkeypatch, blobs):
    BREAKAGES[name][0](monkeypatch)
    settings = cdp.Settings(rounds=1, sampling_rate=1, epsilon=2, clipping=FIXED, seed=0)
    canaries = 10_000 if name == "half the noise" else 200
    assert cdp.audit(blobs, settings, canaries=canaries).refuted
