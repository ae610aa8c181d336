"""Brings files from outside docs/ into the site, so that links work there and on a code host."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
OUTSIDE = ("CHANGELOG.md", "BUILD_NOTES.md", "experiments/results/*")
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#]+")


def place_in_site(path: Path) -> Path:
    return path.relative_to(DOCS if path.is_relative_to(DOCS) else ROOT)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for pattern in OUTSIDE:
        for path in sorted(ROOT.glob(pattern)):
            files.append(
                File.generated(config, place_in_site(path).as_posix(), abs_src_path=str(path))
            )
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = Path(page.file.abs_src_path).resolve()

    def in_site(link: re.Match[str]) -> str:
        target = (source.parent / link[0]).resolve()
        return os.path.relpath(place_in_site(target), place_in_site(source).parent)

    return RELATIVE_LINK.sub(in_site, markdown)
