"""Sandboxes over HTTP."""

import asyncio
import io
import json
import random
import tarfile

import pytest

from tests.integration.frontends.support import server_sent
from tests.integration.sandbox_frontends.support import (
    id_of,
    output,
    refusal,
    start_echo_server,
    tunnel,
)
from tests.support.services import TOKEN, eventually
from workcell._server.serving import MAX_REQUEST_BYTES

pytestmark = pytest.mark.slow


async def test_a_sandbox_is_listed_paused_resumed_forked_and_deleted(http):
    body = {"request_id": "once", "spec": {"labels": {"team": "a b"}}}
    first, repeat = [(await http.post("/sandboxes", json=body)).json()["sandbox"] for _ in "12"]
    box = f"/sandboxes/{first['id']}"
    await output(http, box, "echo kept >note")
    checkpoint = (await http.post(f"{box}/checkpoints")).json()["checkpoint"]["id"]

    await http.post(f"{box}/pause")
    paused = (await http.get("/sandboxes?state=paused&labels[team]=a b")).json()["sandboxes"]
    assert [each["id"] for each in paused] == [first["id"]] == [repeat["id"]]
    assert refusal(await http.get(f"{box}/file?path=note")) == (400, "SANDBOX_PAUSED")
    await http.post(f"{box}/resume")
    fork = await http.post("/sandboxes", json={"spec": {"checkpoint_id": checkpoint}})

    for each in (box, f"/sandboxes/{fork.json()['sandbox']['id']}"):
        assert await output(http, each, "cat note") == "kept\n"
        assert (await http.delete(each)).status_code == 200
        assert refusal(await http.get(f"{each}?peek=true")) == (404, "SANDBOX_NOT_FOUND")
    assert checkpoint in (await http.get("/checkpoints")).text
    assert (await http.delete(f"/checkpoints/{checkpoint}")).status_code == 200


async def test_a_list_comes_in_pages(http, box):
    other = (await http.post("/sandboxes")).json()["sandbox"]["id"]
    seen, token = [], ""
    while token is not None:
        page = (await http.get("/sandboxes", params={"page_size": 1, "page_token": token})).json()
        (listed,), token = page["sandboxes"], page["next_page_token"] or None
        seen.append(listed["id"])
    await http.delete(f"/sandboxes/{other}")
    assert seen == sorted(set(seen)) and {other, id_of(box)} <= set(seen)


async def test_a_file_may_be_larger_than_any_message_and_have_any_name(http, box):
    data, named = random.Random(0).randbytes(MAX_REQUEST_BYTES + 1), {"path": "a b/ü?#%\n.html"}
    written = await http.put(f"{box}/file", params=named | {"mode": "750"}, content=data)
    read = await http.get(f"{box}/file", params=named)

    assert written.json()["size_bytes"] == len(data) and read.content == data
    assert read.headers["content-type"] == "application/octet-stream"
    assert read.headers["x-content-type-options"] == "nosniff"
    assert await output(http, box, "stat -c %a */*") == "750\n"
    assert (await http.put(f"{box}/file?path=empty")).json()["created"]
    assert (await http.get(f"{box}/file?path=empty")).content == b""


async def test_archives_searches_edits_and_patches(http, box):
    await output(http, box, "mkdir src; echo one >src/a.txt")
    archive = (await http.get(f"{box}/archive?path=src")).content
    base = (await http.post(f"{box}/snapshot")).json()["snapshot_id"]
    edits = [{"old_string": "one", "new_string": "two"}]
    await http.post(f"{box}/edit-file", json={"path": "src/a.txt", "edits": edits})
    diff = server_sent((await http.post(f"{box}/diff", json={"from_snapshot_id": base})).text)
    await output(http, box, "echo one >src/a.txt")

    patch = "".join(event["data"]["data_text"] for event in diff)
    await http.post(f"{box}/apply-patch?base_snapshot_id={base}", content=patch)
    await http.put(f"{box}/archive?path=copy", content=archive)

    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert "./a.txt" in tar.getnames()
    matches = (await http.post(f"{box}/grep", json={"pattern": "o"})).json()["matches"]
    assert {m["path"]: m["text"] for m in matches} == {"copy/a.txt": "one", "src/a.txt": "two"}
    listed = (await http.get(f"{box}/directory")).json()["entries"]
    assert [entry["name"] for entry in listed] == ["copy", "src"]


async def test_a_refused_upload_always_has_its_reason(http, box):
    for _ in range(60):  # The refusal races with the body.
        reply = await http.put(f"{box}/file?path=/etc/x", content=bytes(3_000_000))
        assert refusal(reply) == (403, "OUTSIDE_WORKSPACE")


