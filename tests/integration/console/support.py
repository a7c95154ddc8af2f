"""An agent service with its console, and browsers that are signed in to it."""

import copy
import uuid
from contextlib import asynccontextmanager
from functools import partial

from playwright.async_api import expect

from tests.integration.frontends.support import open_frontend
from tests.support.command import WORKCELL, run
from tests.support.services import AUTH


async def command(console, *arguments, **variables):
    """Runs `workcell` as the operator would, beside the service."""
    ended = await run(WORKCELL, *arguments, env=console.agent.environment | variables)
    assert ended.code == 0, ended.err
    return ended.out.strip()


async def new_token(console, tenant, name=""):
    return await command(console, "token", "create", name or uuid.uuid4().hex, "--tenant", tenant)


@asynccontextmanager
async def open_console(stack, data_dir, **variables):
    async with open_frontend(stack, data_dir, **variables) as console:
        console.token = partial(new_token, console)
        yield console
        assert '"level": "error"' not in console.agent.log()


def new_tenant(console):
    """The console's stack, calling as a tenant that has nothing yet."""
    caller = copy.copy(console.stack)
    caller.name = f"t{uuid.uuid4().hex[:12]}"
    caller.metadata = (*AUTH, ("workcell-tenant", caller.name))
    return caller


async def link(console, tenant="", **fields):
    return (await console.stack.rpc("CreateConsoleLink", tenant=tenant, **fields)).url


async def follow(page, url):
    """Signs in by a link."""
    await page.goto(url)
    await expect(page.get_by_role("navigation", name="Sections")).to_be_visible()
    return page


async def sign_in(page, token):
    await page.get_by_label("Token").fill(token)
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.get_by_role("navigation", name="Sections")).to_be_visible()
