"""The operator's `mcpServers` file, as editors and desktop clients write it."""

import json
import re
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl

from pydantic import AliasChoices, ConfigDict, Field, ValidationInfo, model_validator

from agent_service.settings.tool_servers import ToolServerConfig, read_entries, secrets_among

# `--token VALUE`, `--token=VALUE`, `TOKEN=VALUE` or `Authorization: VALUE`, but no path or option.
_NAMED_ARGUMENT = re.compile(r"(?m)^(?=(-[\w-]+(?=\n)|[\w-]+(?=[=:]))(?:\n|=|: ?)([^-/.~\n].*))")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")


class ServerConfig(ToolServerConfig):
    """Keys that only other clients know are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: str = ""
    command: str = ""
    args: list[str] = Field([])
    env: dict[str, str | bool] = Field({})
    cwd: Path = Path()
    url: str = Field("", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = Field({})
    read_only_tools: list[str] = Field([], validation_alias="readOnlyTools")

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either a command or a url")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("the url must be http or https")
        # The file's folder, and never the current one, which may be anyone's repository.
        self.cwd = (info.context or Path()) / self.cwd.expanduser()
        return self

    def environment(self) -> dict[str, str]:
        return {name: v if isinstance(v, str) else json.dumps(v) for name, v in self.env.items()}

    def secrets(self) -> list[str]:
        named = self.environment() | self.headers | dict(parse_qsl(self.url.partition("?")[2]))
        pairs = [*named.items(), *_NAMED_ARGUMENT.findall("\n".join(self.args))]
        texts = " ".join([self.url, *self.args, *named.values()])
        pairs += [("password", password) for password in _URL_PASSWORD.findall(texts)]
        return secrets_among(pairs)


def read_servers(path: Path) -> dict[str, ServerConfig]:
    return read_entries(path, ServerConfig, "mcp", "server", keys=["mcpServers", "servers"])
