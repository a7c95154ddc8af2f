"""The HTTP API, as curl, a backend and a browser use it."""

import asyncio
import base64
import io
import json
import re
import tarfile

import httpx
import jsonschema
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.integration.frontends.support import (
    ASKS,
    FILES,
    FIX,
    FIXED,
    HEADERS,
    LOOKUP,
    ORIGIN,
    STRANGER,
    PausedTurn,
    server_sent,
)
from tests.support.services import TOKEN
from tests.support.stack import DONE, apply_patch, bash, call
from workcell._server.serving import MAX_REQUEST_BYTES


def refusal(reply):
    return reply.status_code, reply.json()["error"]["reason"]


def socket_to(frontend, path, **options):
    return connect(f"{frontend.url.replace('http', 'ws')}{path}/socket", proxy=None, **options)


@pytest.fixture(scope="module")
async def api(frontend):
    return (await frontend.http.get("/openapi.json", headers={"authorization": ""})).json()


def assert_described(api, name, value):
    """Strictly: a field that the description lacks is a fault too."""
    schemas = api["components"]["schemas"].items()
    strict = {name: schema | {"additionalProperties": False} for name, schema in schemas}
    schema = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": strict}}
    jsonschema.validate(value, schema, jsonschema.Draft202012Validator)


async def test_run_task_gives_the_answer_the_trace_and_the_patch(frontend, api, tmp_path):
    goal = frontend.script([call("read_file", path="missing", limit=3), *FIX])
    request = {"goal": goal, "context": None, "tools": None, "workspace": {"text_files": FILES}}
    outcome = (await frontend.http.post("/run-task", json=request)).json()

    assert (outcome["status"], outcome["output"], outcome["error"]) == ("success", "Done.", None)
    failed, edit = outcome["trace"]
    assert (failed["step"], failed["tool"], edit["step"]) == (1, "read_file", 2)
    assert json.dumps(failed["input"], sort_keys=True) == '{"limit": 3, "path": "missing"}'
    assert "missing" in failed["error"] and edit["error"] is None and edit["output"]["text"]
    assert outcome["usage"]["prompt_tokens"] > 0
    patch = await frontend.http.get(f"/tasks/{outcome['task_id']}/patch")
    assert patch.text == outcome["patch"]["diff_text"]
    assert patch.content == base64.b64decode(outcome["patch"]["diff"])
    assert await apply_patch(patch.content, FILES, tmp_path) == FIXED
    assert_described(api, "Outcome", outcome)


async def test_a_task_that_fails_is_an_outcome_and_not_a_refusal(frontend):
    request = {"goal": frontend.script([call("nonsense"), DONE]), "budget": {"maxSteps": 1}}
    reply = await frontend.http.post("/run-task", json=request)

    assert (refusal(reply), reply.json()["status"]) == ((200, "MAX_STEPS"), "error")


async def test_an_uploaded_workspace_and_results_too_large_for_one_reply(frontend, tmp_path):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    uploaded = (await frontend.http.post("/artifacts", content=archive.getvalue())).json()
    content = "a line of text\n" * 80_000
    goal = frontend.script([call("write_file", path="empty", content=content), DONE])
    outcome = (
        await frontend.http.post("/run-task", json={"goal": goal, "workspace": uploaded})
    ).json()

    assert "diff" not in outcome["patch"]
    patch = await frontend.http.get(f"/tasks/{outcome['task_id']}/patch")
    assert await apply_patch(patch.content, {"empty": ""}, tmp_path) == {"empty": content.encode()}
    path = f"/artifacts/{uploaded['artifact_id']}"
    assert (await frontend.http.get(path)).content == archive.getvalue()
    assert (await frontend.http.get(path, headers=STRANGER)).status_code == 404


async def test_a_long_answer_comes_whole(frontend):
    text = "word " * 250_000
    reply = await frontend.http.post("/run-task", json={"goal": frontend.script([{"text": text}])})

    assert reply.json()["output"].strip() == text.strip()


async def test_governance_notes_come_whole_and_in_order(frontend):
    notes = ["First.", 'A "second" one.', "Third."]
    turns = [call("governance_note", proposal_id="dao/7", note=note) for note in notes]
    request = {"goal": frontend.script([*turns, DONE]), "tools": ["governance_note"]}
    await frontend.http.post("/run-task", json=request)

    for query in ("", "?page_size=1"):
        reply = await frontend.http.get(f"/governance-notes/dao/7{query}")
        assert reply.json() == {"proposal_id": "dao/7", "notes": notes}
    unseen = await frontend.http.get("/governance-notes/dao/7", headers=STRANGER)
    assert unseen.json() == {"proposal_id": "dao/7", "notes": []}


