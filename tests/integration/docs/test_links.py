"""What the pages point to exists: files, headings, make targets and settings."""

import re
from functools import cache

import pytest

from agent_service.settings import AgentSettings, HttpSettings
from sandbox_service.settings import SandboxSettings
from tests.integration.docs.support import DOCS, PAGES, tokens
from tests.support.services import ROOT

SOURCE_FOLDERS = (
    "agent_service sandbox_service workcell workcell_cli protos scripts benchmarks evals examples"
).split()
# Not all of tests/, because examples name a reader's own tests.
TEST_FOLDERS = [f"tests/{folder.name}" for folder in (ROOT / "tests").iterdir()]
REPOSITORY_PATH = re.compile(
    rf"(?<![\w./~-])(?:(?:{'|'.join(SOURCE_FOLDERS)}|docs|\.ci)/|{'|'.join(TEST_FOLDERS)})[\w./-]*"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def anchors(page):
    """GitHub's anchor for each heading."""
    parsed = tokens(page)
    titles = [parsed[n + 1].content for n, each in enumerate(parsed) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link within the repository."""
    for inline in (child for token in tokens(page) for child in token.children or ()):
        target = inline.attrs.get("href") or inline.attrs.get("src")
        if target and "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def is_broken(path, anchor):
    return not path.exists() or (anchor and anchor not in anchors(path))


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if is_broken(*link)] == []


@each_page
def test_every_path_in_the_repository_exists(page):
    named = {path.rstrip(".") for path in REPOSITORY_PATH.findall(page.read_text())}
    assert [path for path in named if not (ROOT / path).exists()] == []


@each_page
def test_every_make_target_exists(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    named = re.findall(r"(?:`|^)make ([a-z-]+)(?=`| +[A-Z#]|$)", page.read_text(), re.M)
    assert [target for target in named if target not in targets] == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {path for path, _ in links(index)} == {index}


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("*.yml"), *(ROOT / "protos").rglob("*.proto")]
    files += [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.py")]
    named = [
        link
        for file in files
        for link in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", file.read_text())
    ]
    assert named
    assert [(path, anchor) for path, anchor in named if is_broken(ROOT / path, anchor)] == []


def test_the_reference_lists_exactly_the_services_settings():
    rows = re.findall(r"^\| (.*?) \|", (DOCS / "reference/settings.md").read_text(), re.M)
    settings = {
        kind.variable(name)
        for kind in (AgentSettings, HttpSettings, SandboxSettings)
        for name in kind.model_fields
    }
    listed = set(re.findall(r"`((?:WORKCELL|OPENROUTER)_\w+)`", " ".join(rows)))
    assert listed == settings
