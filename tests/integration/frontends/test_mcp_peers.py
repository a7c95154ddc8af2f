"""`make test-protocols`: the MCP server, with the protocol's own TypeScript client and suite."""

import json
import re
import shutil

import pytest

from tests.integration.frontends.nginx import nginx
from tests.support import command
from tests.support.services import ROOT, TOKEN, clean_environment
from tests.support.stack import DONE

TOOLS = ROOT / ".tools/protocols"
NODE = TOOLS / "bin/node"
PAST_THE_CLIENTS_TIMEOUT_SECONDS = 63
# A check that calls one of the suite's own tools, or a capability that the server doesn't declare.
NOT_OFFERED = re.compile(r"-32601: Method not found|The tools are run_task|Available tools: run_")

pytestmark = pytest.mark.slow


async def test_calls_return_before_the_typescript_client_gives_up(frontend, tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "node_modules")
    program = shutil.copy(ROOT / "tests/integration/frontends/mcp_client.mjs", tmp_path)
    goal = frontend.script([DONE | {"delay_seconds": PAST_THE_CLIENTS_TIMEOUT_SECONDS}])
    environment = clean_environment(WORKCELL_TOKEN=TOKEN)
    ended = await command.run(
        NODE, program, f"{frontend.url}/mcp", goal, env=environment, seconds=150
    )

    assert ended.code == 0, ended.err
    first, last, ran = json.loads(ended.out).values()
    assert first["status"] == "running" and "get_task" in first["note"]
    assert (last["status"], last["output"]) == ("succeeded", "Done.")
    assert (ran["reason"], ran["stdout"]) == ("timeout", "begun\n")


async def test_the_conformance_suite_passes_for_all_that_is_offered(frontend, tmp_path):
    adding_the_token = (
        f"proxy_pass {frontend.url}; proxy_http_version 1.1; proxy_set_header Host $http_host; "
        f'proxy_set_header Authorization "Bearer {TOKEN}";'
    )
    async with nginx(tmp_path, adding_the_token) as (address,):
        await command.run(
            *(NODE, TOOLS / "node_modules/.bin/conformance", "server", "--suite", "all"),
            *("--url", f"http://{address}/mcp", "--output-dir", tmp_path / "results"),
        )
    files = (tmp_path / "results").glob("*/checks.json")
    checks = [check for path in files for check in json.loads(path.read_text())]
    failed = [check["errorMessage"] for check in checks if check["status"] == "FAILURE"]

    assert [message for message in failed if not NOT_OFFERED.search(message)] == []
    assert (sum(check["status"] == "SUCCESS" for check in checks), len(failed)) == (5, 26)
