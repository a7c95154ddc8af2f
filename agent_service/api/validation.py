"""What a request may hold. docs/reference/limits.md lists the limits, far above real use."""

import math
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from urllib.parse import urlsplit

from agent_service.model.image_headers import image_type
from agent_service.model.images import MAX_IMAGE_BYTES
from agent_service.path_patterns import PathPatterns, check_size
from agent_service.proto_values import from_struct
from agent_service.request_rules import (
    AUTHOR,
    MIN_SECRET_CHARS,
    TOOL_NAME,
    at_most,
    check_id,
    require,
    secrets_of,
)
from agent_service.schemas import check_schema
from agent_service.tools.permissions.policy import check_rules
from workcell._server.credentials import parse_credentials
from workcell._server.offloading import offload
from workcell._server.workdir import check_workdir, workdir_of
from workcell.agent import v1 as pb

MAX_TEXT_BYTES = 512 * 1024
MAX_COMMAND_BYTES = 16 * 1024
MAX_LABELS = 16
MAX_COMMANDS = 32
MAX_LIST = 256
MAX_PATH_BYTES = 4096
MAX_PATH_DEPTH = 200
MAX_IMAGES = 20
MAX_TRIES = 100
MAX_BRANCHES = 8
MAX_MODELS = 8
MAX_DURATION_SECONDS = 30 * 24 * 3600
_LISTS = """tools client_tools protected_paths editable_paths permission_rules secrets setup_secrets
    credentials variables fetch_allowed_hosts setup_allowed_hosts sandbox.allowed_hosts
    sandbox.credentials""".split()
_HOST_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]{1,253}|\[?[0-9a-fA-F:.]{2,45}\]?")

# What `git check-ref-format --branch` refuses, and names that git would take for other refs.
_BAD_BRANCH = re.compile(
    r"[ ~^:?*\[\\]|\.\.|@\{|//|(^|/)\.|\.lock(/|$)|[/.]$|^([-/]|refs/|(@|HEAD|[0-9a-f]{40})?$)"
)


async def validate(request: pb.RunTaskRequest) -> None:
    await offload(_check_fields, request)
    if request.HasField("output_schema"):
        await check_schema(await offload(from_struct, request.output_schema), "output_schema")
    for tool in request.client_tools:
        require(
            TOOL_NAME.fullmatch(tool.name),
            f"The client tool's name {tool.name[:80]!r} must be a letter, then at most 63 letters, "
            "digits, `_` or `-`.",
        )
        at_most(f"{tool.name}'s description", tool.description, MAX_COMMAND_BYTES, "characters")
        schema = await offload(from_struct, tool.input_schema)
        require(schema.get("type", "object") == "object", f"{tool.name}'s input must be an object.")
        await check_schema(schema, f"{tool.name}'s input_schema")


def _check_fields(request: pb.RunTaskRequest) -> None:
    """Sizes come first, since they bound what the other checks cost."""
    _check_sizes(request)
    require(request.goal.strip(), "The goal is empty. Say what the agent should do.", "EMPTY_GOAL")
    check_labels(request.labels)
    check_id("memory", request.memory)
    require(
        all(map(_HOST_PATTERN.fullmatch, request.fetch_allowed_hosts)),
        "fetch_allowed_hosts takes names such as example.com or *.example.com, with no scheme, "
        "port or path.",
    )
    parse_credentials(request.credentials)
    parse_credentials(request.sandbox.credentials, "sandbox.credentials")
    check_workdir(request.sandbox)
    require(
        all(len(secret) >= MIN_SECRET_CHARS for secret in secrets_of(request)),
        f"A secret has under {MIN_SECRET_CHARS} characters, and masking it would garble other "
        "text. Give values that are not secret in sandbox.env.",
    )
    require(request.permission_mode in pb.PermissionMode.values(), "Unknown permission_mode.")
    check_rules(request.permission_rules)
    check_size("tools", request.tools)
    for name in ("protected_paths", "editable_paths"):
        check_size(name, getattr(request, name))
        PathPatterns(getattr(request, name), workdir_of(request.sandbox))
    _check_numbers(request)
    _check_strategy(request)
    _check_commands(request)
    _check_workspace(request.workspace)
    if request.HasField("publish"):
        _check_publish(request)
    at_most("images", request.images, MAX_IMAGES)
    for image in request.images:
        at_most("An image", image, MAX_IMAGE_BYTES, "bytes")
        require(image_type(image), "An image is not a PNG, JPEG, GIF or WebP file.")


