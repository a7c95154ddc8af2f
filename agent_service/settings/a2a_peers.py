"""The operator's file of A2A peers: other agents, to which a task may give work."""

import re
from pathlib import Path

from pydantic import ConfigDict, Field, field_validator

from agent_service.settings.model import BaseUrl, http_url
from agent_service.settings.tool_servers import ToolServerConfig, read_entries, secrets_among


class PeerConfig(ToolServerConfig):
    """No other program reads this file, so an unknown key is a mistake."""

    model_config = ConfigDict(extra="forbid")

    url: BaseUrl
    endpoint: str = ""
    headers: dict[str, str] = Field({})
    description: str = ""
    read_only: bool = Field(False, validation_alias="readOnly")

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, url: str) -> str:
        if not (parts := http_url(url)) or parts.userinfo or parts.query:
            raise ValueError("give an http or https URL with no password or query")
        return url

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        """Or the HTTP client's error would quote the value."""
        headers = {name: value.strip() for name, value in headers.items()}
        for name, value in headers.items():
            if not (re.fullmatch(r"[\w-]+", name, re.ASCII) and re.fullmatch(r"[ -~]*", value)):
                raise ValueError("a header's name is one word, and its value one line of ASCII")
        return headers

    def secrets(self) -> list[str]:
        return secrets_among(self.headers.items())


def read_peers(path: Path) -> dict[str, PeerConfig]:
    return read_entries(path, PeerConfig, "a2a", "peer", keys=["peers"])
