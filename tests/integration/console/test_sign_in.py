"""Sessions: how they start, what they reach and how they end."""

import pytest
from playwright.async_api import expect

from tests.integration.console.support import sign_in
from tests.support.stack import DONE

pytestmark = pytest.mark.slow


async def test_a_shared_link_survives_the_sign_in(console, visit):
    await console.start([DONE])
    page = await visit()
    await page.goto("/console/tasks?status=failed#here")
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("That token is wrong, or revoked.")

    await sign_in(page, f" {await console.token('sharer')} ")

    assert page.url == f"{console.url}/console/tasks?status=failed#here"
    await expect(page).to_have_title("Tasks · Workcell")
