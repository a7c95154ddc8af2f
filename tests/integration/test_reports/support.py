"""A project in a real sandbox, whose checks run as the agent service runs them."""

import difflib
import io
import itertools
import re
import shlex
import tarfile
import textwrap
from contextlib import asynccontextmanager
from dataclasses import dataclass

from agent_service.journal.test_report import TestReport
from agent_service.settings import AgentSettings
from agent_service.store.leases import SandboxRef
from agent_service.verification.reports.comparison import compare
from agent_service.verification.reports.running import run_check
from agent_service.workspace.placement import LocalPlacement
from agent_service.workspace.sandbox_connection import Link
from agent_service.workspace.sandbox_services import SandboxClients
from tests.support.sandboxes import CLEAN_UP
from tests.support.services import TOKEN
from workcell._common.channels import open_channel
from workcell._server.auth import OPERATOR_TENANT
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

RUNNERS_IMAGE = "workcell-test/runners"
NEW_TOOLS = {"PATH": "/opt/runners/tools/bin:/usr/bin:/bin"}
# The folder itself must be writable, for the runners' caches.
LINK_PACKAGES = "mkdir node_modules && ln -s /opt/runners/{}/node_modules/{{*,.bin}} node_modules"
_ids = itertools.count()


@dataclass
class CommandResult:
    output: str
    exit: sandbox_pb.Exit
    report: TestReport | None = None

    @property
    def outcomes(self):
        """Each test's full name, with `passed`, `failed`, `skipped` or `errors`."""
        assert self.report, self.output
        return {
            "::".join(filter(None, [suite.name, name])): outcome
            for invocation in self.report.invocations
            for suite in invocation.suites
            for outcome in ("passed", "failed", "skipped", "errors")
            for name in getattr(suite, outcome)
        }

    @property
    def files(self):
        return {suite.path for each in self.report.invocations for suite in each.suites}

    @property
    def problem(self):
        assert self.report, self.output
        return compare(None, self.report, nothing).problem


def nothing(path):
    return False


def changes(**fields):
    return pb.TestChanges(**fields)


def dedented(files):
    return {
        name: textwrap.dedent(text).encode() if isinstance(text, str) else text
        for name, text in files.items()
    }


class Project:
    def __init__(self, sandbox):
        self.sandbox, self.env = sandbox, {}

    async def write(self, files):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name, content in dedented(files).items():
                member = tarfile.TarInfo(name)
                member.size, member.mtime = len(content), 1_700_000_000 + next(_ids)
                archive.addfile(member, io.BytesIO(content))

        async def source():
            yield packed.getvalue()

        await self.sandbox.upload_archive(sandbox_pb.UploadArchiveRequest(), source)

    async def run(self, request):
        output = bytearray()

        async def collect(data, _):
            output.extend(data)

        ending = await self.sandbox.exec(request, collect)
        return CommandResult(output.decode(errors="replace"), ending)

    async def shell(self, command, **fields):
        return await self.run(sandbox_pb.ExecRequest(command=command, **{"env": self.env} | fields))

    async def clear(self):
        self.env = {}
        await self.shell(CLEAN_UP)

    async def link_packages(self, age):
        await self.shell(LINK_PACKAGES.format(age))

    async def check(self, command, files=None, exec_id=None, **fields):
        if files:
            await self.write(files)
        request = sandbox_pb.ExecRequest(
            exec_id=exec_id or f"check-{next(_ids)}", command=command, **{"env": self.env} | fields
        )
        ran, ran.report = await run_check(self.sandbox, request, self.run)
        return ran

    async def compare(self, command, files, patch, may_go=nothing):
        """Runs the check before and after the patch, which is files or a command."""
        before = await self.check(command, files)
        if not isinstance(patch, str):
            await self.write(patch)
            patch = shlex.join(["touch", *patch])  # for builds that go by time
        await self.shell(patch)
        after = await self.check(command)
        print(before.output, after.output, sep="\n---- after ----\n")
        return compare(before.report, after.report, may_go)

    async def check_unchanged(self, command, files=None, **fields):
        """Also runs it with no probes, and demands the same exit code and output but for times."""
        probed = await self.check(f"exec 2>&1; {command}", files, **fields)
        plain = await self.shell(f"exec 2>&1; {command}", **fields)
        outputs = (_timeless(ran.output).splitlines() for ran in (plain, probed))
        difference = "\n".join(difflib.unified_diff(*outputs))
        assert not difference, difference
        assert probed.exit.code == plain.exit.code, probed.output
        return probed


def _timeless(output):
    output = re.sub(r"\x1b\[\d+m", "", output)
    output = re.sub(
        r" \(\d+ ?ms\)|, estimated \d+ s|\(cached\)|(?<=Duration).*|' \(\d+\)(?= panicked)",
        "",
        output,
    )
    return re.sub(r"\d+\.\d+ ?m?s?|\d+ ?m?s\b|\d\d:\d\d:\d\d|(?<=duration_ms).*|={3,}", "", output)


@asynccontextmanager
async def open_project(stack, image, **spec):
    address, settings = stack.sandbox.address, AgentSettings(token=TOKEN)
    link = Link(address, settings, open_channel(address, settings))
    sandboxes = SandboxClients(LocalPlacement(link), None, settings)
    request = sandbox_pb.CreateSandboxRequest(spec=sandbox_pb.SandboxSpec(image=image, **spec))
    service = sandboxes.service(OPERATOR_TENANT)
    created = await service.call(service.link.stub.CreateSandbox, request)
    ref = SandboxRef(created.sandbox.id, "")
    try:
        yield Project(sandboxes.sandbox(OPERATOR_TENANT, ref))
    finally:
        await sandboxes.delete(OPERATOR_TENANT, ref)
        await link.channel.close()
