"""What a scoped token reaches, and when it ends."""

import base64
import json
import re

import grpc
import pytest
from starlette.routing import WebSocketRoute

import workcell
from agent_service.frontends.app import open_app
from agent_service.frontends.http.middleware import PUBLIC_PATHS
from agent_service.frontends.http.paths import RPCS
from agent_service.settings import HttpSettings
from tests.integration.frontends.support import ASKS, FILES, FIX, LOOKUP, server_sent
from tests.integration.sandbox_frontends.support import (
    bearer,
    id_of,
    output,
    refusal,
    scoped,
    start_echo_server,
    tunnel,
)
from tests.integration.tenants.support import audit
from tests.integration.tenants.walk import attempt, belongings, fields_for, id_paths
from tests.support.services import TOKEN, eventually
from tests.support.stack import DONE, bash
from tests.support.workspace import tar_of
from workcell.errors import PermissionDeniedError
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub

pytestmark = pytest.mark.slow

WATCHING = {"GetTask", "WatchTask", "GetStepDiff"}
READING = set("GetSandbox ReadFile DownloadArchive ListDirectory Glob Grep".split())
USING = (
    "Exec WriteStdin Signal ResizeTerminal RunCode InterruptCode ForwardPort WriteFile EditFile "
    "UploadArchive"
)
ALLOWED = {
    ("task_id", True): WATCHING,
    ("task_id", False): WATCHING | {"SendMessage", "AnswerToolCall", "CancelTask"},
    ("sandbox_id", True): READING,
    ("sandbox_id", False): READING | set(USING.split()),
}


@pytest.fixture(scope="module")
async def owner(operator):
    return await operator.tenant()


@pytest.fixture(scope="module")
async def things(owner):
    """Two of everything, which are the same tenant's."""
    return [(await belongings(owner, memory))[1] for memory in ("one", "two")]


@pytest.mark.parametrize(("field", "read_only"), ALLOWED)
async def test_it_reaches_only_its_own_rpcs_and_id(frontend, http, owner, things, field, read_only):
    own, other = things
    token = await scoped(http, owner.headers, **{field: own[field], "read_only": read_only})

    async def reached(ids):
        names = set()
        for method in RPCS.values():
            for path in list(id_paths(method.input_type)) or [()]:
                fields, metadata = fields_for(method, path, ids), tuple(bearer(token).items())
                _, said = await attempt(frontend.stack.channel, method, fields, metadata)
                if not said.startswith(b"OUT_OF_SCOPE"):
                    names.add(method.name)
        return names

    assert await reached(own) == ALLOWED[field, read_only]
    assert not await reached(other)


async def test_every_route_refuses_it_for_anything_else(http, owner, things):
    own, other = things
    async with open_app(None, HttpSettings()) as app:
        routes = [route for route in app.routes if route.path not in PUBLIC_PATHS]
    for field in ("task_id", "sandbox_id"):
        headers = bearer(await scoped(http, owner.headers, **{field: own[field]}))
        for route in (route for route in routes if not isinstance(route, WebSocketRoute)):
            for verb in route.methods or ["POST"]:
                url = route.path.replace(":path", "").format(**other)
                reply = await http.request(verb, url, headers=headers)
                assert refusal(reply) == (403, "OUT_OF_SCOPE"), (verb, url)


async def test_the_operators_scoped_token_has_none_of_the_operators_rights(http, box):
    headers = bearer(await scoped(http, sandbox_id=id_of(box)))
    assert refusal(await http.get("/metrics", headers=headers)) == (403, "OUT_OF_SCOPE")
    acting = await http.get(box, headers=headers | {"workcell-tenant": "acme"})
    assert refusal(acting) == (403, "NOT_YOUR_TENANT")


