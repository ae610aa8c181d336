import pytest

import tff_clientdp as cdp
from tff_clientdp.studies import batch

SETTINGS = cdp.Settings(rounds=2, seed=0)


def test_a_comparison_gives_every_private_run_one_budget(blobs):
    settings = cdp.Settings(noise_multiplier=2, epsilon=2)
    table = cdp.compare(blobs, settings, clip_norms=[0.5]).table.set_index("label")
    assert table.index.tolist() == ["no privacy", "fixed 0.5", "adaptive"]
    assert table["rounds"].nunique() == 1
    assert table.loc["fixed 0.5", "epsilon"] == table.loc["adaptive", "epsilon"] <= 2


def test_a_sweep_survives_a_failure_and_skips_finished_runs(blobs, tmp_path, monkeypatch):
    grid = {"model": ["cnn", "linear"]}
    first = cdp.sweep(blobs, grid, SETTINGS, repeats=2, out=tmp_path)
    assert first.table[["label", "runs"]].values.tolist() == [["model=linear", 2]]
    assert "needs images" in first.summary["failures"]["model-cnn_1"]
    assert first.rounds.groupby("repeat")["signal_to_noise"].sum().nunique() == 2
    assert cdp.load_results(tmp_path).summary == first.summary

    run, started = batch.run, []
    monkeypatch.setattr(batch, "run", lambda *given: started.append(given[-1]) or run(*given))
    second = cdp.sweep(blobs, grid, SETTINGS, repeats=2, out=tmp_path)
    assert started == ["model=cnn"] * 2
    assert second.table.equals(first.table)
    with pytest.raises(cdp.InputError, match="batch_size: was"):
        cdp.sweep(blobs, grid, cdp.Settings(rounds=2, seed=0, batch_size=1), out=tmp_path)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"speed": [1]}, "can't vary 'speed'"),
        ({"epsilon": 1}, "list of values"),
        ({"epsilon": [1, 1.0]}, "same settings"),
        ({"epsilon": [1, -1]}, "epsilon must be above"),
    ],
)
def test_a_bad_grid_is_refused_before_training(blobs, grid, message):
    with pytest.raises(cdp.InputError, match=message):
        cdp.sweep(blobs, grid)


def test_a_foreign_error_is_shown_but_not_kept(blobs, tmp_path, monkeypatch):
    run = batch.run

    def failing(data, settings, *rest):
        if settings.epsilon == 2:
            raise IndexError("a client's value")
        return run(data, settings, *rest)

    monkeypatch.setattr(batch, "run", failing)
    with pytest.warns(UserWarning, match="a client's value"):
        cdp.sweep(blobs, {"epsilon": [1, 2]}, SETTINGS, out=tmp_path)
    kept = (tmp_path / "study.json").read_text()
    assert "IndexError" in kept
    assert "value" not in kept
