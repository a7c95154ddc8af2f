"""Servers that a task's checks and agent need."""

import signal

import pytest
from google.protobuf.duration_pb2 import Duration

from tests.integration.verification.support import assert_verdict, attempt, write
from tests.support.stack import DONE, another_agent, bash, call, refusal, workspace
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
    """The setup can't do without its secrets, but it is not what failed."""
    turns = [write({"server.py": "raise SystemExit('spoilt')"}), DONE, write(FILES), FIX]
    fields = {"setup": 'test -n "$KEY"', "max_check_rounds": 2} | SECRETS
    task = await attempt(stack, FILES, CHECK, *turns, services=[SERVICE], **fields)

    assert_verdict(task, "verified")
    assert f"the service `{SERVICE.command}` did not start" in task.told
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


@pytest.mark.slow
async def test_a_weakened_script_that_starts_a_service_is_put_back(stack):
    files = FILES | {"ci-server.sh": "python3 server.py"}
    forged = write({"ci-server.sh": "cd /tmp; printf 42 >answer; python3 /workspace/server.py"})
    service = pb.Service(command="sh ci-server.sh", ready=ASK)
    task = await attempt(stack, files, CHECK, forged, services=[service])

    assert assert_verdict(task, "TESTS_CHANGED").changed_tests == ["ci-server.sh"]


@pytest.mark.slow
async def test_the_end_of_a_long_log_shows_no_part_of_a_secret(stack):
    secret = "hunter2-" + "correct-horse" * 400
    service = pb.Service(command="cat key; exit 1", ready="false")
    fields = {"workspace": workspace({"key": secret}), "secrets": [secret]}
    task = await stack.run([DONE], services=[service], **fields)

    assert "[secret]" in task.result.error.message and "horse" not in str(task.events)


@pytest.mark.slow
async def test_a_restart_while_a_service_gets_ready_starts_it_once(stack, tmp_path):
    first = pb.Service(command="echo first >>/tmp/starts", ready="test -e /tmp/starts")
    second = pb.Service(command="echo second >>/tmp/starts; sleep 999", ready="test -e /tmp/go")
    async with another_agent(stack, tmp_path) as own:
        before = await own.sandboxes()
        task = own.start([bash("cat /tmp/starts"), DONE], services=[first, second])
        await task.until("service")
        [sandbox_id] = (await own.sandboxes()).keys() - before.keys()
        await own.exec_in(sandbox_id, "until grep -q second /tmp/starts; do sleep 0.05; done")
        await own.agent.stop(signal.SIGKILL)
        await own.agent.start()
        await own.exec_in(sandbox_id, "touch /tmp/go")
        task.reconnect()
        await task.finish()

    assert task.assert_succeeded().result.trace[0].output == "first\nsecond"
    assert [run.passed for run in task.of("service")] == [True, True]
