import asyncio

import pytest

from agent_service.schemas import TOO_COSTLY, check_schema, parse_json_answer, violations
from workcell.errors import InvalidArgumentError

TREE = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 3},
        "children": {"type": "array", "items": {"$ref": "#"}},
        "$ref": {"const": {"$ref": "data, not a reference"}},
    },
    "required": ["name"],
}


async def test_violations_say_where():
    await check_schema(TREE, "output_schema")
    assert await violations(TREE, {"name": "a", "children": [{"name": "b"}]}) == []
    assert await violations(TREE, {"children": [{"name": "long"}]}) == [
        "$.children[0].name: 'long' is too long",
        "$: 'name' is a required property",
    ]
    assert len(await violations({"items": False, "not": {}}, ["x" * 9999] * 99)) <= 10


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, r"\$\.type"),
        ({"pattern": "("}, "regex"),
        ({"$ref": "#"}, "without end"),
        ({"properties": {"a": {"$ref": "#/$defs/missing"}}}, "missing"),
        ({"$ref": "file:///schema.json"}, "not in the schema"),
        ({"$schema": 5}, "output_schema"),
        ({"description": "x" * 70_000}, "65536 bytes"),
    ],
)
async def test_an_unusable_schema_is_refused(schema, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        await check_schema(schema, "output_schema")


async def test_no_reference_is_fetched(server):
    fetched = []

    async def serve(exchange):
        fetched.append(exchange.path)
        await exchange.reply(200, {})

    server.routes["GET /schema"] = serve
    url = f"{server.base_url}/schema"
    for schema in ({"items": {"$ref": url}}, {"$id": url + "/", "items": {"$ref": "../schema"}}):
        with pytest.raises(InvalidArgumentError, match="not in the schema"):
            await check_schema(schema, "input_schema")
        assert await violations(schema, [1])
    await check_schema({"$schema": url}, "input_schema")
    assert fetched == []


async def test_a_costly_schema_hangs_nothing():
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    pattern, combinators, plain = await asyncio.gather(
        violations({"pattern": "^(a+)+$"}, "a" * 50 + "!"),
        violations({"$ref": "#/$defs/d0", "$defs": doubling | {"d40": {}}}, 1),
        violations({"type": "integer"}, 1.0),
    )
    assert (pattern, combinators, plain) == ([TOO_COSTLY], [TOO_COSTLY], [])
    assert await violations({"type": "null"}, None) == []


@pytest.mark.parametrize(
    "text", [' {"a": 1}\n', '```json\r\n{"a": 1}\r\n```', 'Here:\n```\n{"a": 1}\n```\nDone.']
)
def test_an_answer_may_be_fenced(text):
    assert parse_json_answer(text) == {"a": 1}


@pytest.mark.parametrize(
    "text", ["", "yes", "NaN", "1e999", "9" * 400, '"\\ud800"', "[" * 50 + "]" * 50, "[" * 99_999]
)
def test_what_no_caller_could_be_sent_is_no_answer(text):
    with pytest.raises(ValueError):
        parse_json_answer(text)
