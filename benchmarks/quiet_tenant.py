"""A tenant's steady calls, from a process of its own: AGENT SANDBOX TOKEN TASK_ID SANDBOX_ID.

It calls until its input closes, and prints the latencies in seconds. Each call is sent on time,
whether or not the earlier ones have been answered, so that a stall counts for every call it delays.
"""

import asyncio
import json
import sys

import uvloop

from benchmarks.measure import seconds
from workcell._common.channels import open_channel
from workcell.agent import v1 as pb
from workcell.agent.v1.agent_pb2_grpc import AgentServiceStub
from workcell.sandbox import v1 as sandbox_pb
from workcell.sandbox.v1.sandbox_pb2_grpc import SandboxServiceStub
from workcell.settings import Settings

PAUSE_SECONDS = 0.025


async def main(agent: str, sandbox: str, token: str, task_id: str, sandbox_id: str) -> None:
    metadata = (("authorization", f"Bearer {token}"),)
    tasks = AgentServiceStub(open_channel(agent, Settings()))
    sandboxes = SandboxServiceStub(open_channel(sandbox, Settings()))

    async def get_task() -> None:
        await tasks.GetTask(pb.GetTaskRequest(task_id=task_id), metadata=metadata)

    async def run_true() -> None:
        request = sandbox_pb.ExecRequest(sandbox_id=sandbox_id, argv=["true"])
        async for _ in sandboxes.Exec(request, metadata=metadata):
            pass

    await asyncio.gather(get_task(), run_true())
    print("ready", flush=True)
    ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))
    calls = []
    while not ended.done():
        calls += [asyncio.create_task(seconds(call())) for call in (get_task, run_true)]
        await asyncio.sleep(PAUSE_SECONDS)
    print(json.dumps(await asyncio.gather(*calls)))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
