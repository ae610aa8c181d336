import pytest


def words(results):
    return " ".join(results.statement.split())


def test_statement_of_a_private_run(run, results):
    text = words(results(run(summary={"epsilon": 2.0004})))
    for phrase in (
        "Each whole client, with all of their records",
        "ε = 2.001 at δ = 1e-05, by the RDP accountant",
        "The server is trusted",
        "Who joined each round stays secret",
        "folder private/",
        "The number of clients is public.",
        "The test data",
        "choosing among runs",
        "floating-point",
        "among 1,000 public slots",
        "its records or none",
    ):
        assert phrase in text
    assert "Read this first" not in text


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"seed": 0}, "only as private as its seed is secret"),
        ({"diagnostics": True}, "diagnostics marked “not private”"),
        ({"done": 5}, "Unfinished, at 5 of 20 rounds"),
        ({"delta": 0.001}, "δ is not below one over the number of clients"),
        ({"noise_multiplier": 0.3}, "promises almost nothing"),
        ({"sampling": "fixed"}, "replaced by any others"),
        ({"sampling": "fixed"}, "exactly 100 of the 1,000 slots"),
        ({"population": 1000}, "also hides who is on the list"),
        ({"clients_per_round": [50] * 19 + [100]}, "probability 0.05 to 0.1"),
        ({"clipping": "median", "sampling": "fixed"}, "as if sampling were Poisson"),
    ],
)
def test_a_sentence_appears_only_where_it_is_true(run, results, settings, phrase):
    assert phrase in words(results(run(**settings)))
    assert phrase not in words(results(run()))


@pytest.mark.parametrize(
    "settings",
    [
        {"clipping": "none", "noise_multiplier": None},
        {"clipping": "median"},
        {"noise_multiplier": 0},
    ],
)
def test_a_run_with_no_guarantee_promises_nothing(run, results, settings):
    record = run(**settings)
    text = words(results(record))
    assert record.summary["no_guarantee"] in text
    assert "Nobody" in text
    assert "differential privacy" not in text


def test_an_infinite_epsilon_is_no_guarantee(run, results):
    assert "no privacy guarantee" in words(results(run(summary={"epsilon": None})))


def test_statement_of_a_comparison(comparison):
    text = words(comparison)
    assert "“no privacy”: Updates are neither clipped nor noised" in text
    assert "covered by nothing" in text
    assert "by the RDP accountant. This applies to every private run." in text
    assert "Each ε is for that one model" in text
    assert "spends more than any one ε" in text


def test_runs_that_differ_are_named(run, results):
    text = words(results(run("a", seed=1), run("b", sampling="fixed")))
    assert "“a”: A seed was set" in text
    assert "“a”: Sampling is Poisson" in text
    assert "“b”: Cohorts have a fixed size" in text


def test_seeded_runs_may_share_their_noise(run, results):
    assert "cancel" in words(results(run("a", seed=1), run("b", seed=1)))
    assert "cancel" not in words(results(run("a", seed=1)))
