"""What a folder shares of the test data, and that a stored run keeps its encoding."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.runs.loop import finished_record
from tff_clientdp.runs.storage.folder import load_checkpoint
from tff_clientdp.runs.storage.stored_tables import as_fitted
from tff_clientdp.tables.fitting import scales

IDS = np.arange(400) // 2
TABLE = pd.DataFrame(
    {
        "id": IDS,
        "name": [f"patient {i}" for i in IDS],
        "ward": np.where(IDS % 2, "east", "west"),
        "y": np.where(IDS % 2, "well", np.where(IDS % 50, "ill", "leprosy")),
    }
)
TEST = TABLE[:100].assign(id=IDS[:100] + 1000)
SETTINGS = {"noise_multiplier": 0, "seed": 0}
# What the first release, which wrote format 1, makes of TABLE and TEST.
FORMAT_1_FINGERPRINT = "a2332e5f4058cfe484da2c80f4245ac77dcd4caa68f31c3bcc45123000456c8e"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load(**options):
    return cdp.from_table(TABLE, client_column="id", label_column="y", test=TEST, **options)


def shared_text(folder):
    return "".join(path.read_text() for path in folder.glob("*.json"))


@pytest.fixture(scope="module")
def format_1(train, tmp_path_factory):
    """A run on format 1's fitting, whose model lists it all."""
    out = tmp_path_factory.mktemp("format_1")
    train(dataclasses.replace(as_fitted(load(), None), shareable={}), out, rounds=1, **SETTINGS)
    return out


def test_format_1_is_fitted_as_it_was():
    assert as_fitted(load(), None).fingerprint() == FORMAT_1_FINGERPRINT != load().fingerprint()


def test_a_resumed_format_1_run_keeps_its_features_but_stops_sharing_them(
    train, format_1, tmp_path
):
    out = shutil.copytree(format_1, tmp_path / "run")
    assert "patient 7" in shared_text(out)
    assert (
        finished_record(
            load(), cdp.Settings(rounds=1, **SETTINGS), load_checkpoint(out), out, "run"
        )
        is None
    )
    train(load(), out, rounds=2, **SETTINGS)
    assert finished_record(
        load(), cdp.Settings(rounds=2, **SETTINGS), load_checkpoint(out), out, "run"
    )
    model = cdp.load_model(out)
    assert model.encoding == cdp.load_model(format_1).encoding
    assert model.classes == ("ill", "leprosy", "well")

    model.save(copy := tmp_path / "copy")
    for folder in (out, copy):
        text = shared_text(folder)
        assert "east" in text and "patient" not in text and "leprosy" not in text
    assert (copy / "private/model.json").stat().st_mode & 0o077 == 0
    shutil.rmtree(copy / "private")
    shared = cdp.load_model(copy)
    assert shared.classes == ("ill", "Withheld 1", "well")
    assert shared.predict(TABLE[-4:]).tolist() == model.predict(TABLE[-4:]).tolist()


def test_a_run_keeps_its_encoding_when_the_fitting_changes(train, tmp_path, monkeypatch):
    first = load()
    train(first, tmp_path, rounds=1, **SETTINGS)
    monkeypatch.setattr(scales, "RIDGE", 3)
    assert load().encoding != first.encoding
    assert train(load(), tmp_path, rounds=2, **SETTINGS)[0].summary["rounds"] == 2
    assert json.loads((tmp_path / "model.json").read_text())["encoding"] == first.encoding

    doubled = dataclasses.replace(load(), features=load().features * 2)
    for other in (load(text_columns="ward"), load(classes=["well", "ill", "leprosy"]), doubled):
        with pytest.raises(cdp.InputError, match="other data"):
            train(other, tmp_path, rounds=3, **SETTINGS)
