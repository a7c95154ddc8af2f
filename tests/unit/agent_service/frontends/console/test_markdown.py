"""A model's Markdown makes only elements that load nothing and run nothing."""

from html.parser import HTMLParser

from hypothesis import given
from hypothesis import strategies as st

from agent_service.frontends.console.task.highlight import Highlighter
from agent_service.frontends.console.task.markdown import markdown

TAGS = {
    *("a", "blockquote", "br", "code", "em", "h3", "h4", "h5", "h6", "hr", "li", "ol", "p"),
    *("pre", "s", "span", "strong", "table", "tbody", "td", "th", "thead", "tr", "ul"),
}
PIECES = [
    *("\n", "\n\n", " ", "# ", "> ", "- ", "3. ", "*", "`", "```", "```html\n", '"', "[", "]"),
    *("![a](https://a.test/i)", "[a](/console)", "[a](javascript:a)", "](https://a.test)"),
    *("<img src=a>", "<https://a.test/'>", "&lt;b&gt;", "|a|\n|:-:|\n", "[a]: //a.test", "[a]"),
]


def rendered(text):
    return str(markdown(text, Highlighter()))


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        assert tag in TAGS
        assert set(given) <= {"class", "href", "rel", "start", "target", "title"}
        assert tag != "a" or given["href"].startswith("https://")


@given(st.lists(st.sampled_from(PIECES), min_size=5, max_size=30))
def test_only_harmless_elements_are_made(pieces):
    Checker().feed(rendered("".join(pieces)))


def test_an_image_becomes_a_link_and_html_stays_text():
    html = rendered("![chart](https://a.test/i) <b>")

    assert 'rel="noopener noreferrer">[Image: chart]</a> &lt;b&gt;' in html


def test_a_character_that_reorders_text_is_spelled_out():
    assert rendered("a&#x202e;b") == '<p>a<span class="control">\\u202e</span>b</p>'


def test_a_task_list_has_boxes():
    html = rendered("- [x] one\n- [ ] two\n\n[x] three")

    assert html == "<ul><li>☑ one</li><li>☐ two</li></ul><p>[x] three</p>"
