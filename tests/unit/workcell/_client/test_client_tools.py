from typing import Annotated

import pytest
from google.protobuf.json_format import MessageToDict
from pydantic import BaseModel, Field

import workcell
from workcell._client.client_tools import FunctionTool
from workcell.errors import InvalidArgumentError


class Point(BaseModel):
    x: int


@workcell.tool(requires=["origin"])
async def shift(origin: Point, by: Annotated[int, Field(description="Steps")], json: bool = False):
    """Moves the point."""
    return {"point": Point(x=origin.x + by), "json": json}


def test_a_function_describes_itself():
    declaration = FunctionTool(shift).declaration
    schema = MessageToDict(declaration.input_schema)
    assert (declaration.description, declaration.requires) == ("Moves the point.", ["origin"])
    assert set(schema["properties"]) == {"by", "json"} and schema["required"] == ["by"]
    assert schema["properties"]["by"]["description"] == "Steps"


async def test_arguments_and_required_results_arrive_typed():
    output = await FunctionTool(shift).call({"by": 2.0}, {"origin": '{"x": 1}'})
    assert output == '{"point":{"x":3},"json":false}'


def test_a_function_that_cannot_be_described_is_refused():
    def spread(*names: str): ...

    def opaque(client: workcell.Client): ...

    for function in (spread, opaque):
        with pytest.raises(InvalidArgumentError, match=f"{function.__name__} can't be a tool"):
            FunctionTool(function)
