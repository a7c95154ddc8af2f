"""A finished task: its verdict, and then its patch."""

import pytest
from playwright.async_api import expect

from agent_service.frontends.console.task.actions import ACCEPTED
from tests.integration.console.task_pages import downloaded, expect_verdict, review
from tests.integration.verification.support import FIX, PYTHON, attempt, edit
from tests.support.stack import DONE, bash, workspace

pytestmark = pytest.mark.slow


async def test_the_verdict_comes_first_and_names_the_fixed_tests(console, page):
    task = await attempt(console.stack, PYTHON, "pytest -q", FIX)
    await review(page, task)

    await expect_verdict(page, "Verified")
    await expect(page.locator("#verdict .tests.ok li")).to_contain_text(["test_add"])
    await expect(page.locator("#verdict")).not_to_contain_text("changes tests")
    await expect(page.locator(".file ins .t-keyword")).to_have_text("return")
    await expect(page.locator(".file .word")).to_have_text(["-", "+"])
    verdict, file = [await page.locator(each).bounding_box() for each in ("#verdict", ".file")]
    assert verdict["y"] < file["y"]
    assert await downloaded(page, "Download patch") == task.result.patch.diff


async def test_the_verdict_names_broken_tests_and_changed_ones(console, page):
    turns = edit("calc.py", "a - b", "a * b"), edit("tests/test_calc.py", "== 5", "== 6")
    await review(page, await attempt(console.stack, PYTHON, "pytest -q", *turns))

    await expect_verdict(page, "Failed, not verified CHECKS_FAILED")
    await expect(page.locator("#verdict .tests.bad li").first).to_contain_text("test_zero")
    await page.locator(".finding", has_text="The patch changes tests").get_by_role("link").click()
    await expect(page.locator(".file", has_text="tests/test_calc.py")).to_be_focused()


async def test_changed_tests_can_be_accepted(console, page):
    files = {"tests/test_[a].sh": "false\n"}
    turns = [bash("echo true >'tests/test_[a].sh'"), DONE]
    console.stack.model.script(ACCEPTED, [DONE])
    fields = {"checks": ["sh 'tests/test_[a].sh'"], "max_check_rounds": 1}
    await review(page, await console.stack.run(turns, workspace=workspace(files), **fields))
    await expect_verdict(page, "Failed, not verified TESTS_CHANGED")

    await page.get_by_role("button", name="Accept these changes").click()
    await page.get_by_role("button", name="Confirm").click()

    await expect_verdict(page, "Verified")
    await expect(page.locator("#verdict")).to_contain_text("changes tests: tests/test_[a].sh")


async def test_a_patchs_secrets_are_masked_on_the_page_and_whole_in_the_download(console, page):
    token, key = "kq8Zr1xw7TTe93bb", "Zm9vYmFyMTIzNDU2\nq7x\nYmF6cXV4Nzg5MDEy"
    script = """echo more >> token; cp key copy; cp token "named-$(head -1 token)"
        (seq 600; cat token; printf '\\377') > long"""
    files = workspace({"token": f"{token}\n", "key": f"{key}\n"})
    task = await console.stack.run([bash(script), DONE], workspace=files, secrets=[token, key])
    await review(page, task)
    await page.get_by_role("button", name="Show this diff").click()

    await expect(page.locator(".file", has_text="long").locator("ins")).to_have_count(603)
    await expect(page.locator(".file").first.locator("ins")).to_have_text(["[secret]"] * 3)
    await expect(page.get_by_text("This patch holds a secret.")).to_be_visible()
    assert token not in await page.content()
    assert token.encode() in await downloaded(page, "Download patch")


async def test_every_kind_of_change_is_shown_by_file(console, page):
    files = {"gone": "bye\n", "old": "the same\n", "tool": "x\n", "windows": "one\r\n"}
    script = """rm gone; mv old new; chmod +x tool; printf 'two\\r\\n' >windows
        printf '\\0\\1' >blob; ln -s tool link; seq 3000 >long"""
    task = await console.stack.run([bash(script), DONE], workspace=workspace(files))
    await review(page, task)

    await expect_verdict(page, "Not verified")
    summaries = [
        "blob",
        "Deleted",
        "Symbolic link",
        "+3,000",
        "old → new",
        "Now executable",
        "CRLF",
    ]
    await expect(page.locator(".file > summary")).to_contain_text(summaries)
    await expect(page.locator(".file").first).to_contain_text("binary", ignore_case=True)

    long = page.locator(".file", has_text="+3,000")
    await expect(long.locator("ins")).to_have_count(0)
    await review(page, task, f"#{await long.get_attribute('id')}-R2500")
    await expect(page.locator(".linked")).to_have_text("2500")
    await expect(page.locator(".linked")).to_be_in_viewport()

    await page.get_by_label("Filter the files").fill("wind")
    await page.get_by_role("button", name="Split").click()
    shown = page.locator(".file:visible")
    old, new = [await shown.locator(tag).bounding_box() for tag in ("del", "ins")]
    assert old["y"] == new["y"] and old["x"] < new["x"]
    assert await downloaded(page, "Download patch") == task.result.patch.diff
