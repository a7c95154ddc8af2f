"""What a tool is, and how a typed function becomes one."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Self

from pydantic import ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from agent_service.journal.metadata import CommandSummary, Json
from agent_service.model.protocol import Image

MAX_REPORTED_PROBLEMS = 5
MAX_SUB_AGENT_DEPTH = 2


class ToolError(Exception):
    """The tool could not do its job. The model reads the message."""


class Effect(Enum):
    READS = auto()
    """Changes nothing, so it may run in parallel, and again after a crash."""
    STEERS = auto()
    """Changes only the task's own course, through the journal."""
    CHANGES_SANDBOX = auto()
    """The sandbox remembers it by `ToolContext.key`, so sending it again is safe."""
    CHANGES_STORE = auto()
    """Writes to the database, and uses `ToolContext.key` to do that only once."""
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
    command: CommandSummary | None = None
    gave_up: str = ""
    """Ends the task as failed, for this reason."""
    plans: tuple[str, ...] = ()
    """Starts a branch on each."""
    diff: str = ""
    """What the call changed, for the caller and not for the model."""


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
    commands: Callable[[Json], list[tuple[str, ...]]] | None = None
    """The simple commands that a call would run, for the permission rules."""
    read_only_check: Callable[[Json], str] | None = None
    """Offers the tool to an agent that may only read. Says why a call is refused there, if so."""
    submits_plan: bool = False
    """A call ends the planning. In PLAN mode, that needs the caller's approval."""
    takes_prose: bool = False
    """Its arguments are only for a reader, so a call may run with a mask in place of a secret."""
    max_depth: int = MAX_SUB_AGENT_DEPTH
    """The deepest agent that is offered it. The main agent's depth is 0."""

    @property
    def is_harmless(self) -> bool:
        return self.effect in (Effect.READS, Effect.STEERS)

    @property
    def suits_read_only(self) -> bool:
        return self.is_harmless or self.read_only_check is not None

    def given(self, **needs: object) -> Self:
        """Binds the keyword-only parameters of its function, which the model does not see."""
        return replace(self, run=partial(self.run, **needs))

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
            if p.kind is not p.KEYWORD_ONLY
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


async def unchecked(arguments: Json) -> Json:
    """The `parse` of a tool that takes its arguments whole, and checks them itself."""
    return {"arguments": arguments}


def bad_arguments(problems: list[str]) -> ToolError:
    listed = "; ".join(problems[:MAX_REPORTED_PROBLEMS])
    return ToolError(f"The arguments are not valid, so nothing was done. {listed}")
