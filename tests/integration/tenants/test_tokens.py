"""Tenants' tokens, from `workcell token` to their revocation, and the audit log."""

import asyncio
import json
import time

import pytest

from tests.integration.frontends.support import examples, server_sent, typed
from tests.integration.tenants.support import Tenant, audit
from tests.support import command
from tests.support.sandboxes import Stub, create, private_service, refused
from tests.support.services import TOKEN, eventually
from tests.support.stack import DONE, bash, call, refusal
from workcell._server.auth import Authenticator
from workcell._server.tokens import TokenFile, TokenList, TokenOwner, token_hash
from workcell._tenant_limits import TENANT_HEADER
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, InvalidArgumentError, UnavailableError
from workcell.sandbox import v1 as sandbox_pb
from workcell.settings import Settings

LISTING = sandbox_pb.ListSandboxesRequest()


async def test_the_pages_commands_serve_a_sandbox_service_that_is_alone(stack, tmp_path):
    async with private_service(tmp_path) as (service, operator):
        script = typed(examples("operate/tenants.md", "sh")[0])
        secret, revoked, _, *rows = (
            await command.run(*script, env=service.environment)
        ).out.splitlines()
        stub, late = (Tenant(stack, "", "", t).on(operator.channel) for t in (secret, revoked))
        box = await create(stub)
        for tenant, seen in (("acme", [box.id]), ("operator", [])):
            listed = await Stub(operator.channel, tenant).ListSandboxes(LISTING)
            assert [each.id for each in listed.sandboxes] == seen
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            await late.ListSandboxes(LISTING)
        again = await command.run(*typed("workcell token create acme-ci"), env=service.environment)

    assert (again.code, again.out) == (2, "") and "has had the name acme-ci" in again.err
    assert [row.split()[:2] for row in rows] == [["acme", "acme"], ["acme-ci", "acme"]]
    assert [len(row.split()) for row in rows] == [4, 6]  # the second has a time of revocation
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert secret.encode() not in path.read_bytes(), path


@pytest.mark.parametrize("name", ["operator", "Acme", "a b", "a\n", "x" * 64])
async def test_a_tenants_name_is_checked(operator, name):
    with pytest.raises(InvalidArgumentError, match="can't name a token or a tenant"):
        await operator.tenant(name)


async def test_a_tenants_tokens_share_its_tasks_and_name_no_other_tenant(frontend, operator):
    first = await operator.tenant()
    second = await operator.tenant(first.name)
    task = await first.agent.run([DONE])
    assert (await second.agent.rpc("GetTask", task_id=task.id)).task.id == task.id

    for other in ("operator", "another"):
        second.agent.metadata = (*first.agent.metadata, (TENANT_HEADER, other))
        assert (await refusal(second.agent.rpc("ListTasks"))).reason == "NOT_YOUR_TENANT"
        with refused("PERMISSION_DENIED", "NOT_YOUR_TENANT"):
            await second.on(first.sandboxes.channel).ListSandboxes(LISTING)
    wanted = {"token": first.token_name, "reason": "NOT_YOUR_TENANT"}
    await eventually(lambda: len(audit(frontend.agent, **wanted)) == 2)


async def test_revocation_ends_open_streams_on_every_front_end_and_no_task(frontend, operator):
    tenant = await operator.tenant()
    successor = await operator.tenant(tenant.name)
    task = tenant.agent.start([call("ask"), DONE], client_tools=[pb.ClientTool(name="ask")])
    needed = await task.until("input_needed")
    quiet, loud = (
        tenant.sandboxes.Exec(sandbox_pb.ExecRequest(command=f"echo up; {script}"))
        for script in ("sleep 100", "while :; do echo more; sleep 0.01; done")
    )
    await asyncio.gather(quiet.read(), loud.read())
    upload = tenant.agent.stub.UploadArtifact(metadata=tenant.agent.metadata)
    await upload.write(pb.UploadArtifactRequest(data=b"half"))

    async def drain(stream):
        while await stream.read():
            pass

    async with frontend.http.stream(
        "GET", f"/tasks/{task.id}/events", headers=tenant.headers
    ) as sse:
        await operator.revoke(tenant)
        await sse.aread()
    last = server_sent(sse.text)[-1]
    assert (last["event"], last["data"]["error"]["reason"]) == ("error", "BAD_TOKEN")
    for call_under_way in (task.finish(), drain(quiet), drain(loud), upload):
        assert (await refusal(call_under_way)).reason == "BAD_TOKEN"

    await successor.agent.rpc("AnswerToolCall", task_id=task.id, call_id=needed.call_id, output="7")
    (await successor.agent.watch(task.id).finish()).assert_succeeded()


def test_an_emptied_token_file_stops_a_start(tmp_path):
    (tmp_path / "token").write_text("\n")
    settings = Settings(data_dir=tmp_path)
    with pytest.raises(ConfigurationError, match="is empty"):
        Authenticator(settings.operator_token(), TokenFile(settings.token_list_path()))


async def test_a_list_of_tokens_that_is_stale_or_broken_lets_nobody_in(tmp_path):
    path, holder = tmp_path / "tokens.json", TokenOwner(name="ci", tenant="acme")
    tokens = TokenFile(path)

    def write(expires):
        path.write_text(
            TokenList(by_hash={token_hash("t"): holder}, expires=expires).model_dump_json()
        )

    assert await tokens.find("t") is None
    write(time.time() + 1000)
    assert await tokens.find("t") == holder
    for spoil in (lambda: write(1), lambda: path.write_text("{")):
        spoil()
        with pytest.raises(UnavailableError):
            await tokens.find("t")


async def test_the_audit_log_has_who_what_and_the_outcome_but_no_content(frontend, operator):
    tenant = await operator.tenant()
    task = await tenant.agent.run([bash("echo plaintext"), DONE], secrets=["hunter2-secret"])
    await refusal(tenant.agent.rpc("GetTask", task_id=f"a\n{tenant.token} {TOKEN}"))
    idle = {"goal": frontend.script([DONE])}
    headers = tenant.headers | {"x-forwarded-for": "192.0.2.1"}
    started = await frontend.http.post("/tasks", json=idle, headers=headers)
    await frontend.http.get("/tasks", headers={"authorization": "Bearer a-wrong-token"})

    await eventually(lambda: len(audit(frontend.agent, tenant=tenant.name)) == 4)
    records = audit(frontend.agent, token=tenant.token_name, tenant=tenant.name)
    assert sorted((each["method"], each["code"], each["task_id"]) for each in records) == [
        ("GetTask", "NOT_FOUND", "a\n[secret] [secret]"),
        ("RunTask", "OK", task.id),
        ("RunTask", "OK", started.json()["task_id"]),
        ("RunTask", "OPEN", task.id),
    ]
    (shown,), (missed,) = (
        examples("operate/tenants.md", "json"),
        [r for r in records if r.get("reason")],
    )
    assert list(json.loads(shown)) == list(missed)
    assert all("127.0.0.1:" in each["peer"] for each in records)
    await eventually(lambda: audit(frontend.agent, token=None, method="", reason="BAD_TOKEN"))
    sandbox = frontend.stack.sandbox
    (ran,) = audit(sandbox, task_id=task.id, method="Exec", code="OK")
    assert (ran["token"], ran["tenant"]) == ("operator", tenant.name)
    assert audit(sandbox, method="CreateSandbox", sandbox_id=ran["sandbox_id"])
    written = str(audit(frontend.agent) + audit(sandbox))
    for private in (task.goal, "plaintext", "hunter2", tenant.token, TOKEN, "a-wrong-token"):
        assert private not in written
