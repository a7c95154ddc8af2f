"""Watching a task while it runs."""

import re

import pytest
from playwright.async_api import expect

from tests.integration.branches.support import GIVE_UP, Gate, propose
from tests.integration.console.support import open_console
from tests.integration.console.task_pages import (
    ASK,
    CHECK,
    FIX,
    downloaded,
    expect_verdict,
    review,
    watch,
)
from tests.support.services import TOKEN
from tests.support.stack import DONE, bash, call, together, workspace
from tests.support.web import serving

pytestmark = pytest.mark.slow


async def test_the_page_shows_the_work_as_it_happens(console, page):
    steps = [
        {"id": 1, "text": "Look", "state": "done"},
        {"id": 2, "text": "Mend", "state": "in_progress"},
    ]
    first = together(call("todo_write", steps=steps), bash("echo $((6 * 7)); exit 3"))
    turns = [
        first | {"text": "It is **off by one**.", "usage": {"cost": 0.25}},
        FIX | {"usage": {"cost": 0.25}},
        call("write_file", path="answer.py", content="ANSWER = 42\nSURE = True\n"),
        bash("echo still $((1 + 1)); sleep 600"),
    ]
    task = await watch(page, console, turns)

    for _ in ("live", "after a reload"):
        await expect(page.locator("#step-4 .call")).to_contain_text("sleep 600")
        await expect(page.locator("#step-1 strong")).to_have_text("off by one")
        await expect(page.locator("#step-1 .call").last).to_contain_text("exit 3")
        await expect(page.locator("#step-1 .output").last).to_contain_text("42")
        await expect(page.locator("#step-2").locator("del, ins")).to_have_text(
            ["ANSWER = 41", "ANSWER = 42"]
        )
        await expect(page.locator("#step-3").locator("del, ins")).to_have_text(["SURE = True"])
        await expect(page.locator(".plan-card")).to_contain_text("1 of 2")
        await expect(page.locator(".doing")).to_have_text("Working: Mend")
        await expect(page.locator(".spent")).to_have_text(re.compile(r"Step 4 .* \$0.5\d so far"))
        await expect(page.locator(".step")).to_have_count(4)
        await page.reload()
    await console.stack.rpc("CancelTask", task_id=task.id)


async def test_the_page_names_the_repository_the_mode_and_the_budget(console, page, tmp_path):
    with serving(tmp_path) as server:
        url = f"http://127.0.0.1:{server.server_port}/app.git"
        git = {"git": {"url": url, "ref": "next"}}
        task = await watch(page, console, [DONE], workspace=git, budget={"max_steps": 7}, **ASK)
        await expect(page.locator(".repository")).to_have_text(f"{url} at next")
        await expect(page.locator(".task-facts")).to_contain_text("Ask mode")
        await expect(page.locator(".activity .facts")).to_contain_text("7 steps, $5.00, 1 h")
        await task.finish()


async def test_words_and_output_show_before_they_are_complete(console, page):
    gate = Gate()
    # The last few characters are held back if they could begin a secret.
    talk = {"text": "Thinking aloud. There is more.", "pause_seconds": 600} | bash("true")
    ticks = bash("while sleep 0.1; do echo tick $((1 + 1)); done")
    for turn, text in ((talk, "Thinking aloud."), (ticks, "tick 2")):
        gate.clear()
        task = await watch(page, console, [gate(turn)])
        await expect(page.locator(".message")).to_contain_text(task.goal)
        gate.set()
        await expect(page.locator(".live")).to_contain_text(text)
        await console.stack.rpc("CancelTask", task_id=task.id)


@pytest.mark.parametrize("writer", ["model", "command", "check"])
async def test_a_reload_shows_what_was_written_before_it(console, page, writer):
    secret = "kq8Zr1xw7TTe93bb"
    script = "echo So far: $(cat key); echo and nothing since.; sleep 600"
    talk = {"text": f"So far: {secret} and nothing since.", "pause_seconds": 600} | bash("true")
    task = await watch(
        page,
        console,
        [talk if writer == "model" else bash(script)],
        workspace=workspace({"key": secret}),
        checks=[script] if writer == "check" else [],
        secrets=[secret],
    )
    for _ in range(2):
        await expect(page.locator(".live")).to_have_text(
            re.compile(r"^So far: \[secret\]\sand nothing[^:]*$")
        )
        await page.reload()
    await console.stack.rpc("CancelTask", task_id=task.id)
    await task.finish()
    assert not any(event.recap for event in task.events)  # this watcher asked for none


