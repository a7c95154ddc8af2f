"""Typed Python functions as tools that run in the caller's process."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic_core import to_json

from workcell._client.connection import build
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_TRAITS = "__workcell_tool__"


def tool(*, requires: Iterable[str | Function] = (), read_only: bool = False) -> Callable[[F], F]:
    """`requires` names the tools that must have succeeded before the model may call this one.

    A parameter that is named after one of them gets its latest result, and the model never sees it.
    A `read_only` tool changes nothing, so the modes that may only read offer it too.
    """
    listed = [requires] if isinstance(requires, str) else requires
    names = [each if isinstance(each, str) else each.__name__ for each in listed]

    def mark(function: F) -> F:
        setattr(function, _TRAITS, (names, read_only))
        return function

    return mark


class FunctionTool:
    """The name, the docstring and the annotations of a function describe it to the model."""

    def __init__(self, function: Function) -> None:
        self.name = function.__name__
        self._function = function
        requires, read_only = getattr(function, _TRAITS, ([], False))
        hints = get_type_hints(function, include_extras=True)
        self._required_types: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise self._refusal(f"`{parameter}` can't be passed by name")
            if name in requires:
                self._required_types[name] = hints.get(name, str)
            else:
                default = ... if parameter.default is parameter.empty else parameter.default
                # Aliased, since names such as `json` and `schema` are taken in a pydantic model.
                fields[f"arg_{name}"] = (hints.get(name, Any), Field(default, alias=name))
        try:
            self._input = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._input.model_json_schema()
        except PydanticUserError as error:
            raise self._refusal(error.message.partition(". ")[0]) from None
        self.declaration = build(
            pb.ClientTool,
            name=self.name,
            description=inspect.getdoc(function) or self.name.replace("_", " "),
            input_schema=schema,
            requires=requires,
            read_only=read_only,
        )

    async def call(self, arguments: Mapping[str, Any], required: Mapping[str, str]) -> str:
        """Text is returned as it is, and anything else as JSON."""
        parsed = self._input.model_validate(arguments)
        values = {field.removeprefix("arg_"): value for field, value in parsed}
        for name, kind in self._required_types.items():
            text = required[name]
            values[name] = text if kind is str else TypeAdapter(kind).validate_json(text)
        # In a thread, as a plain function may block. An async one only returns its coroutine.
        result = await asyncio.to_thread(self._function, **values)
        if inspect.isawaitable(result):
            result = await result
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    def _refusal(self, cause: str) -> InvalidArgumentError:
        return InvalidArgumentError("BAD_TOOL", f"{self.name} can't be a tool: {cause}.")
