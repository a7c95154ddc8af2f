"""Messages as JSON: protobuf's own form, with what makes it pleasant to read and type.

Names are in snake case and 64-bit integers are numbers. An enum may be given by its last words, as
`read_only`. Bytes stay base64, and the fields that usually hold text have a twin that is text.
"""

import base64
import json
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct, Value
from pydantic.alias_generators import to_snake

from agent_service.proto_values import from_struct
from workcell._common.fields import is_repeated
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError, WorkcellError

M = TypeVar("M", bound=Message)
Json = dict[str, Any]

TEXT_TWINS = {
    "files": "text_files",
    "data": "data_text",
    "diff": "diff_text",
    "stdin": "stdin_text",
    "stdout": "stdout_text",
    "stderr": "stderr_text",
}
MAX_PROBLEM_CHARS = 600
MAX_NAME_CHARS = 100


def is_well_known(message_type: Any) -> bool:
    return bool(message_type.full_name.startswith("google.protobuf."))


def element(field: Any) -> Any:
    """The field that describes a map's values; any other field describes its own."""
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    return field.message_type.fields_by_name["value"] if is_map else field


def text_twin(field: Any) -> str | None:
    return TEXT_TWINS.get(field.name) if element(field).type == field.TYPE_BYTES else None


def to_json(message: Any, *, camel: bool = False) -> Any:
    """`camel` spells field names as A2A does. A map's keys and a Struct's are data, and stay."""
    if isinstance(message, Struct):
        return from_struct(message)
    if isinstance(message, Value):
        return from_struct(Struct(fields={"value": message}))["value"]
    if is_well_known(message.DESCRIPTOR):
        return json_format.MessageToDict(message)
    fields: Json = {"kind": message.WhichOneof("kind")} if isinstance(message, pb.Event) else {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        name = field.json_name if camel else field.name
        fields[name] = _each(field, value, partial(_written, camel))
        if twin := text_twin(field):
            with suppress(UnicodeDecodeError):
                fields[twin] = _each(field, value, lambda _, data: data.decode())
    return fields


def error_json(error: WorkcellError) -> Json:
    message = error.message.encode(errors="replace").decode()
    details = {"code": error.code.name, "reason": error.reason, "message": message}
    return {"status": "error", "error": details}


def parse_object(text: bytes | str) -> Json:
    try:
        fields = (
            json.loads(text, parse_int=_integer, parse_constant=_not_json) if text.strip() else {}
        )
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError("BAD_JSON", f"This is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidArgumentError("BAD_JSON", "The JSON must be an object, in braces.")
    return fields


def from_json(kind: type[M], fields: Any) -> M:
    """A null field is an unset one, and an unknown one is refused."""
    try:
        if not isinstance(fields, dict):
            raise ValueError("it must be an object")
        # protobuf can't report a lone surrogate, and takes 1e999 into a Struct.
        json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
        return json_format.ParseDict(_standard(kind.DESCRIPTOR, fields), kind())
    except (json_format.ParseError, ValueError, TypeError, OverflowError, RecursionError) as error:
        problem = f"Not a valid {kind.__name__}: {' '.join(str(error).split())}"
        raise InvalidArgumentError("BAD_REQUEST", problem[:MAX_PROBLEM_CHARS]) from None


def _each(field: Any, value: Any, convert: Any) -> Any:
    if (inner := element(field)) is not field:
        return {key: convert(inner, item) for key, item in value.items()}
    return [convert(field, item) for item in value] if is_repeated(field) else convert(field, value)


def _written(camel: bool, field: Any, value: Any) -> Any:
    if field.message_type:
        return to_json(value, camel=camel)
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def _standard(message_type: Any, given: Json) -> Json:
    """The same in protobuf's own form."""
    known = message_type.fields_by_name
    twins = {twin: field for field in known.values() if (twin := text_twin(field))}
    fields: Json = {}
    for name, value in given.items():
        name = name[:MAX_NAME_CHARS]
        field = known.get(name) or twins.get(name) or known.get(to_snake(name))
        if not field:
            raise ValueError(f"{name!r} is none of {', '.join([*known, *twins])}")
        if value is None:
            continue
        shape = dict if element(field) is not field else list if is_repeated(field) else object
        if not isinstance(value, shape):
            raise ValueError(f"{name} must be {'an object' if shape is dict else 'a list'}")
        value = _each(field, value, _encoded if name in twins else _read)
        if field.name in fields:
            if shape is not dict or fields[field.name].keys() & value.keys():
                raise ValueError(f"{name} repeats what another field gives")
            value |= fields[field.name]
        fields[field.name] = value
    return fields


def _read(field: Any, value: Any) -> Any:
    if field.message_type and not is_well_known(field.message_type):
        if not isinstance(value, dict):
            raise ValueError(f"{field.name} must be an object")
        return _standard(field.message_type, value)
    if field.enum_type and type(value) is not int:
        prefix = f"{to_snake(field.enum_type.name).upper()}_"
        names = [name.removeprefix(prefix).lower() for name in field.enum_type.values_by_name]
        if (name := str(value).lower().removeprefix(prefix.lower())) not in names:
            raise ValueError(f"{field.name} must be one of {', '.join(names[1:])}")
        return prefix + name.upper()
    if field.type == field.TYPE_BYTES:
        # protobuf skips what is not base64, and would make nonsense of a file that came as text.
        try:
            base64.b64decode(value + "=" * (-len(value) % 4), b"-_", validate=True)
        except (ValueError, TypeError):
            twin = TEXT_TWINS.get(field.name, "text_files")  # a map's field is named `value`
            raise ValueError(f"bytes must be base64; give text in {twin}") from None
    return value


def _encoded(_: Any, text: Any) -> str:
    if not isinstance(text, str):
        raise ValueError("text must be a string")
    return base64.b64encode(text.encode()).decode()


def _integer(digits: str) -> int:
    """Long ones are slow, and a function in Python lets other threads run between them."""
    return int(digits)


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a JSON value")
