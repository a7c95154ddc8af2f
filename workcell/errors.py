"""The one error tree, and its form on the wire.

An error's class gives the canonical gRPC code. Its `reason` is a stable name to branch on, and its
message says what to do.
"""

from typing import Any, ClassVar, cast

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

ERROR_DOMAIN = "workcell"
# A status travels twice in the trailers, once percent-encoded, and clients cap those at 8 KiB.
MAX_MESSAGE_BYTES = 1500
# `grpc.aio` puts INTERNAL in place of a refusal that crosses one of the caller's writes. So the
# refusal of a streamed request is also in the reply's headers, as a google.rpc.Status.
REFUSAL_HEADER = "workcell-refusal-bin"


class WorkcellError(Exception):
    code: ClassVar[grpc.StatusCode] = grpc.StatusCode.INTERNAL

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class InvalidArgumentError(WorkcellError):
    code = grpc.StatusCode.INVALID_ARGUMENT


class NotFoundError(WorkcellError):
    code = grpc.StatusCode.NOT_FOUND


class AlreadyExistsError(WorkcellError):
    code = grpc.StatusCode.ALREADY_EXISTS


class UnauthenticatedError(WorkcellError):
    code = grpc.StatusCode.UNAUTHENTICATED


class PermissionDeniedError(WorkcellError):
    code = grpc.StatusCode.PERMISSION_DENIED


class FailedPreconditionError(WorkcellError):
    code = grpc.StatusCode.FAILED_PRECONDITION


class ResourceExhaustedError(WorkcellError):
    code = grpc.StatusCode.RESOURCE_EXHAUSTED


class DeadlineExceededError(WorkcellError):
    code = grpc.StatusCode.DEADLINE_EXCEEDED


class UnavailableError(WorkcellError):
    code = grpc.StatusCode.UNAVAILABLE


_BY_CODE = {kind.code: kind for kind in WorkcellError.__subclasses__()}
# What a call ends with when its server stops under it.
_BY_CODE[grpc.StatusCode.CANCELLED] = UnavailableError


class ConfigurationError(WorkcellError):
    """A service or command can't start as it is set up."""

    def __init__(self, message: str) -> None:
        super().__init__("CONFIGURATION", message)


def status_message(error: WorkcellError) -> status_pb2.Status:
    message = error.message.encode(errors="replace")[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    status = status_pb2.Status(code=error.code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN))
    return status


def to_status(error: WorkcellError) -> grpc.Status:
    return rpc_status.to_status(status_message(error))


def from_rpc_error(error: grpc.aio.AioRpcError) -> WorkcellError:
    """The reason is the code's name where the error came from gRPC itself."""
    code, message = error.code(), error.details()
    if refusal := dict(tuple(error.initial_metadata() or ())).get(REFUSAL_HEADER):
        status: Any = status_pb2.Status.FromString(cast(bytes, refusal))
        code, message = rpc_status.to_status(status).code, status.message
    else:
        status = rpc_status.from_call(cast(Any, error))
    info = error_details_pb2.ErrorInfo(reason=code.name)
    for detail in status.details if status else ():
        detail.Unpack(info)
    return _BY_CODE.get(code, WorkcellError)(info.reason, message or info.reason)
