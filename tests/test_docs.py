"""Links between the pages, and the pages that the source names, lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = ("_kpgemm_hooks", "annc_opt", "benchmarks", "examples", "kpgemm", "tests")
SOURCE_SUFFIXES = {".c", ".cc", ".h", ".inc", ".py", ".sh", ".txt"}


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The fragment that GitHub gives to each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the fragment of each link that stays inside the project."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        name, _, fragment = target.partition("#")
        yield (page.parent / name).resolve() if name else page, fragment


def resolves(file, fragment):
    return file.exists() and (not fragment or fragment in anchors(file))


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(*link)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == set()


def test_pages_that_the_source_names_exist():
    mentions = [
        (file.relative_to(ROOT), name, fragment)
        for folder in SOURCE_FOLDERS
        for file in (ROOT / folder).rglob("*")
        if file.suffix in SOURCE_SUFFIXES
        for name, fragment in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", file.read_text())
    ]
    assert mentions
    assert [mention for mention in mentions if not resolves(ROOT / mention[1], mention[2])] == []
