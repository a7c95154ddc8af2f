"""Runs one check, and judges it by its exit code and its tests' report."""

import hashlib
from functools import partial

from agent_service.journal.test_report import TestReport
from agent_service.verification.reports import running
from agent_service.verification.reports.comparison import compare, describe
from agent_service.workspace.commands import run_command
from agent_service.workspace.patches import PathRules
from agent_service.workspace.provision import command_limit
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.workspace import Workspace
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb


def check_id(command: str) -> str:
    """A command may hold a secret, so the journal's metadata has this in its place."""
    return hashlib.sha256(command.encode()).hexdigest()[:16]


async def run_check(
    workspace: Workspace, sandbox: SandboxHandle, key: str, command: str, *, is_patched: bool
) -> tuple[pb.Check, TestReport | None]:
    execution = sandbox_pb.ExecRequest(
        exec_id=key, command=command, timeout=command_limit(workspace.request.check_timeout)
    )
    run = partial(run_command, workspace.journal, sandbox)
    workdir = workdir_of(workspace.request.sandbox)
    ran, report = await running.run_check(sandbox, execution, run, workdir)
    report = report and await offload(_masked, report, workspace.journal.masker)
    before = workspace.state.untouched_reports[check_id(command)] if is_patched else None
    tests = await offload(compare, before, report, PathRules(workspace.request).is_editable)
    check = pb.Check(run=ran.report(command), tests=tests if is_patched else None)
    if tests and (tests.problem or tests.missing):
        check.run.passed = False
    return check, report


def _masked(report: TestReport, masker: Masker) -> TestReport:
    masked = report.model_copy(deep=True)
    for invocation in masked.invocations:
        invocation.cause = masker.text(invocation.cause)
        invocation.suites = [
            suite.model_validate(masker.json(suite.model_dump())) for suite in invocation.suites
        ]
    return masked


def describe_failure(check: pb.Check) -> str:
    parts = [f"The check `{check.run.command}` failed:", check.run.output.rstrip()]
    if check.HasField("tests"):
        parts.append(describe(check.tests))
    return "\n".join(filter(None, parts))
