"""Input that would cost the service hundreds of megabytes, or hold the interpreter's lock."""

import tracemalloc
import zlib
from contextlib import contextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from agent_service.frontends.console.task.highlight import Highlighter
from agent_service.frontends.console.task.markdown import markdown
from agent_service.isolation import TooCostlyError, run_isolated
from agent_service.journal import test_report
from agent_service.tools.builtin import web_fetch
from agent_service.tools.tool import ToolError
from agent_service.verification.reports.collected import read_collected
from agent_service.verification.reports.comparison import compare
from agent_service.workspace.tree import Tree
from tests.unit.agent_service.verification.test_reach import reach
from tests.unit.agent_service.workspace.test_detection import choice_for
from workcell.sandbox import v1 as sandbox_pb


@contextmanager
def in_little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


def test_what_a_worker_prints_is_not_taken_for_its_result():
    assert run_isolated(1, print, "noise") is None
    assert run_isolated(1, len, "ab") == 2


def test_work_that_recurses_too_deeply_is_too_costly():
    with pytest.raises(TooCostlyError):
        run_isolated(1, exec, "def f(): f()\nf()", {})


def test_a_manifest_with_an_endless_key_is_broken():
    with in_little_memory():
        choice = choice_for({"pyproject.toml": "a." * 12_000 + "a = 1"})

    assert choice.broken == ["pyproject.toml"]


def test_deep_folders():
    with in_little_memory():
        tree = Tree(b"\0".join(b"%d/%sb" % (number, b"a/" * 2000) for number in range(20)))

    assert tree.has_folder("1") and tree.has_folder("19/a/a")
    assert not any(map(tree.has_folder, ["1/", "1/b", "20", "z", *tree.paths]))


def test_a_check_is_followed_past_what_expands_without_end():
    rules = f"A = {'a ' * 45_000}\n" + "$(A):\n" * 150 + "test:\n\tsh run.sh"
    files = {"Makefile": rules, "run.sh": "python -m unittest " + "a." * 8000}
    with in_little_memory():
        assert "run.sh" in reach("make test", files).judges


def test_a_report_whose_namespace_multiplies_is_not_taken_for_complete():
    attributes = b" ".join(b'a:a%d=""' % number for number in range(3000))
    xml = b'<testsuite xmlns:a="%s" %s/>' % (b"u" * 100_000, attributes)
    with in_little_memory():
        report = read_collected(zlib.compress(b"\0out.xml\0" + xml), 0, "/workspace")

    assert report.unreadable or report.invocations[0].ending == "incomplete"


def test_suites_in_deep_folders():
    suites = [test_report.Suite(name=f"{n}{'/' * 290}", passed=["a"]) for n in range(700)]
    invocation = test_report.Invocation(runner="pytest", ending="complete", suites=suites)
    report = test_report.TestReport(exit_code=0, invocations=[invocation])
    with in_little_memory():
        assert compare(report, report, lambda _: False).passed_count == 700


@pytest.mark.parametrize(
    "text",
    [
        f"[a]: http://{'a' * 25_000}\n\n" + "[a] " * 1000,
        "|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250,
    ],
    ids=["references", "empty cells"],
)
def test_markdown_that_multiplies_is_shown_as_written(text):
    with in_little_memory():
        assert markdown(text, Highlighter()).startswith('<p class="as-written">')


async def test_a_page_that_takes_too_long_to_read_is_given_up(monkeypatch):
    monkeypatch.setattr(web_fetch, "MAX_CPU_SECONDS", 0.3)
    body = b"<html><p %s>a" % b" ".join(b"a%d" % number for number in range(140_000))
    page = sandbox_pb.FetchResponse(status=200, content_type="text/html", body=body)
    context, sandboxes = Mock(), Mock()
    context.request.fetch_allowed_hosts = []
    sandboxes.service().call = AsyncMock(return_value=page)

    with pytest.raises(ToolError, match="too much time or memory"):
        await web_fetch.web_fetch.run(context, "http://a.test", sandboxes=sandboxes)


def test_code_that_a_lexer_never_gets_through_stays_plain():
    code = "a" + "\n" * 90_000 + "\x01 // remark"

    assert "t-comment" not in Highlighter().block(code, "cpp")
