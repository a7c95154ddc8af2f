"""What a tenant, another site and hostile text can't do."""

import csv
import re

import httpx
import pytest
from playwright.async_api import expect

from tests.integration.console.support import follow, link, new_tenant, open_console
from tests.integration.frontends.support import ASKS, LOOKUP
from tests.integration.previews.support import preview, sandbox_with_app
from tests.support.sandboxes import Stub, create
from tests.support.services import TOKEN
from tests.support.stack import DONE, call, workspace
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow

MARKUP = '"><img id=planted src=x onerror=alert(1)></td><main id=planted data-title=planted>'
AS_THE_CONSOLE = """([url, method]) => fetch(url, {
  method, headers: {"workcell-session": localStorage["workcell-session"]},
}).then((reply) => reply.status)"""
# Every way in which a page can send a request. It has even been given the session's key.
FORGE = """async ([url, key]) => {
  const options = {method: "POST", credentials: "include"};
  await fetch(url, {...options, mode: "no-cors"}).catch(() => {});
  await fetch(url, {...options, headers: {"workcell-session": key}}).catch(() => {});
  const form = Object.assign(document.createElement("form"), {method: "post", action: url});
  document.body.append(form);
  form.submit();
}"""
FRAME = """(src) => new Promise((onload) => {
  document.body.append(Object.assign(document.createElement("iframe"), {src, onload}));
})"""


async def waiting_task(caller):
    task = caller.start(ASKS, **LOOKUP)
    await task.until("input_needed")
    return task


async def status_of(caller, task):
    return (await caller.rpc("GetTask", task_id=task.id)).task.status


async def test_a_tenant_sees_and_changes_only_its_own(console, visit):
    ours, theirs = new_tenant(console), new_tenant(console)
    own, other = await ours.run([DONE]), await waiting_task(theirs)
    page = await follow(await visit(), await link(console, ours.name))
    await expect(page.get_by_role("link", name=own.goal)).to_be_visible()

    async with await create(Stub(console.stack.channel)) as box:
        for section in ("tasks", "sandboxes", "usage", "models", "queue"):
            await follow(page, f"/console/{section}")
            await expect(page).to_have_title(f"{section.title()} · Workcell")
            assert not re.search(f"{theirs.name}|{other.id}|{box.id}|Health", await page.content())
        task = f"/console/tasks/{other.id}"
        for method, path in [
            *(("GET", task + part) for part in ("", "/state", "/events", "/changes", "/patch")),
            ("POST", f"{task}/cancel"),
            ("POST", f"/console/sandboxes/{box.id}/pause"),
        ]:
            assert await page.evaluate(AS_THE_CONSOLE, [path, method]) == 404, path
            for tenant in (theirs.name, "operator"):
                named = f"{path}?tenant={tenant}"
                assert await page.evaluate(AS_THE_CONSOLE, [named, method]) == 403, named

    await follow(page, "/console/usage")
    async with page.expect_download() as started:
        await page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader((await (await started.value).path()).read_text().splitlines())
    assert {row["tenant"] for row in rows} == {ours.name}
    assert await status_of(theirs, other) == pb.TASK_STATUS_WAITING


async def test_no_other_page_can_act_or_frame_the_console(stack, tmp_path, visit):
    async with (
        open_console(stack, tmp_path, WORKCELL_HTTP_ORIGINS="*") as console,
        await sandbox_with_app(Stub(console.stack.channel)) as box,
    ):
        page, task = await visit(TOKEN, at=console), await waiting_task(console.stack)
        cancel = f"{console.url}/console/tasks/{task.id}/cancel"
        key = await page.evaluate("localStorage['workcell-session']")
        other = await page.context.new_page()

        # The second is another port of the console's host, and so is sent its cookie.
        for site in (await preview(box), f"{stack.model.base_url}/models"):
            await other.goto(site)
            await other.evaluate(FRAME, f"{console.url}/console")
            assert "Workcell" not in await other.frames[1].title()
            await other.evaluate(FORGE, [cancel, key])
            await expect(other.get_by_text("ORIGIN_NOT_ALLOWED")).to_be_visible()
        await other.goto(cancel)
        await expect(other.get_by_role("heading", name="Not found")).to_be_visible()

        assert await status_of(console.stack, task) == pb.TASK_STATUS_WAITING
        assert await page.evaluate(AS_THE_CONSOLE, [cancel, "POST"]) == 204
        assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED


