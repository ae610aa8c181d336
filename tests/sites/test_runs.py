"""Whole runs across sites: simulated on one table, and at one real site beside stand-ins."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.data import records
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.mechanisms.sites import GRID_STEPS, SiteSums
from tff_clientdp.sites.member import Member

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("blank_pictures")]
QUIET = cdp.Execution(progress=False)
SITES = {"site_column": "site", "sites": ["a", "b", "c"]}
COLUMNS = {"client_column": "id", "label_column": "ill", "classes": ["No", "Yes"]}
PUBLIC = {"columns": {"age": {"range": [10, 90]}, "city": {"categories": ["Oslo", "Rome", "Lima"]}}}
OWN_MODEL = """
import tensorflow as tf

def build(input_shape, outputs):
    frozen = tf.keras.layers.Dense(5, trainable=False)
    layers = [frozen, tf.keras.layers.BatchNormalization(), tf.keras.layers.Dense(outputs)]
    return tf.keras.Sequential([tf.keras.Input(input_shape), *layers])
"""


def simulated(table, settings=None, **options):
    data = cdp.from_table(table, **COLUMNS | SITES | options)
    settings = cdp.Settings(**{"epsilon": 3, "rounds": 20, "seed": 0} | (settings or {}))
    return cdp.train(data, settings, execution=QUIET)


def test_a_simulation_learns_and_states_its_trust(visits):
    results = simulated(visits)
    assert np.mean(results.model.predict(visits) == visits["ill"]) > 0.8
    assert np.mean(visits["ill"] == "No") < 0.7
    summary, statement = results.summary, " ".join(results.statement.split())
    assert (summary["epsilon"], summary["sites"], summary["max_colluders"]) == (3, 3, 1)
    assert summary["plan"]["names_delta"] == 0
    assert "Oslo" not in json.dumps(results.model.encoding).title()
    # Twice the sensitivity of the one Gaussian release that spends ε = 3.
    assert float(epsilon_between(2 * 0.71912, 1e-5)) == pytest.approx(6.706, abs=0.001)
    for words in ("records at two has ε = 6.70", "hints at its size", "old backup", "simulated"):
        assert words in statement


@pytest.mark.parametrize(
    "engine", ["fast", pytest.param("tff", marks=[pytest.mark.tff, pytest.mark.slow])]
)
@pytest.mark.parametrize("colluders", [1, 2])
def test_a_rounds_measured_noise_is_the_plans(visits, colluders, engine):
    """The mlp's weights move by noise alone, as the clients' steps are far below the clip norm."""
    steps = {"client_learning_rate": 1e-9, "server_learning_rate": 1, "clip_norm": 4}
    settings = steps | {"model": "mlp", "hidden": [90, 90], "rounds": 1, "test_tuning": "none"}
    data = cdp.from_table(
        visits[:200], label_column="ill", ignore_columns=["id"], test=visits, **SITES
    )
    settings = cdp.Settings(**settings, noise_multiplier=2, max_colluders=colluders, seed=1)
    results = cdp.train(data, settings, execution=cdp.Execution(progress=False, engine=engine))
    weights = np.concatenate([each.ravel() for each in results.model.keras.get_weights()])
    assert weights.std() == pytest.approx(8 / 3 * np.sqrt(3 / (3 - colluders)), rel=0.03)


def test_without_a_client_column_each_declared_site_is_one_client(visits):
    options = {"client_column": None, "ignore_columns": ["id"], "public": PUBLIC}
    with pytest.warns(UserWarning, match="'c' is not among the sites"):
        summary = simulated(visits, sites=["a", "B", "far"], **options).summary
    assert (summary["clients"], summary["epsilon"], summary["accuracy"]) == (3, 3, None)
    assert not {"the number of clients", "the scores"} & {e["release"] for e in summary["ledger"]}


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"sampling_rate": 0.5}, {}, "every client joins"),
        ({"population": 5000}, {}, "every client joins"),
        ({"correlation": "blt"}, {}, "No ε is proved"),
        ({"trust": "central"}, {}, "Leave out --trust"),
        ({"max_colluders": 0}, {}, "knows its own noise"),
        ({"max_colluders": 3}, {}, "from 1 to 2"),
        ({"trust": "sites"}, {"site_column": None, "sites": ()}, "needs data at sites"),
        ({}, {"classes": None}, "List the labels"),
        ({}, {"group_column": "city"}, "Declare the categories"),
        ({}, {"sites": ()}, "together"),
        ({}, {"sites": ["a", "A"]}, "name of its own"),
        ({}, {"sites": ["x", "y"]}, "No row"),
        ({}, {"protect_everyone": False}, "protect everyone"),
    ],
)
def test_what_has_no_proof_is_refused_before_any_release(
    visits, monkeypatch, settings, options, cause
):
    monkeypatch.setattr(records.NoisedSums, "release", None)
    with pytest.raises(cdp.InputError, match=cause):
        simulated(visits, settings, **options)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"seed": 1}, "refuse a seed"),
        ({"diagnostics": True}, "refuse a seed"),
        ({"clipping": "median"}, "refuse a seed"),
        ({"clipping": "rule.py:Rule"}, "runs no code"),
        ({"model": "own.py:build"}, "runs no code"),
        ({"epsilon": None, "noise_multiplier": 5}, "fix their budget first"),
        ({"sampling_rate": 0.1}, "every client joins"),
        ({"noise_filter": [1]}, "can't hold"),
    ],
)
def test_a_site_checks_a_plan_that_someone_has_edited(group, settings, cause, capsys):
    plan = json.loads((file := group.root / "plan.json").read_text())
    file.write_text(json.dumps(plan | {"settings": plan["settings"] | settings}))
    assert main(["site", "show", str(file)]) == 2
    assert cause in capsys.readouterr().err


def test_a_site_checks_its_file_and_flags_before_it_posts_anything(group, visits):
    def join(table=visits, plan="plan.json", **options):
        where = {"key": group.root / "a", "out": group.root / "run"}
        cdp.site_join(group.root / plan, table, **where | options, execution=QUIET)

    (own := group.root / "own.py").write_text(OWN_MODEL)
    group.new_plan("own.json", {"model": f"{own}:build"})
    own.write_text(OWN_MODEL + "raise SystemExit")
    for cause, options in {
        "no column 'ill'": {"table": visits.drop(columns="ill")},
        "decimal mark": {
            "table": visits.assign(age=visits["age"].astype(str).str.replace(".", ","))
        },
        "not the one that was given": {"plan_hash": "0" * 64},
        "no secret key": {"key": group.keys[0]},
        "own copy": {"plan": "own.json"},
        "not the plan's": {"plan": "own.json", "model": f"{own}:build"},
    }.items():
        with pytest.raises(cdp.InputError, match=cause):
            join(**options)
    assert not group.exchange.exists()
    with pytest.raises(cdp.InputError, match="one site's part"):
        cdp.train(cdp.from_table(visits, **COLUMNS), out=group.root / "run")


PERSON = {"id": "zz", "age": 7.77e77, "city": "Xanadu", "ill": "Yes"}


@pytest.mark.parametrize(
    ("is_held_out", "settings", "table"),
    [
        (False, {"clipping": "adaptive"}, {}),
        (True, {"model": "curves", "hidden": [3]}, {"group_column": "city", "public": PUBLIC}),
        pytest.param(False, {"model": "own.py:build"}, {}, marks=pytest.mark.slow),
        pytest.param(
            False,
            {},
            {"classes": None, "task": "regression", "label_column": "age"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_one_person_in_a_sites_raw_file_moves_its_shares_within_the_budget(
    group, visits, monkeypatch, is_held_out, settings, table
):
    """Without noise a share is the site's exact sum. The second run is given the first's totals."""
    monkeypatch.chdir(group.root)
    (group.root / "own.py").write_text(OWN_MODEL)
    group.new_plan("wider.json", settings, **table)
    rng, totals, sides = np.random.default_rng(0), {}, []

    def total(member, request, share):
        sides[-1][request] = share.view(np.int64)
        noise = rng.normal(0, np.sqrt(3) * GRID_STEPS * (request.cost > 0), request.size)
        return totals.setdefault(request, share + noise.astype(np.int64).view(np.uint64))

    def coins(ids, salt, real=records.coins_of):
        return np.where(np.array(ids) == "zz", 1 - is_held_out, real(ids, b""))

    monkeypatch.setattr(Member, "greet", lambda *_: None)
    monkeypatch.setattr(Member, "total", total)
    monkeypatch.setattr(SiteSums, "normal", lambda _, label, size: np.zeros(size))
    monkeypatch.setattr(records, "coins_of", coins)
    rows, shared = visits.drop(columns="site"), []
    person = pd.DataFrame([PERSON | {"city": ["Xanadu", "Rome"][n % 2]} for n in range(300)])
    for side, frame in enumerate([pd.concat([person, rows]), rows]):
        sides.append({})
        frame.to_csv("a.csv", index=False)
        tf.keras.backend.clear_session()
        own = {"model": "own.py:build"} if ".py" in settings.get("model", "") else {}
        cdp.site_join("wider.json", "a.csv", key="a", out=f"{side}/run", execution=QUIET, **own)
        files = (group.root / f"{side}/run").iterdir()
        shared.append({path.name: path.read_bytes() for path in files if path.is_file()})
    assert list(sides[0]) == list(sides[1]) and shared[0] == shared[1]
    # In deviations of the two honest sites' noise, less the rounding to the grid.
    moves = {
        request: np.linalg.norm((abs(share - sides[1][request]) - 1).clip(0)) / GRID_STEPS / 2**0.5
        for request, share in sides[0].items()
        if request.cost
    }
    assert 0.9 < max(move / np.sqrt(request.cost) for request, move in moves.items()) < 1.001
    assert 1 < epsilon_between(np.linalg.norm(list(moves.values())), 1e-5) <= 3


def test_real_sites_compute_what_the_simulation_does(group, visits, monkeypatch):
    """With no noise and the same coins, only the rounding differs. One site has one person."""
    monkeypatch.setattr(SiteSums, "normal", lambda _, label, size: np.zeros(size))
    monkeypatch.setattr(records, "coins_of", lambda ids, _, real=records.coins_of: real(ids, b""))
    table = visits.assign(
        site=np.where(visits["id"] == "p00000", "a", visits["site"].replace("a", "b"))
    )
    cdp.budget(group.root / "budget.json", 4)

    def join(name):
        rows = table[table["site"] == name].drop(columns="site")
        where = {"key": group.root / name, "out": group.root / f"run-{name}"}
        where |= {"budget": group.root / "budget.json"} if name == "c" else {}
        return cdp.site_join(group.root / "plan.json", rows, **where, execution=QUIET)

    expected = simulated(table, {"rounds": 4}).model.predict_proba(visits)
    for results in group.each(join).values():
        np.testing.assert_allclose(results.model.predict_proba(visits), expected, atol=2e-3)
    assert np.ptp(expected) > 0.3
    assert 0.6 < cdp.budget(group.root / "budget.json").summary["used"] < 0.8


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")
def test_machines_that_share_only_an_s3_server_outlast_kills(visits, tmp_path, monkeypatch):
    experiments = Path(__file__).parents[2] / "experiments"
    monkeypatch.syspath_prepend(experiments)
    monkeypatch.setenv("PYTHONPATH", str(experiments))
    visits.assign(city=visits["city"] + "-Xanadu").to_csv(tmp_path / "visits.csv", index=False)
    (tmp_path / "own.py").write_text(OWN_MODEL)
    script = [sys.executable, str(Path(__file__).with_name("on_machines.py")), str(tmp_path)]
    assert importlib.import_module("namespaces").launch(script).wait(500) == 0
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["statuses"] == [0, 0, 0]
    assert len(found["posted"]) > 120 and {len(each) for each in found["posted"].values()} == {1}
    stored = b"".join(bytes.fromhex(each[0]) for each in found["posted"].values())
    assert b"age" in stored and not any(word in stored for word in (b"anadu", b"p000", b"rows."))
    for name in ("model.keras", "model.json", "summary.json", "report.html"):
        assert len({(tmp_path / site / "run" / name).read_bytes() for site in "abc"}) == 1
    for site in "abc":
        assert len(charges := cdp.budget(tmp_path / site / "budget.json").summary["charges"]) == 1
        assert 0.6 < charges[0]["used"] < 0.8


@pytest.mark.slow
def test_a_simulation_serves_comparisons_sweeps_and_audits_but_no_search(visits):
    data, settings = cdp.from_table(visits, **COLUMNS | SITES), cdp.Settings(epsilon=3, rounds=3)
    compared = cdp.compare(data, settings, clip_norms=[1], include_no_privacy=True, execution=QUIET)
    assert [run.summary.get("sites") for run in compared.study.runs] == [None, 3, 3]
    swept = cdp.sweep(
        data, {"max_colluders": [1, 2], "trust": ["sites", "central"]}, settings, execution=QUIET
    )
    assert [run.summary["max_colluders"] for run in swept.study.runs] == [1, 2]
    assert all("Leave out --trust" in each for each in swept.study.failures.values())
    assert not cdp.audit(data, settings, canaries=200, execution=QUIET).refuted
    with pytest.raises(cdp.InputError, match="no proof across sites"):
        cdp.sweep(data, {"clip_norm": [1, 2]}, settings, select=True, execution=QUIET)
