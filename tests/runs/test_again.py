"""Training again: from an earlier run, and within a budget over many."""

import concurrent.futures
import json
import shutil

import dp_accounting
import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.privacy.accounting.filter import Filter
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.accounting.spending import capacity
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.sums import NoisedSums
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.budget_file import Account

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_pictures"),
]
QUIET = cdp.Execution(progress=False)


def visits(count=2000, seed=0):
    rng = np.random.default_rng(seed)
    age = rng.uniform(20, 80, count)
    ill = np.where(np.abs(age - 50) + rng.normal(0, 3, count) > 15, "yes", "no")
    return pd.DataFrame(
        {"id": range(count), "age": age, "city": rng.choice(["a", "b"], count), "ill": ill}
    )


def load(table=None, **options):
    table = visits() if table is None else table
    return cdp.from_table(table, client_column="id", label_column="ill", **options)


def train(out=None, data=None, budget=None, start_from=None, public_start=False, **settings):
    given = {"out": out, "budget": budget, "start_from": start_from, "public_start": public_start}
    settings = cdp.Settings(**{"epsilon": 1, "rounds": 3} | settings)
    return cdp.train(data or load(), settings, execution=QUIET, **given)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_keeps_its_parents_encoding_and_weights_and_counts_its_epsilon():
    first = train("first", epsilon=2, rounds=50, seed=0)
    shutil.rmtree("first/private")
    second = train("second", load(visits(seed=1)), start_from="first", rounds=1, seed=1)
    new = visits(500, 2)
    assert second.model.encoding == first.model.encoding
    doubts = [
        np.abs(each.model.predict_proba(new)[:, 1] - (new["ill"] == "yes")).mean()
        for each in (second, train(rounds=1, seed=1))
    ]
    assert doubts[0] < 0.2 and doubts[1] > 0.3
    paid = " ".join(line["release"] for line in second.summary["ledger"])
    assert not any(word in paid for word in ("kinds", "scales", "label set", "categories"))
    both = epsilon_between((capacity(2, 9e-6) + capacity(1, 1e-5)) ** 0.5, 9e-6)
    assert second.summary["own_epsilon"] == 1 and 2.2 < both < 2.4
    assert second.summary["epsilon"] == pytest.approx(both, rel=1e-3)
    assert "earlier runs (ε = 2.000" in " ".join(second.statement.split())
    with pytest.raises(cdp.InputError, match="other data"):
        train("second", load(visits(seed=1)), rounds=1, seed=1)


def test_each_run_of_a_family_counts_once():
    train("a"), train("b", start_from="a"), train("c", start_from="b"), train("d")
    three, four = (epsilon_between((n * capacity(1, 1e-5)) ** 0.5, 1e-5) for n in (3, 4))
    assert cdp.load_results("c").summary["epsilon"] == pytest.approx(three, rel=0.02)
    for folders, wanted in (("abc", three), ("ac", three), ("cd", four)):
        found = cdp.load_results(*folders).summary["together"]["epsilon"]
        assert found == pytest.approx(wanted, rel=0.03) and found < 2.3


def test_a_parent_that_would_make_epsilon_untrue_is_refused_unless_it_is_public():
    train("open", clipping="none", epsilon=None)
    train("held out", load(protect_everyone=False, test=visits(99, 1)))
    for parent, cause in (
        ("open", "no guarantee"),
        ("held out", "unprotected"),
        ("none", "no whole"),
    ):
        with pytest.raises(cdp.InputError, match=cause):
            train(start_from=parent)
    with pytest.raises(cdp.InputError, match="Leave out --model"):
        train(start_from="open", public_start=True, model="mlp")
    results = train(start_from="open", public_start=True)
    assert results.summary["epsilon"] == 1 and "declared public" in results.statement


