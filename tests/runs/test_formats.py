"""Folders written by earlier releases keep opening. Add a folder for each new format version."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import tff_clientdp as cdp

TABLE = pd.DataFrame(
    {
        "id": range(400),
        "size": [1.0, 3.0] * 200,
        "kind": ["x", "y"] * 200,
        "label": ["no", "yes"] * 200,
    }
)


def data():
    return cdp.from_table(TABLE, client_column="id", label_column="label")


def settings(rounds):
    return cdp.Settings(rounds=rounds, noise_multiplier=1, seed=0)


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format_*")), ids=lambda p: p.name
)
def test_a_stored_run_reports_predicts_and_goes_on(folder, tmp_path):
    out = shutil.copytree(folder, tmp_path / "run")
    stored = cdp.load_results(out)
    assert stored.summary["rounds"] == 3
    assert stored.model.predict(TABLE[:2]).tolist() == ["no", "yes"]
    extended, unbroken = cdp.train(data(), settings(5), out=out), cdp.train(data(), settings(5))
    pd.testing.assert_frame_equal(extended.rounds, unbroken.rounds, rtol=0.01)