async def test_a_task_is_started_steered_answered_listed_and_deleted(frontend, api):
    path = await frontend.start(ASKS, labels={"team": "a b"}, **LOOKUP)
    needed = (await frontend.task_with(path, "pending_inputs"))["pending_inputs"][0]

    assert refusal(await frontend.http.get(f"{path}/patch")) == (400, "TASK_NOT_FINISHED")
    assert (await frontend.http.post(f"{path}/steer", json={"text": "Be brief."})).json() == {}
    answer = {"call_id": needed["call_id"], "output": "seven"}
    assert (await frontend.http.post(f"{path}/answer", json=answer)).status_code == 200
    task = await frontend.task_with(path, "result")
    told = json.dumps(frontend.stack.model.requests_for(task["goal"])[-1])
    assert "Be brief." in told and "seven" in told
    listed = await frontend.http.get(
        "/tasks", params={"labels[team]": "a b", "status": "succeeded"}
    )
    assert [each["id"] for each in listed.json()["tasks"]] == [task["id"]]
    assert_described(api, "ListTasksResponse", listed.json())
    assert (await frontend.http.get(f"{path}/patch")).content == b""
    await frontend.http.delete(path)
    assert refusal(await frontend.http.get(path)) == (404, "TASK_NOT_FOUND")


async def test_hanging_up_stops_no_task_and_a_repeat_finds_it(frontend):
    paused = PausedTurn()
    request = {"goal": frontend.script([paused.turn]), "request_id": "hung-up"}
    waiting = asyncio.create_task(frontend.http.post("/run-task", json=request))
    await paused.asked.wait()
    waiting.cancel()
    paused.released.set()

    assert (await frontend.http.post("/run-task", json=request)).json()["status"] == "success"
    assert len(frontend.stack.model.requests_for(request["goal"])) == 1
    other = await frontend.http.post("/tasks", json=request | {"goal": "Another."})
    assert refusal(other) == (409, "REQUEST_ID_REUSED")


async def test_events_resume_after_the_last_event_id(frontend, api):
    request = {"goal": frontend.script([{"text": "One.\n\nid: 9\r\ndata: two"}])}
    reply = await frontend.http.post(
        "/run-task", json=request, headers={"accept": "text/event-stream"}
    )
    events = server_sent(reply.text)
    stored = [event for event in events if "id" in event]

    assert [int(event["id"]) for event in stored] == list(range(1, len(stored) + 1))
    assert (events[0]["event"], events[-1]["event"]) == ("started", "finished")
    for event in events:
        assert_described(api, "Event", event["data"])
    url = f"/tasks/{events[0]['data']['task_id']}/events?after_sequence=0"

    async def after(position):
        return await frontend.http.get(url, headers={"last-event-id": position})

    assert server_sent((await after("1")).text) == stored[1:]
    assert (await after(stored[-1]["id"])).status_code == 204
    assert refusal(await after("99")) == (400, "SEQUENCE_TOO_HIGH")
    assert refusal(await after("one")) == (400, "BAD_REQUEST")


async def test_a_quiet_stream_is_kept_alive_until_its_task_is_cancelled(frontend):
    path = await frontend.start(ASKS, **LOOKUP)
    text = ""
    async with frontend.http.stream("GET", f"{path}/events") as reply:
        async for piece in reply.aiter_text():
            text += piece
            if text.count(": keep-alive") > 1:
                await frontend.http.post(f"{path}/cancel")

    result = server_sent(text)[-1]["data"]["finished"]["result"]
    assert result["status"] == "TASK_STATUS_CANCELLED"


async def test_run_command_streams_output_and_the_exit(frontend):
    script = "cat - a; printf '\\303'; sleep 0.2; printf '\\274'; exit 3"  # ü, in two pieces
    request = {"command": script, "stdin_text": "x", "text_files": {"a": "é"}}
    *output, last = server_sent((await frontend.http.post("/run-command", json=request)).text)

    assert "".join(piece["data"]["stdout_text"] for piece in output) == "xéü"
    assert last["data"]["exit"]["code"] == 3
    assert refusal(await frontend.http.post("/run-command")) == (400, "BAD_COMMAND")


async def test_a_browser_follows_and_answers_over_a_websocket(frontend):
    path = await frontend.start([bash("echo hi"), DONE], permission_mode="ask")
    frames, protocols = [], ["workcell", f"bearer.{TOKEN}"]
    async with socket_to(frontend, path, subprotocols=protocols, origin=ORIGIN) as socket:
        async for text in socket:
            frames.append(json.loads(text))
            if needed := frames[-1].get("event", {}).get("input_needed"):
                await socket.send("not JSON")
                await socket.send(json.dumps({"steer": {"text": " "}}))
                answer = {"call_id": needed["call_id"], "approve": True}
                await socket.send(json.dumps({"answer": answer}))

    replies = [f.get("done") or f["error"]["reason"] for f in frames if "event" not in f]
    assert replies == ["BAD_JSON", "BAD_REQUEST", "answer"]
    assert frames[-1]["event"]["finished"]["result"]["trace"][0]["output"].strip() == "hi"
    assert (socket.subprotocol, socket.close_code) == ("workcell", 1000)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({}, 401),
        ({"subprotocols": ["workcell", "bearer.wrong"]}, 401),
        ({"additional_headers": HEADERS, "origin": "https://other.example.com"}, 403),
        ({"additional_headers": STRANGER}, 404),
    ],
)
async def test_a_websocket_is_refused_at_its_handshake(frontend, options, status):
    path = await frontend.start([DONE])
    with pytest.raises(InvalidStatus) as refused:
        await socket_to(frontend, path, **options)

    assert refused.value.response.status_code == status


