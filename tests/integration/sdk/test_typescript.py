"""The TypeScript SDK's own tests, on the installed package and real services."""

import re

import pytest
import trustme

from tests.integration.sdk.support import SDK, succeed
from tests.support.services import ServiceProcess
from tests.support.stack import DONE, bash, call

pytestmark = pytest.mark.slow

SCRIPTS = {
    "Count to three": [*(call("count", number=number) for number in range(3)), DONE],
    "Look up x": [call("look_up", key="x"), DONE],
    "Say a lot": [
        *(call("compare"), call("produce"), call("compare"), bash("seq 100000 > numbers")),
        {"text": "12345678\n" * 130_000},
    ],
    "Read src/a": [bash("cat src/a"), DONE],
    "Build it": [bash("mkdir out; touch a.log kept.log out/a made near new top"), DONE],
    "Do nothing": [DONE],
    "Sleep": [bash("sleep 100"), DONE],
    "Take notes": [
        call("governance_note", proposal_id="typescript", note="Seen"),
        call("remember", text="Use npm"),
        DONE,
    ],
}


@pytest.fixture(scope="module", autouse=True)
def scripts(stack):
    stack.model.add_model("scripted/large", window=10_000_000)
    for goal, turns in SCRIPTS.items():
        stack.model.script(goal, turns)


@pytest.mark.parametrize("name", sorted(path.stem for path in SDK.glob("test/*.test.ts")))
async def test_the_installed_package(stack, online, node_project, name):
    report = await succeed(
        *("node", "--test", "--test-reporter=tap", f"test/{name}.js"),
        cwd=node_project,
        AGENT_ADDRESS=stack.agent.address,
        SANDBOX_ADDRESS=stack.sandbox.address,
        KERNEL_ADDRESS=online.sandbox.address,
    )
    assert re.search(r"^# pass [1-9]", report, re.MULTILINE), report


async def test_tls_with_a_clients_certificate(node_project, tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("workcell.example.com")
    pems = {"CA": authority.cert_pem, "CERT": leaf.cert_chain_pems[0], "KEY": leaf.private_key_pem}
    own = {f"WORKCELL_TLS_{name}": tmp_path / name for name in pems}
    for name, pem in pems.items():
        pem.write_to_path(tmp_path / name)
    demanding = {"WORKCELL_TLS_CLIENT_CA": tmp_path / "CA", "WORKCELL_POOL_SIZE": 0}
    service = ServiceProcess("sandbox_service", tmp_path, **own | demanding)
    script = """
        import { SandboxClient } from "workcell";
        const client = new SandboxClient(process.argv[1], { reconnectSeconds: 0 });
        console.log(await client.sandboxes().catch((error) => error.code));
    """
    named = {"WORKCELL_TLS_SERVER_NAME": "workcell.example.com"}

    async def answer(variables):
        program = ["node", "--input-type=module", "--eval", script, service.address]
        return (await succeed(*program, cwd=node_project, **variables)).strip()

    async with service:
        assert await answer(own | named) == "[]"
        assert await answer(own | {"WORKCELL_TLS_SERVER_NAME": "other.example"}) == "UNAVAILABLE"
        assert await answer(named | {"WORKCELL_TLS_CA": tmp_path / "CA"}) == "UNAVAILABLE"