@pytest.mark.parametrize("kind", ["arrays", "tested", "text", "built in"])
@pytest.mark.slow
def test_any_kind_of_data_goes_on_from_its_parents_weights(kind):
    def data():
        table = visits(600)
        posts = table.assign(ill="the red fox runs")
        return {
            "arrays": lambda: cdp.from_arrays(table[["age"]] / 80, table["age"], table["id"]),
            "tested": lambda: load(table, test=visits(200, 1)),
            "text": lambda: load(posts, task="next-token"),
            "built in": lambda: cdp.load_data(clients=100),
        }[kind]()

    first = train("first", data(), epsilon=8).model
    still = {"server_learning_rate": 1e-9, "test_tuning": "none", "rounds": 1}
    second = train("second", data(), start_from="first", **still).model
    assert (second.classes, second.target_scale) == (first.classes, first.target_scale)
    for ours, theirs in zip(second.keras.get_weights(), first.keras.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def used(file="b.json"):
    return cdp.budget(file).summary["used"]


def test_a_budget_pays_for_runs_until_it_is_spent_and_then_releases_nothing(monkeypatch, capsys):
    visits().to_csv("t.csv", index=False)
    line = "train --data t.csv --client-column id --label-column ill --rounds 2 --budget b.json"
    assert main(["budget", "b.json", "--epsilon", "2.2"]) == 0
    for out in ("a", "b", "a", "c"):
        assert main([*line.split(), "--epsilon", "1", "--out", out]) == 0
    left = cdp.budget("b.json").summary["largest_next_epsilon"]
    assert 0 < left < 1 and len(cdp.budget("b.json").summary["charges"]) == 3
    before = used()
    with monkeypatch.context() as patch:
        patch.setattr(NoisedSums, "release", None)
        assert main([*line.split(), "--epsilon", "1", "--out", "d"]) == 2
    assert f"up to --epsilon {left}" in capsys.readouterr().err and used() == before
    assert main([*line.split(), "--epsilon", str(left), "--out", "d"]) == 0
    assert 0.99 < used() <= 1
    assert 1.7 < cdp.load_results(*"abcd").summary["together"]["epsilon"] <= 2.2
    assert main(["budget", "b.json", "--epsilon", "3"]) == 2


def test_the_charge_is_on_disk_before_each_release_and_a_kill_costs_nothing_more(monkeypatch):
    cdp.budget("b.json", 4)
    terms, release, spent = cdp.budget("b.json").ledger.filter, NoisedSums.release, []

    def releasing(sums, name, cost, *rest):
        spent.append(cost)
        assert terms.of_gaussian(sum(spent)) <= used() * terms.capacity
        return release(sums, name, cost, *rest)

    def kill(*_):
        raise KeyboardInterrupt

    for step in ("write_statistics", "save_run", "finish_run"):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(storage, step, kill)
            if step == "write_statistics":
                patch.setattr(NoisedSums, "release", releasing)
            train("run", budget="b.json")
    train("run", budget="b.json")
    whole = terms.of_budget(1, 1e-5) / terms.capacity
    assert spent and used() == pytest.approx(whole, rel=0.02)
    train("run", budget="b.json", epsilon=1.5, rounds=5)
    assert used() == pytest.approx(terms.of_budget(1.5, 1e-5) / terms.capacity, rel=0.03)
    before = used()
    train(shutil.copytree("run", "copy"), budget="b.json", epsilon=1.5, rounds=5)
    assert used() == before
    train("copy", budget="b.json", epsilon=2, rounds=7)
    assert used() > 2 * before
    with pytest.raises(cdp.InputError, match="Give its --budget again"):
        train("run", epsilon=2, rounds=7)


def test_an_older_copy_that_is_put_back_pays_for_itself():
    cdp.budget("b.json", 5)
    train("run", budget="b.json")
    shutil.copytree("run", "backup")
    train("run", budget="b.json", epsilon=1.5, rounds=5)
    before = used()
    shutil.rmtree("run")
    train(shutil.copytree("backup", "run"), budget="b.json", epsilon=1.5, rounds=5)
    assert 1.7 * before < used() < 2 * before


def test_a_parent_must_be_charged_too_and_shares_no_noise_with_its_child():
    cdp.budget("b.json", 5)
    first = train("first", seed=0)
    with pytest.raises(cdp.InputError, match="wasn't charged"):
        train(budget="b.json", start_from="first")
    train("first", budget="b.json", seed=0)
    second = train(budget="b.json", start_from="first", seed=0)
    assert second.summary["clients"] != first.summary["clients"]
    assert set(second.rounds["epsilon"]) == {second.summary["epsilon"]}
    assert len(cdp.budget("b.json").summary["charges"]) == 2


def test_each_refusal_for_too_few_clients_is_charged():
    cdp.budget("b.json", 4)
    found = []
    for _ in range(2):
        with pytest.raises(cdp.InputError, match="too few clients"):
            train("run", load(visits(20)), "b.json")
        found.append(used())
    assert found[1] == pytest.approx(2 * found[0]) and found[0] > 0.04
    train("run", load(visits(20), test=visits(99, 1)), "b.json", population=30)
    assert used() == pytest.approx(3 * found[0], rel=0.02)


def test_many_writers_at_once_lose_no_charge_and_never_pass_the_budget():
    budget, plan = cdp.budget("b.json", 1), Plan(10, (10,), (12.0,), 1e-5)
    share = budget.ledger.filter.of_plan(plan) / budget.ledger.filter.capacity

    def is_charged(_):
        try:
            Account(budget, None, False).charge(plan, None)
        except cdp.InputError:
            return False
        return True

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        charged = sum(threads.map(is_charged, range(24)))
    assert charged == int(1 / share) == 8 and used() == pytest.approx(charged * share)


def test_a_full_filter_is_within_its_budget_by_dp_accounting():
    terms = Filter.of(2, 1e-5)
    for cost, holds in ((terms.capacity, True), (1.02 * terms.capacity, False)):
        event = dp_accounting.GaussianDpEvent((terms.order / 2 / cost) ** 0.5)
        found = dp_accounting.rdp.RdpAccountant([terms.order]).compose(event).get_epsilon(5e-6)
        assert (found <= 2 + 1e-9) == holds


@pytest.mark.slow
def test_a_sampled_run_is_calibrated_against_the_budget_too():
    terms, data = cdp.budget("b.json", 1.2).ledger.filter, cdp.load_data(clients=200)
    settings = {"sampling_rate": 0.03, "rounds": 50, "accountant": "rdp"}
    alone, charged = (train(None, data, each, **settings).summary for each in (None, "b.json"))
    assert terms.of_plan(Plan.from_json(alone["plan"])) > terms.capacity
    assert charged["noise_multiplier"] > alone["noise_multiplier"] and 0.7 < used() < 1


@pytest.mark.parametrize("select", [False, True])
@pytest.mark.slow
def test_a_study_pays_for_its_statistics_once(select):
    terms, settings = (
        cdp.budget("b.json", 5).ledger.filter,
        cdp.Settings(epsilon=2, rounds=2, seed=0),
    )
    for _ in range(2):
        options = {"out": "sweep", "budget": "b.json", "select": select, "execution": QUIET}
        options |= {"expected_runs": 2} if select else {}
        cdp.sweep(load(), {"clip_norm": [0.1, 1]}, settings, **options)
    runs = used() * terms.capacity / terms.of_budget(2, 1e-5)
    assert (1 < runs < 3) if select else (1.4 < runs < 1.95)
    assert "seeded" in repr(cdp.budget("b.json"))


def test_a_budget_refuses_what_has_no_guarantee():
    cdp.budget("b.json", 4)
    for data, settings, cause in (
        (load(), {"clipping": "median"}, "without a guarantee"),
        (load(protect_everyone=False, test=visits(99, 1)), {}, "unprotected clients"),
        (load(), {"model": "cnn"}, "needs images"),
        (load(), {"noise_multiplier": 3, "sampling_rate": 0.1}, "sampled rounds"),
    ):
        with pytest.raises(cdp.InputError, match=cause):
            train(None, data, "b.json", **settings)
    with open("other.json", "w") as file:
        json.dump({"mine": 1}, file)
    for name, cause in (("other.json", "damaged"), ("none.json", "no budget file")):
        with pytest.raises(cdp.InputError, match=cause):
            train(budget=name)
    assert used() == 0
