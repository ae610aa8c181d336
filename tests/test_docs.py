"""Checks the manual's links and generated pages, and runs its examples and the tutorials."""

import re
import runpy
import shlex
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest

from tff_clientdp.cli.arguments import build_parser
from tff_clientdp.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("docs/tutorials/*.ipynb"))
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
# These need a download, a cluster or minutes, so they are only parsed, as are blocks of `text`.
NOT_RUN = re.compile(r"mnist|shakespeare|--ray|audit|compare$")


def each(paths):
    return pytest.mark.parametrize("page", paths, ids=lambda path: str(path.relative_to(ROOT)))


def commands_in(text):
    lines = re.findall(r"(?:^|uv run )tff-clientdp ([^`\n]*)$", text.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def prose_of(page):
    if page.suffix == ".ipynb":
        cells = nbformat.read(page, as_version=4).cells
        return "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return BLOCK.sub("", page.read_text())


def anchors_in(page):
    """Returns them as a code host makes them. `mkdocs build --strict` checks the site's."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, *NOTEBOOKS, ROOT / "CHANGELOG.md", ROOT / "BUILD_NOTES.md"])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)


@each(PAGES)
def test_commands_parse(page):
    assert all(build_parser().parse_args(words) for words in commands_in(page.read_text()))


@pytest.mark.tff
def test_the_generated_reference_is_current():
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text() != text]
    assert not stale, "Run: python docs/generate_reference.py"


@pytest.mark.slow
@pytest.mark.tff
@each(PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        elif language == "sh":
            for words in commands_in(block):
                assert NOT_RUN.search(" ".join(words)) or main(words) == 0


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_tutorial_runs_in_a_real_kernel_and_draws(path, tmp_path, monkeypatch, request):
    """One needs TFF and one the extra torch, which no environment has together."""
    if "language" in path.stem:
        pytest.importorskip("peft")
        monkeypatch.setenv("PRETRAINED", str(request.getfixturevalue("make_language_model")()))
    if "tff" in path.stem:
        pytest.importorskip("tensorflow_federated")
    monkeypatch.setenv("TUTORIAL_QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_readmes_figures_are_those_of_the_results():
    def read(name, **wanted):
        table = pd.read_csv(ROOT / f"experiments/results/{name}.csv")
        return table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)] if wanted else table

    readme = " ".join((ROOT / "README.md").read_text().split())
    skills = read("everyone", fitted_on=False, epsilon=1, model="curves")["skill"]
    scatter = read("scatter", clients=1000).set_index("budget")["accuracy"]
    photos = read("photos", data="CIFAR-10", model="head").set_index("epsilon")
    roles = read("clipping", case="roles-8", split="test")["score"]
    adaptive = read("clipping", case="roles-8", split="test", rule="adaptive")["score"].item()
    speeds = read("benchmark").set_index("Unnamed: 0").filter(regex="as (FedJAX|pfl)", axis=0)
    speeds, falls = speeds.iloc[:, :6].min(), read("fine_tune")["fall"]
    for said in (
        f"gains {skills.min():.2f} to {skills.max():.2f} times",
        f"accuracy of {scatter[8]:.3f} at ε = 8 and {scatter[1]:.3f} at ε = 1",
        f"of {photos['accuracy'][8]:.3f} at ε = 8 and {photos['accuracy'][1]:.3f} at ε = 1, "
        f"against {photos['central'][8]:.3f}",
        f"loses {100 * (roles.iloc[0] - adaptive):.1f} points",
        f"by {falls[0]:.2f}, against {falls[1]:.2f}",
        f"runs {speeds.min():.2g} to {speeds.max():.2g} times as fast",
    ):
        assert said in readme
