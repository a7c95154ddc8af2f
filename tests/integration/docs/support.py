"""The manual's pages, parsed as a Markdown renderer would."""

from markdown_it import MarkdownIt

from tests.support.ports import free_port
from tests.support.services import ROOT, clean_environment

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def code_blocks(page):
    """The language and the text of each block, in order."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def free_address():
    return f"127.0.0.1:{free_port()}"


def replaced(text, replacements):
    for shown, ours in replacements.items():
        text = text.replace(shown, str(ours))
    return text


def readers_environment(data_dir, **variables):
    """That of someone who has just installed Workcell, and so has the default image."""
    return clean_environment(
        WORKCELL_DATA_DIR=data_dir,
        WORKCELL_SANDBOX_IMAGE="",
        WORKCELL_TOOLBOX_IMAGE="",
        WORKCELL_POOL_SIZE=0,
        no_proxy="127.0.0.1",
        **variables,
    )


def assert_shown(shown, printed):
    """A page may shorten an output, by leaving out lines and the ends of lines."""
    position = 0
    for line in shown.splitlines():
        found = printed.find(line, position)
        assert found >= 0, f"The page shows {line!r}, but the output is:\n{printed}"
        position = found + len(line)
