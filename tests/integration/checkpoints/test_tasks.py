"""A task whose sandboxes come back paused goes on in new ones, and leaves none behind."""

import asyncio

import pytest

from tests.support.services import eventually
from tests.support.stack import DONE, bash, containers_of, docker, running_stack, volumes_of

pytestmark = pytest.mark.slow

WAITING = "touch /tmp/waiting; until [ -e /tmp/go ]; do sleep 0.05; done; rm /tmp/go"


async def test_a_task_survives_a_reboot_in_its_setup_and_another_in_a_command(tmp_path):
    async def waiting_container():
        for container in await containers_of(tmp_path):
            said = await docker("exec", container, "sh", "-c", "rm /tmp/waiting 2>&- && echo yes")
            if said == "yes\n":  # for a container that is just stopping, Docker prints an error
                return container
        return None

    async def reboot():
        await asyncio.gather(stack.agent.kill(), stack.sandbox.kill())
        await docker("kill", *await containers_of(tmp_path))
        await asyncio.gather(stack.agent.start(), stack.sandbox.start())

    async def nothing_is_left():
        return not await volumes_of(tmp_path)

    no_pool = {"WORKCELL_POOL_SIZE": 0}
    async with running_stack(tmp_path, no_pool, WORKCELL_KEEP_SANDBOX_SECONDS=0) as stack:
        turns = [bash("echo kept >file"), bash(WAITING), bash("cat file"), DONE, DONE]
        task = stack.start(turns, setup=[WAITING], no_setup_cache=True)
        await task.until("started")
        for _ in ("the setup", "the command"):
            await eventually(waiting_container)
            await reboot()
            await docker("exec", await eventually(waiting_container), "touch", "/tmp/go")
        task.reconnect()
        result = (await task.finish()).assert_succeeded().result
        assert "outcome is unknown" in result.trace[1].error
        assert result.trace[2].output == "kept"
        await eventually(nothing_is_left)
