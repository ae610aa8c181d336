import json
import subprocess
import sys

import pytest

from tff_clientdp.errors import InputError
from tff_clientdp.report.results import Results, load_results
from tff_clientdp.report.text import format_epsilon
from tff_clientdp.runs.storage.folder import write_json
from tff_clientdp.runs.storage.records import FORMAT


def save(record, folder):
    folder.mkdir(parents=True)
    write_json(folder / "summary.json", record.summary)
    record.rounds.to_csv(folder / "rounds.csv", index=False)
    return folder


def test_table_has_a_row_for_each_label_in_order(comparison):
    table = comparison.table
    assert list(table.label) == ["no privacy", "fixed 10", "fixed 0.1", "fixed 1", "adaptive"]
    assert list(table.accuracy) == [0.95, 0.4, 0.7, 0.88, 0.9]
    assert list(table.epsilon.isna()) == [True, False, False, False, False]
    assert list(table.clip_norm[1:]) == [10, 0.1, 1, 2]
    assert "accuracy_std" not in table


def test_repeats_give_mean_spread_and_the_largest_epsilon(run, results):
    runs = run("a", score=0.8), run("b"), run("a", score=0.9, noise_multiplier=0.8)
    both = results(*runs)
    row = both.table.iloc[0]
    assert (row.runs, row.epsilon) == (2, runs[2].summary["epsilon"])
    assert (row.accuracy, row.accuracy_std) == pytest.approx((0.85, 0.1 / 2**0.5))
    assert "85.00% ± 7.07%" in str(both)
    sizes = both.rounds.groupby(["label", "repeat"]).size().to_dict()
    assert sizes == {("a", 0): 20, ("a", 1): 20, ("b", 0): 20}


def test_one_repeat_without_a_guarantee_leaves_its_label_none(run, results):
    assert results(run("a"), run("a", noise_multiplier=0)).table.epsilon.isna().all()


def test_regression_reports_rmse(run, results):
    single = results(run(metric="rmse", score=12.5))
    assert single.table.rmse[0] == 12.5
    assert "accuracy" not in single.table
    assert str(single).split()[:2] == ["RMSE", "12.5"]


def test_summary_holds_what_the_private_runs_share(comparison, run, results):
    summary = json.loads(json.dumps(comparison.summary, allow_nan=False))
    assert summary["epsilon"] == comparison.study.runs[1].summary["epsilon"]
    assert (summary["accountant"], summary["noise_multiplier"], summary["rounds"]) == ("rdp", 1, 20)
    assert summary["runs"][0]["label"] == "no privacy"
    differing = results(run("a"), run("b", noise_multiplier=2), failures={"c": "No."}).summary
    assert (differing["epsilon"], differing["noise_multiplier"]) == (None, None)
    assert (differing["rounds"], differing["failures"]) == (20, {"c": "No."})


def test_summary_of_a_run_is_its_own_but_a_sweep_of_one_stays_a_sweep(run, results):
    assert results(run()).summary == run().summary
    assert len(results(run(), kind="sweep").summary["runs"]) == 1


def test_text_of_a_run(run, results):
    text = str(results(run(summary={"epsilon": 3.0001, "tf_privacy_epsilon": 3.25})))
    assert "ε = 3.001 at δ = 1e-05, by the RDP accountant (TensorFlow Privacy: ε = 3.250)" in text
    assert "1 (1.005 on the updates, deviation 5 on the clipping count)" in text


def test_text_of_several_runs_is_aligned_and_bounds_every_epsilon(run, results):
    runs = run("a", done=5), run("longer label", noise_multiplier=[1.5] * 19 + [1])
    text = str(results(*runs, failures={"c": "Out of memory."}))
    assert len({len(line) for line in text.splitlines()[:3]}) == 1
    assert f"ε ≤ {format_epsilon(max(r.summary['epsilon'] for r in runs))} at δ = 1e-05" in text
    assert "5 of 20 (unfinished)" in text
    assert "1 to 1.5" in text
    assert text.endswith("1 run failed:\n  c: Out of memory.")


