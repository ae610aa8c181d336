import contextlib
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.audits.result import Evidence
from tff_clientdp.backends.keras import updates
from tff_clientdp.backends.keras.isolation import ClientStream, TracedStep
from tff_clientdp.privacy.accounting.gaussian import epsilon_between

ONE_RELEASE = {"rounds": 1, "sampling_rate": 1, "seed": 0}


def gaussian_scores(separation, claim, seed, count=10_000):
    rng = np.random.default_rng(seed)
    scores = rng.normal(separation, size=count), rng.normal(size=10 * count)
    return Evidence({"epsilon": claim, "delta": 1e-5}, *scores)


@pytest.mark.parametrize("epsilon", [1, 4, 8])
def test_on_exact_scores_the_estimate_is_close_and_the_bound_below(epsilon):
    separation = 1 / cdp.calibrate_noise(epsilon, 1, 1)
    assert epsilon_between(separation, 1e-5) == pytest.approx(epsilon, rel=2e-3)
    evidence = gaussian_scores(separation, epsilon, seed=0)
    assert evidence.estimate() == pytest.approx(epsilon, rel=0.15)
    assert epsilon / 4 < evidence.lower_bound(0.95) < epsilon
    assert gaussian_scores(2 * separation, epsilon, seed=0).estimate() > 1.5 * epsilon


def test_false_alarms_stay_within_the_confidence_where_the_claim_is_tight():
    def alarms(separation):
        return sum(gaussian_scores(separation, 0, s, 500).lower_bound(0.95) > 0 for s in range(200))

    assert alarms(0) <= 10 < alarms(0.3)


@pytest.mark.parametrize(
    "options",
    [
        {"clipping": "fixed"},
        pytest.param(
            {"server_optimizer": "adam", "model": "mlp", "rounds": 3}, marks=pytest.mark.slow
        ),
        pytest.param({"engine": "tff"}, marks=[pytest.mark.tff, pytest.mark.slow]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_real_training_measures_as_the_gaussian_mechanism_that_it_is(blobs, options):
    execution = cdp.Execution(engine=options.pop("engine", "fast"))
    settings = cdp.Settings(epsilon=8, **ONE_RELEASE | options)
    audit = cdp.audit(blobs, settings, canaries=600, execution=execution)
    assert audit.estimate == pytest.approx(8, rel=0.12)
    assert 1 < audit.lower_bound < 8
    assert not audit.refuted
    assert "Inconclusive" in str(audit)


def test_without_noise_there_is_no_claim_and_no_hiding(blobs):
    audit = cdp.audit(blobs, cdp.Settings(clipping="none", **ONE_RELEASE), canaries=50)
    assert audit.summary["epsilon"] is None
    assert audit.lower_bound == audit.summary["highest_possible_bound"]
    assert not audit.refuted


@pytest.mark.slow
def test_only_the_users_own_large_features_are_warned_of(blobs, recwarn):
    def warnings_on(data):
        recwarn.clear()
        cdp.audit(data, cdp.Settings(epsilon=8, **ONE_RELEASE), canaries=20)
        return {str(each.message) for each in recwarn if "as large as" in str(each.message)}

    assert not warnings_on(blobs)
    assert len(warnings_on(replace(blobs, features=blobs.features * 255))) == 1


def with_dropout():
    dropout, head = tf.keras.layers.Dropout(0.5, seed=1), tf.keras.layers.Dense(3)
    return tf.keras.Sequential([dropout, head])


def share_one_stream(patch):
    patch.setattr(ClientStream, "capturing", lambda *_: contextlib.nullcontext())
    patch.setattr(ClientStream, "start", lambda *_: None)
    patch.setattr(TracedStep, "refuse_shared_state", lambda _: None)
    patch.setattr(TracedStep, "refuse_unlike", lambda *_: None)


def allow_too_little_for_rounding(patch):
    """Adds a millionth of the uncancelled norm's square, at any width, and forms no update."""
    patch.setattr(updates, "_ROUNDING", 1e-6 / 384)
    patch.setattr(updates, "_MOST_SLACK", np.float64(1e300))


@pytest.mark.parametrize(
    ("fault", "model", "canary"),
    [
        (share_one_stream, with_dropout, "a usual number of rows"),
        (allow_too_little_for_rounding, "linear", "rows that cancel"),
    ],
)
@pytest.mark.slow
def test_records_refute_a_fault_before_the_noise(population, monkeypatch, fault, model, canary):
    def audit():
        settings = cdp.Settings(model=model, epsilon=1, clipping="fixed", **ONE_RELEASE)
        quiet = cdp.Execution(workers=1, progress=False)
        return cdp.audit(population([1] * 200, (384,)), settings, canaries=20, execution=quiet)

    mended = audit()
    assert not mended.refuted
    assert max(mended.summary["shifts"].values()) == pytest.approx(1, abs=1e-3)
    fault(monkeypatch)
    broken = audit()
    assert broken.refuted
    assert broken.summary["shifts"][canary] > 1.5


@pytest.mark.tff
@pytest.mark.slow
def test_any_factory_can_be_audited():
    from tensorflow_federated import aggregators

    def audit(factory):
        return cdp.audit_factory(factory, epsilon=2, delta=1e-5, canaries=1000, seed=1)

    noise = cdp.calibrate_noise(2, 1, 1)
    honest = audit(cdp.ClientDPFactory(noise, 100, cdp.FixedClipping(1), seed=0))
    assert not honest.refuted
    assert honest.estimate == pytest.approx(2, rel=0.3)
    assert audit(aggregators.MeanFactory()).refuted
    assert audit(
        aggregators.DifferentiallyPrivateFactory.gaussian_fixed(noise / 10, 100.0, 1.0)
    ).refuted
