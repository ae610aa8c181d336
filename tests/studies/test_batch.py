from functools import partial

import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.runs import executors
from tff_clientdp.studies import sweeps

SETTINGS = cdp.Settings(rounds=2, seed=0)


def test_a_comparison_gives_every_private_run_one_budget(blobs):
    settings = cdp.Settings(noise_multiplier=2, epsilon=2)
    table = cdp.compare(blobs, settings, clip_norms=[0.5]).table.set_index("label")
    assert table.index.tolist() == ["no privacy", "fixed 0.5", "adaptive"]
    assert table["rounds"].nunique() == 1
    assert table.loc["fixed 0.5", "epsilon"] == table.loc["adaptive", "epsilon"] <= 2


def test_a_sweep_survives_a_failure_and_skips_finished_runs(blobs, tmp_path):
    grid = {"model": ["cnn", "linear"]}
    first = cdp.sweep(blobs, grid, SETTINGS, repeats=2, out=tmp_path)
    assert first.table[["label", "runs"]].values.tolist() == [["model=linear", 2]]
    assert "needs images" in first.summary["failures"]["model-cnn_1"]
    assert first.rounds.groupby("repeat")["signal_to_noise"].sum().nunique() == 2
    assert cdp.load_results(tmp_path).summary == first.summary

    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("model-linear_*/*.json")}
    second = cdp.sweep(blobs, grid, SETTINGS, repeats=2, out=tmp_path)
    assert len(written) == 4
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert second.table.equals(first.table)
    with pytest.raises(cdp.InputError, match="batch_size: was"):
        cdp.sweep(blobs, grid, cdp.Settings(rounds=2, seed=0, batch_size=1), out=tmp_path)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"speed": [1]}, "can't vary 'speed'"),
        ({"epsilon": 1}, "list of values"),
        ({"epsilon": [1, 1.0]}, "same settings"),
        ({"model": ["linear", "linear"]}, "same settings"),
        ({"clients": [10, 20]}, "name of a source"),
        ({"epsilon": [1, -1]}, "epsilon must be above"),
    ],
)
def test_a_bad_grid_is_refused_before_training(blobs, grid, message):
    with pytest.raises(cdp.InputError, match=message):
        cdp.sweep(blobs, grid)


def test_a_foreign_error_is_shown_but_not_kept(blobs, tmp_path, monkeypatch):
    run = executors.run

    def failing(data, job, *rest):
        if job.settings.epsilon == 2:
            raise IndexError("a client's value")
        return run(data, job, *rest)

    monkeypatch.setattr(executors, "run", failing)
    with pytest.warns(UserWarning, match="a client's value"):
        cdp.sweep(blobs, {"epsilon": [1, 2]}, SETTINGS, out=tmp_path)
    kept = (tmp_path / "study.json").read_text()
    assert "IndexError" in kept
    assert "value" not in kept


def net(width, input_shape, outputs):
    layers = [tf.keras.layers.Dense(size) for size in (width, outputs)]
    return tf.keras.Sequential([tf.keras.Input(input_shape), *layers])


class Halving(cdp.ClippingRule):
    def __init__(self, first):
        self.first = first


def test_a_sweep_over_partial_functions(blobs):
    swept = cdp.sweep(blobs, {"model": [partial(net, 2), partial(net, 64)]}, SETTINGS).summary
    sizes = {run["label"]: run["parameters"] for run in swept["runs"]}
    assert sizes == {"model=net(2)": 23, "model=net(64)": 643}


@pytest.mark.parametrize(
    ("name", "values", "shown"),
    [
        ("model", [lambda: 1, lambda: 2, "mlp"], ["<lambda> #1", "<lambda> #2", "mlp"]),
        ("model", ["a/net.py:f", "b/net.py:f"], ["net.py:f #1", "net.py:f #2"]),
        ("model", [partial(net, 1), partial(net, -1)], ["net(1) #1", "net(-1) #2"]),
        ("clipping", [Halving(1), Halving(2)], ["Halving(first=1)", "Halving(first=2)"]),
        ("epsilon", [1.0, 1.0000001], ["1", "1.0000001"]),
        # These are as release 0.1.0 named them.
        ("model", [partial(net, 2), net], ["partial", "net"]),
        ("epsilon", [1 / 3, 2], ["0.333333", "2"]),
        ("noise_multiplier", [(2, 1)], ["[2.0, 1.0]"]),
        ("clipping", [cdp.FixedClipping(0.5)], ["FixedClipping(clip_norm=0.5)"]),
    ],
)
def test_only_values_that_print_alike_get_longer_labels(name, values, shown):
    jobs = sweeps.grid(SETTINGS, {name: values})
    assert [job.label for job in jobs] == [f"{name}={text}" for text in shown]
    assert len({job.name for job in jobs}) == len(values)