def _check_sizes(request: pb.RunTaskRequest) -> None:
    for name in _LISTS:
        at_most(name, attrgetter(name)(request), MAX_LIST)
    for tool in request.client_tools:
        at_most("A client tool's requires", tool.requires, MAX_LIST)
    for name in ("goal", "context"):
        at_most(name, getattr(request, name).encode(), MAX_TEXT_BYTES, "bytes")
    at_most("variables", "".join(request.variables.values()).encode(), MAX_TEXT_BYTES, "bytes")
    at_most("sandbox", request.sandbox.SerializeToString(), MAX_TEXT_BYTES, "bytes")
    git = request.workspace.git
    credentials = [*request.credentials, *request.sandbox.credentials]
    secrets = [*request.secrets, *request.setup_secrets.values(), git.credential]
    secrets += [each.value for each in credentials]
    at_most("The secrets' text", "".join(secrets).encode(), MAX_TEXT_BYTES, "bytes")
    names: dict[str, Iterable[str]] = {
        "tools": request.tools,
        "requires": (name for tool in request.client_tools for name in tool.requires),
        "variables": request.variables,
        "setup_secrets": request.setup_secrets,
        "setup_allowed_hosts": request.setup_allowed_hosts,
        "credentials": (text for each in credentials for text in (each.host, each.header)),
        "template": [request.template],
        "model": [request.model.primary, request.model.fallback, *request.model.escalation],
        "workspace": [request.workspace.artifact_id, git.url, git.ref],
    }
    for name, texts in names.items():
        at_most(f"A name in {name}", max(texts, key=len, default=""), MAX_PATH_BYTES, "characters")


def check_labels(labels: Mapping[str, str]) -> None:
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
        **{f"services[{i}].ready_timeout": s.ready_timeout for i, s in enumerate(request.services)},
    }.items():
        seconds = duration.seconds + duration.nanos / 1e9
        require(0 <= seconds <= MAX_DURATION_SECONDS, f"{name} must be from 0 to 30 days.")
    for name in ("attempts", "max_check_rounds"):
        require(getattr(request, name) <= MAX_TRIES, f"{name} may be {MAX_TRIES} at most.")


def _check_strategy(request: pb.RunTaskRequest) -> None:
    require(request.attempts <= 1 or request.checks, "attempts needs checks to judge them by.")
    require(request.branches <= MAX_BRANCHES, f"branches may be {MAX_BRANCHES} at most.")
    if request.branches > 1:
        require(request.checks, "branches needs checks to judge them by.")
        require(
            request.permission_mode != pb.PERMISSION_MODE_READ_ONLY,
            "In READ_ONLY mode no branch could change anything. Set branches to 1.",
        )
    models = request.model.escalation
    at_most("model.escalation", models, MAX_MODELS)
    require(all(name.strip() for name in models), "A name in model.escalation is empty.")
    require(
        not (models and request.model.primary),
        "Give model.primary or model.escalation, and not both. The first model of the escalation "
        "is the one that is asked first.",
    )


def _check_commands(request: pb.RunTaskRequest) -> None:
    lists: dict[str, Sequence[str]] = {
        "setup": request.setup,
        "checks": request.checks,
        "services": [service.command for service in request.services],
        "services[].ready": [service.ready for service in request.services],
    }
    for name, commands in lists.items():
        at_most(name, commands, MAX_COMMANDS)
        for command in commands:
            require(command.strip(), f"A command in {name} is empty, so it would always pass.")
            require("\0" not in command, f"A command in {name} holds a NUL character.")
            at_most(f"A command in {name}", command.encode(), MAX_COMMAND_BYTES, "bytes")


def _check_workspace(workspace: pb.Workspace) -> None:
    require(len(workspace.ListFields()) <= 1, "Give only one of files, artifact_id and git.")
    # With a slash at the end of each, a folder sorts just before what is in it.
    for first, second in pairwise(sorted(f"{_plain_path(name)}/" for name in workspace.files)):
        require(first != second, "Two names in workspace.files are the same path.")
        require(not second.startswith(first), f"A folder of {second[:-1][:200]!r} is also a file.")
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


def _check_publish(request: pb.RunTaskRequest) -> None:
    publish = request.publish
    require(request.workspace.HasField("git"), "publish needs workspace.git to push to.")
    check_id("publish.branch", publish.branch)
    require(
        not _BAD_BRANCH.search(publish.branch),
        f"publish.branch must be a branch's name, such as fix/typo, and not {publish.branch!r}.",
    )
    require(
        not any(secret in publish.branch for secret in secrets_of(request)),
        "publish.branch holds one of this task's secrets.",
    )
    check_id("publish.author", publish.author)
    require(
        not publish.author or AUTHOR.fullmatch(publish.author),
        "publish.author must be a name and an address, such as `Ada <ada@example.com>`.",
    )
    at_most("publish.message", publish.message.encode(), MAX_COMMAND_BYTES, "bytes")
    require("\0" not in publish.message, "publish.message holds a NUL character.")


def _plain_path(name: str) -> str:
    at_most("A file name", name.encode(), MAX_PATH_BYTES, "bytes")
    path = posixpath.normpath(name)
    require(
        path != "." and path[0] != "/" and "/../" not in f"/{name}/" and "\0" not in name,
        f"The file name {name[:200]!r} must be a relative path inside the workspace.",
    )
    at_most("A file name", range(path.count("/") + 1), MAX_PATH_DEPTH, "levels of folders")
    return path
