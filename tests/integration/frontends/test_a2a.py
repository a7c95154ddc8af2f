"""The A2A agent, through the official client."""

import json
import uuid

import httpx
import pytest
from a2a import types as a2a
from a2a.client import ClientConfig, create_client
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict

from tests.integration.frontends.support import (
    ASKS,
    FILES,
    FIX,
    FIX_AND_TEST,
    FIXED,
    LOOKUP,
    STRANGER,
    TESTS,
    UNITTEST,
    PausedTurn,
)
from tests.support.stack import DONE, apply_patch, bash, call

STATE = a2a.TaskState


async def connect(frontend, http=None, **options):
    return await create_client(
        frontend.url, ClientConfig(httpx_client=http or frontend.http, **options)
    )


def message(text, *parts, options=None, **fields):
    sent = a2a.Message(
        **{"message_id": uuid.uuid4().hex} | fields,
        role=a2a.Role.ROLE_USER,
        parts=[a2a.Part(text=text), *parts],
        metadata={"workcell": options or {}},
    )
    return a2a.SendMessageRequest(message=sent)


async def send(client, request):
    return [reply async for reply in client.send_message(request)]


@pytest.fixture
async def streaming(frontend):
    return await connect(frontend)


@pytest.fixture
async def blocking(frontend):
    return await connect(frontend, streaming=False)


async def test_the_card_needs_no_token_and_says_that_calls_do(frontend):
    reply = await frontend.http.get("/.well-known/agent-card.json", headers={"authorization": ""})
    card = reply.json()

    assert card["supportedInterfaces"][0]["url"] == f"{frontend.url}/a2a"
    again = await frontend.http.get(reply.url, headers={"if-none-match": reply.headers["etag"]})
    assert again.status_code == 304
    assert card["securitySchemes"]["token"]["httpAuthSecurityScheme"]["scheme"] == "bearer"


async def test_a_task_streams_its_progress_and_ends_with_its_patch(frontend, streaming, tmp_path):
    file = a2a.Part(filename="calc.py", raw=FILES["calc.py"].encode())
    logo = a2a.Part(filename="logo.svg", raw=b"<svg/>", media_type="image/svg+xml")
    request = message(frontend.script(FIX), file, logo, context_id="task_of_the_callers_own")
    first, *rest, last = await send(streaming, request)

    assert rest[0].status_update.status.message.parts[0].text == "edit_file calc.py"
    assert last.status_update.status.state == STATE.TASK_STATE_COMPLETED
    answer, patch = [r.artifact_update.artifact for r in rest if r.HasField("artifact_update")]
    assert answer.parts[0].text == "Done."
    assert await apply_patch(patch.parts[0].raw, FILES, tmp_path) == FIXED
    task = await streaming.get_task(a2a.GetTaskRequest(id=first.task.id))
    assert (task.context_id, list(task.artifacts)) == (first.task.context_id, [answer, patch])


async def test_a_follow_up_goes_on_from_its_context_and_is_safe_to_repeat(frontend, blocking):
    big = call("write_file", path="big", content="a line of text\n" * 10_000)
    (first,) = await send(blocking, message(frontend.script([big, DONE])))
    context = {"context_id": first.task.context_id}
    request = message(frontend.script([bash("echo more >small"), DONE]), **context)
    (second,), (again,) = await send(blocking, request), await send(blocking, request)

    assert second.task.id == again.task.id != first.task.id
    patch = await frontend.http.get(second.task.artifacts[-1].parts[0].url)
    assert "+++ b/big" in patch.text and "+++ b/small" in patch.text
    listed = await blocking.list_tasks(a2a.ListTasksRequest(**context))
    assert [task.id for task in listed.tasks] == [second.task.id, first.task.id]
    with pytest.raises(errors.UnsupportedOperationError, match="contextId"):
        await send(blocking, message("More.", task_id=first.task.id))
    log = a2a.Part(filename="error.log", raw=b"Oh no.")
    with pytest.raises(errors.InvalidParamsError, match="whole workspace"):
        await send(blocking, message(frontend.script([DONE]), log, **context))


async def test_a_list_is_counted_and_ordered_by_the_last_change_of_status(frontend, blocking):
    context = {"context_id": uuid.uuid4().hex}
    earlier = (await frontend.stack.run([DONE])).id
    apart = {"reference_task_ids": [earlier], **context}
    (waiting,) = await send(blocking, message(frontend.script(ASKS), options=LOOKUP, **apart))
    (quick,) = await send(blocking, message(frontend.script([DONE]), **apart))
    (answered,) = await send(blocking, message("seven", task_id=waiting.task.id))

    async def listed(**fields):
        page = await blocking.list_tasks(a2a.ListTasksRequest(**context, **fields))
        return [task.id for task in page.tasks], page.total_size, page.next_page_token

    times = [each.task.status.timestamp.ToNanoseconds() for each in (waiting, quick, answered)]
    assert 0 < times[0] < times[1] < times[2]
    *first, token = await listed(page_size=1)
    assert first == [[waiting.task.id], 2]
    assert await listed(page_size=1, page_token=token) == ([quick.task.id], 2, "")
    since = answered.task.status.timestamp
    assert await listed(status_timestamp_after=since) == ([waiting.task.id], 1, "")