async def test_it_cannot_widen_its_sandbox_or_see_its_settings(frontend, http):
    spec = {"env": {"DATABASE": "private-name"}, "labels": {"user": "private-name"}}
    sandbox_id = (await http.post("/sandboxes", json={"spec": spec})).json()["sandbox"]["id"]
    box, token = f"/sandboxes/{sandbox_id}", await scoped(http, sandbox_id=sandbox_id)
    reader = bearer(await scoped(http, sandbox_id=sandbox_id, read_only=True))

    for more in ({"allowed_hosts": ["example.com"]}, {"epoch": 9}, {"user": "root"}):
        reply = await http.post(f"{box}/exec", json={"command": ":"} | more, headers=bearer(token))
        assert refusal(reply) == (403, "OUT_OF_SCOPE") and next(iter(more)) in reply.text
    for url in ("?keep_alive=9999s", "/file?path=/etc/passwd&allow_outside_workspace=true"):
        assert refusal(await http.get(box + url, headers=reader)) == (403, "OUT_OF_SCOPE")
    described = await http.get(box, headers=reader)
    assert described.is_success and "private-name" not in described.text

    async with workcell.SandboxClient(frontend.agent.address, token=token) as client:
        sandbox = await client.connect(sandbox_id)
        await sandbox.write_file("large", bytes(2_000_000))
        process = await sandbox.start("wc -c - large", "count", open_stdin=True)
        await process.write("abc")
        await process.close_stdin()
        assert b"2000003 total" in (await process.wait()).stdout
        with pytest.raises(PermissionDeniedError):
            await client.run("true")  # in a throwaway sandbox
    watched = await http.post(f"{box}/exec", json={"exec_id": "count"}, headers=reader)
    assert "2000003 total" in watched.text
    await http.delete(box)


async def test_a_later_message_cannot_name_another_sandbox(frontend, http, box):
    metadata = tuple(bearer(await scoped(http, sandbox_id=id_of(box))).items())
    messages = [
        sandbox_pb.WriteFileRequest(sandbox_id=id_of(box), path="a", data=b"half"),
        sandbox_pb.WriteFileRequest(sandbox_id="other"),
    ]
    call = SandboxServiceStub(frontend.stack.channel).WriteFile(iter(messages), metadata=metadata)
    with pytest.raises(grpc.aio.AioRpcError):
        await call
    assert refusal(await http.get(f"{box}/file?path=a")) == (404, "FILE_NOT_FOUND")


async def test_it_reads_the_patch_but_no_upload_and_no_secret(frontend, http):
    archive = tar_of({name: text.encode() for name, text in FILES.items()})
    upload = (await http.post("/artifacts", content=archive)).json()["artifact_id"]
    plain = await frontend.start(FIX, workspace={"artifact_id": upload})
    leak = [bash("printf %s%s hunter2 -hunter3 >key"), DONE]
    leaky = await frontend.start(leak, secrets=["hunter2-hunter3"])
    headers, patches = {}, {}
    for task in (plain, leaky):
        patches[task] = (await frontend.task_with(task, "result"))["result"]["patch"]["artifact_id"]
        headers[task] = bearer(await scoped(http, task_id=id_of(task), read_only=True))

    assert "a + b" in (await http.get(f"{plain}/patch", headers=headers[plain])).text
    assert "hunter2-hunter3" in (await http.get(f"{leaky}/patch")).text
    for url, task in [
        (f"/artifacts/{upload}", plain),
        (f"/artifacts/{patches[plain]}", leaky),
        (f"{leaky}/patch", leaky),
    ]:
        assert refusal(await http.get(url, headers=headers[task])) == (403, "OUT_OF_SCOPE")


async def test_expiry_ends_open_streams_and_sockets(frontend, http, box):
    task = await frontend.start(ASKS, **LOOKUP)
    await start_echo_server(http, box)
    for_task = bearer(await scoped(http, task_id=id_of(task), ttl="4s"))
    for_box = await scoped(http, sandbox_id=id_of(box), ttl="4s")

    async with tunnel(frontend, box, for_box) as socket:
        await socket.send(b"open")
        assert await socket.recv() == b"open"
        events = server_sent((await http.get(f"{task}/events", headers=for_task)).text)
        assert json.loads(await socket.recv())["error"]["reason"] == "TOKEN_EXPIRED"

    assert events[0]["event"] == "started"
    assert events[-1]["data"]["error"]["reason"] == "TOKEN_EXPIRED"
    assert refusal(await http.get(task, headers=for_task)) == (401, "TOKEN_EXPIRED")
    await http.post(f"{task}/cancel")


