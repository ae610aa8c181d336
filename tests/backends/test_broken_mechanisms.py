"""Each check passes on the real fast engine, and fails once the mechanism is broken in its way."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.backends.keras.updates import Updates
from tff_clientdp.backends.optimizers import ServerOptimizer
from tff_clientdp.backends.protocol import Algorithm, Cohort, Totals
from tff_clientdp.backends.server import FastEngine
from tff_clientdp.privacy.mechanisms import gaussian
from tff_clientdp.privacy.secret import Secret

SIZE = 20_000  # two tensors of half this
FIXED = cdp.FixedClipping(2.0)


class GivenUpdates:
    """Stands in for local training only: the clients send the updates that they are given."""

    def __init__(self, updates, rules):
        self.updates = Updates.from_layers(tf.split(np.float32(updates).reshape(-1, SIZE), 2, 1))
        self.weigh = tf.function(rules.weigh, autograph=False)

    def totals(self, work, released, kept):
        scales, statistics = self.weigh(released, self.updates.norms)
        return Totals(self.updates.scaled_sum(scales).numpy()[None], np.sum(statistics, 0), None)


def released(updates, noise, rounds=1, clipping=FIXED, cohort=10):
    """Returns each round's released mean, and each round's measurements."""
    rules = gaussian.Mechanism(clipping, (noise,), (cohort,), layers=2, size=SIZE)
    algorithm, pool = Algorithm(rules, ServerOptimizer(), 1, 1, 1.0), GivenUpdates(updates, rules)
    clients = Cohort(None, np.ones(len(pool.updates.norms), int), None, None)
    state, releases = algorithm.initial_state(np.zeros(SIZE, np.float32)), []
    engine = FastEngine(pool, algorithm)
    for index in range(rounds):
        draw = partial(algorithm.mechanism.draws, Secret(b"0"), index, 0)
        state, release = engine.step(state, clients, draw)
        releases.append(release)
    return [each.mean for each in releases], [each.measurements for each in releases]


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


def with_draws(change):
    return wrap(Secret, "normal", lambda normal, *asked: change(normal(*asked)))


def with_scales(scales):
    def weigh(original, rules, state, norms):
        return scales(norms, state.clip_norm), original(rules, state, norms)[1]

    return wrap(gaussian.Mechanism, "weigh", weigh)


def by_real_cohort(totals, pool, work, *rest):
    found = totals(pool, work, *rest)
    return found._replace(updates=found.updates * np.float32(10 / len(work.cohort)))


def skip_if_empty(step, engine, state, cohort, draw):
    return step(engine, state, cohort, draw) if cohort else (state, NOTHING)


NOTHING = gaussian.Release(np.zeros(SIZE), None, {})
BREAKAGES = {
    "half the noise": (with_draws(lambda normal: normal / 2), noise_has_its_scale),
    "no clipping": (with_scales(lambda n, _: tf.ones_like(n)), large_updates_are_clipped_whole),
    "clipping per tensor": (
        with_scales(lambda norms, bound: tf.minimum(bound / norms, 1)),
        large_updates_are_clipped_whole,
    ),
    "the clip inverted": (
        with_scales(lambda norms, bound: tf.maximum(bound / norms, 1)),
        small_updates_pass_and_are_divided_by_the_expected_cohort,
    ),
    "the same noise every round": (
        wrap(gaussian.Mechanism, "draws", lambda draw, own, secret, *_: draw(own, secret, 0, 0)),
        noise_is_fresh_each_round,
    ),
    "the same noise in equal tensors": (
        with_draws(lambda normal: tf.gather(normal, np.arange(SIZE + 1) % (SIZE // 2))),
        noise_is_fresh_for_each_tensor,
    ),
    "dividing by the real cohort": (
        wrap(GivenUpdates, "totals", by_real_cohort),
        small_updates_pass_and_are_divided_by_the_expected_cohort,
    ),
    "a count without noise": (
        with_draws(lambda normal: normal * (np.arange(SIZE + 1) < SIZE)),
        the_count_is_noised,
    ),
    "an empty round skipped": (wrap(FastEngine, "step", skip_if_empty), an_empty_round_is_noised),
}


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_named_check_catches(name, monkeypatch):
    breakage, check = BREAKAGES[name]
    check()
    breakage(monkeypatch)
    with pytest.raises(AssertionError):
        check()


@pytest.mark.parametrize("name", ["half the noise", "no clipping"])
@pytest.mark.slow
def test_the_audit_catches(name, monkeypatch, blobs):
    BREAKAGES[name][0](monkeypatch)
    settings = cdp.Settings(rounds=1, sampling_rate=1, epsilon=2, clipping=FIXED, seed=0)
    canaries = 10_000 if name == "half the noise" else 200
    assert cdp.audit(blobs, settings, canaries=canaries).refuted
