"""No user's file is lost, no page understates ε, and no run drops out of its folder's report."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.report.figures import Plot
from tff_clientdp.runs.loop import Progress

FORMAT_1 = Path(__file__).parents[1] / "released/format_1"
SMALL = "--clients 20 --rounds 2 --accountant rdp --seed 0 --quiet"
EXTEND = f"train {SMALL} --rounds 4 --epsilon 8 --out sweep/epsilon-1_1"


@pytest.fixture(scope="module", autouse=True)
def blank_pictures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plot, "savefig", lambda _, *a, **k: Figure((1, 1)).savefig(*a, **k))
        yield


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("swept")
    assert main([*f"sweep {SMALL} --grid epsilon=1 --out".split(), str(out)]) == 0
    return out


@pytest.fixture
def sweep(swept, tmp_path):
    return shutil.copytree(swept, tmp_path / "sweep")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


OF_A_RUN = "model.keras model.json summary.json rounds.csv report.html figure.png study.json"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("train", name) for name in [*OF_A_RUN.split(), "private/notes", "private/model.json"]),
        *(("compare", name) for name in ("study.json", "report.html", "adaptive_1/model.keras")),
        *(("sweep", name) for name in ("figure.png", "summary.json", "run_1/rounds.csv")),
        *(("audit", name) for name in ("audit.json", "audit.png")),
        ("report", "report.html"),
    ],
)
def test_a_users_file_is_refused_before_anything_is_written(run, swept, tmp_path, command, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text('{"format": 1, "mine": true}')
    said = run(f"{command} {swept if command == 'report' else SMALL} --out out", status=2)
    assert "another" in said
    left = {each: text for each, text in files(tmp_path).items() if each.name != ".lock"}
    assert left == {path: b'{"format": 1, "mine": true}'}


def test_a_model_is_saved_over_its_own_files_only(sweep, tmp_path):
    model = cdp.load_model(sweep / "epsilon-1_1")
    for folder in (tmp_path / "new", shutil.copytree(FORMAT_1 / "digits", tmp_path / "old")):
        model.save(folder)
        model.save(folder)
        model.keras.save(folder / "model.keras")
        with pytest.raises(cdp.InputError, match=r"model\.keras is in the way"):
            model.save(folder)


@pytest.mark.slow
def test_extending_one_run_refreshes_or_removes_every_page_of_it(run, sweep, tmp_path):
    run("report sweep --out elsewhere")
    run("report sweep --out edited")
    with open("edited/report.html", "a") as page:
        page.write("My notes")
    run(EXTEND)
    page = (sweep / "report.html").read_text()
    assert "epsilon=1 (extended to epsilon=8)" in page and (sweep / "figure.png").exists()
    assert 7.9 < float(re.search(r"Each private run: ε = ([\d.]+)", page)[1]) <= 8
    assert not (tmp_path / "elsewhere/report.html").exists()
    assert "As of 20" in (tmp_path / "edited/report.html").read_text()
    said = run(f"sweep {SMALL} --grid epsilon=1 --out sweep", status=2)
    assert "epsilon-1_1" in said and "epsilon: was 8" in said
    assert (sweep / "report.html").read_text() == page


def test_an_interrupted_extension_leaves_no_page_but_the_users(run, sweep, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (sweep / "figure.png").write_text("mine")
    monkeypatch.setattr(Progress, "show", interrupt)
    run(EXTEND, status=130)
    assert not list(sweep.rglob("report.html"))
    assert (sweep / "figure.png").read_text() == "mine"


@pytest.mark.slow
def test_a_second_grid_adds_to_the_first(run, sweep):
    said = run(f"sweep {SMALL} --epsilon 1 --grid clients=30 --out sweep")
    assert "--clients is not used" in said
    for text in (said, (sweep / "report.html").read_text()):
        assert "epsilon=1" in text and "clients=30" in text
    assert [each["clients"] for each in cdp.load_results(sweep).summary["runs"]] == [20, 30]

    listing = json.loads((sweep / "study.json").read_text())
    del listing["labels"]["epsilon-1_1"]  # as release 0.1.0 left it
    (sweep / "study.json").write_text(json.dumps(listing))
    assert list(cdp.load_results(sweep).table.label) == ["clients=30", "epsilon-1_1"]


@pytest.mark.parametrize(
    "name", ["sweep/study.json", "sweep/clipping-fixed_1/summary.json", "table/model.json"]
)
def test_an_edited_json_file_is_named(tmp_path, name):
    top = name.partition("/")[0]
    folder, path = shutil.copytree(FORMAT_1 / top, tmp_path / top), tmp_path / name
    load, whole = cdp.load_model if top == "table" else cdp.load_results, path.read_text()
    content = json.loads(whole)
    edits = [{k: v for k, v in content.items() if k != key} for key in content]
    edits += [content | {key: [[None]]} for key in content]
    bad = {"sampling": "x", "clipping": "x", "clients": 0, "epsilon": float("nan"), "delta": -1}
    bad |= {"noise_multiplier": [], "settings": {}, "target_scale": [1], "rounds": "3"}
    edits += [content | {key: bad[key]} for key in bad.keys() & content.keys()]
    if top == "table":
        edits.append(json.loads(whole.replace("49.5", '"x"')))
        edits.append(json.loads(whole.replace('"oslo",', "")))
    for edited in [*edits, []]:
        path.write_text(json.dumps(edited))
        with pytest.raises(cdp.InputError, match=f"{path.name} is damaged"):
            load(folder)


@pytest.mark.parametrize(
    ("old", "new"), [("signal_to_noise", "x"), ("\n2,", "\n1,"), ("\n2,", "\nx,"), (",", ";")]
)
def test_edited_rounds_are_named(run, sweep, old, new):
    path = sweep / "epsilon-1_1/rounds.csv"
    path.write_text(path.read_text().replace(old, new))
    assert "rounds.csv is damaged" in run("report sweep", status=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cdp.train("digits", {"epsilon": 1}), r"settings must be made with Settings\("),
        (lambda: cdp.audit(execution="tff"), r"Execution\("),
        (lambda: cdp.train(out=3), "out must be a path"),
        (lambda: cdp.sweep("digits", [1]), "grid must be a dict"),
        (lambda: cdp.compare(clip_norms=1), "clip_norms needs a list"),
        (lambda: cdp.load_results(["a"]), "must be a path"),
        (lambda: cdp.load_model(None), "must be a path"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(call, message):
    with pytest.raises(cdp.InputError, match=message):
        call()


def test_latin_1_names_and_a_cp1252_pipe_work(run, sweep, monkeypatch):
    name, pipe = os.fsdecode(b"caf\xe9"), io.TextIOWrapper(io.BytesIO(), "cp1252")
    shutil.copy(FORMAT_1 / "visits.csv", f"{name}.csv")
    monkeypatch.setattr(sys, "stdout", pipe)
    print(cdp.load_results(sweep), cdp.load_results(sweep).statement)
    columns = "--client-column patient --label-column outcome --no-protect-everyone"
    run(f"train --data {name}.csv {columns} --rounds 1 --noise-multiplier 2 --out {name}")
    run(f"report {name} sweep")
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    pipe.seek(0)
    printed = pipe.read()
    assert all(part in printed for part in ("epsilon = ", "caf?/report.html", "budget's delta"))
    assert "caf?.csv" in Path(name, "report.html").read_text()
    Figure.savefig(cdp.load_results(name, sweep).plot(), io.BytesIO(), dpi=10)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("train --dirichlet-alpha 1", "--dirichlet-alpha"),
        ("sweep --grid dirichlet-alpha=1,2", "--dirichlet-alpha"),
        ("train --test-data x.csv --test-fraction 0.1", "--test-fraction"),
        ("audit --averaging 0.5", "--averaging"),
        ("audit --diagnostics", "--diagnostics"),
    ],
)
def test_a_flag_that_does_nothing_is_named(run, line, flag):
    assert f"warning: {flag} is not used" in run(f"{line} --data absent", status=2)
