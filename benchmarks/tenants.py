"""What one tenant's greed costs another."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

from benchmarks.agent import Figures, services
from benchmarks.measure import Figure, ms
from tests.integration.frontends.support import open_frontend
from tests.integration.tenants import greedy
from tests.integration.tenants.support import Operator, Tenant
from tests.support.sandboxes import MIB, create
from tests.support.services import ROOT
from tests.support.stack import DONE, bash, call, workspace
from workcell.agent import v1 as pb

TARGET_SECONDS = 0.1
SECONDS_EACH = 15
Action = Callable[[], Awaitable[object]]


async def greedy_inputs(frontend: Any, tenant: Tenant) -> AsyncIterator[tuple[str, Action]]:
    async def send(attempt: greedy.Attempt) -> None:
        assert await attempt.send(frontend, tenant.headers) == attempt.reason

    async def run(turns: list[Any], **fields: Any) -> None:
        (await tenant.agent.run(turns, **fields)).assert_succeeded()

    yield "nothing", partial(asyncio.sleep, 1)
    for attempt in greedy.REFUSED:
        yield attempt.name, partial(send, attempt)
    yield (
        "16 protected paths `*a*a*a*b`, and a name of 250 letters",
        partial(
            run,
            [call("write_file", path="a" * 250, content="1"), DONE],
            protected_paths=["*a*a*a*b"] * 16,
        ),
    )
    files = workspace({f"{n % 100}/{n}.txt": "x" * 900 for n in range(30_000)})
    yield "30,000 files in one request", partial(run, [DONE], workspace=files)
    tools = [
        pb.ClientTool(name=f"tool{n}", input_schema={"properties": dict.fromkeys("abcdefgh", True)})
        for n in range(256)
    ]
    yield "256 client tools", partial(run, [DONE], client_tools=tools)
    secrets = [f"{n}-{'secret' * 300}" for n in range(256)]
    yield "256 long secrets", partial(run, [bash("seq 100000"), DONE], secrets=secrets)

    async def upload_and_delete() -> None:
        async def pieces() -> AsyncIterator[pb.UploadArtifactRequest]:
            for number in range(500):
                yield pb.UploadArtifactRequest(data=number.to_bytes(4) * (MIB // 4))

        reply = await tenant.agent.stub.UploadArtifact(pieces(), metadata=tenant.agent.metadata)
        await tenant.agent.rpc("DeleteArtifact", artifact_id=reply.artifact_id)

    yield "uploading and deleting 500 MiB", upload_and_delete


async def latencies(arguments: list[str], action: Action) -> list[float]:
    quiet = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "benchmarks.quiet_tenant", *arguments),
        cwd=ROOT,
        stdin=PIPE,
        stdout=PIPE,
    )
    assert quiet.stdout
    await quiet.stdout.readline()
    end = time.monotonic() + SECONDS_EACH
    try:
        while time.monotonic() < end:
            await asyncio.gather(action(), asyncio.sleep(1 / 50))  # a tenant's default rate
    finally:
        printed, _ = await quiet.communicate(b"\n")
    return list(json.loads(printed))


async def quiet_tenant() -> Figures:
    limits = {"WORKCELL_TENANT_LIMITS": '{"*": {"requests_per_second": 1000}}'}
    async with services(limits) as stack:
        limits["WORKCELL_TOKENS_PATH"] = str(stack.sandbox.data_dir / "tenant-tokens.json")
        with tempfile.TemporaryDirectory() as folder:
            async with open_frontend(stack, Path(folder), **limits) as frontend:
                operator = Operator(frontend.stack)
                quiet, loud = await operator.tenant(), await operator.tenant()
                task, box = await quiet.agent.run([DONE]), await create(quiet.sandboxes)
                given = [
                    frontend.agent.address,
                    stack.sandbox.address,
                    quiet.token,
                    task.id,
                    box.id,
                ]
                async for name, action in greedy_inputs(frontend, loud):
                    p99 = statistics.quantiles(await latencies(given, action), n=100)[-1]
                    measure = f"a quiet tenant's p99, beside {name}"
                    yield Figure(measure, ms(p99), "under 100 ms", p99 < TARGET_SECONDS)


BENCHMARKS = [quiet_tenant]