async def test_sub_agents_and_branches_have_their_own_steps(console, page):
    delegated = console.script([call("grep", pattern="ANSWER"), {"text": "One place."}])
    gave_up = Gate()

    async def gives_up(_request):
        gave_up.set()
        return GIVE_UP

    plans = propose(console.stack, [gives_up], [gave_up(FIX), DONE])
    turns = [call("task", goal=delegated), plans]
    task = await watch(page, console, turns, checks=[CHECK], branches=2)
    await expect_verdict(page, "Verified")
    await page.get_by_role("link", name="Activity").click()

    await expect(page.locator("#step-1 .lane .step")).to_have_count(2)
    await expect(page.locator("#step-1 .lane")).to_contain_text("One place.")
    await expect(page.locator("#branch-1")).to_contain_text("This way leads nowhere.")
    await expect(page.locator("#branch-2 > summary .badge")).to_have_text(["Verified", "Chosen"])
    await expect(page.locator("#branch-2 ins")).to_have_text("ANSWER = 42")
    (await task.finish()).assert_succeeded()


async def test_the_page_picks_up_after_the_service_is_killed(stack, visit, tmp_path):
    async with open_console(stack, tmp_path) as console:
        page = await visit(TOKEN, at=console)
        await watch(page, console, [{"text": "Before."} | FIX, {"text": "After."}], **ASK)
        await page.get_by_label("Reason for denying").fill("A draft")

        await console.agent.kill()
        await expect(page.locator(".doing")).to_contain_text("Reconnecting")
        await console.agent.start()
        await expect(page.locator(".doing")).to_have_text("Needs your answer")
        await expect(page.get_by_label("Reason for denying")).to_have_value("A draft")
        await page.get_by_role("button", name="Approve").click()

        await expect_verdict(page, "Not verified")
        await expect(page.locator(".step > .markdown")).to_have_text(["Before.", "After."])


async def test_a_long_task_comes_folded_and_any_step_has_a_link(console, page):
    turns = [
        together(*(call("read_file", path=f"{step}-{n}") for n in range(20))) for step in range(8)
    ]
    task = await console.stack.run([bash("seq 30000"), *turns, DONE])

    await review(page, task)
    await expect(page.locator(".step")).to_have_count(10)
    await expect(page.locator("#step-1 .output")).to_have_count(0)
    await review(page, task, "#step-1")

    await expect(page.locator("#step-1")).to_be_focused()
    await expect(page.locator("#step-1 .output")).to_contain_text("30000")
    assert (await downloaded(page, "Download the whole output")).split()[14999] == b"15000"


async def test_whatever_a_task_says_stays_text(console, page, tmp_path):
    with serving(tmp_path) as server:
        image = f"http://127.0.0.1:{server.server_port}/a.png"
        html = f"<img src={image} class=made><b class=made>"
        words = f"{html}\n\n![chart]({image}) [run](javascript:void(0)) [site]({image})"
        name = "<b class=made>.txt"
        calls = together(
            call("todo_write", steps=[{"id": 1, "text": html, "state": "in_progress"}]),
            bash(f"echo '{html}' | tee '{name}'; printf 'a\\342\\200\\256b'"),
            call("read_file", path=html),
        )
        turns = [calls | {"text": words}, {"text": words}]
        await watch(page, console, turns, labels={"note": html}, checks=[f"echo '{html}'"])
        await expect_verdict(page, "Verified")
        await expect(page.locator(".file .path")).to_have_text(name)
        await expect(page.locator(".file ins")).to_have_text(html)
        await page.get_by_role("link", name="Activity").click()
        await expect(page.locator("#step-2")).to_contain_text(html)

        await expect(page.locator("#step-1 .output .control")).to_have_text("\\u202e")
        await expect(page.locator(".answer a")).to_have_text(["[Image: chart]", "site"])
        await expect(page.locator("main").locator(".made, img")).to_have_count(0)
        assert not server.requests
