"""Reaches sandboxes at the address of either service."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from workcell._client.client import Client
from workcell._client.sandbox import Sandbox
from workcell._client.sandbox_client import SandboxClient
from workcell._common.channels import DEFAULT_AGENT_ADDRESS, DEFAULT_SANDBOX_ADDRESS
from workcell.errors import FailedPreconditionError, NotFoundError
from workcell.settings import Settings
from workcell_cli.tenants import act_for_owner


@asynccontextmanager
async def sandbox_client(
    options: argparse.Namespace, tenant: str = ""
) -> AsyncIterator[SandboxClient]:
    address, settings, token = options.server or await _local_address(), Settings.load(), None
    if settings.sandbox_token and await _is_agent(address, options.plaintext):
        token = settings.operator_token()
    async with SandboxClient(
        address, token=token, tenant=tenant, plaintext=options.plaintext
    ) as client:
        yield client


async def reach(client: SandboxClient, sandbox_id: str) -> Sandbox:
    """The caller's own, or for the operator any tenant's. The client then acts for that tenant."""
    try:
        return await client.connect(sandbox_id)
    except NotFoundError:
        search = partial(client.sandboxes, all_tenants=True, include_tasks=True, query=sandbox_id)
        if not await act_for_owner(client, sandbox_id, search):
            raise
        return await client.connect(sandbox_id)


async def _local_address() -> str:
    """The agent service, which sees a whole cluster, unless only the sandbox service runs."""
    for address in (DEFAULT_AGENT_ADDRESS, DEFAULT_SANDBOX_ADDRESS):
        host, _, port = address.rpartition(":")
        try:
            _, writer = await asyncio.open_connection(host, port)
        except OSError:
            continue
        writer.close()
        return address
    return DEFAULT_AGENT_ADDRESS


async def _is_agent(address: str, plaintext: bool) -> bool:
    async with Client(address, token="unused", plaintext=plaintext) as client:
        try:
            await client.check_service()
        except FailedPreconditionError:
            return False
    return True
