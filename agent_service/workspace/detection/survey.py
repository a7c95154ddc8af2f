"""Gathers what the choice needs from a sandbox: a snapshot's files, and the image's programs."""

import re

from google.protobuf.duration_pb2 import Duration

from agent_service.workspace.detection.choice import choose
from agent_service.workspace.detection.project import Demands, SetupChoice
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.tree import compute
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

TIMEOUT = Duration(seconds=60)
MAX_OUTPUT_BYTES = 16 * 1024

_NO_DEMANDS = Demands()
# Outside the workspace, where a version manager's shim would heed the project's files.
_LIST_PROGRAMS = """cd /
for name in npm pnpm yarn pip pytest uv poetry pdm mvn gradle; do
  command -v $name >/dev/null && echo "$name "
done
for ask in 'node --version' 'python3 --version' 'go version' 'cargo --version' 'cmake --version' \\
  'javac -version'; do
  command -v ${ask% *} >/dev/null && echo "${ask% *}" $($ask 2>&1 | grep -v '^Picked up')
done
python3 -c 'import sysconfig; open(sysconfig.get_path("stdlib") + "/EXTERNALLY-MANAGED")' \\
  2>/dev/null && echo 'managed_python '
"""
_PROGRAM = re.compile(r"^(\w{1,20}) [^\d\n]*([\d.]{0,20})", re.MULTILINE | re.ASCII)


async def programs_in(sandbox: SandboxHandle) -> dict[str, str]:
    request = sandbox_pb.ExecRequest(
        exec_id="programs",
        command=_LIST_PROGRAMS,
        timeout=TIMEOUT,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    return dict(_PROGRAM.findall((await sandbox.capture(request)).stdout.decode(errors="replace")))


async def choose_for(
    sandbox: SandboxHandle,
    snapshot: str,
    programs: dict[str, str],
    spec: sandbox_pb.SandboxSpec,
    demands: Demands = _NO_DEMANDS,
) -> SetupChoice:
    may_add = not (spec.image or spec.toolchains)
    choice, _ = await compute(
        sandbox, snapshot, lambda tree: choose(tree, programs, may_add, demands)
    )
    return choice


def describe(choice: SetupChoice) -> pb.DetectedSetup:
    return pb.DetectedSetup(
        commands=choice.commands,
        toolchains=choice.toolchains,
        notes=choice.notes,
        patched=choice.is_patched,
    )