@pytest.mark.parametrize(
    ("verb", "path", "expected"),
    [
        ("GET", "/file", (400, "MISSING_FIELD")),
        ("GET", "/file?path=none", (404, "FILE_NOT_FOUND")),
        ("GET", "/file?path=a&offset=-1", (400, "BAD_REQUEST")),
        ("GET", "/file?file=a", (400, "BAD_REQUEST")),
        ("GET", "?peek=maybe", (400, "BAD_REQUEST")),
        ("PUT", "/file?path=a&mode=493", (400, "BAD_MODE")),
        ("POST", "/exec", (400, "BAD_COMMAND")),
    ],
)
async def test_a_mistake_is_named(http, box, verb, path, expected):
    assert refusal(await http.request(verb, box + path)) == expected


async def test_an_upload_that_is_cut_off_changes_nothing(frontend, http, box):
    await http.put(f"{box}/file?path=a", content="whole")
    _, writer = await asyncio.open_connection(*frontend.url.rpartition("/")[2].split(":"))
    head = f"PUT {box}/file?path=a HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n"
    writer.write(f"{head}content-length: 2000000\r\n\r\n".encode() + bytes(1_000_000))
    await writer.drain()
    writer.close()

    audit = frontend.agent.data_dir / "audit/agent_service.jsonl"
    await eventually(lambda: '"CUT_OFF"' in audit.read_text())
    assert (await http.get(f"{box}/file?path=a")).text == "whole"


async def test_a_command_takes_input_and_its_stream_resumes(http, box):
    script = "echo ran >>runs; printf é; read line; echo $line >&2; exit 3"
    body = {"command": script, "exec_id": "once", "open_stdin": True}
    async with http.stream("POST", f"{box}/exec", json=body) as reply:
        seen = await anext(line async for line in reply.aiter_lines() if line.startswith("id: "))
    await http.post(f"{box}/write-stdin", json={"exec_id": "once", "data_text": "hello\n"})
    rest = await http.post(f"{box}/exec", json=body, headers={"last-event-id": seen[4:]})

    said, ended = server_sent(rest.text)
    assert (said["event"], said["data"]["stderr_text"], said["id"]) == ("stderr", "hello\n", "8")
    assert ended["data"]["exit"]["code"] == 3 and await output(http, box, "cat runs") == "ran\n"


async def test_hanging_up_kills_a_command_that_has_no_id(http, box):
    body = {"command": "echo $$ >pid; echo go; exec sleep 600"}
    async with http.stream("POST", f"{box}/exec", json=body) as reply:
        await anext(line async for line in reply.aiter_lines() if "go" in line)
    await eventually(lambda: output(http, box, "kill -0 $(cat pid) || echo gone"))


async def test_a_cells_failure_is_told_from_the_streams(http, box):
    await http.post(f"{box}/run-code", json={"code": "x = 0"})
    body = {"code": "print('a', flush=True); 1 / x", "run_id": "cell"}
    events = server_sent((await http.post(f"{box}/run-code", json=body)).text)
    seen = {"last-event-id": events[-2]["id"]}
    (again,) = server_sent((await http.post(f"{box}/run-code", json=body, headers=seen)).text)

    assert events[0]["event"] == "stdout" and again == events[-1]
    assert (again["event"], again["data"]["error"]["name"]) == ("code_error", "ZeroDivisionError")


async def test_a_port_is_a_websocket(frontend, http, box):
    await start_echo_server(http, box)
    data = random.Random(0).randbytes(1_000_000)
    async with tunnel(frontend, box, TOKEN) as socket:
        await socket.send(data)
        await socket.send(b"")
        assert b"".join([frame async for frame in socket]) == data + b"bye"
    async with tunnel(frontend, box, TOKEN, port=7001) as socket:
        assert "7001" in json.loads(await socket.recv())["error"]["message"]


async def test_an_outage_of_the_sandbox_service_is_named_and_passes(frontend, http, box):
    await frontend.stack.sandbox.stop()
    try:
        for reply in (await http.get(box), await http.get("/sandboxes")):
            assert refusal(reply) == (503, "SANDBOX_UNAVAILABLE")
    finally:
        await frontend.stack.sandbox.start()

    async def is_back():
        return (await http.get(box)).is_success

    await eventually(is_back)


async def test_schedules_need_a_cluster(http):
    body = {"timing": {"cron": "@daily"}, "task": {"goal": "Go."}}
    for reply in (await http.post("/schedules", json=body), await http.get("/schedules")):
        assert reply.json()["error"]["code"] == "FAILED_PRECONDITION"
