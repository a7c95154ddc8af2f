"""web_fetch and web_search, against servers on loopback."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.integration.tools.support import Site, results
from tests.support.stack import DONE, another_agent, call, refusal, together
from workcell.agent import v1 as pb

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
PROSE = "Retries wait twice as long each time, and stop after the fifth failure in a row. " * 4
PAGE = f"""<html><head><title>Retries</title><script>var tracker = 1;</script></head><body>
<article><h1>Retries</h1><p>{PROSE} See <a href="/limits">the limits</a>.</p>
<pre><code>def wait(n):
    return 2 ** n</code></pre></article></body></html>"""


def fetch(*urls):
    return together(*(call("web_fetch", url=url) for url in urls))


async def test_a_page_comes_as_readable_text_with_no_sandbox(stack, site):
    url = site.serve("/docs", PAGE)
    moved = site.serve("/old", "", status=301, Location="/docs")
    task = await stack.run([fetch(moved), DONE], tools=["web_fetch"])

    text = task.of("tool_result")[0].output
    assert text.startswith(f"[{url}]\n") and PROSE.strip() in text
    assert f"[the limits]({site.url}/limits)" in text and "\n    return 2 ** n" in text
    assert "tracker" not in text and "<p>" not in text
    assert task.of("sandbox_changed") == []


async def test_other_kinds_of_content(stack, site):
    meta = '<html><head><meta charset="windows-1251"></head><body><p>Привет</p></body></html>'
    urls = [
        site.serve("/a.json", '{"a": "<b>"}', "application/json"),
        site.serve("/latin", "café".encode("latin-1"), "text/plain; charset=ISO-8859-1"),
        site.serve("/meta", meta.encode("cp1251")),
        site.serve("/app", "<html><body><script>start()</script></body></html>"),
        site.serve("/big", "word " * 300_000, "text/plain"),
        site.serve("/a.pdf", b"%PDF-1.7\0", "application/pdf"),
        site.serve("/gone", "No such page.", "text/plain", status=404),
    ]
    data, latin, cyrillic, empty, big, pdf, gone = await results(stack, fetch(*urls))

    assert data.output.endswith('{"a": "<b>"}') and latin.output.endswith("café")
    assert "Привет" in cyrillic.output and "may need JavaScript" in empty.output
    assert "only its first 1,000,000 bytes" in big.output and big.artifact_id
    assert "application/pdf" in pdf.error and "HTTP 404. No such page." in gone.error


async def test_an_image_is_shown_to_the_model(stack, site):
    turns = [fetch(site.serve("/a.png", PNG, "image/png")), DONE]

    assert "data:image/png;base64," in (await stack.run(turns, tools=["web_fetch"])).told


async def test_a_request_that_lists_hosts_reaches_only_those(stack, site):
    url = site.serve("/plain", "here", "text/plain")
    away = site.serve("/away", "", status=302, Location=url.replace("127.0.0.1", "localhost"))
    allowed, redirected = await results(stack, fetch(url, away), fetch_allowed_hosts=["127.0.0.1"])
    seen = len(site.requests)
    [refused] = await results(stack, fetch(url), fetch_allowed_hosts=["*.example.com"])
    bad = await refusal(stack.run([DONE], fetch_allowed_hosts=["https://example.com"]))

    assert allowed.output.endswith("here") and "localhost" in redirected.error
    assert "127.0.0.1" in refused.error and len(site.requests) == seen
    assert "no scheme" in bad.message


async def test_a_bad_url_or_a_site_that_is_down_is_a_tool_error(stack):
    async with Site() as stopped:
        pass
    down, bad = await results(stack, fetch(stopped.url, "docs/page"))

    assert "Can't get an answer" in down.error and "http or https" in bad.error


def searching(stack, cost, *citations):
    """A query that OpenRouter answers with these citations, and with prose of its own."""
    notes = [{"type": "url_citation", "url_citation": each} for each in citations]
    reply = {
        "choices": [{"message": {"content": "See made-up.example.com.", "annotations": notes}}],
        "usage": {"prompt_tokens": 900, "completion_tokens": 50, "cost": cost},
    }
    return stack.script([{"faults": [{"kind": "raw", "body": json.dumps(reply)}]}])


async def test_openrouter_gives_only_citations_and_its_cost_counts(stack):
    cited = {"url": "https://example.com/a", "title": "A\ntitle", "content": "A summary."}
    query = searching(stack, 0.25, cited, cited)
    turns = [call("web_search", query=query), call("web_search", query=searching(stack, 0.5)), DONE]
    task = await stack.run(turns, tools=["web_search"])

    found, nothing = task.assert_succeeded().of("tool_result")
    assert found.output == "1. A title\nhttps://example.com/a\nA summary."
    assert "no sources" in nothing.error and "made-up" not in task.told
    [sent] = stack.model.requests_for(query)
    assert (sent["model"], sent["tools"][0]["type"]) == (
        "openai/gpt-6-luna",
        "openrouter:web_search",
    )
    thinking = sum(turn.usage.cost_usd for turn in task.of("model_turn"))
    assert task.result.usage.cost_usd == pytest.approx(thinking + 0.75)
    assert task.result.usage_by_tool["web_search"].cost_usd > 0.75


async def test_searches_use_up_the_budget(stack):
    turns = [call("web_search", query=searching(stack, 2, {"url": "https://example.com"})), DONE]
    task = await stack.run(turns, tools=["web_search"], budget=pb.Budget(max_cost_usd=1))

    assert (task.result.error.reason, task.result.steps) == ("MAX_COST_USD", 1)


async def test_a_failed_search_is_a_tool_error(stack):
    query = stack.script([{"faults": [{"status": 402, "message": "No credit"}]}])
    [result] = await results(stack, call("web_search", query=query))

    assert "No credit" in result.error


async def test_searxng(stack, site, tmp_path):
    async def search(body, status=200):
        site.serve("/searx/search", body, "application/json", status)
        return (await results(own, call("web_search", query="c++ & ü #1")))[0]

    hits = [{"url": f"https://example.com/{n}", "title": "T", "content": "C"} for n in range(30)]
    async with another_agent(stack, tmp_path, WORKCELL_SEARXNG_URL=f"{site.url}/searx/") as own:
        found = await search(json.dumps({"results": hits}))
        request = site.requests[-1]

        assert found.output.split("\n\n")[-1] == "8. T\nhttps://example.com/7\nC"
        query = parse_qs(urlsplit(request.target.decode()).query)
        assert query == {"q": ["c++ & ü #1"], "format": ["json"]}
        assert b"authorization" not in dict(request.headers)
        assert (await search('{"results": []}')).output == "No results."
        failed = '{"results": [], "unresponsive_engines": [["brave", "timeout"]]}'
        assert "engines failed" in (await search(failed)).error
        assert "search.formats" in (await search("Forbidden", 403)).error
        assert "not a list of results" in (await search("<html>")).error


async def test_with_neither_the_task_is_refused(stack, tmp_path):
    async with another_agent(stack, tmp_path, WORKCELL_MODEL_DIALECT="compatible") as own:
        error = await refusal(own.run([DONE], tools=["web_search"]))

    assert error.reason == "TOOL_UNAVAILABLE" and "WORKCELL_SEARXNG_URL" in error.message
