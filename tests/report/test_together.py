"""The ε of several runs, as a reader meets it."""

import dataclasses

import pytest

import tff_clientdp as cdp
from tff_clientdp.report.repeats import together
from tff_clientdp.report.text import format_epsilon

TWICE = cdp.epsilon(1.0, 0.1, 40, accountant="rdp")


def test_a_comparison_shows_the_total_and_names_the_run_left_out(comparison):
    total = cdp.epsilon(1.0, 0.1, 80, accountant="rdp")
    found = comparison.summary["together"]
    assert found["epsilon"] == pytest.approx(total)
    assert (found["delta"], found["left_out"]) == (1e-5, ["no privacy"])
    for text in (repr(comparison), comparison.statement, comparison._repr_html_()):
        text = " ".join(text.split())
        assert f"4 private runs together: ε = {format_epsilon(total)}" in text
        assert "Left out: “no privacy”" in text


def test_only_the_repeats_of_one_seeded_setting_compose(run, results):
    assert together([run("a", seed=0), run("a", seed=1)]).epsilon == pytest.approx(TWICE)
    assert together([run("a", seed=0), run("b")]).epsilon == pytest.approx(TWICE)
    shared = results(run("a", seed=0), run("b", seed=0))
    assert shared.summary["together"]["epsilon"] is None
    assert "no ε together: several were seeded" in repr(shared)


def test_an_unfinished_run_pays_so_far_and_a_diverged_one_for_its_plan(run):
    so_far = cdp.epsilon(1.0, 0.1, 25, accountant="rdp")
    assert together([run("a"), run("b", done=5)]).epsilon == pytest.approx(so_far)
    diverged = run("b", done=5, summary={"diverged": True})
    assert together([run("a"), diverged]).epsilon == pytest.approx(TWICE)


def test_a_run_that_is_given_twice_counts_once(run, tmp_path):
    saved = dataclasses.replace(run("a"), folder=tmp_path)
    again = dataclasses.replace(saved, label="sweep/a")
    assert together([saved, again, run("b")]).epsilon == pytest.approx(TWICE)


def test_a_total_of_more_than_training_is_added_whole(run, results):
    more = {"epsilon": 9.0, "training_epsilon": 4.0, "protects_everyone": True}
    mixed = results(run("a"), run("b"), run("everyone", summary=more))
    found = mixed.summary["together"]
    assert (found["epsilon"], found["delta"]) == (pytest.approx(TWICE + 9), 2e-5)
    assert "none for a client whom any of them held out" in repr(mixed)


def test_it_says_what_runs_of_other_kinds_have_in_common(run, results):
    alike = repr(results(run("a"), run("b")))
    mixed = repr(results(run("a", sampling="fixed"), run("b", trust="local")))
    for limit in ("It trusts the server", "It hides only whether"):
        assert limit in mixed
        assert limit not in alike


def test_correlated_noise_without_its_parameters_gets_no_total(run):
    assert together([run("a"), run("b", correlation="blt")]).epsilon is None


def test_noised_scores_are_not_set_beside_exact_ones_without_a_word(run, results):
    noised = run("sealed", summary={"scores_note": "Noised.", "intervals": {}})
    assert "The scores of sealed are noised" in str(results(noised, run("plain")))
    assert "are noised" not in str(results(run("other"), run("plain")))
