"""A task's page, as its tests open and read it."""

from playwright.async_api import expect

from tests.support.stack import call, workspace
from workcell.agent import v1 as pb

FILES = {"answer.py": "ANSWER = 41\n"}
CHECK = "grep -q 42 answer.py"
FIX = call("edit_file", path="answer.py", old_string="41", new_string="42")
ASK = {"permission_mode": pb.PERMISSION_MODE_ASK}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


async def watch(page, console, turns, **fields):
    """Starts a task, and opens its page."""
    task = console.stack.start(turns, **{"workspace": workspace(FILES)} | fields)
    await task.until("started")
    await page.goto(f"/console/tasks/{task.id}")
    return task


async def review(page, task, fragment=""):
    await page.goto(f"/console/tasks/{task.id}{fragment}")
    await expect(page.locator("#verdict")).to_be_visible()


async def expect_verdict(page, title):
    await expect(page.locator("#verdict-title")).to_have_text(title)


def shown_task(page, console):
    return console.stack.watch(page.url.rpartition("/")[2].partition("#")[0])


async def downloaded(page, name):
    async with page.expect_download() as download:
        await page.get_by_role("link", name=name).click()
    return (await (await download.value).path()).read_bytes()


async def assert_fits(page):
    widths = "[document.documentElement.scrollWidth, document.documentElement.clientWidth]"
    content, window = await page.evaluate(widths)
    assert content <= window