async def test_the_operator_is_told_when_a_link_would_give_a_task_away(page):
    await page.goto("/console/tasks/new?tenant=stranger")
    await expect(page.get_by_text("This task will belong to stranger")).to_be_visible()


async def test_half_a_session_opens_nothing_and_a_whole_one_not_the_api(console, page):
    key = {"workcell-session": await page.evaluate("localStorage['workcell-session']")}
    [cookie] = await page.context.cookies()
    jar = {"cookie": f"{cookie['name']}={cookie['value']}"}
    secret = key["workcell-session"] + cookie["value"]
    assert cookie["httpOnly"] and cookie["sameSite"] == "Strict"

    async with httpx.AsyncClient(base_url=console.url, trust_env=False) as http:
        assert (await http.get("/console/tasks", headers=key | jar)).status_code == 200
        for path, headers in [
            ("/console/tasks", key),
            ("/console/tasks", jar | {"workcell-session": "none"}),
            ("/tasks", key | jar),
            ("/tasks", {"authorization": f"Bearer {secret}"}),
            ("/tasks", {"cookie": f"token={TOKEN}; authorization=Bearer {TOKEN}"}),
            (f"/tasks?token={TOKEN}&access_token={TOKEN}", {}),
        ]:
            assert (await http.get(path, headers=headers)).status_code == 401, (path, headers)


@pytest.mark.parametrize("path", ["", "/static/console.js", "/static/icon.svg", "/static/none"])
async def test_every_reply_has_the_content_policy(console, path):
    for method in ("GET", "POST", "OPTIONS"):
        reply = await console.http.request(method, f"/console{path}")
        policy = reply.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        assert not re.search(r"unsafe|\*|https?:|data:", policy)
        assert reply.headers["x-content-type-options"] == "nosniff"


async def test_text_stays_text_in_the_lists_and_the_csv(console, page):
    tenant, model = new_tenant(console), console.stack.model.add_model(f"=1+1{MARKUP}")
    goal, labels = f"{MARKUP}\u202e {tenant.script([DONE])}", {"note": MARKUP[:60]}
    asked = pb.RunTaskRequest(goal=goal, labels=labels, model={"primary": model})
    (await tenant.submit(asked).finish()).assert_succeeded()

    async with await create(Stub(console.stack.channel), labels=labels):
        for path, text in [
            (f"tasks?tenant={tenant.name}", f"{MARKUP}\\u202e"),
            (f"tasks?q={MARKUP}", MARKUP),
            ("sandboxes", labels["note"]),
            ("models", model),
            (f"usage?tenant={tenant.name}", model),
        ]:
            await follow(page, f"/console/{path}")
            await expect(page.locator("#content")).to_contain_text(text)
            assert not await page.locator("#planted").count(), path

    async with page.expect_download() as started:
        await page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader((await (await started.value).path()).read_text().splitlines())
    assert f"'{model}" in {row["model"] for row in rows}


async def test_a_link_to_a_download_does_not_make_it_a_page(console, page):
    write = call("write_file", path="page.html", content="<main id=planted>Approve</main>")
    task = await console.stack.run([write, DONE], workspace=workspace({"README": "Hello."}))

    for part in ("patch", "events", "changes"):
        await page.goto(f"/console/tasks/{task.id}/{part}")
        await expect(page.locator("[role=alert], #planted")).to_contain_text("is not a page")
