"""Gets Python's values into and out of protobuf's messages."""

import json
import math
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.struct_pb2 import NULL_VALUE, ListValue, Struct, Value

from agent_service.text import valid_text
from workcell.agent import v1 as pb

# Protobuf parses 100 levels of messages, and each level of a Struct takes three.
MAX_JSON_DEPTH = 24


def duration(seconds: float) -> Duration:
    return Duration(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))


def to_value(value: Any, depth: int = 0) -> Value:
    """What protobuf can't hold, such as NaN or very deep JSON, becomes its JSON text."""
    match value:
        case None:
            return Value(null_value=NULL_VALUE)
        case bool():
            return Value(bool_value=value)
        case str():
            return Value(string_value=valid_text(value))
        case int() | float() if abs(value) < 1e308 and math.isfinite(value):
            return Value(number_value=value)
        case list() if depth < MAX_JSON_DEPTH:
            return Value(list_value=ListValue(values=[to_value(item, depth + 1) for item in value]))
        case dict() if depth < MAX_JSON_DEPTH:
            fields = {valid_text(key): to_value(item, depth + 1) for key, item in value.items()}
            return Value(struct_value=Struct(fields=fields))
    return Value(string_value=json.dumps(value))


def to_struct(fields: dict[str, Any]) -> Struct:
    return to_value(fields).struct_value


def from_struct(struct: Struct) -> dict[str, Any]:
    """Whole numbers come back as ints, which Struct had made floats."""

    def plain(value: Value) -> Any:
        match value.WhichOneof("kind"):
            case "struct_value":
                return from_struct(value.struct_value)
            case "list_value":
                return [plain(item) for item in value.list_value.values]
            case "number_value" if value.number_value.is_integer():
                return int(value.number_value)
            case "null_value" | None:
                return None
            case kind:
                return getattr(value, kind)

    return {key: plain(struct.fields[key]) for key in sorted(struct.fields)}


def usage_in(event: pb.Event) -> pb.Usage | None:
    """What the event says was spent. A result only sums up the events before it."""
    usage: pb.Usage | None = getattr(getattr(event, event.WhichOneof("kind") or ""), "usage", None)
    return usage if usage and usage.ByteSize() else None


def model_in(event: pb.Event) -> str:
    """The model that spent it. Empty for a tool's own cost."""
    return event.model_turn.model or event.model_retry.model or event.compacted.model
