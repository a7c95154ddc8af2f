"""The operator's `mcpServers` file, as editors and desktop clients write it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, model_validator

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
# `--token VALUE`, `--token=VALUE`, `TOKEN=VALUE` or `Authorization: VALUE`, but no path or option.
_NAMED_ARGUMENT = re.compile(r"(?m)^(?=(-[\w-]+(?=\n)|[\w-]+(?=[=:]))(?:\n|=|: ?)([^-/.~\n].*))")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
_SECRET_VALUE = re.compile(r"(?:Bearer |Basic |Token )?(.{8,})", re.IGNORECASE | re.DOTALL)


class ServerConfig(BaseModel):
    """Keys that only other clients know are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: str = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str | bool] = {}
    cwd: Path = Path()
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    read_only_tools: list[str] = Field([], validation_alias="readOnlyTools")
    tenants: list[TenantOrAll] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a command or a url")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("the url must be http or https")
        return self

    def serves(self, tenant: str) -> bool:
        """A server acts with the operator's credentials, so a tenant needs to be listed."""
        return tenant in (OPERATOR_TENANT, *self.tenants) or EVERY_TENANT in self.tenants

    def environment(self) -> dict[str, str]:
        return {name: v if isinstance(v, str) else json.dumps(v) for name, v in self.env.items()}

    def secrets(self) -> list[str]:
        """Masking every value would garble paths and plain words, so this goes by the names."""
        named = self.environment() | self.headers | dict(parse_qsl(self.url.partition("?")[2]))
        pairs = [*named.items(), *_NAMED_ARGUMENT.findall("\n".join(self.args))]
        texts = " ".join([self.url, *self.args, *named.values()])
        pairs += [("password", password) for password in _URL_PASSWORD.findall(texts)]
        return [
            found[1]
            for name, value in pairs
            if _SECRET_NAME.search(name) and (found := _SECRET_VALUE.fullmatch(value))
        ]


def read_servers(path: Path) -> dict[str, ServerConfig]:
    """By the prefix of their tools' names."""
    servers: dict[str, ServerConfig] = {}
    environment, where = read_environment(), str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        saved = json.loads(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)))
        listed = saved.get("mcpServers", saved.get("servers")) if isinstance(saved, dict) else None
        if not isinstance(listed, dict):
            raise ValueError('it must hold {"mcpServers": {"NAME": {...}}}')
        for name, entry in listed.items():
            where = f"{path}, server {name!r}"
            if isinstance(entry, dict) and entry.get("disabled"):
                continue
            if _prefix(name) in servers:
                raise ValueError("its name is too like another's, so rename it")
            server = ServerConfig.model_validate(_expanded(entry, environment))
            # Never the current folder, which may be anyone's repository.
            server.cwd = path.absolute().parent / server.cwd.expanduser()
            servers[_prefix(name)] = server
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = ": ".join([*map(str, problem["loc"][:1]), problem["msg"]])
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error)
    else:
        return servers
    raise ConfigurationError(f"WORKCELL_MCP_SERVERS_PATH is not usable. {where}: {cause}.")


def _prefix(name: str) -> str:
    """Models take only plain names that start with a letter, and `__` ends the prefix."""
    plain = re.sub(r"[^A-Za-z0-9-]+", "_", name if re.match("[A-Za-z]", name) else f"mcp_{name}")
    return plain[:MAX_PREFIX_CHARS].rstrip("_")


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
