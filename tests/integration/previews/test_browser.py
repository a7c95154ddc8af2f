"""Previews in Chromium: on a laptop, and behind the manual's nginx."""

from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest
import trustme
from playwright.async_api import expect

from tests.integration.docs.support import DOCS, code_blocks, replaced
from tests.integration.frontends.nginx import nginx_with
from tests.integration.previews.support import preview, sandbox_with_app
from tests.support.ports import free_port
from tests.support.sandboxes import private_service
from tests.support.services import TOKEN, WAIT_SECONDS

pytestmark = pytest.mark.slow

# Tries every domain that a cookie's attribute could name, by script and by header.
SET_COOKIES = """async () => {
  const labels = location.hostname.split(".");
  for (let n = 0; n < labels.length; n++) {
    const domain = labels.slice(n).join(".");
    document.cookie = `script${n}=1; Domain=${domain}; Path=/`;
    document.cookie = `dotted${n}=1; Domain=.${domain}; Path=/`;
    await fetch("/echo?" + new URLSearchParams({"Set-Cookie": `header${n}=1; Domain=${domain}`}));
  }
  localStorage.secret = "1";
}"""


@pytest.fixture
async def page(browser):
    async with await browser.new_context(ignore_https_errors=True) as context:
        yield await context.new_page()


async def shows(page, text):
    await expect(page.locator("h1")).to_have_text(text, timeout=WAIT_SECONDS * 1000)


async def state_at(page, url):
    """The cookies that the app and its script get, and what the page has stored."""
    await page.goto(url)
    sent = await page.evaluate("fetch('/echo').then(r => r.json()).then(seen => seen.cookie ?? '')")
    return sent, *await page.evaluate("[document.cookie, localStorage.length]")


async def assert_apart(page, one, other):
    await page.goto(one)
    await page.evaluate(SET_COOKIES)

    sent, _, stored = await state_at(page, one)
    assert "script0" in sent and "header0" in sent and stored
    assert await state_at(page, other) == ("", "", 0)
    assert {each["domain"].lstrip(".") for each in await page.context.cookies()} == {
        urlsplit(one).hostname
    }
    read = "url => fetch(url).then(r => r.text(), () => 'blocked')"
    assert await page.evaluate(read, one) == "blocked"


async def test_a_page_works_with_redirects_absolute_paths_and_a_websocket(box, page):
    url = await preview(box)

    await page.goto(f"{url}old")

    await shows(page, "HELLO")
    assert page.url == f"{url}deep/page"


async def test_a_preview_works_in_a_frame_of_another_site(box, page):
    await page.goto(await preview(box))
    await page.set_content(f'<iframe src="{await preview(box)}"></iframe>')

    await shows(page.frame_locator("iframe"), "HELLO")


async def test_a_websocket_closes_when_its_preview_expires(box, page):
    await page.goto(await preview(box))  # so that the browser's start takes none of the time
    await page.goto(await preview(box, seconds=4))

    await shows(page, "HELLO")
    await shows(page, "closed")


async def test_two_previews_even_of_one_port_share_no_cookie_or_storage(box, page):
    await assert_apart(page, await preview(box), await preview(box))


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
async def test_a_preview_shares_nothing_with_the_api(frontend, box, page, host):
    api = f"http://{host}:{urlsplit(frontend.url).port}"
    await page.goto(f"{api}/nothing")
    await page.evaluate(
        "document.cookie = 'session=1'; document.cookie = 'wide=1; Domain=localhost'"
    )
    before = await page.context.cookies(api)

    assert before and await state_at(page, await preview(box)) == ("", "", 0)
    await page.evaluate(SET_COOKIES)
    assert await page.context.cookies(api) == before
    # The API refuses the preview's origin, even with a token.
    call = "([url, headers]) => fetch(url, {headers}).then(r => r.status, () => 'blocked')"
    arguments = [f"{api}/tasks", {"authorization": f"Bearer {TOKEN}"}]
    assert await page.evaluate(call, arguments) == "blocked"
    await page.goto(f"{api}/nothing")
    assert await page.evaluate(call, arguments) == 200


@asynccontextmanager
async def deployed(folder, domain, **variables):
    """A sandbox with the app, behind the nginx configuration of guides/previews.md."""
    inner, outer = f"127.0.0.1:{free_port()}", free_port()
    certificate = trustme.CA().issue_cert(f"*.{domain}")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "previews.pem")
    ours = {"443": f"127.0.0.1:{outer}", "example-previews.net": domain, "127.0.0.1:50053": inner}
    variables |= {
        "WORKCELL_PREVIEW_ADDRESS": inner,
        "WORKCELL_PREVIEW_URL": f"https://*.{domain}:{outer}",
    }
    servers = replaced(dict(code_blocks(DOCS / "guides/previews.md"))["nginx"], ours)
    async with private_service(folder, **variables) as (_, stub), nginx_with(folder, servers):
        yield await sandbox_with_app(stub)


async def test_previews_work_and_stay_apart_behind_a_proxy_with_tls(tmp_path, page):
    async with deployed(tmp_path, "test") as box:
        await page.goto(url := await preview(box))

        await shows(page, "HELLO")
        await assert_apart(page, url, await preview(box))


async def test_on_a_shared_site_only_a_script_can_set_a_cookie_for_another_preview(tmp_path, page):
    """This is why the service refuses such a domain unless the operator accepts it."""
    async with deployed(tmp_path, "previews.test", WORKCELL_PREVIEW_SHARED_SITE=1) as box:
        await page.goto(await preview(box))
        await page.evaluate(SET_COOKIES)

        sent, _, stored = await state_at(page, await preview(box))

    assert (sorted(sent.split("; ")), stored) == (["dotted1=1", "script1=1"], 0)
