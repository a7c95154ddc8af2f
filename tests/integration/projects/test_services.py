"""Servers that a task's checks and agent need."""

import pytest
from google.protobuf.duration_pb2 import Duration

from tests.integration.verification.support import assert_verdict, attempt, write
from tests.support.stack import DONE, bash, call, refusal
from workcell.agent import v1 as pb

# It reads its answer once, as it starts, so it must start after the patch.
SERVER = """import socket
answer = open("answer").read()
open("server.pid", "w").close()
with socket.create_server(("127.0.0.1", 5432)) as server:
    while True:
        with server.accept()[0] as client:
            client.sendall(answer.encode())
"""
FILES = {"server.py": SERVER, "answer": "41"}
ASK = "cat </dev/tcp/127.0.0.1/5432"
CHECK = f'test "$({ASK})" = 42'
SERVICE = pb.Service(command='echo "key: $KEY"; python3 server.py', ready=ASK)
SECRETS = {"setup_secrets": {"KEY": "only-for-the-set-up"}}
FIX = write({"answer": "42"})


async def test_a_service_runs_in_each_sandbox_without_the_setups_secrets(stack):
    look = bash(f"cat /tmp/.workcell-services/1.log; {ASK}")
    turns = [look, FIX, call("run_setup"), look]
    task = await attempt(stack, FILES, CHECK, *turns, setup="true", services=[SERVICE], **SECRETS)

    result = assert_verdict(task, "verified")
    assert [result.trace[step].output.split() for step in (0, 3)] == [
        ["key:", "41"],
        ["key:", "42"],
    ]
    assert result.patch.changed_files == ["answer"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [("echo no data; exit 3", "ended before"), ("echo no data; sleep 99", "within 1 s")],
)
async def test_a_service_that_is_not_ready_ends_the_task_at_no_cost(stack, command, cause):
    service = pb.Service(
        command=command, ready="echo refused; false", ready_timeout=Duration(seconds=1)
    )
    result = (await stack.run([DONE], services=[service])).result

    assert (result.error.reason, result.steps) == ("SERVICE_NOT_READY", 0)
    assert all(part in result.error.message for part in (cause, "no data\n"))


@pytest.mark.slow
async def test_the_agent_is_told_that_its_patch_stops_a_service(stack):
    turns = [write({"server.py": "raise SystemExit('spoilt')"}), DONE, write(FILES), FIX]
    task = await attempt(stack, FILES, CHECK, *turns, services=[SERVICE], max_check_rounds=2)

    assert_verdict(task, "verified")
    assert "ended before it was ready.\nIts output:\nkey: \nspoilt" in task.told


@pytest.mark.slow
async def test_a_daemon_is_there_again_after_a_task_that_failed(stack):
    daemon = pb.Service(command="python3 server.py &", ready=ASK)
    first = await attempt(
        stack, FILES, CHECK, FIX, call("give_up", reason="No."), services=[daemon]
    )
    second = await stack.run([bash(ASK), DONE], continue_task_id=first.id)

    assert assert_verdict(second, "verified").trace[0].output == "42"


@pytest.mark.slow
@pytest.mark.parametrize(("more", "reason"), [([], "CHECKS_FAILED"), ([ASK], "SETUP_FAILED")])
async def test_a_server_killed_for_the_setups_secrets_is_named_as_the_cause(stack, more, reason):
    start = f"python3 server.py >/dev/null 2>&1 & until {ASK}; do sleep 0.1; done"
    task = await attempt(stack, FILES, CHECK, FIX, setup=[start, "true", *more], **SECRETS)

    assert "Start a server with `services`" in assert_verdict(task, reason).error.message
    assert more or "were killed" in str(task.requests[0]["messages"])


async def test_a_service_needs_its_ready_command(stack):
    error = await refusal(stack.run([DONE], services=[pb.Service(command="true")]))

    assert "services[].ready is empty" in error.message
