"""Folders that release 0.1.0 wrote open, predict, resume and extend as they did there."""

import json
import shutil

import pandas as pd
import pytest

import tff_clientdp as cdp

from . import cases

pytestmark = [
    pytest.mark.usefixtures("blank_pictures", "recorded_streams"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
FINISHED = [name for name in cases.STORED if name not in cases.INTERRUPTED]
RESULTS = ("epsilon", "delta", "noise_multiplier", "rounds", "accuracy", "rmse", "clip_norm")


@pytest.fixture
def folder(name, tmp_path):
    return shutil.copytree(cases.FORMAT_1 / name, tmp_path / name)


@pytest.mark.parametrize("name", cases.STORED)
def test_a_folder_opens_whole_and_its_model_predicts(name, folder, expected, assert_same):
    for run in cases.run_folders(folder):
        summary = json.loads((run / "summary.json").read_text())
        rounds, results = pd.read_csv(run / "rounds.csv"), cdp.load_results(run)
        assert summary.pop("settings").items() <= results.summary["settings"].items()
        for key in summary.keys() - {"format", "public_facts", "no_guarantee"}:
            assert results.summary[key] == summary[key], key
        pd.testing.assert_frame_equal(results.rounds[rounds.columns], rounds, check_dtype=False)
    assert_same(cases.outcome_of(name, folder), expected["folders"][name]["stored"])


def test_one_report_lists_every_stored_run(tmp_path):
    stored = shutil.copytree(cases.FORMAT_1, tmp_path / "stored")
    printed = cases.command("report", *(stored / name for name in cases.STORED), "--out", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert len(printed["runs"]) == len(cases.run_folders(stored))
    assert all(name in page for name in cases.STORED)


@pytest.mark.slow
@pytest.mark.parametrize("name", FINISHED)
def test_the_first_command_changes_no_result_and_more_rounds_extend(
    name, folder, expected, assert_same
):
    before, recorded = cdp.load_results(folder).summary, expected["folders"][name]
    again = cases.STORED[name](folder, cases.FIRST_ROUNDS)
    for now, then in zip(again.get("runs", [again]), before.get("runs", [before]), strict=True):
        assert_same(now, {key: then[key] for key in RESULTS})
    assert_same(cases.outcome_of(name, folder), recorded["stored"])

    assert cases.STORED[name](folder, cases.EXTENDED_ROUNDS)["rounds"] == cases.EXTENDED_ROUNDS
    extended = recorded["extended"]
    if name == "digits_unseeded":
        extended = {".": {key: extended["."][key] for key in ("spent", "epsilon")}}
    assert_same(cases.outcome_of(name, folder), extended)


@pytest.mark.parametrize(
    ("stage", "rounds"), [("resumed", cases.FIRST_ROUNDS), ("extended", cases.EXTENDED_ROUNDS)]
)
@pytest.mark.parametrize("name", cases.INTERRUPTED)
@pytest.mark.slow
def test_an_interrupted_run_goes_on(name, stage, rounds, folder, expected, assert_same):
    assert not (folder / "model.json").exists()
    if stage == "extended":
        (folder / "private/checkpoint.npz").unlink()  # the backup serves as well
    assert cases.STORED[name](folder, rounds)["rounds"] == rounds
    recorded = expected["folders"][name][stage]
    if (name, stage) == ("digits_interrupted", "extended"):
        # Its clients shuffle their batches, which the recorded release did in another way.
        recorded = {".": {key: recorded["."][key] for key in ("spent", "epsilon", "predictions")}}
    assert_same(cases.outcome_of(name, folder), recorded)


@pytest.mark.parametrize("name", ["table", "table_interrupted"])
def test_a_stored_run_refuses_other_data_and_other_settings(name, folder):
    options = {"client_column": "patient", "label_column": "outcome", "ignore_columns": ["cost"]}
    options["protect_everyone"] = False
    same = {"rounds": cases.EXTENDED_ROUNDS, "noise_multiplier": 1, "seed": 0}
    edited = folder.parent / cases.VISITS.name
    edited.write_text(cases.VISITS.read_text().replace("p001,22,", "p001,23,"))
    with pytest.raises(cdp.InputError, match="other data"):
        cdp.train(cdp.from_table(edited, **options), cdp.Settings(**same), out=folder)
    data = cdp.from_table(cases.VISITS, **options)
    with pytest.raises(cdp.InputError, match="batch_size"):
        cdp.train(data, cdp.Settings(**same, batch_size=1), out=folder)


@pytest.mark.parametrize("name", ["audit"])
@pytest.mark.slow
def test_an_audit_repeats_into_its_folder(name, folder, assert_same):
    stored = json.loads((folder / "audit.json").read_text())
    printed = cases.command(cases.AUDIT, "--out", folder)
    written = json.loads((folder / "audit.json").read_text())
    assert stored.keys() <= written.keys() and stored.keys() - {"format"} <= printed.keys()
    # A stronger attack may find more, so its own figures are free to change.
    claim = ("epsilon", "delta", "accountant", "noise_multiplier", "rounds", "refuted")
    assert_same(printed, {key: stored[key] for key in claim})
    assert (folder / "audit.png").exists()
