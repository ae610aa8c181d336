"""Folders that commit b2824a6 wrote open, predict and resume."""

import json
import shutil

import pytest

import tff_clientdp as cdp
from tff_clientdp.privacy.sums import NoisedSums

from . import cases_3

pytestmark = [
    pytest.mark.usefixtures("blank_pictures"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
EXPECTED = json.loads((cases_3.FORMAT_3 / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(cases_3.FORMAT_3 / name, tmp_path / name)


@pytest.mark.parametrize("name", cases_3.STORED)
def test_a_folder_opens_and_its_model_predicts(name, stored, assert_same):
    folder = stored(name)
    assert "The guarantee" in cdp.load_results(folder).statement
    assert_same(cases_3.outcome_of(name, folder), EXPECTED[name])


@pytest.mark.parametrize("name", cases_3.STORED)
@pytest.mark.slow
def test_a_finished_job_goes_on_as_it_was_and_unprotected_clients_need_the_flag(
    name, stored, assert_same
):
    folder, job, options = stored(name), cases_3.STORED[name], {}
    if name in cases_3.HELD_OUT:
        with pytest.raises(cdp.InputError, match="no-protect-everyone"):
            job(folder)
        options = {"protect_everyone": False}
    job(folder, **options)
    assert_same(cases_3.outcome_of(name, folder), EXPECTED[name])


@pytest.mark.parametrize("name", cases_3.INTERRUPTED)
def test_an_interrupted_job_ends_with_the_same_epsilon(name, stored, assert_same):
    folder, job = stored(f"{name}_interrupted"), cases_3.STORED[name]
    job(folder, **{"protect_everyone": False} if name in cases_3.HELD_OUT else {})
    (found,), (expected,) = cases_3.outcome_of(name, folder).values(), EXPECTED[name].values()
    assert_same(found, {key: value for key, value in expected.items() if key != "predictions"})


@pytest.mark.parametrize("name", ["everyone", "everyone_costs"])
def test_a_run_that_protected_everyone_resumes_under_its_ledger(name, stored, monkeypatch):
    folder, drawn, release = stored(f"{name}_interrupted"), {}, NoisedSums.release
    ledger = cdp.load_results(folder).summary["ledger"]
    before = {line["release"].removesuffix(" and curves"): line for line in ledger}

    def counting(sums, name, cost, *rest):
        drawn[name] = drawn.get(name, 0) + cost
        return release(sums, name, cost, *rest)

    monkeypatch.setattr(NoisedSums, "release", counting)
    summary = cases_3.STORED[name](folder).summary
    assert summary["epsilon"] == 4 and summary["rounds"] == cases_3.ROUNDS
    assert "the scores" in drawn and drawn.keys() <= {"the scores", "the model's scale and bias"}
    for name, cost in drawn.items():
        assert cost <= 1.000001 * before[name]["noise_multiplier"] ** -2
