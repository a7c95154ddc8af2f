"""What several layers must agree on about a request: how a fault is refused, and what is secret."""

import base64
import re
from collections.abc import Sized

from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

MAX_ID_CHARS = 200
MIN_SECRET_CHARS = 6
TASK_ID = re.compile(r"task_[0-9a-f]{26}")
TOOL_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
AUTHOR = re.compile(r"(?P<name>(?=[^<>]*\w)[^<>]+) <(?P<email>[^<>\s]+)>")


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


def has_setup(request: pb.RunTaskRequest) -> bool:
    return bool(request.setup or request.detect_setup)


def models_of(request: pb.RunTaskRequest) -> list[str]:
    """Those to try in turn. An empty name stands for the service's primary."""
    return list(request.model.escalation) or [request.model.primary]


def secrets_of(request: pb.RunTaskRequest) -> list[str]:
    secrets = [*request.secrets, *request.setup_secrets.values()]
    if credential := request.workspace.git.credential:
        password = credential.partition(":")[2]
        secrets += [credential, basic_credential(credential)]
        secrets += [password] if len(password) >= MIN_SECRET_CHARS else []
    for each in (*request.credentials, *request.sandbox.credentials):
        value, token = each.value.strip(), each.value.strip().partition(" ")[2]
        secrets += [value, token] if len(token) >= MIN_SECRET_CHARS else [value]
    return secrets
