"""A request that would cost far more than its size is refused first, on every way in."""

from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from tests.integration.tenants import greedy
from tests.support.sandboxes import MIB, resident_bytes
from tests.support.services import AUTH
from tests.support.stack import DONE, bash, call, refusal, workspace
from workcell.agent import v1 as pb


class PeakGrowth:
    def __init__(self, service):
        self._service = service
        Path(f"/proc/{service.process.pid}/clear_refs").write_text("5")  # resets the peak
        self._before = resident_bytes(service)

    @property
    def bytes(self):
        return resident_bytes(self._service, "VmHWM") - self._before


@pytest.mark.parametrize("attempt", greedy.REFUSED, ids=lambda attempt: attempt.name)
async def test_it_is_refused_under_a_cap_on_memory(frontend, operator, attempt):
    tenant = await operator.tenant()
    growth = PeakGrowth(frontend.stack.sandbox if attempt.is_for_sandbox else frontend.agent)

    assert await attempt.send(frontend, tenant.headers) == attempt.reason
    assert growth.bytes < 4 * len(attempt.body) + 20 * MIB


async def test_nothing_is_read_from_a_caller_with_no_token(frontend):
    growth = PeakGrowth(frontend.agent)
    attempt = greedy.EMPTY_TOOLS

    # A connection of its own, since gRPC widens the window of one that has carried large requests.
    alone = [("grpc.use_local_subchannel_pool", 1)]
    async with grpc.aio.insecure_channel(frontend.agent.address, alone) as channel:
        stranger = SimpleNamespace(stack=SimpleNamespace(channel=channel))
        assert await attempt.send(stranger, {}) == "BAD_TOKEN"
    assert growth.bytes < len(attempt.body)


async def test_a_message_that_is_not_protobuf_is_named(frontend):
    for body in (b"\xff" * 9, b"\x12\xff" * 999):
        attempt = greedy.Attempt("", greedy.RUN_TASK, body, "")
        assert await attempt.send(frontend, dict(AUTH)) == "BAD_REQUEST"


async def test_many_small_files_are_still_taken(frontend):
    files = {f"src/{number}.json": "[1, 2, 3, 4, 5, {}]," * 10 for number in range(2000)}
    (await frontend.stack.run([DONE], workspace=workspace(files))).assert_succeeded()
    await frontend.task_with(
        await frontend.start([DONE], workspace={"text_files": files}), "result"
    )


async def test_the_requests_in_memory_are_bounded(frontend, operator):
    tenant = await operator.tenant("wordy")
    fields = {"context": "x" * 300_000, "client_tools": [{"name": "ask"}]}
    first = tenant.agent.start([call("ask"), DONE], **fields)
    needed = await first.until("input_needed")

    assert (await refusal(tenant.agent.run([DONE], **fields))).reason == "TENANT_REQUEST_BYTES"
    assert (await refusal(tenant.agent.upload(bytes(300_000)))).reason == "TENANT_REQUEST_BYTES"
    reply = await frontend.http.post(
        "/tasks", json={"goal": "Go.", **fields}, headers=tenant.headers
    )
    assert reply.json()["error"]["reason"] == "TENANT_REQUEST_BYTES"
    await first.answer(needed, output="7")
    await first.finish()
    assert await first.stream.code() == grpc.StatusCode.OK
    (await tenant.agent.run([DONE], **fields)).assert_succeeded()


async def test_many_wildcards_do_not_stall_a_task(stack):
    glob, name = "*a" * 50 + "*b", "a" * 250
    deny = {"action": pb.PERMISSION_ACTION_DENY}
    task = await stack.run(
        [call("write_file", path=name, content="1"), bash(f"cat {name}"), DONE],
        protected_paths=[glob],
        permission_rules=[deny | {field: glob} for field in ("tool", "path", "command")],
    )

    assert list(task.assert_succeeded().result.patch.changed_files) == [name]
