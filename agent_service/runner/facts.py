"""The few facts about a workspace that an agent would otherwise spend its first turns on."""

import json
import re
from collections.abc import Callable, Collection

from google.protobuf.duration_pb2 import Duration

from agent_service.text import bullets
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.services import SERVICES_FOLDER
from workcell._server.masking import Masker
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_TOP_ENTRIES = 80
MAX_TOP_CHARS = 2000
MAX_LINE_CHARS = 100
MAX_OUTPUT_BYTES = 64 * 1024
TIMEOUT = Duration(seconds=10)

# By the ends of files' names, so that a project waits only for its own languages.
_VERSION_COMMANDS = {
    (".py", "pyproject.toml"): "python3 --version",
    (".js", ".mjs", ".cjs", ".ts", ".tsx", ".jsx", "package.json"): "node --version",
    (".go", "go.mod"): "GOTOOLCHAIN=local go version",
    (".rs", "Cargo.toml"): "rustc --version",
    (".java", ".kt", ".scala", "pom.xml"): "java -XX:-UsePerfData -version",
    (".c", ".cc", ".cpp", ".cxx"): "cc --version",
    (".rb", "Gemfile"): "ruby --version",
    (".php",): "php --version",
}
# Each answer follows a line that starts with a mark, and is left out if its program fails.
_MARK = "\x1e"
_ASK = f"""ask() {{ said=$(eval "$2" 2>&1) && printf '{_MARK}%s\\n%s\\n' "$1" "$said"; }}"""
_GIT_QUESTION = "[ -e .git ] && git rev-list --count HEAD"
_VERSION = re.compile(r"^(?!Picked up ).*\d\.?\d.*", re.MULTILINE)


def network_and_services(request: pb.RunTaskRequest) -> list[str]:
    """Paragraphs for the first message of each agent that works in the task's sandbox."""
    parts = []
    if hosts := request.sandbox.allowed_hosts:
        named = "any public host" if "*" in hosts else f"only these hosts: {', '.join(hosts)}"
        parts.append(
            "Your commands have a network, through the proxy that $https_proxy names, which "
            f"package managers, git and curl use by themselves. They may reach {named}. If the "
            "proxy refuses a host, the command's result says so."
        )
    if commands := [service.command for service in request.services]:
        parts.append(
            "These services are started in your sandbox and for the checks, and log to "
            f"{SERVICES_FOLDER}/N.log:\n{bullets(commands)}"
        )
    return parts


def top_of_tree(paths: Collection[str], may_show: Callable[[str], bool], masker: Masker) -> str:
    tops = {"".join(path.partition("/")[:2]) for path in paths}
    names = sorted(tops, key=lambda name: (name.startswith("."), not name.endswith("/"), name))
    shown: list[str] = []
    for name in filter(may_show, names[:MAX_TOP_ENTRIES]):
        name = masker.text(name)
        name = name if re.fullmatch(r"[\w.@+/-]+", name) else json.dumps(name, ensure_ascii=False)
        if len(" ".join([*shown, name])) <= MAX_TOP_CHARS:
            shown.append(name)
    more = f" (and {len(names) - len(shown):,} more)" if len(shown) < len(names) else ""
    return f"- At its top: {' '.join(shown)}{more}" if shown else ""


async def programs(
    sandbox: SandboxHandle, paths: Collection[str], exec_id: str, masker: Masker
) -> list[str]:
    """The languages' versions and git's history, from a command that can't write."""
    questions = {"commits": _GIT_QUESTION}
    names = "\0".join([*paths, ""])
    for endings, command in _VERSION_COMMANDS.items():
        if any(f"{ending}\0" in names for ending in endings):
            questions[next(word for word in command.split() if "=" not in word)] = command
    request = sandbox_pb.ExecRequest(
        exec_id=exec_id,
        command="\n".join([_ASK, *(f"ask {name} '{each}'" for name, each in questions.items())]),
        read_only=True,
        timeout=TIMEOUT,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    output = masker.text((await sandbox.capture(request)).stdout.decode(errors="replace"))
    answers = dict(part.partition("\n")[::2] for part in output.split(_MARK))
    versions = [
        f"{name}: {found[0].strip()[:MAX_LINE_CHARS]}"
        for name in questions
        if name != "commits" and (found := _VERSION.search(answers.get(name, "")))
    ]
    lines = [f"- Installed: {'; '.join(versions)}"] if versions else []
    if commits := re.fullmatch(r"\d{1,9}", answers.get("commits", "").strip()):
        history = "one commit" if commits[0] == "1" else f"{commits[0]} commits"
        lines.append(f"- It is a git repository, with {history} of history here, and you have git.")
    return lines
