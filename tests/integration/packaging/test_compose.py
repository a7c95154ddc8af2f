"""`make test-compose`: the compose stack, built and brought up for real."""

import json
import shutil

import httpx
import pytest
from google.protobuf.json_format import ParseDict

import workcell
from tests.integration.packaging.compose import BUILD_SECONDS, FIX, KEY, Compose
from tests.integration.previews.support import visitor
from tests.support import command
from tests.support.services import ROOT
from tests.support.stack import DONE, bash
from workcell.agent import v1 as pb

SCRIPT = {"turns": [bash("echo hello > greeting; id -un"), DONE], "scripts": [FIX]}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(BUILD_SECONDS)]


@pytest.fixture(scope="module")
async def compose(tmp_path_factory):
    async with Compose(tmp_path_factory.mktemp("compose"), SCRIPT).up() as running:
        yield running


async def grpcurl(compose, method, request):
    token = await compose("exec", "-T", "agent", "cat", "/data/token")
    ended = await command.run(
        *("grpcurl", "-plaintext", "-H", f"authorization: Bearer {token}"),
        *("-d", json.dumps(request)),
        await compose("port", "agent", "50051"),
        f"workcell.agent.v1.AgentService/{method}",
    )
    assert ended.code == 0, ended.err
    replies = json.loads("[" + ended.out.replace("}\n{", "},{") + "]")
    return [ParseDict(reply, getattr(pb, f"{method}Response")()) for reply in replies]


async def test_grpcurl_runs_a_task_by_reflection_alone_and_it_outlives_a_restart(compose):
    request = {"goal": "Write a greeting", "checks": ["grep hello greeting"]}
    last = (await grpcurl(compose, "RunTask", request))[-1].event
    result = last.finished.result
    assert result.verified and result.patch.changed_files == ["greeting"]
    assert result.trace[0].output.strip() == "sandbox"

    await compose("up", "--wait", "--force-recreate", "agent", "sandbox")
    [reply] = await grpcurl(compose, "GetTask", {"task_id": last.task_id})
    assert reply.task.result == result


async def test_the_pages_example(compose, tmp_path):
    project = shutil.copytree(ROOT / "examples/demo/project", tmp_path / "project")
    assert "Succeeded, verified" in await compose.follow("deploy", 2, cwd=project)


async def test_the_agent_offers_http_mcp_and_a2a(compose):
    token = await compose("exec", "-T", "agent", "cat", "/data/token")
    url = f"http://{await compose('port', 'agent', '8080')}"
    headers = {"authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(
        base_url=url, headers=headers, timeout=90, trust_env=False
    ) as http:
        outcome = (await http.post("/run-task", json={"goal": "Write a greeting"})).json()
        assert "+hello" in outcome["patch"]["diff_text"]
        assert (await http.get("/mcp")).status_code == 405
        assert (await http.get("/.well-known/agent-card.json")).json()["name"] == "Workcell"


RUN_IN_A_SANDBOX = """
import asyncio, sys, workcell
async def main():
    async with workcell.SandboxClient("sandbox:50052", token=sys.argv[1], plaintext=True) as client:
        try:
            print((await client.run("echo served")).stdout.decode())
        except workcell.errors.UnauthenticatedError:
            print("refused")
asyncio.run(main())
"""


async def test_a_named_token_works_on_both_services_until_it_is_revoked(compose):
    in_agent = ("exec", "-T", "agent")
    token = await compose(*in_agent, "workcell", "token", "create", "acme")
    url = f"http://{await compose('port', 'agent', '8080')}/run-command"
    headers = {"authorization": f"Bearer {token}"}

    async def use():
        async with httpx.AsyncClient(headers=headers, timeout=90, trust_env=False) as http:
            reply = await http.post(url, json={"command": "true"})
        return reply.status_code, await compose(*in_agent, "python", "-c", RUN_IN_A_SANDBOX, token)

    assert await use() == (200, "served")
    await compose(*in_agent, "workcell", "token", "revoke", "acme")
    assert await use() == (401, "refused")


def test_each_service_has_only_what_it_needs(compose):
    agent, sandbox = (compose.containers()[name] for name in ("agent", "sandbox"))
    assert KEY in json.dumps(agent.attrs) and KEY not in json.dumps(sandbox.attrs)
    assert "docker.sock" in json.dumps(sandbox.attrs) and "docker.sock" not in str(agent.attrs)
    assert {each["HostIp"] for bound in agent.ports.values() for each in bound} == {"127.0.0.1"}
    published = {port: [each["HostIp"] for each in to] for port, to in sandbox.ports.items() if to}
    assert published == {"50053/tcp": ["127.0.0.1"]}  # previews, and not the API
    for container in (agent, sandbox):
        status = container.exec_run("cat /proc/1/status").output.decode()
        assert "Uid:\t10001\t10001" in status and "CapEff:\t0000000000000000" in status
        assert "CERTIFICATE" not in json.dumps(container.image.history())


async def test_the_sandbox_service_runs_alone(tmp_path):
    async with Compose(tmp_path, SCRIPT).up("sandbox-only") as compose:
        assert list(compose.containers()) == ["sandbox-only"]
        assert (await compose.follow("deploy", 3)).splitlines()[-1] == "42"
        inside = ("exec", "-T", "-u", "workcell", "sandbox-only")
        token = await compose(*inside, "workcell", "token", "create", "acme")
        address = await compose("port", "sandbox-only", "50052")
        async with workcell.SandboxClient(address, token=token) as client:
            assert (await client.run("echo $((6 * 7))")).stdout == b"42\n"
            async with client.sandbox() as sandbox, visitor() as http:
                assert (await sandbox.run_code("6 * 7")).text == "42"
                assert (
                    "No server is listening"
                    in (await http.get((await sandbox.preview(1)).url)).text
                )
