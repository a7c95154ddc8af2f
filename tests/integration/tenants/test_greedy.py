"""A request that would cost far more than its size is refused first, on every way in."""

import asyncio
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.struct_pb2 import Struct
from hypothesis import given
from hypothesis import strategies as st

from tests.integration.tenants import greedy
from tests.support.sandboxes import MIB, resident_bytes
from tests.support.services import AUTH
from tests.support.stack import DONE, call, refusal, workspace
from workcell._server import audit, request_size
from workcell._server.audit import AuditLog
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError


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


async def test_a_tenants_backlog_of_work_delays_only_itself():
    reading, writing = os.pipe()
    backlog = [asyncio.create_task(offload(os.read, reading, 1, tenant="a")) for _ in range(50)]
    await asyncio.sleep(0)

    assert await offload(abs, -1, tenant="b") == 1
    os.write(writing, bytes(range(50)))
    assert b"".join(await asyncio.gather(*backlog)) == bytes(range(50))
    os.close(reading)
    os.close(writing)


async def test_a_disk_that_hangs_holds_up_no_call_and_loses_no_audit_line(tmp_path):
    log = AuditLog(path := tmp_path / "audit.jsonl", Masker())
    path.unlink()
    os.mkfifo(path)  # opening it waits for a reader
    log.write({}, number=1)

    assert json.loads(await asyncio.to_thread(path.read_text))["number"] == 1
    log.close()


TEXTS = st.text('a,[{"\\ \u2222', max_size=6)
JSON = st.recursive(
    st.booleans() | TEXTS,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=4) | st.dictionaries(TEXTS, inner, min_size=1)
    ),
    max_leaves=20,
)


def values_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return sum(1 + values_in(each) for each in inner)


@given(JSON, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(1, 9))
def test_json_values_are_counted_exactly_wherever_it_is_cut(value, encoding, size):
    body, count = json.dumps([value], ensure_ascii=False).encode(encoding), values_in([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request_size, "SLICE_BYTES", size)
        request_size.check_json(body, count)
        with pytest.raises(InvalidArgumentError):
            request_size.check_json(body, count - 1)


@given(JSON, st.binary(max_size=8))
async def test_counting_refuses_no_message_that_protobuf_takes(value, image):
    schema = Struct()
    schema["values"] = [value, 0.5] * 60
    request = pb.RunTaskRequest(output_schema=schema, images=[image], at_sequence=2**64 - 1)
    newer = request.SerializeToString() + b"\xfd\x7f" + bytes(4)  # a field that is not known

    assert (await request_size.parse_message(pb.RunTaskRequest, newer)).output_schema == schema


def test_callers_with_no_token_cannot_flood_the_audit_log(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 5000.0, sleep=time.sleep)
    monkeypatch.setattr(audit, "time", clock)
    log = AuditLog(path := tmp_path / "audit.jsonl", Masker())
    for _ in range(audit.ANONYMOUS_BURST + 50):
        log.write({}, token=None)
    log.write({}, token="acme")
    clock.monotonic = lambda: 5001.0
    log.write({}, token=None)
    log.close()

    *burst, named, later = map(json.loads, path.read_text().splitlines())
    assert (len(burst), named["token"], later["omitted"]) == (audit.ANONYMOUS_BURST, "acme", 50)