def test_tensorflow_privacys_figure_is_shown_once_or_for_each_run(run, results):
    a, b, c = (run(n, summary={"tf_privacy_epsilon": e}) for n, e in (("a", 5), ("b", 5), ("c", 6)))
    assert str(results(a, b)).count("5.000") == 1
    lines = str(results(a, c)).splitlines()
    assert "TF Privacy's ε" in lines[0] and "5.000" in lines[1] and "6.000" in lines[2]


def test_median_clipping_shows_only_a_nominal_epsilon(run, results):
    median = run("median", clipping="median")
    nominal = format_epsilon(median.summary["nominal_epsilon"])
    assert f"none (nominal {nominal})" in str(results(median, run()))
    assert "ε =" not in str(results(median)) + results(median).statement


def test_settings_that_differ_unseen_get_a_column(comparison, run, results):
    assert str(comparison).splitlines()[0].endswith("Final clip norm")
    plain = run("no privacy", clipping="none", noise_multiplier=None, server_momentum=0.84)
    both = results(plain, run("adaptive", server_momentum=0.58), kind="compare")
    cells = [line.split()[-1] for line in str(both).splitlines()[:3]]
    assert cells == ["server_momentum", "0.84", "0.58"]
    assert "<td>0.84</td>" in both._repr_html_()
    labelled = results(run("batch_size=1", batch_size=1), run("batch_size=2", batch_size=2))
    assert str(labelled).splitlines()[0].endswith("Rounds")


def test_model(comparison, run, results, tmp_path):
    trained = object()
    assert Results(results(run()).study, trained=trained).model is trained
    with pytest.raises(InputError, match="5 runs"):
        _ = comparison.model
    with pytest.raises(InputError, match="not kept"):
        _ = results(run()).model
    with pytest.raises(InputError, match="holds no trained model"):
        _ = load_results(save(run(), tmp_path / "a")).model


def test_folders_with_one_name_keep_distinct_labels(run, tmp_path):
    first, second = save(run(), tmp_path / "x/out"), save(run(score=0.5), tmp_path / "y/out")
    save(run(), tmp_path / "z/out/0")
    study = {"kind": "sweep", "labels": {"0": "a", "1": "b"}, "failures": {"1": "No."}}
    write_json(tmp_path / "z/out/study.json", {"format": FORMAT, **study})
    merged = load_results(first, str(second), tmp_path / "z/out", first / ".." / "out")
    assert list(merged.table.label) == ["x/out", "y/out", "z/out/a"]
    assert list(merged.table.runs) == [1, 1, 1]
    assert merged.summary["failures"] == {"z/out/1": "No."}
    assert (load_results(first).folder, load_results(first).summary) == (first, run().summary)


def test_folders_without_results_are_refused(tmp_path):
    with pytest.raises(InputError, match="at least one folder"):
        load_results()
    with pytest.raises(InputError, match="holds no summary"):
        load_results(tmp_path)


def test_a_sweep_whose_every_run_failed_still_reports(results):
    empty = results(failures={"a": "Out of memory."})
    assert empty.table.empty and empty.rounds.empty and not empty.plot().axes
    assert empty.summary["epsilon"] is None
    assert "Out of memory." in str(empty) and "Out of memory." in empty.to_html()


def test_a_report_needs_neither_tensorflow_nor_pyplot(run, tmp_path):
    script = (
        "import sys; from tff_clientdp.report.results import load_results;"
        "from IPython.core.formatters import DisplayFormatter;"
        "shown, _ = DisplayFormatter().format(load_results(sys.argv[1]).plot());"
        "print('image/png' in shown, {'tensorflow', 'matplotlib.pyplot'} & set(sys.modules))"
    )
    pytest.importorskip("IPython")
    command = [sys.executable, "-c", script, save(run(), tmp_path / "a")]
    assert subprocess.check_output(command, text=True).strip() == "True set()"
