"""What a person does to a task: approving, answering, steering, cancelling and going on."""

import runpy

import pytest
from playwright.async_api import expect

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.integration.branches.support import Gate
from tests.integration.console.task_pages import (
    ASK,
    CHECK,
    FIX,
    PHONE,
    assert_fits,
    downloaded,
    expect_verdict,
    review,
    shown_task,
    watch,
)
from tests.support.services import ROOT, TOKEN, eventually
from tests.support.stack import DONE, bash, call, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow

DEMO = ROOT / "examples/console"
DEFAULT_IMAGE = default_image_name(DEFAULT_BASE_IMAGE)


async def tab_to(page, control):
    await expect(control).to_be_enabled()
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await control.evaluate("(element) => element === document.activeElement"):
            return
    raise AssertionError(f"the keyboard does not reach {control}")


async def test_the_guides_example(console, page):
    """guides/console-tasks.md opens with this task of the demo."""
    example = runpy.run_path(str(DEMO / "tasks.py"))["EXPORT"]
    project = DEMO / "project"
    files = {str(path.relative_to(project)): path.read_bytes() for path in project.rglob("*.py")}
    files["pytest.ini"] = (project / "pytest.ini").read_bytes()
    fields = {"workspace": workspace(files), "sandbox": {"image": DEFAULT_IMAGE}}
    await watch(page, console, example.turns, **example.fields | fields)

    for title in ("Edit ledger/export.py?", "Run this command?"):
        await page.get_by_role("region", name=title).get_by_role("button", name="Approve").click()

    await expect_verdict(page, "Verified")
    await expect(page.locator(".file .path")).to_have_text("ledger/export.py")


async def test_the_keyboard_denies_a_command_and_approves_a_diff(console, page):
    turns = [bash("rm answer.py # \u202eok"), FIX, DONE]
    task = await watch(page, console, turns, checks=[CHECK], **ASK)
    question = page.locator(".question")

    await expect(question.locator(".subject")).to_have_text("rm answer.py # \\u202eok")
    await expect(question).to_contain_text("control or invisible characters")
    await expect(question.get_by_role("button", name="Deny")).to_be_enabled()
    await tab_to(page, page.get_by_label("Reason for denying"))
    await page.keyboard.type("Mend it instead.\n")
    await expect(question.locator("del, ins")).to_have_text(["ANSWER = 41", "ANSWER = 42"])
    await tab_to(page, page.get_by_role("button", name="Approve"))
    await page.keyboard.press("Enter")

    await expect_verdict(page, "Verified")
    await expect(page.locator("#step-1 .state")).to_contain_text("denied")
    assert "Mend it instead." in task.told


async def test_a_phone_approves_a_plan_and_answers_a_question(console, visit):
    page = await visit(TOKEN, **PHONE)
    wide = call("write_file", path=f"{'deep/' * 30}a.py", content=f"x = '{'x' * 400}'\n")
    turns = [call("exit_plan", plan="1. Ask **first**."), call("ask", about="x" * 300), wide, DONE]
    fields = {"permission_mode": pb.PERMISSION_MODE_PLAN, "client_tools": [{"name": "ask"}]}
    task = await watch(page, console, turns, **fields)

    await expect(page.locator(".question strong")).to_have_text("first")
    await page.get_by_role("button", name="Approve").tap()
    await page.get_by_label("Your answer").fill("Blue")
    await assert_fits(page)
    await page.get_by_role("button", name="Answer", exact=True).tap()

    await expect(page.locator(".file ins")).to_be_visible()
    await assert_fits(page)
    await page.get_by_role("link", name="Activity").tap()
    await assert_fits(page)
    assert "Blue" in task.told


async def test_a_message_steers_and_cancelling_keeps_the_patch(console, page):
    gate = Gate()
    task = await watch(page, console, [gate(FIX), bash("sleep 600")])
    await eventually(lambda: task.requests)

    await page.get_by_label("Steer the agent").fill("Keep it short.")
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_label("Steer the agent")).to_be_empty()
    await expect(page.locator(".outbox")).to_contain_text("Keep it short.")
    gate.set()
    await expect(page.locator("#step-2")).to_contain_text("sleep 600")
    await expect(page.locator(".message.read")).to_contain_text("Keep it short.")
    await expect(page.locator(".outbox")).to_be_empty()
    assert "Keep it short." in task.told

    await page.get_by_label("Steer the agent").fill("Too late.")
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator(".outbox")).to_contain_text("Too late.")
    await page.get_by_role("button", name="Cancel task").click()
    await page.get_by_role("button", name="Confirm").click()
    await expect_verdict(page, "Cancelled, not verified")
    await expect(page.locator("#step-2 .state")).to_contain_text("stopped")
    await expect(page.get_by_label("Follow up")).to_have_value("Too late.")
    assert b"+ANSWER = 42" in await downloaded(page, "Download patch")


async def test_a_follow_up_goes_on_and_a_rewind_goes_back(console, page):
    task = await console.stack.run([bash("echo 1 >first"), bash("echo 2 >second"), DONE])
    files = page.locator(".file .path")

    await review(page, task)
    for box in (0, 1):
        await page.get_by_label("Viewed").nth(box).check()
    await expect(page.locator(".viewed-count")).to_have_text("2 of 2 viewed")
    further = bash("echo 3 | tee second >third")
    await page.get_by_label("Follow up").fill(console.script([further, DONE]))
    await page.get_by_role("button", name="Follow up", exact=True).click()
    await expect(files).to_have_text(["first", "second", "third"])
    await expect(page.locator(".file[open] .path")).to_have_text(["second", "third"])
    await page.get_by_role("button", name="This follow-up").click()
    await expect(files).to_have_text(["second", "third"])

    await page.get_by_role("link", name="an earlier task").click()
    await expect(files).to_have_text(["first", "second"])
    await page.get_by_role("link", name="Activity").click()
    await expect(page.locator("#step-3")).to_be_visible()
    await page.get_by_role("button", name="Rewind to step 1").click()
    await page.keyboard.type(console.script([bash("echo 4 >other"), DONE]))
    await page.get_by_role("button", name="Start from this step").click()
    await expect(files).to_have_text(["first", "other"])
    assert (await shown_task(page, console).until("started")).continue_task_id == task.id


async def test_the_operator_acts_on_a_tenants_task_and_no_other_tenant_sees_it(console, visit):
    owner, other = [await visit(await console.token(name)) for name in ("owner", "other")]
    await owner.goto("/console/tasks/new")
    await owner.get_by_label("Goal", exact=True).fill(goal := console.script([bash(":>a"), DONE]))
    await owner.get_by_role("radio", name="Empty").check()
    await owner.get_by_role("radio", name="Waits for your approval").check()
    await owner.get_by_role("button", name="Start task").click()
    await expect(owner.locator(".question")).to_be_visible()

    operator = await visit(TOKEN)
    await operator.goto(f"{owner.url}?tenant=owner")
    await operator.get_by_role("button", name="Approve").click()
    await expect_verdict(owner, "Not verified")
    assert b"new file" in await downloaded(operator, "Download patch")

    for part in ("", "/state", "/events", "/events/1", "/changes", "/patch"):
        for query, status in (("", 404), ("?tenant=owner", 403)):
            async with other.expect_response(
                lambda reply: reply.request.resource_type == "fetch"
            ) as reply:
                await other.goto(f"{owner.url}{part}{query}")
            assert (await reply.value).status == status, part
    assert goal not in await other.content()
