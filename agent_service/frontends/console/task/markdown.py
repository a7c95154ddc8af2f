"""A model's Markdown, as HTML that loads nothing and runs nothing."""

import re
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from agent_service.frontends.console.task.highlight import Highlighter
from agent_service.frontends.console.text import literal, prose

# Some input takes the parser quadratic time, so longer text is shown as it was written.
MAX_CHARS = 50_000
# The parser fills up a table's short rows, and each use of a reference repeats its address.
MAX_CELLS, MAX_HTML_CHARS = 30_000, 2_000_000
# The page's own headings come first.
HEADING_OFFSET = 2

_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_CHECKBOXES = {"[ ] ": "☐ ", "[x] ": "☑ "}
_WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)


def markdown(text: str, highlighter: Highlighter) -> Markup:
    if len(text) > MAX_CHARS or _most_cells(text) > MAX_CELLS:
        return _as_written(text)
    pieces, room = [], MAX_HTML_CHARS
    for piece in _html(_PARSER.parse(text), highlighter):
        if (room := room - len(piece)) < 0:
            return _as_written(text)
        pieces.append(piece)
    return Markup("".join(pieces))


def _as_written(text: str) -> Markup:
    return Markup('<p class="as-written">{}</p>').format(prose(text))


def _most_cells(text: str) -> int:
    lines = text.splitlines()
    return len(lines) * max((line.count("|") for line in lines), default=0)


def _html(tokens: Sequence[Token], highlighter: Highlighter) -> Iterator[str]:
    """The library's renderer would copy the tokens' attributes, among them `src` and `style`."""
    link_end = ""
    for index, token in enumerate(tokens):
        match token.type:
            case "inline":
                if index >= 2 and tokens[index - 2].type == "list_item_open" and token.children:
                    _draw_checkbox(token.children[0])
                yield from _html(token.children or [], highlighter)
            case "text" | "text_special":
                yield prose(token.content)
            case "softbreak" | "hardbreak":
                yield "<br>"
            case "code_inline":
                yield f"<code>{literal(token.content)}</code>"
            case "fence" | "code_block":
                language = token.info.strip().partition(" ")[0]
                code = highlighter.block(token.content.removesuffix("\n"), language)
                yield f"<pre><code>{code}</code></pre>"
            case "link_open":
                start, link_end = _link(str(token.attrs["href"]))
                yield start
            case "link_close":
                yield link_end
                link_end = ""
            case "image":
                start, end = ("", "") if link_end else _link(str(token.attrs["src"]))
                yield f"{start}[Image: {prose(token.content) or 'no description'}]{end}"
            case _ if not token.hidden:
                yield _tag(token)


def _draw_checkbox(first: Token) -> None:
    """Of an item in a task list, which CommonMark does not have."""
    if first.type == "text" and (box := _CHECKBOXES.get(first.content[:4].lower())):
        first.content = box + first.content[4:]


def _link(address: str) -> tuple[str, str]:
    """Any other address, such as a file's path, leads nowhere from here."""
    if not _WEB_ADDRESS.match(address):
        return "<span>", "</span>"
    href = escape(address)
    return f'<a href="{href}" title="{href}" target="_blank" rel="noopener noreferrer">', "</a>"


def _tag(token: Token) -> str:
    tag = token.tag
    if token.type.startswith("heading"):
        tag = f"h{min(int(tag[1]) + HEADING_OFFSET, 6)}"
    if token.nesting < 0:
        return f"</{tag}>"
    if "start" in token.attrs:
        return f'<{tag} start="{int(token.attrs["start"])}">'
    if alignment := str(token.attrs.get("style", "")).removeprefix("text-align:"):
        return f'<{tag} class="align-{alignment}">'
    return f"<{tag}>"
