"""The examples of guides/browsers.md, in Chromium, on a page of another origin."""

import os

import pytest
from playwright.async_api import Error

from tests.integration.frontends.support import FILES, FIX, examples, typed
from tests.integration.sandbox_frontends.support import id_of, scoped, start_echo_server
from tests.support import command
from tests.support.services import TOKEN

pytestmark = pytest.mark.slow


def example(frontend, language):
    (text,) = examples("guides/browsers.md", language)
    return text.replace("http://127.0.0.1:8080", frontend.url)


@pytest.fixture
async def open_page(frontend, browser, site):
    async def opened(host):
        page = await context.new_page()
        await page.goto(f"http://{host}:{site}/")
        await page.add_script_tag(content=example(frontend, "js"))
        return page

    async with await browser.new_context() as context:
        yield opened


async def test_a_page_watches_one_task(frontend, open_page):
    task_id = id_of(await frontend.start(FIX, workspace={"text_files": FILES}))
    variables = {"WORKCELL_TOKEN": TOKEN, "TASK": task_id, "no_proxy": "127.0.0.1"}
    minted = await command.run(*typed(example(frontend, "sh")), env=os.environ | variables)
    watch, token = "([id, token]) => watch(id, token)", minted.out.strip()
    page = await open_page("app.test")

    await page.evaluate(watch, [task_id, token])

    kinds = (await page.text_content("body")).split()
    assert (kinds[0], kinds[-1]) == ("started", "finished")
    with pytest.raises(Error, match="OUT_OF_SCOPE"):
        await page.evaluate(watch, ["another", token])
    with pytest.raises(Error, match="Failed to fetch"):
        await (await open_page("unlisted.test")).evaluate(watch, [task_id, token])


async def test_a_page_uses_one_sandbox(frontend, http, box, open_page):
    await start_echo_server(http, box)
    page = await open_page("app.test")
    script = """async ([url, id, token]) => {
        const headers = { authorization: `Bearer ${token}`, "content-type": "text/csv" };
        await fetch(`${url}/file?path=a.csv`, { method: "PUT", headers, body: "<b>1,2</b>" });
        await run(id, token, "cat a.csv");
        const address = `${url.replace("http", "ws")}/forward-port?port=7000`;
        const socket = new WebSocket(address, ["workcell", `bearer.${token}`]);
        socket.onopen = () => socket.send("ping");
        return (await new Promise((resolve) => (socket.onmessage = resolve))).data.text();
    }"""

    token = await scoped(http, sandbox_id=id_of(box))
    assert await page.evaluate(script, [frontend.url + box, id_of(box), token]) == "ping"
    assert await page.text_content("body") == "<b>1,2</b>"
