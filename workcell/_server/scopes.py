"""What a scoped token may do. An RPC or a request's field that is not listed here is refused."""

from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass
from typing import Literal

from google.protobuf.message import Message

from workcell.errors import PermissionDeniedError

Kind = Literal["task", "sandbox"]

# By RPC, the fields that may be set beside the scope's own id.
_READS: dict[Kind, dict[str, str]] = {
    "task": {
        "GetTask": "",
        "WatchTask": "after_sequence recap",
        "GetStepDiff": "sequence path page_size page_token",
        "ReadArtifact": "artifact_id",  # its handler checks that the artifact is the task's
    },
    "sandbox": {
        "GetSandbox": "peek",
        "Exec": "exec_id offset",  # with no command, it only attaches
        "ReadFile": "path offset max_bytes",
        "DownloadArchive": "path",
        "ListDirectory": "path page_size page_token",
        "Glob": "pattern path max_results",
        "Grep": "pattern path glob ignore_case max_results",
    },
}
# What a token that is not read-only has as well. Hosts, credentials, users, epochs and the
# sandbox's lifetime stay with the tenant, and so does a preview, whose URL would outlive the token.
_WRITES: dict[Kind, dict[str, str]] = {
    "task": {
        "SendMessage": "request_id text",
        "AnswerToolCall": "request_id call_id approve deny output error",
        "CancelTask": "",
    },
    "sandbox": {
        "Exec": "command argv cwd env stdin open_stdin timeout cpu_limit max_output_bytes "
        "background terminal login_shell kill_descendants read_only",
        "WriteStdin": "exec_id data close operation_id offset",
        "Signal": "exec_id signal",
        "ResizeTerminal": "exec_id size",
        "RunCode": "code language context timeout run_id offset max_output_bytes restart",
        "InterruptCode": "run_id language context",
        "ForwardPort": "port data",
        "ReadFile": "allow_outside_workspace allow_libraries",
        "DownloadArchive": "allow_outside_workspace",
        "ListDirectory": "allow_outside_workspace allow_libraries",
        "Glob": "allow_libraries",
        "Grep": "allow_libraries",
        "WriteFile": "path mode data operation_id allow_outside_workspace keep_format",
        "EditFile": "path edits dry_run operation_id",
        "UploadArchive": "path data unwrap operation_id allow_outside_workspace",
    },
}


@dataclass(frozen=True)
class Scope:
    """One task or one sandbox."""

    kind: Kind
    id: str
    read_only: bool

    def __str__(self) -> str:
        return f"{self.kind} {self.id}{', read-only' if self.read_only else ''}"

    def refusal(self, what: str) -> PermissionDeniedError:
        return PermissionDeniedError(
            "OUT_OF_SCOPE", f"This token ({self}) does not allow {what}. Use the tenant's token."
        )

    def check_method(self, method: str) -> None:
        if not self._grants(method):
            raise self.refusal(method)

    def check_request(self, method: str, request: Message, *, is_first: bool = True) -> None:
        """Of a stream's messages, only the first has to name the task or sandbox."""
        id_field = f"{self.kind}_id"
        given = {field.name: value for field, value in request.ListFields()}
        must_name = is_first and id_field in request.DESCRIPTOR.fields_by_name
        if given.pop(id_field, "" if must_name else self.id) != self.id:
            raise self.refusal(f"another {self.kind}")
        if others := given.keys() - " ".join(self._grants(method)).split():
            raise self.refusal(f"{', '.join(sorted(others))} in {method}")

    async def checked(
        self, method: str, requests: AsyncIterable[Message]
    ) -> AsyncIterator[Message]:
        is_first = True
        async for request in requests:
            self.check_request(method, request, is_first=is_first)
            is_first = False
            yield request

    def _grants(self, method: str) -> list[str]:
        tables = [_READS] if self.read_only else [_READS, _WRITES]
        return [table[self.kind][method] for table in tables if method in table[self.kind]]
