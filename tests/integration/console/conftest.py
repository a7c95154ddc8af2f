from contextlib import AsyncExitStack

import pytest
from playwright.async_api import expect

from tests.integration.console.support import open_console, sign_in
from tests.support.services import TOKEN, WAIT_SECONDS

expect.set_options(timeout=WAIT_SECONDS * 1000 / 3)

REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation", (event) =>
  reportError(new Error(`${event.violatedDirective} blocked ${event.blockedURI}`)))"""


@pytest.fixture(scope="session")
async def console(stack, tmp_path_factory):
    async with open_console(stack, tmp_path_factory.mktemp("console")) as opened:
        yield opened


@pytest.fixture
async def visit(browser, console):
    """Opens a page in a browser of its own, signed in if there is a token.

    The test fails if a script throws, or if the content policy has to block anything.
    """
    errors = []
    async with AsyncExitStack() as contexts:

        async def open_page(token=None, at=console, **options):
            context = await browser.new_context(base_url=at.url, **options)
            await contexts.enter_async_context(context)
            await context.add_init_script(REPORT_VIOLATIONS)
            context.on("weberror", lambda thrown: errors.append(thrown.error))
            page = await context.new_page()
            if token:
                await page.goto("/console")
                await sign_in(page, token)
            return page

        yield open_page
    assert not errors


@pytest.fixture
async def page(visit):
    return await visit(TOKEN)
