"""Correlated noise and clients' own noise in whole runs, seen from outside."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg

import tff_clientdp as cdp
from tff_clientdp.privacy.participation import turns_in
from tff_clientdp.runs.cohorts import Cohorts
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation

PLAN = {"clients_per_round": 10, "noise_multiplier": 2.0, "rounds": 6, "accountant": "rdp"}
MECHANISMS = {
    "turns": {"sampling": "min-separation"},
    "blt": {"correlation": "blt"},
    "banded": {"correlation": "banded", "bands": 3},
    "banded turns": {"correlation": "banded", "bands": 3, "min_separation": 4},
    "local": {"trust": "local"},
    "distributed": {"trust": "distributed"},
}


@pytest.fixture(scope="module")
def nobody(population):
    """Clients without records, so that a release is its noise alone."""
    return population([0] * 40, shape=(10_000,))


def noise_of(data, **settings):
    """Returns the plan, and the noise of each round's sum in that round's clip norms."""
    run_spec = identify(data, cdp.Settings(**PLAN | settings, seed=0))
    with Simulation(data, run_spec, cdp.Execution()) as run:
        releases = [run.run_round() for _ in range(run_spec.plan.rounds)]
    return run_spec.plan, np.array([10 * r.mean / r.measurements["clip_norm"] for r in releases])


@pytest.mark.parametrize("name", ["blt", "banded", "banded turns"])
def test_the_noise_has_its_covariance_across_rounds_while_the_clip_norm_falls(nobody, name):
    falling = cdp.ScheduledClipping([10, 10, 1, 1, 0.1, 0.1])
    plan, noise = noise_of(nobody, clipping=falling, **MECHANISMS[name])
    whitened = linalg.toeplitz(plan.noise.column(6), np.zeros(6)) @ noise / 2.0
    assert np.abs(np.cov(whitened) - np.eye(6)).max() < 0.03
    assert np.corrcoef(noise)[0, 1] < -0.2


@pytest.mark.parametrize(
    ("settings", "variance"),
    [
        ({"trust": "local"}, 10),
        ({"trust": "local", "population": 400}, 10),
        ({"trust": "distributed", "bits": 24}, 1),
        ({"trust": "distributed", "bits": 24, "max_dropouts": 2, "max_colluders": 3}, 2),
    ],
)
def test_empty_clients_and_unused_slots_send_their_noise(nobody, settings, variance):
    _, noise = noise_of(nobody, clipping="fixed", **settings)
    assert np.abs(np.cov(noise) / 2.0**2 / variance - np.eye(6)).max() < 0.03


def test_a_secure_sum_with_too_few_clients_releases_nothing(nobody):
    settings = {"trust": "distributed", "client_dropout": 0.15, "max_dropouts": 1, "rounds": 12}
    with pytest.warns(UserWarning, match="will release nothing"):
        run_spec = identify(nobody, cdp.Settings(**PLAN | settings, seed=0))
    with Simulation(nobody, run_spec, cdp.Execution()) as run:
        are_enough = [len(run.cohorts.of_round(index)) >= 9 for index in range(12)]
        assert [run.run_round().mean.any() for _ in range(12)] == are_enough
    assert 0 < sum(are_enough) < 12


@pytest.mark.parametrize("name", MECHANISMS)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(blobs, train, tmp_path, monkeypatch, name):
    settings = PLAN | MECHANISMS[name] | {"seed": 0}
    whole, weights = train(blobs, **settings)
    run_round = Simulation.run_round

    def until_three(self):
        if self.rounds_done == 3:
            raise KeyboardInterrupt
        return run_round(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Simulation, "run_round", until_three)
        patch.setattr(Simulation, "is_over", property(lambda self: False))
        train(blobs, tmp_path, **settings)
    resumed, again = train(blobs, tmp_path, **settings)
    del resumed.summary["model_sha256"]  # Only a run with a folder has files.
    assert np.array_equal(weights, again) and whole.summary == resumed.summary
    assert whole.summary["epsilon"] == cdp.epsilon(
        2.0, 0.25, 6, accountant="rdp", clients=40, **MECHANISMS[name]
    )


def test_an_unseeded_extension_keeps_the_turns_and_buffers_and_draws_fresh_noise(
    blobs, train, tmp_path, monkeypatch
):
    log, of_round, settings = {}, Cohorts.of_round, PLAN | {"correlation": "blt"}

    def logged(self, index):
        log[index] = self.sampler.cohort(index)
        return of_round(self, index)

    monkeypatch.setattr(Cohorts, "of_round", logged)
    first = train(blobs, tmp_path / "a", **settings)[0].summary
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (record, one), (_, other) = (
        train(blobs, tmp_path / n, **settings | {"rounds": 14}) for n in "ab"
    )
    assert turns_in([log[n] for n in range(14)], 40) == {
        "min_separation": 4,
        "max_participations": 4,
    }
    assert record.summary["max_participations"] == 4 and not np.allclose(one, other)
    same_blt = {"noise_filter": first["settings"]["noise_filter"], "correlation": "blt"}
    assert record.summary["epsilon"] == cdp.epsilon(2.0, 0.25, 14, accountant="rdp", **same_blt)
    assert record.summary["epsilon"] > first["epsilon"]
    with np.load(tmp_path / "a" / "private" / "checkpoint.npz") as stored:
        assert any("buffers" in name and stored[name].any() for name in stored)


@pytest.mark.parametrize(
    "change",
    [
        {"noise_multiplier": 1.0},
        {"noise_multiplier": [2.0] * 6 + [1.0] * 6},
        {"min_separation": 2},
        {"correlation": "none"},
        {"noise_multiplier": None, "epsilon": 4.5},
    ],
)
def test_an_extension_changes_nothing_that_the_proof_needs(blobs, train, tmp_path, change):
    settings = PLAN | {"correlation": "blt"}
    train(blobs, tmp_path, **settings)
    with pytest.raises(cdp.InputError):
        train(blobs, tmp_path, **settings | {"rounds": 12} | change)


def test_rounds_that_the_limits_leave_empty_send_no_updates(blobs):
    with pytest.warns(UserWarning, match="fill only"):
        results = cdp.train(blobs, cdp.Settings(**PLAN, max_participations=1))
    assert results.summary["client_updates"] == 40


@pytest.mark.parametrize("name", ["blt", "banded turns", "distributed"])
def test_the_statement_says_whom_epsilon_holds_against(blobs, name):
    results = cdp.train(blobs, cdp.Settings(**PLAN, **MECHANISMS[name]))
    said = " ".join(results.statement.split())
    assert "at most 2 times, at least 4 rounds apart" in said
    assert ("only simulated" if name == "distributed" else "is a further run") in said


def test_buffers_past_the_limit_are_refused_with_the_bands_that_fit(population):
    turns = {"correlation": "banded", "bands": 1000, "min_separation": 1000, "population": 10_000}
    with pytest.raises(cdp.InputError, match=r"limit is 1\.6 GB.* at most 953 bands"):
        cdp.train(population([1] * 3, (70_000,)), cdp.Settings(**PLAN | turns, model="linear"))


@pytest.mark.slow
@pytest.mark.parametrize("name", MECHANISMS)
def test_the_audit_finds_about_the_claim(population, name):
    settings = cdp.Settings(rounds=6, sampling_rate=1 / 3, epsilon=4, seed=0, **MECHANISMS[name])
    audit = cdp.audit(population([2] * 30), replace(settings, clipping="fixed"), canaries=1200)
    assert not audit.refuted
    # Of local noise, it sees only the sum.
    assert (0 if name == "local" else 2.5) <= audit.summary["estimate"] < 5
