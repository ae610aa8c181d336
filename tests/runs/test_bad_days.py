"""No fault deletes a good copy, makes the user pay twice, or ends in a traceback."""

import io
import subprocess
import sys

import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp import api
from tff_clientdp.cli.main import main
from tff_clientdp.privacy.accounting.selection import Selection
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.checkpoint import Checkpoint, DamagedCheckpointError

pytestmark = [pytest.mark.usefixtures("blank_pictures"), pytest.mark.filterwarnings("ignore")]
PLANNING = ["epsilon", "--sampling-rate", "1", "--rounds", "1", "--noise-multiplier", "1"]


@pytest.mark.parametrize("damaged", [["checkpoint"], ["checkpoint", "backup"]])
def test_a_search_outlives_a_damaged_checkpoint(damaged, blobs, tmp_path, monkeypatch):
    def search():
        settings = cdp.Settings(rounds=2, sampling_rate=1.0, clipping="fixed", accountant="rdp")
        grid, quiet = {"clip_norm": [0.1, 1.0]}, cdp.Execution(progress=False)
        return cdp.sweep(blobs, grid, settings, select=True, out=tmp_path, execution=quiet)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Selection, "draw", lambda *_: [0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "finish_run", interrupt)
        search()
    (private,) = tmp_path.glob("private/search/*/private")
    whole, shown = (
        (private / "backup.npz").read_bytes(),
        (private.parent / "rounds.csv").read_text(),
    )
    for name in damaged:
        (private / f"{name}.npz").write_bytes(whole[:-50])
    if len(damaged) == 2:
        with pytest.raises(cdp.InputError, match="until you restore one"):
            search()
        (private / "backup.npz").write_bytes(whole)
    assert search().summary["rounds"] == 2 and (tmp_path / "rounds.csv").read_text() == shown


def test_any_flipped_bit_in_the_zips_directory_is_harmless_or_named(blobs, train, tmp_path):
    train(blobs, tmp_path, rounds=1, noise_multiplier=1)
    whole = (path := tmp_path / storage.CHECKPOINT).read_bytes()
    wanted, refused = Checkpoint.read(path), 0
    for place in range(whole.index(b"PK\1\2"), len(whole), 3):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << place % 8
        path.write_bytes(flipped)
        try:
            assert Checkpoint.read(path).state.keys() == wanted.state.keys()
        except DamagedCheckpointError:
            refused += 1
    assert refused > 50


def test_a_full_standard_output_gets_a_message():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "tff_clientdp", *PLANNING]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert (
        done.stderr
        == "tff-clientdp: error: Can't write to standard output: No space left on device.\n"
    )


def test_running_out_of_memory_gets_a_message(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(api, "train", lambda *_, **__: bytearray(2**60))
    assert main(["train", "--out", str(tmp_path)]) == 2
    assert "The memory ran out" in capsys.readouterr().err


def test_a_label_with_control_characters_stays_text(tmp_path, capsys):
    labels = ["a\rb", "c\x1b]0;x\x07d"]
    frame = pd.DataFrame({"id": range(40), "x": [0, 1, 1, 0.5] * 10, "y": labels * 20})
    frame.to_parquet(table := str(tmp_path / "table.parquet"))
    flags = ["--client-column", "id", "--label-column", "y", "--test-data", table, "--rounds", "1"]
    assert main(["train", "--data", table, *flags, "--quiet", "--out", str(tmp_path / "run")]) == 0
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and "\r" not in printed and r"c\x1b]0" in printed
    for _ in range(2):
        assert (
            main(
                [
                    "predict",
                    str(tmp_path / "run"),
                    "--data",
                    table,
                    "--out",
                    str(tmp_path / "p.csv"),
                ]
            )
            == 0
        )
    written = pd.read_csv(io.BytesIO((tmp_path / "p.csv").read_bytes()))
    assert len(written) == 40 and set(written["prediction"]) <= set(labels)


@pytest.mark.slow
def test_tensorboard_starts():
    command = [sys.executable, "-m", "tensorboard.main", "--version"]
    assert subprocess.run(command, capture_output=True).returncode == 0
