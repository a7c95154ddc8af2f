"""Sessions: how they start, what they reach and how they end."""

import asyncio

import httpx
import pytest
from playwright.async_api import expect

from tests.integration.console.support import (
    command,
    follow,
    link,
    new_tenant,
    open_console,
    sign_in,
)
from tests.integration.frontends.support import PausedTurn
from tests.support.services import TOKEN
from tests.support.stack import DONE, refusal

pytestmark = pytest.mark.slow
USED = "This link has been used, or has expired."


async def sign_in_over_http(console, **form):
    async with httpx.AsyncClient(trust_env=False) as http:
        headers = {"workcell-session": "none"}
        return await http.post(f"{console.url}/console/sign-in", data=form, headers=headers)


def account(page, tenant):
    return expect(page.get_by_role("button", name=f"Account: {tenant}"))


async def test_a_shared_link_survives_the_sign_in(console, visit):
    page = await visit()
    await page.goto("/console/tasks?status=failed#here")
    await page.get_by_label("Token").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("That token is wrong, or revoked.")

    await sign_in(page, f" {await console.token('sharer')} ")

    assert page.url == f"{console.url}/console/tasks?status=failed#here"
    await expect(page).to_have_title("Tasks · Workcell")


async def test_the_commands_link_signs_in_one_browser(console, visit):
    server = ("--server", console.agent.address)
    url = await command(console, "console", *server, "--no-open", "--tenant", "linked")
    first, second = await visit(), await visit()

    await follow(first, url)
    await second.goto(url)

    await account(first, "linked").to_be_visible()
    await expect(second.get_by_role("alert")).to_contain_text(USED)
    assert first.url == f"{console.url}/console"
    assert url.partition("=")[2] not in console.agent.log()


async def test_one_of_many_who_race_for_a_link_gets_it(console):
    code = (await link(console)).partition("=")[2]
    replies = await asyncio.gather(*(sign_in_over_http(console, code=code) for _ in range(6)))
    assert sorted(reply.status_code for reply in replies) == [200] + [401] * 5


async def test_an_expired_link_and_a_scoped_token_do_not_sign_in(console):
    code = (await link(console, ttl={"nanos": 1000})).partition("=")[2]
    task = await console.stack.run([DONE])
    scoped = (await console.stack.rpc("CreateScopedToken", task_id=task.id)).token

    assert USED in (await sign_in_over_http(console, code=code)).text
    assert (await sign_in_over_http(console, token=scoped)).status_code == 403
    assert (await sign_in_over_http(console)).status_code == 401


async def test_a_proxy_may_rewrite_the_host(console):
    headers = {"workcell-session": "none", "origin": "http://workcell.test"}
    reply = await console.http.post("/console/sign-in", data={"token": TOKEN}, headers=headers)
    assert reply.status_code == 200


async def test_a_link_changes_the_tenant_only_if_the_user_agrees(console, page):
    url = await link(console, "stranger")

    await page.goto(url)
    await expect(page.get_by_role("dialog")).to_contain_text("Sign in as stranger instead?")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("dialog")).to_be_hidden()
    await account(page, "operator").to_be_visible()

    await page.goto(url)
    await page.get_by_role("button", name="Confirm").click()
    await account(page, "stranger").to_be_visible()


async def test_signing_out_ends_the_session_in_every_tab_and_in_the_service(console, page):
    other_tab = await follow(await page.context.new_page(), "/console/usage")
    key = await page.evaluate("localStorage['workcell-session']")
    [cookie] = await page.context.cookies()
    copied = {"workcell-session": key, "cookie": f"{cookie['name']}={cookie['value']}"}
    assert (await console.http.get("/console/tasks", headers=copied)).status_code == 200

    await page.get_by_role("button", name="Account").click()
    await page.get_by_role("button", name="Sign out").click()

    await expect(other_tab.get_by_label("Token")).to_be_visible()
    assert (await console.http.get("/console/tasks", headers=copied)).status_code == 401


async def test_revoking_a_token_ends_its_links_and_its_open_pages(console, visit):
    tenant, turn = new_tenant(console), PausedTurn()
    token = await console.token(tenant.name, "leaver")
    tenant.metadata = [("authorization", f"Bearer {token}")]
    page = await visit(token)
    unused = (await tenant.rpc("CreateConsoleLink")).url.partition("=")[2]
    for_the_operator = tenant.rpc("CreateConsoleLink", tenant="operator")
    assert (await refusal(for_the_operator)).reason == "NOT_YOUR_TENANT"
    task = tenant.start([turn.turn])
    await task.until("started")
    async with page.expect_response(lambda response: "/events" in response.url):
        await page.goto(f"/console/tasks/{task.id}")

    await command(console, "token", "revoke", "leaver")

    await expect(page.get_by_role("alert")).to_contain_text("The session has ended")
    await expect(page.get_by_text(task.goal)).to_have_count(0)
    assert USED in (await sign_in_over_http(console, code=unused)).text
    turn.released.set()


async def test_a_session_outlives_a_restart_but_not_the_operators_token(stack, tmp_path, visit):
    async with open_console(stack, tmp_path) as console:
        page = await visit(TOKEN, at=console)
        await console.agent.kill()
        await expect(page.get_by_text("Not up to date")).to_be_visible()
        await page.get_by_role("link", name="Models").click()
        await expect(page.get_by_role("alert")).to_contain_text("The service does not answer")

        await console.agent.start()
        await console.read_url()
        await page.get_by_role("button", name="Try again").click()
        await expect(page).to_have_title("Models · Workcell")

        await console.agent.stop()
        console.agent.environment["WORKCELL_TOKEN"] = "the-operators-next-token"
        await console.agent.start()
        await console.read_url()
        await page.reload()
        await expect(page.get_by_role("alert")).to_contain_text("The session has ended")