@pytest.mark.parametrize(
    "params",
    [
        {"pageSize": 0},
        {"pageSize": 150},
        {"historyLength": -5},
        {"status": "TASK_STATE_RUNNING"},
        {"pageToken": "made-up"},
    ],
)
async def test_a_list_refuses_what_the_specification_rules_out(frontend, params):
    request = {"jsonrpc": "2.0", "id": 1, "method": "ListTasks", "params": params}
    reply = await frontend.http.post("/a2a", json=request, headers={"a2a-version": "1.0"})

    assert reply.json()["error"]["code"] == -32602


async def test_a_task_from_another_front_end_is_a_context(frontend, blocking):
    earlier = await frontend.stack.run([DONE])
    await send(blocking, message(goal := frontend.script([DONE]), context_id=earlier.id))

    assert earlier.goal in json.dumps(frontend.stack.model.requests_for(goal)[-1])


async def test_only_a_plain_yes_approves(frontend, streaming):
    goal = frontend.script([bash("echo 1 >one"), bash("echo 2 >two"), DONE])
    first, *_, last = await send(streaming, message(goal, options={"permission_mode": "ask"}))
    status = last.status_update.status
    assert status.state == STATE.TASK_STATE_INPUT_REQUIRED
    assert MessageToDict(status.message.parts[1].data)["preview"] == "echo 1 >one"

    *_, last = await send(streaming, message("yes, but not like that", task_id=first.task.id))
    assert "echo 2 >two" in last.status_update.status.message.parts[0].text
    *_, patch, last = await send(streaming, message("Approve.", task_id=first.task.id))

    assert last.status_update.status.state == STATE.TASK_STATE_COMPLETED
    diff = patch.artifact_update.artifact.parts[0].raw
    assert b"b/two" in diff and b"b/one" not in diff


async def test_a_yes_that_is_sent_again_approves_nothing_more(frontend, blocking):
    paused = PausedTurn(bash("echo 1 >one"))
    goal = frontend.script([paused.turn, bash("echo 2 >two"), DONE])
    start = message(goal, options={"permission_mode": "ask"})
    start.configuration.return_immediately = True
    task_id = (await send(blocking, start))[0].task.id
    steering, approval = (message("yes", task_id=task_id) for _ in range(2))
    steering.configuration.return_immediately = True
    await send(blocking, steering)
    paused.released.set()
    await frontend.task_with(f"/tasks/{task_id}", "pending_inputs")

    replies = [(await send(blocking, each))[0] for each in (steering, approval, approval)]
    await blocking.cancel_task(a2a.CancelTaskRequest(id=task_id))

    asked = [MessageToDict(each.task.status.message.parts[1].data)["preview"] for each in replies]
    assert asked == ["echo 1 >one", "echo 2 >two", "echo 2 >two"]


async def test_a_running_task_is_steered_watched_and_cancelled(frontend, blocking, streaming):
    paused = PausedTurn()
    request = message(frontend.script([paused.turn]))
    request.configuration.return_immediately = True
    task_id = (await send(blocking, request))[0].task.id
    steering = message("Be brief.", task_id=task_id)
    steering.configuration.return_immediately = True
    await send(blocking, steering)
    watching = streaming.subscribe(a2a.SubscribeToTaskRequest(id=task_id))
    assert (await anext(watching)).task.id == task_id

    cancelled = await blocking.cancel_task(a2a.CancelTaskRequest(id=task_id))
    paused.released.set()

    last = [update async for update in watching][-1]
    assert cancelled.status.state == last.status_update.status.state == STATE.TASK_STATE_CANCELED
    with pytest.raises(errors.TaskNotCancelableError):
        await blocking.cancel_task(a2a.CancelTaskRequest(id=task_id))


async def test_watchers_of_a_waiting_task_see_the_same_updates_to_its_end(
    frontend, blocking, streaming
):
    (waiting,) = await send(blocking, message(frontend.script(ASKS), options=LOOKUP))
    request = a2a.SubscribeToTaskRequest(id=waiting.task.id)
    watchers = [streaming.subscribe(request) for _ in range(2)]
    firsts = [(await anext(each)).task for each in watchers]
    await send(blocking, message("seven", task_id=waiting.task.id))
    one, other = [[update async for update in each] for each in watchers]

    assert firsts[0].status.message == firsts[1].status.message == waiting.task.status.message
    assert one == other and one[-1].status_update.status.state == STATE.TASK_STATE_COMPLETED


