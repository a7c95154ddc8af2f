"""What each step changed: on the task's page, and through the API."""

import pytest
from playwright.async_api import expect

from tests.integration.branches.support import GIVE_UP, Gate, propose
from tests.integration.console.support import command, open_console
from tests.integration.console.task_pages import CHECK, FILES, PHONE, assert_fits, review, watch
from tests.support.platforms import PLATFORM
from tests.support.services import TOKEN
from tests.support.stack import DONE, bash, call, refusal, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow

SECRET = "kq8Zr1xw7TTe93bb"


def sed(old, new):
    return bash(f"sed -i s/{old}/{new}/ answer.py")


async def lines_of(page, step):
    await page.locator(f"#step-{step}").scroll_into_view_if_needed()
    return page.locator(f"#step-{step}").locator("del:visible, ins:visible")


async def diffs_of(stack, task, **fields):
    asked = {"task_id": task.id, **fields}
    return [
        await stack.rpc("GetStepDiff", sequence=event.sequence, **asked)
        for event in task.events
        if event.HasField("files_changed")
    ]


async def test_a_commands_diff_shows_live_and_after_a_restart_and_the_end(stack, visit, tmp_path):
    async def expect_diffs():
        for step, old, new in ((1, 41, 42), (3, 42, 43), (4, 43, 44), (5, 44, 41)):
            lines = await lines_of(page, step)
            await expect(lines).to_have_text([f"ANSWER = {old}", f"ANSWER = {new}"])
        await expect(page.locator("#step-2 .changed")).to_be_empty()

    edit = call("edit_file", path="answer.py", old_string="43", new_string="44")
    turns = [sed(41, 42), bash("true"), sed(42, 43), edit, sed(44, 41), bash("sleep 600")]
    async with open_console(stack, tmp_path) as console:
        page = await visit(TOKEN, at=console)
        task = await watch(page, console, turns)
        await expect(page.locator("#step-6")).to_contain_text("sleep 600")
        await expect_diffs()

        await console.agent.kill()
        await console.agent.start()
        await page.reload()
        await expect_diffs()

        await console.stack.rpc("CancelTask", task_id=task.id)
        await expect(page.locator("#verdict")).to_be_visible()
        await page.goto(f"/console/tasks/{task.id}#activity")
        await page.reload()
        await expect_diffs()


async def test_long_edits_and_many_files_can_be_read_whole(console, visit):
    page = await visit(TOKEN, **PHONE)
    long = "".join(f"line {n} of a long file\n" for n in range(4000))
    turns = [
        call("write_file", path="long.txt", content=long.replace("line 7 ", "row 7 ")),
        call("edit_file", path="long.txt", old_string="0 of", new_string="0 in", replace_all=True),
        bash("for n in $(seq 11); do echo '<b class=made>' > \"<i class=made>$n\"; done"),
        DONE,
    ]
    task = await console.stack.run(turns, workspace=workspace({"long.txt": long}))
    await review(page, task, "#activity")

    await expect(await lines_of(page, 1)).to_have_text(
        ["line 7 of a long file", "row 7 of a long file"]
    )
    await lines_of(page, 2)
    for shown in (60, 2060):
        await expect(page.locator("#step-2 .changed .line")).to_have_count(shown)
        await page.get_by_role("button", name="Show more lines").click()
    await expect(page.locator("#step-2 ins:visible")).to_have_count(400)
    await lines_of(page, 3)
    await page.get_by_role("button", name="Show more of the 11 files").click()
    await expect(page.locator("#step-3 ins")).to_have_text(["<b class=made>"] * 11)
    await expect(page.locator(".made")).to_have_count(0)
    await assert_fits(page)


async def test_the_page_follows_the_newest_step_while_diffs_come_in(console, visit):
    page = await visit(TOKEN, **PHONE)
    turns = [bash(f"seq 50 > file{n}") for n in range(6)]
    task = await watch(page, console, [*turns, bash("sleep 600")])
    for _ in ("live", "after a reload"):
        await expect(page.locator("#step-6 ins")).to_have_count(50)
        await expect(page.locator("#step-5 ins")).to_have_count(50)
        await expect(page.locator("#step-7")).to_be_in_viewport()
        await page.reload()
    await console.stack.rpc("CancelTask", task_id=task.id)