def test_the_description_has_every_schema_that_it_refers_to(api):
    named = set(re.findall(r'"#/components/schemas/([\w.]+)"', json.dumps(api)))

    assert {"RunTaskRequest", "Outcome", "sandbox.Exit"} <= named
    assert named <= api["components"]["schemas"].keys()
    fields = api["components"]["schemas"]["RunTaskRequest"]["properties"]
    assert all(field["description"] for field in fields.values())


@pytest.mark.parametrize(
    ("body", "reason", "hint"),
    [
        (b"", "EMPTY_GOAL", "goal"),
        (b"goal=x", "BAD_JSON", "line 1"),
        (b"[]", "BAD_JSON", "object"),
        (b"\xff\xff\xff", "BAD_JSON", "JSON"),
        (b"[" * 100_000, "BAD_JSON", "JSON"),
        (b'{"goal": "x", "output_schema": {"const": NaN}}', "BAD_JSON", "NaN"),
        (b'{"goal": "x", "output_schema": {"const": 1e999}}', "BAD_REQUEST", "range"),
        (b'{"goal": "x", "check": ["make"]}', "BAD_REQUEST", "checks"),
        (b'{"goal": "x", "checks": "make"}', "BAD_REQUEST", "a list"),
        (b'{"goal": 7}', "BAD_REQUEST", "goal"),
        (b'{"goal": "\\ud800"}', "BAD_REQUEST", "surrogate"),
        (b'{"goal": "x", "permission_mode": true}', "BAD_REQUEST", "read_only"),
        (b'{"goal": "x", "workspace": {"files": {"a": "print(1)"}}}', "BAD_REQUEST", "text_files"),
        (b'{"workspace": {"files": {"a": ""}, "text_files": {"a": ""}}}', "BAD_REQUEST", "repeats"),
    ],
    ids=lambda value: value[:40],
)
async def test_a_bad_body_is_refused_with_its_cause(frontend, body, reason, hint):
    reply = await frontend.http.post("/run-task", content=body)

    assert refusal(reply) == (400, reason)
    assert hint in reply.json()["error"]["message"]


async def test_a_body_saved_on_windows_works_like_a_clean_one(frontend):
    text = json.dumps({"goal": frontend.script([DONE])}, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        reply = await frontend.http.post("/run-task", content=text.encode(encoding))
        assert reply.json()["status"] == "success"


@pytest.mark.parametrize("path", ["/run-task", "/mcp", "/a2a"])
async def test_a_body_past_the_limit_is_refused_before_it_is_sent(frontend, path):
    url = httpx.URL(frontend.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {TOKEN}\r\n"
    writer.write(f"{head}content-length: {MAX_REQUEST_BYTES + 1}\r\n\r\n".encode())

    assert b" 413 " in await reader.readline()
    writer.close()


async def test_only_an_upload_may_pass_the_limit(frontend):
    async def pieces():
        for _ in range(33):
            yield bytes(MAX_REQUEST_BYTES // 32)

    assert refusal(await frontend.http.post("/tasks", content=pieces())) == (413, "BODY_TOO_LARGE")
    artifact_id = (await frontend.http.post("/artifacts", content=pieces())).json()["artifact_id"]
    assert (await frontend.http.delete(f"/artifacts/{artifact_id}")).status_code == 200


async def test_only_listed_origins_are_served(frontend):
    async def preflight(origin):
        asked = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        reply = await frontend.http.options("/run-task", headers=asked)
        return reply.headers.get("access-control-allow-origin")

    assert (await preflight(ORIGIN), await preflight(f"{ORIGIN}.example.org")) == (ORIGIN, None)
    missing = await frontend.http.get("/tasks/none", headers={"origin": ORIGIN})
    assert (missing.status_code, missing.headers["access-control-allow-origin"]) == (404, ORIGIN)
    other = await frontend.http.get("/tasks", headers={"origin": "null"})
    assert refusal(other) == (403, "ORIGIN_NOT_ALLOWED")


async def test_metrics_are_for_the_operator(frontend):
    assert "python_info" in (await frontend.http.get("/metrics")).text
    assert refusal(await frontend.http.get("/metrics", headers=STRANGER)) == (403, "OPERATOR_ONLY")


async def test_a_wrong_path_or_method_is_an_error_like_any_other(frontend):
    assert refusal(await frontend.http.get("/task")) == (404, "NO_ROUTE")
    assert refusal(await frontend.http.get("/run-task")) == (405, "NO_ROUTE")
