"""Prints the protos' comments on fields and RPCs as JSON, for the HTTP API's description.

Generated descriptors drop comments. The input is protoc's descriptor set, with source info.
"""

import json
import sys

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)

comments = {}
for file in FileDescriptorSet.FromString(sys.stdin.buffer.read()).file:
    for location in file.source_code_info.location:
        match list(location.path):
            case [
                FileDescriptorProto.MESSAGE_TYPE_FIELD_NUMBER,
                outer,
                DescriptorProto.FIELD_FIELD_NUMBER,
                inner,
            ]:
                message = file.message_type[outer]
                name = f"{file.package}.{message.name}.{message.field[inner].name}"
            case [
                FileDescriptorProto.SERVICE_FIELD_NUMBER,
                outer,
                ServiceDescriptorProto.METHOD_FIELD_NUMBER,
                inner,
            ]:
                service = file.service[outer]
                name = f"{file.package}.{service.name}.{service.method[inner].name}"
            case _:
                continue
        if words := f"{location.leading_comments} {location.trailing_comments}".split():
            comments[name] = " ".join(words)
print(json.dumps(comments, indent=1, sort_keys=True))
