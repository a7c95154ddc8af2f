"""The lists, usage, the models' health and the queue."""

import csv
import json
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect

from tests.integration.console.support import follow, link, new_tenant, open_console
from tests.integration.frontends.support import ASKS, LOOKUP
from tests.support.sandboxes import Stub, create
from tests.support.services import eventually
from tests.support.stack import DONE, call

pytestmark = pytest.mark.slow

GIVES_UP = [call("give_up", reason="It can't be done.")]


def goals(page):
    return page.locator("td.subject .name")


async def test_the_operator_finds_every_tenants_tasks_with_the_waiting_on_top(console, page):
    one, two = new_tenant(console), new_tenant(console)
    labels = {"batch": one.name}
    waiting = one.start(ASKS, labels=labels, **LOOKUP)
    needed = await waiting.until("input_needed")
    failed = await two.run(GIVES_UP, labels=labels)
    done = await one.run([DONE], labels=labels)

    await page.keyboard.press("/")
    await page.keyboard.type(f"batch={one.name}\n")
    await expect(goals(page)).to_have_text([waiting.goal, done.goal, failed.goal])
    await expect(page.locator("#status-failed")).to_have_text("Failed 1")

    await page.locator("#status-failed").click()
    await expect(goals(page)).to_have_text([failed.goal])
    await page.reload()
    await expect(goals(page)).to_have_text([failed.goal])
    await page.go_back()
    await expect(goals(page)).to_have_count(3)

    await page.get_by_label("Tenant").select_option(one.name)
    await expect(goals(page)).to_have_text([waiting.goal, done.goal])
    await waiting.answer(needed, output="Seven.")
    await expect(goals(page)).to_have_text([done.goal, waiting.goal])

    await page.get_by_label("To", exact=True).fill("2020-01-01")
    await page.get_by_role("button", name="Apply").click()
    await expect(page.get_by_role("heading", name="No tasks match")).to_be_visible()

    await page.goto(f"/console/tasks/{failed.id}")  # as the tenant would share it
    await expect(page.get_by_role("heading", name=failed.goal)).to_be_visible()


async def test_a_sandbox_is_paused_resumed_and_deleted(console, page):
    box = await create(Stub(console.stack.channel))
    await follow(page, f"/console/sandboxes?q={box.id}")
    row = page.get_by_role("row", name=box.id)

    await row.get_by_role("button", name="Pause").click()
    await page.get_by_role("button", name="Confirm").click()
    await expect(row).to_contain_text("Paused")
    await row.get_by_role("button", name="Resume").click()
    await expect(row).to_contain_text("Running")
    assert await box.output("echo awake") == "awake\n"
    await row.get_by_role("button", name="Delete").click()
    await page.get_by_role("button", name="Confirm").click()

    await expect(page.get_by_role("heading", name="No sandboxes match")).to_be_visible()


async def test_usage_is_charted_and_downloaded_and_outlives_its_tasks(console, page):
    tenant = new_tenant(console)
    cost = {"usage": {"cost": 1.25}}
    tasks = [await tenant.run([turn | cost]) for turn in (DONE, *GIVES_UP)]
    await tenant.rpc("DeleteTask", task_id=tasks[0].id)

    await page.get_by_role("link", name="Usage").click()
    await page.get_by_role("link", name=tenant.name).click()
    await expect(page.locator(".tiles strong").nth(0)).to_have_text("$2.50")
    await expect(page.locator("#metric-success strong")).to_have_text("50%")
    await expect(page.locator(".chart")).to_contain_text(": $2.50")
    for metric in ("Tasks", "Success", "Tokens", "Sandbox time"):
        await page.locator(".tiles").get_by_role("link", name=metric).click()
        await expect(page.get_by_role("heading", name=f"{metric} by day")).to_be_visible()
    async with page.expect_download() as started:
        await page.get_by_role("link", name="Download CSV").click()

    download = await started.value
    rows = list(csv.DictReader((await download.path()).read_text().splitlines()))
    assert download.suggested_filename.endswith(".csv")
    assert sum(float(row["cost_usd"]) for row in rows) == 2.5
    assert sum(int(row["tasks"]) for row in rows) == 2
    assert max(row["day"] for row in rows) <= str(datetime.now(UTC).date())


