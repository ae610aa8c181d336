"""Runs each experiment's quick form, on small stand-ins for MNIST and Shakespeare."""

import gzip
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp

pytestmark = pytest.mark.slow
EXPERIMENTS = Path(__file__).parents[1] / "experiments"
# Each figure's range, and what its best row must pass, which a constant guess would not.
PLAUSIBLE = {
    "accuracy": (0, 1, 0.12),
    "score": (-0.5, 1, 0.05),
    "skill": (0.5, 2.5, 0.8),
    "rank": (1, 10_000, 1),
    "BLT": (0, 100, 0.1),
    "auc": (0.3, 1, 0.6),
    "estimate": (0, 12, 0.5),
}


@pytest.fixture(scope="module")
def idx_folder(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("idx"), cdp.load_data("digits")
    for name, values in {
        "train-images-idx3": digits.features[..., 0] * 255,
        "train-labels-idx1": digits.labels,
        "t10k-images-idx3": digits.test_features[..., 0] * 255,
        "t10k-labels-idx1": digits.test_labels,
    }.items():
        header = struct.pack(f">3xB{values.ndim}I", values.ndim, *values.shape)
        content = b"\0\0\x08" + header[3:] + values.astype(np.uint8).tobytes()
        (folder / f"{name}-ubyte").write_bytes(content)
    for name, labels in {"train": digits.labels, "test": digits.test_labels}.items():
        rows = np.zeros((len(labels), 8), ">i4")
        rows[:, 0], rows[:, 2] = labels, np.arange(len(labels)) % 60
        content = gzip.compress(bytes(12) + rows.tobytes())
        (folder / f"qmnist-{name}-labels-idx2-int.gz").write_bytes(content)
    return str(folder)


@pytest.fixture(scope="module")
def plays(tmp_path_factory):
    play = tmp_path_factory.mktemp("plays") / "play"
    play.mkdir()
    speech = "<A NAME=speech1><b>Lord {}</b></a><A NAME=1.1.1>Who goes there?</A>"
    (play / "full.html").write_text("".join(map(speech.format, range(80))))
    return str(play.parent)


@pytest.mark.parametrize(
    ("script", "result", "column"),
    [
        pytest.param("reproduce", "reproduction", "accuracy", marks=pytest.mark.tff),
        ("schedule_search", "schedules", "accuracy"),
        ("beat_the_paper", "scatter", "accuracy"),
        ("clipping_study", "clipping", "score"),
        ("fair_tuning", "fair_tuning", "score"),
        ("natural_clients", "natural_clients", "accuracy"),
        ("secret", "secret", "rank"),
        ("mechanisms", "mechanisms", "accuracy"),
        ("mechanism_costs", "mechanism_noise", "BLT"),
        ("protect_everyone", "everyone", "skill"),
        ("sites", "sites", "skill"),
        ("table_scale", "table_scale", "auc"),
        ("differential_attack", "attack", "auc"),
        ("audit_the_audit", "audit_power", "estimate"),
    ],
)
def test_quick_form(script, result, column, idx_folder, plays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.setattr(sys, "argv", [script, "--quick", "--data", idx_folder, "--plays", plays])
    runpy.run_path(str(EXPERIMENTS / f"{script}.py"), run_name="__main__")
    results = tmp_path / "runs/quick/results"
    values = pd.read_csv(results / f"{result}.csv")[column]
    low, high, least_best = PLAUSIBLE[column]
    assert values.between(low, high).all() and values.max() > least_best
    draws = "save_figure" in (EXPERIMENTS / f"{script}.py").read_text()
    assert bool(list(results.glob("*.png"))) == draws


def test_the_text_encoders_quick_form(make_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.setattr(sys, "argv", ["text_encoder", "--quick", "--encoder", str(make_encoder())])
    runpy.run_path(str(EXPERIMENTS / "text_encoder.py"), run_name="__main__")
    assert pd.read_csv("runs/quick/results/text_encoder.csv")["encoder"].gt(0.5).all()


def test_the_photos_quick_form(image_encoder, idx_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    flags = ["--quick", "--encoder", str(image_encoder), "--fashion", idx_folder]
    monkeypatch.setattr(sys, "argv", ["photos", *flags])
    runpy.run_path(str(EXPERIMENTS / "photos.py"), run_name="__main__")
    found = pd.read_csv("runs/quick/results/photos.csv")
    assert found["accuracy"].gt(found["commonest"]).all()


def test_the_fine_tunings_quick_form(plays, tmp_path, monkeypatch, request):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    model = str(request.getfixturevalue("make_language_model")())
    monkeypatch.setattr(sys, "argv", ["fine_tune", "--quick", "--plays", plays, "--model", model])
    runpy.run_path(str(EXPERIMENTS / "fine_tune.py"), run_name="__main__")
    assert pd.read_csv("runs/quick/results/fine_tune.csv")["fall"].gt(0.1).all()


def test_a_killed_run_ends_exactly_as_an_unbroken_one():
    command = [sys.executable, EXPERIMENTS / "survive_kills.py", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "are identical" in done.stdout
