"""`sweep(select=True)`: what it trains, what it publishes, and how it resumes."""

import json
import shutil
import zipfile
from dataclasses import replace

import pytest

import tff_clientdp as cdp
from tff_clientdp import api
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.runs import executors
from tff_clientdp.studies import search as searching

SETTINGS = cdp.Settings(rounds=2, sampling_rate=1.0, epsilon=8, clipping="fixed", accountant="rdp")
GRID = {"clip_norm": [0.001, 1.0]}
QUIET = cdp.Execution(progress=False)


def search(data, grid=GRID, settings=SETTINGS, **options):
    return cdp.sweep(data, grid, settings, **{"select": True, "execution": QUIET} | options)


@pytest.fixture
def trained(monkeypatch):
    """The record of each run as it ends. No figure is drawn."""
    records, run = [], executors.run

    def noting(*arguments):
        record, model = run(*arguments)
        records.append(record)
        return record, model

    monkeypatch.setattr(executors, "run", noting)
    monkeypatch.setattr(searching, "run", noting)
    monkeypatch.setattr(api, "_write_report", lambda *_: None)
    return records


@pytest.fixture
def draw(monkeypatch):
    return lambda *draws: monkeypatch.setattr(Selection, "draw", lambda *_: list(draws))


def test_the_best_run_is_returned_with_the_searchs_epsilon(blobs, trained, draw):
    draw(1, 0, 1)
    results = search(blobs, settings=replace(SETTINGS, seed=0))
    summary, own = results.summary, [each.summary for each in trained]
    assert len({each["log_loss"] for each in own}) == 3, "each has noise of its own"
    assert summary["accuracy"] == max(each["accuracy"] for each in own)
    assert 7.95 < summary["epsilon"] <= 8
    alone = cdp.epsilon(summary["noise_multiplier"], 1.0, 2, accountant="rdp")
    assert summary["training_epsilon"] == pytest.approx(alone)
    assert alone < 6
    assert results.rounds["epsilon"].eq(summary["epsilon"]).all()
    right = results.model.predict(blobs.test_features) == [
        blobs.classes[label] for label in blobs.test_labels
    ]
    assert right.mean() == pytest.approx(summary["accuracy"])
    assert "10 on average" in " ".join(results.statement.split())


def test_the_files_are_the_same_however_many_runs_lost(blobs, trained, draw, tmp_path, monkeypatch):
    def published(*draws):
        draw(*draws)
        search(blobs, settings=replace(SETTINGS, seed=0), out=(out := tmp_path / str(len(draws))))
        files = {p.relative_to(out): p.read_bytes() for p in out.rglob("*") if p.is_file()}
        with zipfile.ZipFile(out / "model.keras") as archive:
            layers = json.loads(archive.read("config.json"))["config"]
        names = [layers["name"], *(each["config"]["name"] for each in layers["layers"])]
        return {path: names if path.suffix == ".keras" else each for path, each in files.items()}

    # The winner gets the same noise wherever it stands.
    def job(self, number, candidate):
        return replace(self.candidates[candidate], repeat=number)

    monkeypatch.setattr(searching.PrivateSearch, "job", job)
    monkeypatch.setattr(searching, "rank", lambda run: [run.summary["clip_norm"]])
    assert published(1) == published(0, 1, 0)


def test_a_resume_draws_no_more_and_the_winner_cant_go_on(
    blobs, trained, draw, tmp_path, monkeypatch
):
    run = executors.run

    def stopping(*arguments):
        if trained:
            raise KeyboardInterrupt
        return run(*arguments)

    draw(0, 1)
    with monkeypatch.context() as patch:
        patch.setattr(searching, "run", stopping)
        with pytest.raises(KeyboardInterrupt):
            search(blobs, out=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} <= {"private", ".lock"}
    with pytest.raises(cdp.InputError, match="published nothing"):
        cdp.load_results(tmp_path)
    with pytest.raises(cdp.InputError, match="differs in its expected_runs"):
        search(blobs, expected_runs=3, out=tmp_path)

    draw(0, 0, 0, 0)
    summary = search(blobs, out=tmp_path).summary
    # The last is the winner, opened again for its model.
    assert [each.label for each in trained[:-1]] == ["clip_norm=0.001", "clip_norm=1"]
    assert search(blobs, out=tmp_path).summary == cdp.load_results(tmp_path).summary == summary
    assert len(trained) == 3
    with pytest.raises(cdp.InputError, match="holds a search"):
        cdp.train(blobs, replace(SETTINGS, rounds=3), out=tmp_path)
    with pytest.raises(cdp.InputError, match="Choose another folder"):
        cdp.sweep(blobs, GRID, SETTINGS, out=tmp_path)


def test_a_lost_winner_is_not_trained_again(blobs, trained, draw, tmp_path, monkeypatch):
    def stopping(*_):
        raise KeyboardInterrupt

    draw(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(searching, "_publish", stopping)
        search(blobs, out=tmp_path)
    shutil.rmtree(tmp_path / "private/search")
    with pytest.raises(cdp.InputError, match="best run is gone"):
        search(blobs, out=tmp_path)


def test_a_failed_run_loses_and_is_not_drawn_again(blobs, trained, draw):
    grid = {"model": ["cnn", "linear"]}
    draw(0, 1)
    with pytest.warns(UserWarning, match="Not private: model=cnn failed"):
        results = search(blobs, grid)
    assert results.summary["selection"]["chosen"] == "model=linear"
    assert (len(trained), results.study.failures) == (1, {})
    draw(0)
    with pytest.warns(UserWarning, match="failed"), pytest.raises(cdp.InputError, match="No run"):
        search(blobs, grid)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"clip_norm": [1.0]}}, "at least two"),
        ({"grid": {"epsilon": [1, 2]}}, "the whole search's"),
        ({"grid": {"clients": [10, 20]}}, "one set of clients"),
        ({"grid": {"clipping": ["fixed", "none"]}}, "needs a guarantee"),
        ({"grid": {"trust": ["central", "local"]}}, "Use trust central"),
        ({"settings": replace(SETTINGS, diagnostics=True)}, "not private"),
        ({"execution": cdp.Execution(tensorboard=True)}, "would log every run"),
        ({"repeats": 2}, "not repeats"),
        ({"select": False, "expected_runs": 3}, "is for select"),
    ],
)
def test_a_refusal_comes_before_any_run_or_file(options, message, blobs, trained, tmp_path):
    with pytest.raises(cdp.InputError, match=message):
        search(blobs, out=tmp_path / "out", **options)
    assert not trained
    assert not (tmp_path / "out").exists()
