"""The form that starts a task."""

import zipfile

import pytest
from playwright.async_api import expect

from tests.integration.console.task_pages import CHECK, FILES, FIX, expect_verdict, shown_task
from tests.integration.projects import forge
from tests.support import folders
from tests.support.stack import DONE, bash

pytestmark = pytest.mark.slow


async def open_form(page, console, turns):
    await page.get_by_role("link", name="New task").first.click()
    await expect(page.get_by_label("Goal", exact=True)).to_be_focused()
    await page.keyboard.type(goal := console.script(turns))
    return goal


async def submit(page):
    await page.get_by_role("button", name="Start task").click()


async def test_a_task_starts_from_a_private_repository(console, page, tmp_path):
    with forge.serving_git(tmp_path) as make:
        repository = make("echo 'ANSWER = 0' >answer.py")
        repository.commit("echo 'ANSWER = 41' >answer.py", "next")
        goal = await open_form(page, console, [FIX, DONE])
        await page.get_by_label("Repository", exact=True).fill(repository.url)
        await page.get_by_label("Branch, tag or commit").fill("next")
        await page.get_by_label("Access token").fill(forge.READER)
        await page.locator("[name=checks]").fill(f"{CHECK}\n\n  test -f answer.py\n")
        await page.get_by_label("Model", exact=True).fill("scripted/blind")
        await page.get_by_role("radio", name="Waits for your approval").check()
        await submit(page)
        await page.get_by_role("button", name="Approve").click()
        await expect_verdict(page, "Verified")

    await expect(page.locator(".check h3 code")).to_have_text([CHECK, "test -f answer.py"])
    assert {each["model"] for each in console.stack.model.requests_for(goal)} == {"scripted/blind"}
    assert forge.READER not in await page.content()

    await page.go_back()
    await expect(page.get_by_label("Goal", exact=True)).to_have_value(goal)
    await expect(page.get_by_label("Branch, tag or commit")).to_have_value("next")
    await expect(page.get_by_role("radio", name="Waits for your approval")).to_be_checked()
    await expect(page.get_by_label("Access token")).to_be_empty()


async def test_a_folder_goes_without_its_secrets_and_ignored_files(console, page, tmp_path):
    long_name = f"src/{'é' * 90}.txt"
    tracked = {".gitignore": "*.log\n!keep.log\n/build/\n", "run.sh": "", "forced.log": ""}
    folder = folders.repository(tmp_path / "project", tracked | {long_name: ""})
    (folder / "run.sh").chmod(0o755)
    folders.git(folder, "add", "run.sh")
    others = (".env", "debug.log", "build/out", "keep.log", "src/build/new.py")
    folders.write(folder, dict.fromkeys(others, "x"))
    listing = bash("find . -name .git -prune -o -type f -printf '%P %m\\n'")
    await open_form(page, console, [listing, DONE])

    await page.get_by_role("radio", name="Folder").check()
    await page.get_by_label("Project folder").set_input_files(folder)
    await expect(page.locator(".sent summary")).to_contain_text("4 files will be sent")
    await page.get_by_label("Send the untracked files too").check()
    await expect(page.locator(".sent summary")).to_contain_text("6 files will be sent")
    await submit(page)
    await expect_verdict(page, "Answered")

    listed = (await shown_task(page, console).finish()).result.trace[0].output
    modes = dict(line.split() for line in listed.splitlines())
    assert set(modes) == {*tracked, long_name, "keep.log", "src/build/new.py"}
    assert [path for path, mode in modes.items() if mode == "755"] == ["run.sh"]


async def test_an_archive_runs_within_its_budget(console, page, tmp_path):
    with zipfile.ZipFile(tmp_path / "project.zip", "w") as archive:
        archive.writestr("project/answer.py", FILES["answer.py"])
    await open_form(page, console, [FIX, bash("true"), bash("ls"), DONE])

    await page.get_by_role("radio", name="Archive").check()
    await page.get_by_label("Tar or zip file").set_input_files(tmp_path / "project.zip")
    await page.get_by_label("Step limit").fill("2")
    await page.keyboard.press("Control+Enter")

    await expect(page.locator("#verdict-title")).to_contain_text("Failed, not verified")
    await expect(page.locator(".file ins")).to_have_text("ANSWER = 42")
    assert (await shown_task(page, console).finish()).result.steps == 2


async def test_a_refusal_keeps_the_form_and_a_double_click_starts_one_task(console, page):
    goal = await open_form(page, console, [DONE])
    await page.get_by_role("radio", name="Empty").check()
    await page.get_by_label("Cost limit").fill("0")
    await page.get_by_label("Goal", exact=True).press("Control+Enter")
    refusal = page.get_by_text("The limit on cost must be a number above 0.")
    await expect(refusal).to_be_in_viewport()

    await page.get_by_label("Cost limit").fill("0.5")
    await page.get_by_role("button", name="Start task").dblclick()

    await expect_verdict(page, "Answered")
    await expect(page.get_by_role("heading", level=1)).to_have_text(goal)
    assert len(console.stack.model.requests_for(goal)) == 1
