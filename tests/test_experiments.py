"""Runs each experiment's quick form, on a small stand-in for MNIST."""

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
    return str(folder)


@pytest.mark.parametrize(
    ("script", "result", "column"),
    [
        ("compare_mnist", "compare_mnist", "accuracy"),
        pytest.param("reproduce", "reproduction", "accuracy", marks=pytest.mark.tff),
        ("schedule_search", "schedules", "accuracy"),
        ("beat_the_paper", "scatter", "accuracy"),
        ("clipping_study", "clipping", "score"),
        ("real_tables", "real_tables", "skill"),
        ("protect_everyone", "everyone", "skill"),
        ("differential_attack", "attack", "auc"),
        ("audit_the_audit", "audit_power", "estimate"),
    ],
)
def test_quick_form(script, result, column, idx_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.setattr(sys, "argv", [script, "--quick", "--data", idx_folder])
    runpy.run_path(str(EXPERIMENTS / f"{script}.py"), run_name="__main__")
    results = tmp_path / "runs/quick/results"
    assert pd.read_csv(results / f"{result}.csv")[column].gt(-1).all()
    draws_nothing = script in ("schedule_search", "real_tables", "protect_everyone")
    assert draws_nothing or list(results.glob("*.png"))


def test_the_text_encoders_quick_form(make_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXPERIMENTS)
    monkeypatch.setattr(sys, "argv", ["text_encoder", "--quick", "--encoder", str(make_encoder())])
    runpy.run_path(str(EXPERIMENTS / "text_encoder.py"), run_name="__main__")
    assert pd.read_csv("runs/quick/results/text_encoder.csv")["encoder"].gt(0.5).all()


def test_a_killed_run_ends_exactly_as_an_unbroken_one():
    command = [sys.executable, EXPERIMENTS / "survive_kills.py", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "are identical" in done.stdout
