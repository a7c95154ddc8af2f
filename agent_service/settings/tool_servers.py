"""What the operator's files of MCP servers and of A2A peers have in common."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from workcell._server.auth import OPERATOR_TENANT
from workcell._tenant_limits import EVERY_TENANT, TenantOrAll
from workcell.errors import ConfigurationError
from workcell.settings import read_environment

MAX_PREFIX_CHARS = 30

_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"key|token|secret|passw|auth|credential|cookie", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"(?:Bearer |Basic |Token )?(.{8,})", re.IGNORECASE | re.DOTALL)


class ToolServerConfig(BaseModel):
    tenants: list[TenantOrAll] = []

    def serves(self, tenant: str) -> bool:
        """A server acts with the operator's credentials, so a tenant needs to be listed."""
        return tenant in (OPERATOR_TENANT, *self.tenants) or EVERY_TENANT in self.tenants


Config = TypeVar("Config", bound=ToolServerConfig)


def secrets_among(named_values: Iterable[tuple[str, str]]) -> list[str]:
    """Masking every value would garble paths and plain words, so this goes by the names."""
    return [
        found[1]
        for name, value in named_values
        if _SECRET_NAME.search(name) and (found := _SECRET_VALUE.fullmatch(value))
    ]


def read_entries(
    path: Path, kind: type[Config], protocol: str, noun: str, keys: Sequence[str]
) -> dict[str, Config]:
    """By the prefix of their tools' names. They stand under the first of `keys` that is there.

    An entry's validators get the file's folder as their context.
    """
    entries: dict[str, Config] = {}
    environment, where = read_environment(), str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        saved = json.loads(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))
        found = [saved[key] for key in keys if key in saved] if isinstance(saved, dict) else []
        if not found or not isinstance(found[0], dict):
            raise ValueError(f'it must hold {{"{keys[0]}": {{"NAME": {{...}}}}}}')
        for name, entry in found[0].items():
            where = f"{path}, {noun} {name!r}"
            if isinstance(entry, dict) and entry.pop("disabled", False):
                continue
            if (prefix := _prefix(name, protocol)) in entries:
                raise ValueError("its name is too like another's, so rename it")
            expanded = _expanded(entry, environment)
            entries[prefix] = kind.model_validate(expanded, context=path.absolute().parent)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error)
    else:
        return entries
    variable = f"WORKCELL_{protocol}_{noun}s_PATH".upper()
    raise ConfigurationError(f"{variable} is not usable. {where}: {cause}.")


def _prefix(name: str, protocol: str) -> str:
    """Models take only plain names that start with a letter, and `__` ends the prefix."""
    lettered = name if re.match("[A-Za-z]", name) else f"{protocol}_{name}"
    return re.sub(r"[^A-Za-z0-9-]+", "_", lettered)[:MAX_PREFIX_CHARS].rstrip("_")


def _expanded(value: Any, environment: Mapping[str, str]) -> Any:
    def look_up(found: re.Match[str]) -> str:
        if found[2] is None and found[1] not in environment:
            raise ValueError(f"it uses the variable {found[1]}, which is not set")
        return environment.get(found[1]) or found[2] or ""

    match value:
        case str():
            return _VARIABLE.sub(look_up, value)
        case list():
            return [_expanded(item, environment) for item in value]
        case dict():
            return {
                k: _expanded(item, environment) for k, item in value.items() if item is not None
            }
    return value
