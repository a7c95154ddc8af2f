"""Where settings come from, and the ones that both services and the client share."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

import platformdirs
from dotenv.parser import Binding, parse_stream
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from workcell._tenant_limits import EVERY_TENANT, LimitsByTenant, TenantLimits
from workcell.errors import ConfigurationError

PREFIX = "WORKCELL_"
ENV_FILE_VARIABLE = "WORKCELL_ENV_FILE"
MIN_RESERVE_BYTES = 4 * 1024 * 1024
MAX_RESERVE_BYTES = 256 * 1024 * 1024


def read_environment() -> dict[str, str]:
    """The process's variables, over those of the settings file.

    The current folder's `.env` is never read: a cloned repository could redirect the user's key.
    """
    named = os.environ.get(ENV_FILE_VARIABLE)
    path = Path(named) if named else platformdirs.user_config_path("workcell") / ".env"
    if named and not path.exists():
        raise ConfigurationError(f"The settings file {path} does not exist. Check --env-file.")
    return _read_env_file(path) | dict(os.environ)


def _read_env_file(path: Path) -> dict[str, str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            bindings = list(parse_stream(file))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"Can't read the settings file {path} as UTF-8: {error}") from None
    for binding in bindings:
        if problem := _problem_with(binding):
            typed, line = binding.original
            line += typed.removesuffix(typed.lstrip()).count("\n")
            raise ConfigurationError(f"The settings file {path}, line {line}: {problem}")
    return {each.key: each.value for each in bindings if each.key and each.value is not None}


def _problem_with(binding: Binding) -> str:
    """Says what would be skipped or misread, and never shows a value, which may be a secret."""
    if binding.error or (binding.value is None and ":" in (binding.key or "")):
        return "write NAME=value, and close each quote."
    value, typed = binding.value or "", binding.original.string.partition("=")[2].strip()
    if typed.startswith(("\u201c", "\u2018")):
        return f"{binding.key} is in curly quotes. Use straight ones, or none."
    has_escape = typed.startswith('"') and any(
        found[1] in "abfnrtv" for found in re.finditer(r"\\(.)", typed[: typed.rfind('"')])
    )
    if has_escape and "-----BEGIN " not in value:
        return (
            f"in double quotes, a backslash in {binding.key} would make a control character, as "
            "\\n and \\t do. Put the value in single quotes, and type any line break as it is."
        )
    return ""


def read_or_create_secret(path: Path) -> str:
    """Processes that start together agree on one value: the link succeeds for only one of them."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # made with mode 0600
            draft.write(secrets.token_urlsafe(32))
            draft.flush()
            os.fsync(draft.fileno())
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text().strip()


def default_reserve(disk_bytes: int) -> int:
    """The room that is kept free on a data disk, by all that write there."""
    return min(max(disk_bytes // 16, MIN_RESERVE_BYTES), MAX_RESERVE_BYTES)


class Settings(BaseModel):
    """A field `name` is the variable WORKCELL_NAME, unless it has an alias.

    Only `load` reads the environment, so that a constructed object is what it says.
    """

    model_config = ConfigDict(
        frozen=True, populate_by_name=True, extra="forbid", validate_default=True
    )

    data_dir: Path = Field(default_factory=lambda: platformdirs.user_data_path("workcell"))
    token: SecretStr | None = None
    sandbox_token: SecretStr | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    tls_client_ca: Path | None = None
    tls_server_name: str | None = None
    grpc_keepalive_seconds: float = Field(10, ge=0.1, le=3600)
    tokens_path: Path | None = None
    audit_dir: Path | None = None
    disk_reserve_bytes: int | None = Field(None, gt=0)
    tenant_limits: LimitsByTenant = Field({})

    @classmethod
    def variable(cls, field: str) -> str:
        return cls.model_fields[field].alias or PREFIX + field.upper()

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """An empty variable is an unset one, except for a plain string, where it means none."""
        environment = read_environment()
        values: dict[str, Any] = {}
        for field, info in cls.model_fields.items():
            name = cls.variable(field)
            value = environment.get(name)
            if not value and (file := environment.get(f"{name}_FILE")):
                try:
                    value = Path(file).read_text(encoding="utf-8-sig").strip()
                except (OSError, UnicodeDecodeError) as error:
                    raise ConfigurationError(f"Can't read {name}_FILE: {error}") from None
            if value and info.annotation == list[str]:
                values[field] = [item.strip() for item in value.split(",") if item.strip()]
            elif value or (value == "" and info.annotation is str):
                values[field] = value
        try:
            return cls(**values | overrides)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            where = str(problem["loc"][0]) if problem["loc"] else "A setting"
            name = cls.variable(where) if where in cls.model_fields else where
            raise ConfigurationError(f"{name} is not valid: {problem['msg']}.") from None

    def operator_token(self) -> str:
        return self.kept_secret(self.token, "token")

    def sandbox_service_token(self) -> str:
        return (
            self.sandbox_token.get_secret_value() if self.sandbox_token else self.operator_token()
        )

    def token_list_path(self) -> Path:
        return self.tokens_path or self.data_dir / "tenant-tokens.json"

    def limits_of(self, tenant: str) -> TenantLimits:
        given = self.tenant_limits
        return given.get(tenant) or given.get(EVERY_TENANT) or TenantLimits()

    def kept_secret(self, given: SecretStr | None, file_name: str) -> str:
        """The setting if it is given, else a random value that is kept in the data folder."""
        if given:
            return given.get_secret_value()
        try:
            return read_or_create_secret(self.data_dir / file_name)
        except OSError as error:
            raise ConfigurationError(
                f"Can't use the data folder: {error}. Set WORKCELL_DATA_DIR to a writable one."
            ) from None

    def secret_values(self) -> list[str]:
        """Every secret setting, for masking."""
        return [value.get_secret_value() for _, value in self if isinstance(value, SecretStr)]
