"""What a tool is, and how a typed function becomes one."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

from pydantic import ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from agent_service.journal.conversation import Call, Conversation
from agent_service.journal.metadata import EventMetadata, Json
from agent_service.model.protocol import Image, Usage
from agent_service.runner.run import Run
from agent_service.workspace.sandbox_client import SandboxHandle
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell.agent import v1 as pb

T = TypeVar("T")

MAX_READ_TRIES = 2
MAX_REPORTED_PROBLEMS = 5
LOST_IN_CALL = (
    "The sandbox was lost during this call, so its outcome is unknown, and it was not repeated. "
    "The workspace will be as it was before the call. Run it again if that is safe."
)


class ToolError(Exception):
    """The tool could not do its job. The model reads the message."""


class Effect(Enum):
    READS = auto()
    """Changes nothing, so it may run in parallel, and again after a crash."""
    STEERS = auto()
    """Changes only the task's own course, through the journal."""
    CHANGES_SANDBOX = auto()
    """The sandbox remembers it by `Use.key`, so sending it again is safe."""
    CHANGES_STORE = auto()
    """Writes to the database, and itself sees to it, with `Use.key`, that this happens once."""
    CALLER_RUNS = auto()
    """A client tool that may change things. Its wait is its approval."""
    OUTSIDE = auto()
    """Has effects that nothing remembers, so a call that was cut short is never repeated."""


@dataclass(frozen=True)
class Output:
    text: str
    images: tuple[Image, ...] = ()
    keep: bool = False
    """Stores the text as an artifact even if it is short."""


@dataclass
class ToolContext:
    """One call of a tool, and all that it may need."""

    run: Run
    conversation: Conversation
    call: Call
    changed_paths: list[str] | None = None
    spent: Usage | None = None
    """What the call itself cost, whether or not it succeeded."""
    gave_up: str = ""

    @property
    def key(self) -> str:
        """Unique to this call, and the same after a crash."""
        return f"{self.run.journal.claim.task_id}-{self.call.id}"

    async def append(self, event: pb.Event, detail: EventMetadata | None = None) -> None:
        event.parent_call_id = self.conversation.id
        await self.run.journal.append(event, detail)

    async def read(self, operation: Callable[[SandboxHandle], Awaitable[T]]) -> T:
        """Reads from the sandbox, or from a rebuilt one if that is gone."""
        for _ in range(MAX_READ_TRIES):
            sandbox = await self.run.workspace.ready()
            try:
                return await operation(sandbox)
            except SandboxLostError:
                await self.run.workspace.lose(sandbox)
        raise ToolError("The sandbox was lost during this call. Try again.")

    async def change(self, operation: Callable[[SandboxHandle], Awaitable[T]], path: str = "") -> T:
        """Changes the sandbox, at most once. Give `path` if that is the only file it touches."""
        if self.call.released_at < self.run.state.sandbox_lost_at:
            raise ToolError(LOST_IN_CALL)
        sandbox = await self.run.workspace.ready()
        try:
            result = await operation(sandbox)
        except SandboxLostError:
            await self.run.workspace.lose(sandbox)
            raise ToolError(LOST_IN_CALL) from None
        self.changed_paths = [path] if path else []
        return result


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    """The JSON Schema of its input."""
    effect: Effect
    parse: Callable[[Json], Awaitable[Json]]
    """Turns the model's arguments into those of `run`, or raises `ToolError`."""
    run: Callable[..., Awaitable[str | Output]]
    """Takes the `ToolContext`, then the arguments by name."""
    preview: Callable[..., Awaitable[str]] | None = None
    """Takes the same, and says what the call would do, for a person who is to approve it."""
    reads_if: str = ""
    """An argument that, when true, makes a call one that only reads."""

    def only_reads(self, arguments: Json) -> bool:
        return self.effect is Effect.READS or (
            bool(self.reads_if) and arguments.get(self.reads_if) is True
        )


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def tool(effect: Effect, **options: Any) -> Callable[[Callable[..., Awaitable[Any]]], Tool]:
    """The model sees the function's name, docstring and parameters, but for the first."""

    def define(function: Callable[..., Awaitable[Any]]) -> Tool:
        fields: dict[str, Any] = {
            p.name: (p.annotation, ... if p.default is p.empty else p.default)
            for p in list(inspect.signature(function).parameters.values())[1:]
        }
        model = create_model("Input", __config__=ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"]
        # Some providers take no `$ref`, and only lists of objects have one here.
        definitions = schema.pop("$defs", {})
        for field in schema["properties"].values():
            if reference := field.get("items", {}).get("$ref"):
                field["items"] = definitions[reference.rpartition("/")[2]]

        async def parse(arguments: Json) -> Json:
            # Some models send null for each argument that they mean to leave out.
            given = {name: value for name, value in arguments.items() if value is not None}
            try:
                return dict(model.model_validate(given))
            except ValidationError as error:
                raise bad_arguments(
                    [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
                ) from None

        description = " ".join((function.__doc__ or "").split())
        return Tool(function.__name__, description, schema, effect, parse, function, **options)

    return define


def bad_arguments(problems: list[str]) -> ToolError:
    listed = "; ".join(problems[:MAX_REPORTED_PROBLEMS])
    return ToolError(f"The arguments are not valid, so nothing was done. {listed}")
