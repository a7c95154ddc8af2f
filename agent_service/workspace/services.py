"""Starts the request's services, such as a database for the tests, in one sandbox."""

from dataclasses import replace

from google.protobuf.duration_pb2 import Duration

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import EventMetadata
from agent_service.text import QUOTED_CHARS, head_and_tail
from agent_service.workspace.choosing import PatchedSetupError
from agent_service.workspace.commands import CommandResult, run_command
from agent_service.workspace.provision import Untouched
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

DEFAULT_READY_LIMIT = Duration(seconds=60)
SERVICES_FOLDER = "/tmp/.workcell-services"

# The commands are variables, so that they stay text. A log is a file, which the agent can read.
_START = f"""mkdir -p {SERVICES_FOLDER}
(eval "$WORKCELL_COMMAND") >"$WORKCELL_FILES.log" 2>&1
echo $? >"$WORKCELL_FILES.exit"
"""
# A service that exits with 0 may have left a daemon, as `pg_ctl start` does.
_WAIT = f"""mkdir -p {SERVICES_FOLDER}
until (eval "$WORKCELL_COMMAND") >"$WORKCELL_FILES.ready" 2>&1; do
  code=$(cat "$WORKCELL_FILES.exit" 2>/dev/null)
  [ "${{code:-0}}" = 0 ] || exit "$code"
  sleep 0.1
done
"""
# Whole, since a cut that came before the masking could leave half of a secret.
_SHOW = """echo 'Its output:'; cat "$WORKCELL_FILES.log"
echo 'The last output of `ready`:'; cat "$WORKCELL_FILES.ready"
"""


def describe_failure(run: pb.CommandRun) -> str:
    return f"With your changes, the service `{run.command}` did not start:\n{run.output}"


class ServiceError(PatchedSetupError):
    def __init__(self, run: pb.CommandRun) -> None:
        super().__init__(describe_failure(run))
        self._run = run

    def as_task_failure(self) -> TaskFailedError:
        """For untouched files, where it is nothing that the agent has done."""
        return TaskFailedError(
            "SERVICE_NOT_READY",
            f"The service `{self._run.command}` did not start. Correct its `command` or `ready`, "
            f"or raise its ready_timeout.\n{head_and_tail(self._run.output, QUOTED_CHARS)}",
        )


async def start_services(
    journal: Journal, request: pb.RunTaskRequest, fresh: Untouched, metadata: EventMetadata
) -> None:
    """One after another. They run the agent's code, so they get nothing that only a setup has."""
    for number, service in enumerate(request.services, 1):
        key = f"{fresh.purpose}-service-{number}"
        ran = await _start(journal, fresh, key, f"{SERVICES_FOLDER}/{number}", service)
        report = ran.report(service.command)
        keyed = metadata.model_copy(update={"key": key})
        await journal.append(pb.Event(service=report), keyed)
        if not ran.passed:
            raise ServiceError(report)


async def _start(
    journal: Journal, fresh: Untouched, key: str, files: str, service: pb.Service
) -> CommandResult:
    def step(name: str, script: str, command: str = "") -> sandbox_pb.ExecRequest:
        variables = {"WORKCELL_FILES": files, "WORKCELL_COMMAND": command}
        return sandbox_pb.ExecRequest(exec_id=f"{key}-{name}", command=script, env=variables)

    start, wait = step("start", _START, service.command), step("ready", _WAIT, service.ready)
    start.background = True
    limit = service.ready_timeout if service.ready_timeout.ByteSize() else DEFAULT_READY_LIMIT
    wait.timeout.CopyFrom(limit)
    await fresh.sandbox.capture(start)
    waited = await run_command(journal, fresh.sandbox, wait)
    if waited.passed:
        return waited
    problem = "The service ended before it was ready."
    if waited.exit.reason == sandbox_pb.EXIT_REASON_TIMEOUT:
        seconds = limit.ToTimedelta().total_seconds()
        problem = f"`{service.ready}` did not pass within {seconds:g} s."
    shown = await run_command(journal, fresh.sandbox, step("output", _SHOW))
    return replace(waited, output=f"{problem}\n{shown.output}")