async def test_a_change_stored_during_its_call_shows_under_that_call(console, page):
    turns = [bash("true"), sed(41, 42), DONE]
    task = await console.stack.run(turns, workspace=workspace(FILES), protected_paths=["other"])
    await review(page, task, "#activity")
    await expect(await lines_of(page, 2)).to_have_text(["ANSWER = 41", "ANSWER = 42"])


async def test_a_branch_and_a_follow_up_start_from_their_own_files(stack):
    changed = Gate()

    async def gives_up(_request):
        changed.set()
        return GIVE_UP

    plans = propose(stack, [sed(41, 50), gives_up], [changed(sed(41, 42)), DONE])
    task = await stack.run([plans], workspace=workspace(FILES), checks=[CHECK], branches=2)
    follow_up = await stack.run([sed(42, 420), DONE], continue_task_id=task.id, branches=1)
    diffs = await diffs_of(stack, task)
    await stack.rpc("DeleteTask", task_id=task.id)

    assert {reply.files[0].hunks for reply in diffs + await diffs_of(stack, follow_up)} == {
        f"@@ -1,1 +1,1 @@\n-ANSWER = {old}\n+ANSWER = {new}\n"
        for old, new in ((41, 50), (41, 42), (42, 420))
    }


async def test_diffs_go_on_after_a_lost_sandbox_and_from_a_rewind(stack):
    turns = [sed(41, 42), bash("echo going; sleep 600"), sed(42, 43), DONE]
    task = stack.start(turns, workspace=workspace(FILES))
    await task.until("tool_output")
    PLATFORM.remove_container(task.of("sandbox_changed")[0].sandbox_id)
    await task.finish()
    first = next(event.sequence for event in task.events if event.HasField("files_changed"))
    rewound = await stack.run([sed(42, 44), DONE], continue_task_id=task.id, at_sequence=first)

    diffs = await diffs_of(stack, task) + await diffs_of(stack, rewound)
    assert [reply.files[0].hunks for reply in diffs] == [
        f"@@ -1,1 +1,1 @@\n-ANSWER = {old}\n+ANSWER = {new}\n"
        for old, new in ((41, 42), (42, 43), (42, 44))
    ]


async def test_odd_names_bytes_and_types_are_spelled_out(console, page):
    turns = [
        bash("printf 'caf\\351\\n' > $'a\\n+b'; ln -s answer.py link"),
        bash("printf 'caf\\350\\n' > $'a\\n+b'; rm link; touch link"),
        DONE,
    ]
    task = await console.stack.run(turns, workspace=workspace(FILES))
    await review(page, task, "#activity")
    await lines_of(page, 2)
    await expect(page.locator("#step-2 .badge")).to_have_text("Now a regular file")
    printed = await command(console, "tasks", "diff", task.id, "--server", console.agent.address)
    assert ": a\\n+b\n@@ -1,1 +1,1 @@\n-caf\\xe9\n+caf\\xe8\n" in printed


async def test_the_api_masks_secrets_and_keeps_its_bounds(stack):
    script = """cp key "$(cat key)"; echo more >> key; chmod +x answer.py; printf '\\0' > binary
        seq 1000000 > huge; seq 200001 > many; seq 100000 > long1; seq 100000 > long2"""
    files = workspace(FILES | {"key": f"{SECRET}\n"})
    task = await stack.run([bash(script), DONE], workspace=files, secrets=[SECRET])

    (first,) = await diffs_of(stack, task)
    (second,) = await diffs_of(stack, task, page_token=first.next_page_token)
    found = {file.path: file for file in [*first.files, *second.files]}
    assert len(found) == first.total_size == 8 and not second.next_page_token
    assert SECRET not in f"{first}{second}"
    assert found["[secret]"].hunks == "@@ -0,0 +1,1 @@\n+[secret]\n"
    assert found["key"].hunks == "@@ -1,1 +1,2 @@\n [secret]\n+more\n"
    assert found["answer.py"] == pb.FileDiff(path="answer.py", old_mode="100644", new_mode="100755")
    assert found["binary"].binary and found["long2"].truncated
    assert found["huge"].too_large and found["many"].too_large
    error = await refusal(stack.rpc("GetStepDiff", task_id=task.id, sequence=1))
    assert error.reason == "EVENT_NOT_FOUND"
