"""`make demo-console`: the console on a private instance, with example tasks in every state."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from google.protobuf.json_format import ParseDict
from history import add_history
from tasks import ANY_OTHER_TASK, EXAMPLES, SCRIPTED, Example

from agent_service.store.sqlite.database import DATABASE_FILE
from workcell import Client
from workcell._client.launcher import PrivateServices, private_services
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell.testing import ScriptedModel
from workcell_cli.commands.console import show_links_until
from workcell_cli.signals import Stop, run_command

PROJECT = Path(__file__).with_name("project")
FILES = {
    str(path.relative_to(PROJECT)): path.read_bytes()
    for pattern in ("*.py", "*.ini", "README.md")
    for path in PROJECT.rglob(pattern)
    if ".pytest_cache" not in path.parts
}
NOTICE = "This is a demo: the model is scripted, and costs and past usage are made up."
SETTINGS = {
    "WORKCELL_ENV_FILE": os.devnull,
    "WORKCELL_CONSOLE_NOTICE": NOTICE,
    # So that one task stays queued. A tenant with nothing running gets a reserved slot.
    "WORKCELL_MAX_RUNNING_TASKS": "1",
    "WORKCELL_MAX_KEPT_SANDBOXES": "1",
}
SPARE_TURNS = 20  # for follow-ups and messages


@asynccontextmanager
async def demo() -> AsyncIterator[Client]:
    """Gives the operator's client, once every example has reached its state."""
    for name in list(os.environ):
        if name.startswith(("OPENROUTER_", "WORKCELL_")) and not name.endswith(("_IMAGE", "_DIR")):
            del os.environ[name]
    async with ScriptedModel() as model:
        os.environ.update(SETTINGS, WORKCELL_MODEL_BASE_URL=model.base_url)
        model.script("", ANY_OTHER_TASK + [SCRIPTED] * SPARE_TURNS)
        for example in EXAMPLES:
            for match, turns in ({example.goal: example.turns} | example.scripts).items():
                model.script(match, turns + [SCRIPTED] * SPARE_TURNS)
        async with private_services(http=True) as services, services.client() as client:
            data_folder = Path(services.agent_address.removeprefix("unix:")).parent
            await asyncio.to_thread(add_history, data_folder / DATABASE_FILE)
            for example in EXAMPLES:
                print(f"  {example.tenant:10}{example.goal}", file=sys.stderr)
                await play(client, as_tenant(services, example.tenant), example)
            await add_sandboxes(client, services)
            yield client


def as_tenant(services: PrivateServices, tenant: str) -> list[tuple[str, str]]:
    return [("authorization", f"Bearer {services.token}"), ("workcell-tenant", tenant)]


async def play(client: Client, headers: list[tuple[str, str]], example: Example) -> None:
    request = pb.RunTaskRequest(goal=example.goal, workspace=pb.Workspace(files=FILES))
    replies = client.stub.RunTask(ParseDict(example.fields, request), metadata=headers)
    async for reply in replies:
        if reply.event.HasField(example.until):
            if not example.cancel:
                break
            cancel = pb.CancelTaskRequest(task_id=reply.event.task_id)
            await client.stub.CancelTask(cancel, metadata=headers)
    replies.cancel()


async def add_sandboxes(client: Client, services: PrivateServices) -> None:
    stub = SandboxServiceStub(client.channel)
    for tenant, use in (("globex", "notebook"), ("initech", "staging")):
        spec = sandbox_pb.SandboxSpec(labels={"use": use}, ttl={"seconds": 3600})
        headers = as_tenant(services, tenant)
        made = await stub.CreateSandbox(
            sandbox_pb.CreateSandboxRequest(spec=spec), metadata=headers
        )
    pause = sandbox_pb.PauseSandboxRequest(sandbox_id=made.sandbox.id)
    await stub.PauseSandbox(pause, metadata=headers)


async def main(stop: Stop) -> int:
    print(
        f"{NOTICE}\nIt needs no key, and the sandboxes are real. Starting the example tasks:",
        file=sys.stderr,
    )
    async with demo() as client:
        await show_links_until(stop, client, opens=True)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(run_command(main))
    except WorkcellError as error:
        sys.exit(f"error: {error}")
