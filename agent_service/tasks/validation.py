"""What a request may hold. The limits are far above real use, and docs/limits.md lists them."""

import base64
import math
import re
from collections.abc import Sized
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from agent_service.path_patterns import PathPatterns
from agent_service.schemas import check_schema
from agent_service.tasks.rewriting import from_struct
from agent_service.tools.images import MAX_IMAGE_BYTES, image_type
from agent_service.tools.permissions import check_rules
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

MAX_TEXT_BYTES = 512 * 1024
MAX_COMMAND_BYTES = 16 * 1024
MAX_ID_CHARS = 200
MAX_LABELS = 16
MAX_COMMANDS = 32
MAX_LIST = 256
MAX_IMAGES = 20
MAX_TRIES = 100
MAX_DURATION_SECONDS = 30 * 24 * 3600
MIN_SECRET_CHARS = 6
TOOL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]{1,253}|\[?[0-9a-fA-F:.]{2,45}\]?")


def require(condition: object, message: str, reason: str = "BAD_REQUEST") -> None:
    if not condition:
        raise InvalidArgumentError(reason, message)


def at_most(name: str, value: Sized, limit: int, unit: str = "entries") -> None:
    require(
        len(value) <= limit,
        f"{name} has {len(value):,} {unit}, and the limit is {limit:,}.",
        "TOO_LARGE",
    )


def check_id(name: str, value: str) -> None:
    at_most(name, value, MAX_ID_CHARS, "characters")
    require(value.isprintable(), f"{name} holds a control character. Remove it.")


def basic_credential(credential: str) -> str:
    """A lone token is the password; hosts then accept any user's name."""
    pair = credential if ":" in credential else f"x-access-token:{credential}"
    return base64.b64encode(pair.encode()).decode()


def secrets_of(request: pb.RunTaskRequest) -> list[str]:
    secrets = [*request.secrets, *request.setup_secrets.values()]
    if credential := request.workspace.git.credential:
        password = credential.partition(":")[2]
        secrets += [credential, basic_credential(credential)]
        secrets += [password] if len(password) >= MIN_SECRET_CHARS else []
    return secrets


async def validate(request: pb.RunTaskRequest) -> None:
    require(request.goal.strip(), "The goal is empty. Say what the agent should do.", "EMPTY_GOAL")
    for name in ("goal", "context"):
        at_most(name, getattr(request, name).encode(), MAX_TEXT_BYTES, "bytes")
    at_most("variables", "".join(request.variables.values()).encode(), MAX_TEXT_BYTES, "bytes")
    for name in ("tools", "client_tools", "protected_paths", "permission_rules", "secrets"):
        at_most(name, getattr(request, name), MAX_LIST)
    check_labels(dict(request.labels))
    check_id("memory", request.memory)
    at_most("fetch_allowed_hosts", request.fetch_allowed_hosts, MAX_LIST)
    require(
        all(map(_HOST_PATTERN.fullmatch, request.fetch_allowed_hosts)),
        "fetch_allowed_hosts takes names such as example.com or *.example.com, with no scheme, "
        "port or path.",
    )
    require(
        all(len(secret) >= MIN_SECRET_CHARS for secret in secrets_of(request)),
        f"A secret has under {MIN_SECRET_CHARS} characters, and masking it would garble other "
        "text. Give values that are not secret in sandbox.env.",
    )
    require(request.permission_mode in pb.PermissionMode.values(), "Unknown permission_mode.")
    check_rules(request.permission_rules)
    PathPatterns(request.protected_paths)
    _check_numbers(request)
    _check_commands(request)
    _check_workspace(request.workspace)
    at_most("images", request.images, MAX_IMAGES)
    for image in request.images:
        at_most("An image", image, MAX_IMAGE_BYTES, "bytes")
        require(image_type(image), "An image is not a PNG, JPEG, GIF or WebP file.")
    if request.HasField("output_schema"):
        await check_schema(from_struct(request.output_schema), "output_schema")
    for tool in request.client_tools:
        require(
            TOOL_NAME.fullmatch(tool.name),
            f"The client tool's name {tool.name[:80]!r} must be a letter, then at most 63 letters, "
            "digits, `_` or `-`.",
        )
        at_most(f"{tool.name}'s description", tool.description, MAX_COMMAND_BYTES, "characters")
        schema = from_struct(tool.input_schema)
        require(schema.get("type", "object") == "object", f"{tool.name}'s input must be an object.")
        await check_schema(schema, f"{tool.name}'s input_schema")


def check_labels(labels: dict[str, str]) -> None:
    at_most("labels", labels, MAX_LABELS)
    for text in (*labels, *labels.values()):
        check_id("A label", text)


def _check_numbers(request: pb.RunTaskRequest) -> None:
    cost = request.budget.max_cost_usd
    require(
        not request.budget.HasField("max_cost_usd") or (math.isfinite(cost) and cost > 0),
        "budget.max_cost_usd must be above 0.",
    )
    require(0 <= request.model.temperature <= 2, "model.temperature must be from 0 to 2.")
    for name, duration in {
        "budget.max_duration": request.budget.max_duration,
        "setup_timeout": request.setup_timeout,
        "check_timeout": request.check_timeout,
    }.items():
        seconds = duration.seconds + duration.nanos / 1e9
        require(0 <= seconds <= MAX_DURATION_SECONDS, f"{name} must be from 0 to 30 days.")
    for name in ("attempts", "max_check_rounds"):
        require(getattr(request, name) <= MAX_TRIES, f"{name} may be {MAX_TRIES} at most.")
    require(request.attempts <= 1 or request.checks, "attempts needs checks to judge them by.")


def _check_commands(request: pb.RunTaskRequest) -> None:
    for name in ("setup", "checks"):
        at_most(name, commands := getattr(request, name), MAX_COMMANDS)
        for command in commands:
            require(command.strip(), f"A command in {name} is empty, so it would always pass.")
            require("\0" not in command, f"A command in {name} holds a NUL character.")
            at_most(f"A command in {name}", command.encode(), MAX_COMMAND_BYTES, "bytes")


def _check_workspace(workspace: pb.Workspace) -> None:
    require(len(workspace.ListFields()) <= 1, "Give only one of files, artifact_id and git.")
    paths = {PurePosixPath(name) for name in workspace.files}
    for path in paths:
        require(
            path.parts
            and not path.is_absolute()
            and ".." not in path.parts
            and "\0" not in str(path),
            f"The file name {str(path)[:200]!r} must be a relative path inside the workspace.",
        )
        require(paths.isdisjoint(path.parents), f"A folder of {str(path)[:200]!r} is also a file.")
    require(len(paths) == len(workspace.files), "Two names in workspace.files are the same path.")
    if workspace.HasField("git"):
        try:
            url = urlsplit(workspace.git.url)
        except ValueError:
            url = urlsplit("")
        require(url.scheme in ("http", "https") and url.hostname, "git.url must be http or https.")
        require("@" not in url.netloc, "Put the user and password in git.credential, not the URL.")
        require(
            re.fullmatch(r"([^-+\s:*\0][^\s:*\0]*)?", workspace.git.ref),
            "git.ref must be a branch, a tag or a full commit id.",
        )
