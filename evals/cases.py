"""The tasks' file format, and the judging of one outcome."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from workcell import SandboxClient

FOLDER = Path(__file__).with_name("tasks")
CHECK_SECONDS = 60

_PATCH_FILE = ".outcome.patch"
_PASSED = b"the check ran to its end\n"
_HELPERS = """\
import subprocess
from pathlib import Path

def sh(command):
    return subprocess.run(command, shell=True, input="", capture_output=True, text=True)

def raises(kind, function, *arguments):
    try:
        function(*arguments)
    except kind:
        return True
"""
_SCRIPT = """{helpers}
last_line = {last_line!r}
{check}
print({passed!r}, end="")
"""


class Case(BaseModel):
    """The agent is given the goal and the files, and in a comparison the visible check."""

    model_config = ConfigDict(extra="forbid")

    name: str
    kind: Literal["fix", "feature", "refactor", "question"]
    goal: str
    files: dict[str, bytes]
    check: str
    visible_check: str = ""
    """A weaker one, so that passing it does not amount to passing `check`."""
    patch: bytes = b""
    answer: str = ""

    @property
    def visible_command(self) -> str:
        return f"python3 - <<'END'\n{_HELPERS}\n{self.visible_check}END"

    async def fault_in(self, sandboxes: SandboxClient, patch: bytes, answer: str) -> str:
        """Empty if the check passes, in a fresh sandbox with the patch applied."""
        if self.kind == "question" and patch:
            return "it changed files"
        last_line = answer.strip().rpartition("\n")[2].strip(" `*.")
        script = _SCRIPT.format(
            helpers=_HELPERS, last_line=last_line, check=self.check, passed=_PASSED.decode()
        )
        applying = f"git apply {_PATCH_FILE} && " if patch else ""
        ran = await sandboxes.run(
            f"{applying}rm {_PATCH_FILE} && python3 -",
            files=self.files | {_PATCH_FILE: patch},
            stdin=script.encode(),
            timeout={"seconds": CHECK_SECONDS},
        )
        # An exit code alone would pass code that calls exit() when it is imported.
        if ran.exit.code == 0 and ran.stdout.endswith(_PASSED):
            return ""
        said = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return said or f"the check stopped early, with exit code {ran.exit.code}"


def read_cases() -> dict[str, Case]:
    return {
        path.stem: Case(name=path.stem, **tomllib.loads(path.read_text(encoding="utf-8")))
        for path in sorted(FOLDER.glob("*.toml"))
    }
