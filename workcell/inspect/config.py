"""What an eval says about its sandboxes."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from workcell._client.connection import build
from workcell.errors import ConfigurationError, InvalidArgumentError
from workcell.sandbox import v1 as pb

CONFIG_FILE = "workcell.json"
# Claimed only to be refused. Inspect would otherwise drop them, and score an eval that needs its
# own image on the default one.
DOCKER_FILES = [
    *("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"),
    "Dockerfile",
]
_CURE = (
    "The workcell sandbox is one container, and reads no Dockerfile or compose file. Name a built "
    f'image in a {CONFIG_FILE} beside the task, as in {{"image": "python:3.13"}}, or write {{}} '
    "there for the default one."
)


class WorkcellConfig(BaseModel):
    """All but `user` are the fields of SandboxSpec.

    Inspect writes it into the eval's log, so it has no token and no credentials.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    image: str = ""
    packages: list[str] = []
    toolchains: list[str] = []
    checkpoint_id: str = ""
    workdir: str = ""
    env: dict[str, str] = {}
    limits: dict[str, int | float] = {}
    allowed_hosts: list[str] = []
    run_as_root: bool = False
    writable_root: bool = False
    user: str = Field("", pattern=r"^([A-Za-z0-9_][A-Za-z0-9_.-]*(:[A-Za-z0-9_.-]+)?)?$")
    """Who runs the commands that name no user. The eval's own code can still ask for root."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.user and not self.run_as_root:
            raise ValueError("user needs run_as_root; without it, the sandbox has only one user")
        try:
            self.spec()
        except InvalidArgumentError as error:
            raise ValueError(error.message) from None
        return self

    def __hash__(self) -> int:
        """Inspect keeps configurations in sets. Equal ones may order their maps differently."""
        return hash((self.image, self.checkpoint_id, self.workdir, self.user))

    def spec(self, **more: Any) -> pb.SandboxSpec:
        fields = self.model_dump(exclude={"user"}, exclude_defaults=True)
        return build(pb.SandboxSpec, **fields, **more)


def read_config(given: BaseModel | str | None) -> WorkcellConfig:
    """A string is the path of a JSON file, so this may block."""
    if given is None or isinstance(given, WorkcellConfig):
        return given or WorkcellConfig()
    if not isinstance(given, str):
        raise ConfigurationError(f"A {type(given).__name__} is no WorkcellConfig. {_CURE}")
    try:
        return WorkcellConfig.model_validate_json(Path(given).read_text(encoding="utf-8-sig"))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
    except (OSError, UnicodeDecodeError) as error:
        cause = str(error)
    raise ConfigurationError(f"Can't use {given}: {cause}. {_CURE}")