async def test_a_failing_model_and_a_waiting_task_show(console, page):
    tenant = new_tenant(console)
    model = console.stack.model.add_model(f"scripted/{tenant.name}")
    task = tenant.start([ASKS[0] | {"faults": [503]}, DONE], model={"primary": model}, **LOOKUP)
    await task.until("input_needed")

    await page.get_by_role("link", name="Models").click()
    health = page.locator("#health").get_by_role("row", name=model)
    await expect(health).to_contain_text("Failing")
    await expect(health).to_contain_text("MODEL_UNAVAILABLE")

    await page.get_by_role("link", name="Queue", exact=True).click()
    row = page.get_by_role("row", name=tenant.name)
    await expect(row.locator("[data-label=Waiting]")).to_have_text("1")
    await tenant.rpc("CancelTask", task_id=task.id)
    await expect(row).to_have_count(0)


async def test_a_bad_address_says_what_is_wrong(page):
    for path, message in {
        "nowhere": "The console has no such page.",
        "tasks/none": "There is no task",
        "tasks?status=odd": "status is one of: waiting,",
        "tasks?from=yesterday": "Give `from` as a date",
        "tasks?tenant=%00": "not a tenant's name",
        "sandboxes?from=2027-02-01&to=2027-01-01": "The first day is after the last.",
        "usage?from=1970-01-01": "Choose from 1 to 731 days",
    }.items():
        await page.goto(f"/console/{path}")
        await expect(page.get_by_role("alert")).to_contain_text(message)


async def test_a_new_tenant_on_a_phone_behind_a_plain_name(console, visit):
    url = await link(console, new_tenant(console).name)
    page = await visit(viewport={"width": 320, "height": 640}, is_mobile=True)
    await follow(page, url.replace("127.0.0.1", "workcell.test"))

    for section, heading in {
        "Tasks": "No tasks yet",
        "Sandboxes": "No sandboxes yet",
        "Usage": "Nothing in this period",
        "Models": "Catalog",
        "Queue": "Schedules need a cluster",
    }.items():
        await page.get_by_role("navigation", name="Sections").get_by_text(section).click()
        await expect(page.get_by_role("heading", name=heading)).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") == 320, section


async def test_a_tenant_with_few_requests_a_second_gets_its_list(stack, tmp_path, visit):
    limits = json.dumps({"paced": {"requests_per_second": 0.5}})
    async with open_console(stack, tmp_path, WORKCELL_TENANT_LIMITS=limits) as console:
        page = await visit(await console.token("paced"), at=console)
        await expect(page).to_have_title("Tasks · Workcell")


async def test_the_theme_follows_the_system_until_one_is_chosen(page):
    light, dark, body = "rgb(247, 248, 250)", "rgb(15, 17, 21)", page.locator("body")
    await expect(body).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(body).to_have_css("background-color", dark)

    await page.get_by_role("button", name="Account").press("Enter")
    await page.get_by_label("Theme").select_option("Light")
    await page.reload()

    await expect(body).to_have_css("background-color", light)


async def test_a_slow_page_shows_that_it_loads_and_the_keyboard_skips_to_it(page):
    held = []
    await page.route("**/console/usage", lambda route: held.append(route))
    async with page.expect_request("**/console/usage"):
        await page.get_by_role("link", name="Usage").press("Enter")
    await expect(page.locator("body")).to_have_attribute("aria-busy", "true")

    await (await eventually(lambda: held))[0].continue_()

    await expect(page).to_have_title("Usage · Workcell")
    await page.keyboard.press("Tab")
    await expect(page.get_by_role("link", name="Download CSV")).to_be_focused()
