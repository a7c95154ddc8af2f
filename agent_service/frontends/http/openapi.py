"""The OpenAPI description's schemas, derived from the protos."""

import json
import re
from importlib.resources import files
from typing import Any

from agent_service.frontends.http.paths import RPCS, SERVICES, is_download
from agent_service.frontends.http.streams import EVENT_STREAM, OCTET_STREAM
from agent_service.frontends.json_format import Json, element, text_twin
from workcell._common.fields import is_repeated

TEXT: Json = {"type": "string"}
BYTES: Json = {OCTET_STREAM: {"schema": {"type": "string", "format": "binary"}}}

_COMMENTS = json.loads((files("workcell.agent.v1") / "field_comments.json").read_bytes())
_OCTAL: Json = {"type": "string", "pattern": "^0?[0-7]{1,4}$", "examples": ["755"]}
_WELL_KNOWN: dict[str, Json] = {
    "google.protobuf.Duration": {"type": "string", "examples": ["90s"]},
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Struct": {"type": "object"},
    "google.protobuf.Value": {},
}


def comment(descriptor: Any) -> str:
    return str(_COMMENTS.get(descriptor.full_name, ""))


def reference(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def as_json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def operation(method: str, verb: str, path: str, replies: Json | None = None, **more: Any) -> Json:
    """Fields that the path does not hold are in a JSON body, or in the query if there is none."""
    rpc = RPCS[method]
    in_path = re.findall(r"{(\w+)", path)
    rest = [field for field in rpc.input_type.fields if field.name not in in_path]
    parameters = [{"name": n, "in": "path", "required": True, "schema": TEXT} for n in in_path]
    described: Json = {"parameters": parameters + more.pop("parameters", [])}
    if rpc.client_streaming:
        described["requestBody"] = {"required": True, "content": BYTES}
        rest = [field for field in rest if field.name != "data"]
    if rpc.client_streaming or verb in ("GET", "DELETE"):
        for field in rest:
            style = {"style": "deepObject", "explode": True} if element(field) is not field else {}
            schema = _OCTAL if field.name == "mode" else _schema(field)
            parameter = {"name": field.name, "in": "query", "description": comment(field)}
            described["parameters"].append(parameter | {"schema": schema, **style})
    elif rest:
        body = as_json(reference(_name(rpc.input_type)))
        described["requestBody"] = {"required": True, "content": body}
    replies = replies or _replies(rpc)
    described["responses"] = {
        str(more.pop("status", 200)): {"description": "Done.", "content": replies},
        "default": {"description": "The call was refused.", "content": as_json(reference("Error"))},
    }
    return described


def complete(document: Json) -> Json:
    """Adds what the operations refer to."""
    schemas: Json = {}
    for method in RPCS.values():
        _collect(method.input_type, schemas)
        _collect(method.output_type, schemas)
    schemas["Event"]["properties"]["kind"] = TEXT
    schemas["Error"] = record(
        status={"const": "error"}, error=record(code=TEXT, reason=TEXT, message=TEXT)
    )
    step = record(
        step={"type": "integer", "minimum": 1},
        tool=TEXT,
        input={"type": "object"},
        output=record(text=TEXT),
        error={"type": ["string", "null"]},
    )
    schemas["Outcome"] = record(
        status={"enum": ["success", "error"]},
        task_id=TEXT,
        output=TEXT,
        trace={"type": "array", "items": step},
        error={"oneOf": [reference("TaskError"), {"type": "null"}]},
    )
    own = schemas["Outcome"]["properties"]
    schemas["Outcome"]["properties"] = schemas["Result"]["properties"] | own
    token = {"token": {"type": "http", "scheme": "bearer"}}
    components = {"schemas": schemas, "securitySchemes": token}
    return document | {"components": components, "security": [{"token": []}]}


def _replies(rpc: Any) -> Json:
    if is_download(rpc):
        return BYTES
    schema = reference(_name(rpc.output_type))
    return {EVENT_STREAM: {"schema": schema}} if rpc.server_streaming else as_json(schema)


def _name(message_type: Any) -> str:
    """Both packages have a `Started`."""
    is_ours = message_type.file.package == SERVICES[0].file.package
    return str(message_type.name if is_ours else f"sandbox.{message_type.name}")


def _collect(message_type: Any, schemas: Json) -> None:
    if message_type.full_name in _WELL_KNOWN or _name(message_type) in schemas:
        return
    properties: Json = {}
    schemas[_name(message_type)] = {"type": "object", "properties": properties}
    for field in message_type.fields:
        properties[field.name] = _schema(field) | {"description": comment(field)}
        if twin := text_twin(field):
            properties[twin] = _schema(field, TEXT)
        if inner := element(field).message_type:
            _collect(inner, schemas)


def _schema(field: Any, each: Json | None = None) -> Json:
    each = each or _single(element(field))
    if element(field) is not field:
        return {"type": "object", "additionalProperties": each}
    return {"type": "array", "items": each} if is_repeated(field) else each


def _single(field: Any) -> Json:
    if kind := field.message_type:
        return _WELL_KNOWN.get(kind.full_name, reference(_name(kind)))
    if field.enum_type:
        return {"type": "string", "enum": list(field.enum_type.values_by_name)}
    by_type: dict[int, Json] = {
        field.TYPE_STRING: TEXT,
        field.TYPE_BYTES: {"type": "string", "contentEncoding": "base64"},
        field.TYPE_BOOL: {"type": "boolean"},
        field.TYPE_DOUBLE: {"type": "number"},
        field.TYPE_FLOAT: {"type": "number"},
    }
    return by_type.get(field.type, {"type": "integer"})
