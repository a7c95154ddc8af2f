"""`make demo-console`, with which guides/console.md opens. It runs a private instance."""

import asyncio
import signal
import sys

import pytest
from playwright.async_api import expect

from tests.integration.console.support import follow
from tests.integration.docs.support import readers_environment
from tests.support import command
from tests.support.services import ROOT, WAIT_SECONDS

pytestmark = pytest.mark.slow

STATES = {"Waiting", "Queued", "Running", "Verified", "Succeeded", "Failed", "Cancelled"}
DEMO_SECONDS = 5 * WAIT_SECONDS


async def test_the_demo_has_a_task_in_every_state_and_says_that_it_is_scripted(visit, tmp_path):
    environment = readers_environment(tmp_path, BROWSER="true")
    demo = await command.start(sys.executable, ROOT / "examples/console/demo.py", env=environment)
    try:
        async with asyncio.timeout(DEMO_SECONDS):
            url = (await demo.stdout.readline()).decode().strip()
        assert url, await demo.stderr.read()
        page = await follow(await visit(), url)

        await expect(page.get_by_text("This is a demo: the model is scripted")).to_be_visible()
        states = await page.locator("td.state").all_inner_texts()
        assert {state.strip() for state in states} == STATES
        await page.get_by_role("link", name="Remove the soak script").click()
        await page.get_by_role("button", name="Approve").click()
        await expect(page.locator("[data-slot=status]")).to_have_text("Succeeded")
    finally:
        if demo.returncode is None:
            demo.send_signal(signal.SIGTERM)
        ended = await command.finish(demo)
    assert "It needs no key" in ended.err and "Traceback" not in ended.err