async def test_another_tenant_sees_neither_a_task_nor_its_context(frontend, blocking):
    secret = frontend.script([DONE])
    task = (await send(blocking, message(secret)))[0].task
    async with httpx.AsyncClient(headers=STRANGER, timeout=90, trust_env=False) as http:
        stranger = await connect(frontend, http, streaming=False)
        with pytest.raises(errors.TaskNotFoundError):
            await stranger.get_task(a2a.GetTaskRequest(id=task.id))
        with pytest.raises(errors.TaskNotFoundError):
            await send(stranger, message("Go on.", reference_task_ids=[task.id]))
        await send(stranger, message(goal := frontend.script([DONE]), context_id=task.context_id))

    assert secret not in json.dumps(frontend.stack.model.requests_for(goal)[-1])


async def test_refusals_keep_their_reason(streaming):
    with pytest.raises(errors.InvalidParamsError) as refused:
        await send(streaming, message(" "))
    assert refused.value.data["reason"] == "EMPTY_GOAL"
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await send(streaming, message("Read it.", a2a.Part(url="https://example.com/a")))


async def test_a_message_for_a_task_in_another_context_is_refused(frontend, blocking):
    (waiting,) = await send(blocking, message(frontend.script(ASKS), options=LOOKUP))
    question = MessageToDict(waiting.task.status.message.parts[1].data)
    named = {"task_id": waiting.task.id}
    with pytest.raises(errors.InvalidParamsError, match="contextId"):
        await send(blocking, message("six", context_id="another", **named))
    (done,) = await send(blocking, message("seven", context_id=waiting.task.context_id, **named))

    assert question["callId"] and question["input"] == {"key": 7}
    assert MessageToDict(done.task.metadata)["usage"]["promptTokens"] > 0


async def test_an_id_that_comes_again_with_other_content_starts_a_task_once(frontend, blocking):
    one, two = (message(frontend.script([DONE]), message_id="1") for _ in range(2))
    tasks = [(await send(blocking, request))[0].task for request in (one, two, two, one)]

    assert tasks[0].id == tasks[3].id != tasks[1].id == tasks[2].id
    assert tasks[0].context_id != tasks[1].context_id


@pytest.mark.parametrize("path", ["/a2a", "/a2a/"])
@pytest.mark.parametrize(
    ("fields", "content_type", "code"),
    [
        ('"id": 1, "method": "GetTask", "params": {"id": "none"}', "application/json", -32001),
        (r'"id": "\ud800", "method": "GetTask"', "application/json", -32700),
        (r'"id": 1, "method": "tasks/get", "params": {"id": "\udc00"}', "application/json", -32700),
        ('"id": 1e999, "method": "GetTask"', "application/json", -32700),
        ('"id": 1, "method": "Nothing"', "application/json", -32601),
        ("words", "text/plain", -32005),
    ],
)
async def test_a_bad_request_gets_json_rpcs_own_error(frontend, path, fields, content_type, code):
    headers = {"a2a-version": "1.0", "content-type": content_type}
    reply = await frontend.http.post(
        path, content=f'{{"jsonrpc": "2.0", {fields}}}', headers=headers
    )

    assert (reply.status_code, reply.json()["error"]["code"]) == (200, code)


async def test_a_client_of_version_0_3_is_served(frontend):
    parts = [{"kind": "text", "text": frontend.script([DONE])}]
    params = {"message": {"messageId": "old", "role": "user", "parts": parts}}
    request = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": params}
    reply = await frontend.http.post("/a2a", json=request, headers={"a2a-version": "0.3"})
    task = reply.json()["result"]

    assert task["status"]["state"] == "completed"
    assert task["artifacts"][0]["parts"][0]["text"] == "Done."


async def test_a_restart_cuts_streams_and_loses_no_waiting_task(frontend, blocking):
    (waiting,) = await send(blocking, message(goal := frontend.script(ASKS), options=LOOKUP))
    async with frontend.http.stream("GET", f"/tasks/{waiting.task.id}/events") as events:
        code = await frontend.agent.stop()
        await frontend.agent.start()
        await frontend.read_url()
        with pytest.raises(httpx.TransportError):
            await events.aread()
    (done,) = await send(blocking, message("seven", task_id=waiting.task.id))

    assert (code, done.task.status.state) == (0, STATE.TASK_STATE_COMPLETED)
    assert done.task.context_id == waiting.task.context_id
    assert "seven" in json.dumps(frontend.stack.model.requests_for(goal)[-1])


async def test_a_task_says_what_the_tests_did_and_why_it_is_unverified(frontend, blocking):
    files = [a2a.Part(filename=name, raw=text.encode()) for name, text in (FILES | TESTS).items()]
    fix = message(frontend.script(FIX_AND_TEST), *files, options={"checks": [UNITTEST]})
    (fixed,) = await send(blocking, fix)
    (idle,) = await send(blocking, message(frontend.script([DONE]), options={"checks": ["true"]}))

    facts = MessageToDict(fixed.task.metadata)
    assert (facts["verified"], facts["changedTests"]) == (True, ["test_more.py"])
    assert len(facts["checks"][0]["tests"]["fixed"]) == 1
    assert "Nothing changed" in idle.task.metadata["unverifiedReason"]
