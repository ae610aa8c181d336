"""Runs the manual's examples and the tutorials."""

import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

import tff_clientdp as cdp
from tff_clientdp.cli.arguments import COMMANDS, build_parser
from tff_clientdp.cli.main import main
from tff_clientdp.runs.declaration import declared

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a download, a cluster or minutes, so they are only parsed.
NOT_RUN = re.compile(r"mnist|shakespeare|--ray|audit|compare$")


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def commands_in(text):
    lines = re.findall(r"^tff-clientdp (.*)", text.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@each_page
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text()
    assert all(build_parser().parse_args(words) for words in commands_in(text))
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.slow
@pytest.mark.tff
@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(block, page.name, "exec"), names)
        for words in commands_in(block):
            assert NOT_RUN.search(" ".join(words)) or main(words) == 0


def test_the_reference_names_every_public_name_and_flag():
    text = (ROOT / "docs/reference.md").read_text()
    flags = {f"--{f.name}" for _, groups in COMMANDS.values() for g in groups.values() for f in g}
    assert not [name for name in (*cdp.__all__, *flags) if not re.search(rf"`{name}\b", text)]


def reference_rows(holder):
    for name, each in declared(holder).items():
        choices = each.form.placeholder.split("|")
        listed = f". One of `{'`, `'.join(choices)}`" if len(choices) > 1 else ""
        yield f"| `--{name.replace('_', '-')}` | {each.default_text} | {each.help}{listed} |"


@pytest.mark.parametrize("holder", [cdp.Settings, cdp.Execution])
def test_the_reference_has_each_settings_own_row(holder):
    rows = "\n".join(reference_rows(holder))
    assert rows in (ROOT / "docs/reference.md").read_text(), f"Paste these rows:\n{rows}"


@pytest.mark.slow
@pytest.mark.tff
@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/tutorials/*.ipynb")), ids=lambda p: p.stem)
def test_a_tutorial_runs_in_a_real_kernel_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TUTORIAL_QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
