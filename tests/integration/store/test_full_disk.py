"""The service says that its disk is full, loses nothing, and can always delete."""

import asyncio
import random
from contextlib import asynccontextmanager

import grpc
import pytest

from agent_service.runner.worker import ROOM_POLL_SECONDS
from tests.integration.frontends.support import open_frontend
from tests.support import command
from tests.support.disks import MIB, fill, free, small_disk
from tests.support.services import clean_environment, eventually
from tests.support.stack import DONE, bash, call, refusal
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow

ASK = {"client_tools": [{"name": "ask"}]}


@asynccontextmanager
async def on_small_disk(stack, folder):
    """The service's own log and its audit log are on that disk too."""
    with small_disk(folder, 24 * MIB):
        async with open_frontend(stack, folder) as frontend:
            yield frontend


@pytest.fixture(scope="module")
async def frontend(stack, tmp_path_factory):
    async with on_small_disk(stack, tmp_path_factory.mktemp("small")) as opened:
        yield opened


@pytest.fixture
def own(frontend):
    yield frontend.stack
    (frontend.agent.data_dir / "filler").unlink(missing_ok=True)


def noise(size):
    return random.Random(size).randbytes(size)


async def assert_full(refused):
    error = await refusal(refused)
    assert (error.code, error.reason) == (grpc.StatusCode.RESOURCE_EXHAUSTED, "DISK_FULL")


async def health(frontend):
    asking = (command.WORKCELL, "health", "--server", frontend.agent.address)
    return await frontend.http.get("/healthz"), await command.run(*asking, env=clean_environment())


async def test_an_upload_larger_than_the_disk_is_refused_and_nothing_is_kept(own):
    before = free(own.agent.data_dir)

    await assert_full(own.upload(noise(40 * MIB)))

    assert free(own.agent.data_dir) > before - MIB
    task = (await own.run([DONE])).assert_succeeded()
    await own.rpc("DeleteTask", task_id=task.id)


@pytest.mark.parametrize("left", [7 * MIB, 0])
async def test_deleting_needs_no_room(own, left):
    artifact_id = await own.upload(noise(14 * MIB))
    fill(own.agent.data_dir, leaving=left)

    await own.rpc("DeleteArtifact", artifact_id=artifact_id)

    assert free(own.agent.data_dir) > 13 * MIB


async def test_a_full_service_says_so_restarts_and_is_mended_by_deleting(frontend, own):
    large = await own.run([DONE], workspace={"files": {"large": noise(10 * MIB)}})
    waiting = own.start([call("ask"), DONE], **ASK)
    await waiting.until("input_needed")
    fill(own.agent.data_dir)

    await assert_full(own.run([DONE]))
    await assert_full(own.upload(b"data"))
    page, asked = await health(frontend)
    assert (page.status_code, asked.code) == (503, 1)
    assert "data disk is full" in page.text and "data disk is full" in asked.err

    await own.agent.kill()
    fill(own.agent.data_dir)
    await own.agent.start()
    await own.rpc("CancelTask", task_id=waiting.id)
    waiting.reconnect()
    assert (await waiting.finish()).result.status == pb.TASK_STATUS_CANCELLED
    for task in (waiting, large):
        await own.rpc("DeleteTask", task_id=task.id)

    page, asked = await health(frontend)
    assert (page.status_code, asked.code) == (200, 0)
    (await own.run([DONE])).assert_succeeded()


async def test_a_running_task_pauses_on_a_full_disk_and_loses_nothing(own):
    gated = "echo ran >>runs; echo waiting; until [ -e /tmp/go ]; do sleep 0.05; done; seq 9000 >n"
    task = own.start([bash(gated), bash("cat runs"), DONE])
    sandbox_id = (await task.until("sandbox_changed")).sandbox_id
    await task.until("tool_output")
    filler = fill(own.agent.data_dir)

    await own.exec_in(sandbox_id, "touch /tmp/go")
    await eventually(lambda: own.exec_in(sandbox_id, "ls n"))
    await asyncio.sleep(2 * ROOM_POLL_SECONDS)  # the log that would tell of the pause is full too
    await assert_full(own.upload(b"data"))
    filler.unlink()

    result = (await task.finish()).assert_succeeded().result
    assert result.trace[1].output == "ran" and result.patch.changed_files == ["n", "runs"]
    assert len(task.requests) == 3


async def test_a_task_whose_output_is_larger_than_the_disk_fails_alone(own):
    before = free(own.agent.data_dir)

    task = await own.run([bash("head -c 30M /dev/urandom | base64 >large"), DONE])

    assert (task.result.status, task.result.error.reason) == (pb.TASK_STATUS_FAILED, "DISK_FULL")
    assert free(own.agent.data_dir) > before - 2 * MIB
    (await own.run([DONE])).assert_succeeded()