async def test_it_ends_with_the_token_that_made_it_and_no_other(frontend, http, operator):
    first = await operator.tenant()
    second = await operator.tenant(first.name)
    sandbox_id = (await http.post("/sandboxes", headers=first.headers)).json()["sandbox"]["id"]
    box = f"/sandboxes/{sandbox_id}"
    ending, staying = [
        bearer(await scoped(http, each.headers, sandbox_id=sandbox_id)) for each in (first, second)
    ]

    body = {"command": "echo go; sleep 600"}
    async with http.stream("POST", f"{box}/exec", json=body, headers=ending) as reply:
        await operator.revoke(first)
        assert server_sent((await reply.aread()).decode())[-1]["data"]["error"]["code"] == (
            "UNAUTHENTICATED"
        )

    assert refusal(await http.get(box, headers=ending)) == (401, "BAD_TOKEN")
    assert await output(http, box, "echo on", headers=staying) == "on\n"
    line = {"token": second.token_name, "scope": f"sandbox {sandbox_id}", "method": "Exec"}
    await eventually(lambda: audit(frontend.agent, **line))
    await http.delete(box, headers=second.headers)


async def test_it_outlasts_a_restart_but_not_a_new_operators_token(frontend, http, box):
    headers = bearer(await scoped(http, sandbox_id=id_of(box)))
    for operators_token, status in (("another-token", 401), (TOKEN, 200)):
        await frontend.agent.stop()
        frontend.agent.environment["WORKCELL_TOKEN"] = operators_token
        await frontend.agent.start()
        await frontend.read_url()
        assert (await http.get(box, headers=headers)).status_code == status


async def test_an_altered_token_or_one_in_a_url_or_cookie_is_refused(frontend, http, box):
    token = await scoped(http, sandbox_id=id_of(box), read_only=True)
    payload, signature = token.removeprefix("wcs_").split(".")
    claims = base64.urlsafe_b64decode(payload + "==").replace(b":true", b":false")
    widened = f"wcs_{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.{signature}"
    assert widened != token and re.fullmatch(r"[\w.-]+", token)

    for wrong in (widened, token[:-2], f"{token}.", f"wcs_{payload}", "wcs_", "wcs_e30.x"):
        assert refusal(await http.get(box, headers=bearer(wrong))) == (401, "BAD_TOKEN")
    elsewhere = {"authorization": "", "cookie": f"access_token={token}; token={token}"}
    assert (await http.get(f"{box}?access_token={token}", headers=elsewhere)).status_code == 401
    direct = frontend.stack.sandbox_stub.GetSandbox(
        sandbox_pb.GetSandboxRequest(sandbox_id=id_of(box)), metadata=tuple(bearer(token).items())
    )
    assert "agent service" in await direct.details()


async def test_a_bad_request_for_one_is_named(http, box):
    for fields, expected in [
        ({}, (400, "BAD_REQUEST")),
        ({"task_id": "none"}, (404, "TASK_NOT_FOUND")),
        ({"sandbox_id": "none"}, (404, "SANDBOX_NOT_FOUND")),
        *(({"sandbox_id": id_of(box), "ttl": t}, (400, "BAD_REQUEST")) for t in ("0s", "86401s")),
    ]:
        assert refusal(await http.post("/scoped-tokens", json=fields)) == expected


async def test_pages_cannot_use_up_their_backends_calls(http, operator):
    backend = (await operator.tenant("few")).headers
    sandbox_id = (await http.post("/sandboxes", headers=backend)).json()["sandbox"]["id"]
    box, page = (
        f"/sandboxes/{sandbox_id}",
        bearer(await scoped(http, backend, sandbox_id=sandbox_id)),
    )

    async with http.stream("POST", f"{box}/exec", json={"command": "sleep 600"}, headers=page):
        assert refusal(await http.get(box, headers=page)) == (429, "TENANT_OPEN_CALLS")
        assert (await http.delete(box, headers=backend)).status_code == 200
