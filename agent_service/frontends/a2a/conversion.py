"""A2A's messages as Workcell's requests, and Workcell's tasks as A2A's."""

import hashlib
import json
import uuid

from a2a import types as a2a
from a2a.utils.errors import ContentTypeNotSupportedError, InvalidParamsError
from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Value

from agent_service.frontends.json_format import Json, from_json, to_json
from agent_service.frontends.rpc import brief_branch, brief_check, of_branch
from workcell.agent import v1 as pb

CONTEXT_LABEL = "a2a-context"
MESSAGE_LABEL = "a2a-message"
OPTIONS_KEY = "workcell"
PATCH_TYPE = "text/x-diff"
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
APPROVALS = ("approve", "approved", "yes")

STATES = {
    pb.TASK_STATUS_QUEUED: a2a.TaskState.TASK_STATE_SUBMITTED,
    pb.TASK_STATUS_RUNNING: a2a.TaskState.TASK_STATE_WORKING,
    pb.TASK_STATUS_WAITING: a2a.TaskState.TASK_STATE_INPUT_REQUIRED,
    pb.TASK_STATUS_SUCCEEDED: a2a.TaskState.TASK_STATE_COMPLETED,
    pb.TASK_STATUS_FAILED: a2a.TaskState.TASK_STATE_FAILED,
    pb.TASK_STATUS_CANCELLED: a2a.TaskState.TASK_STATE_CANCELED,
}


def task_request(message: a2a.Message, key: str) -> pb.RunTaskRequest:
    """The same message and key always give the same request, so it is safe to send again."""
    request = from_json(pb.RunTaskRequest, to_json(message.metadata).get(OPTIONS_KEY, {}))
    request.request_id = f"a2a:{key}"
    request.goal = text_of(message)
    data = [json.dumps(each, ensure_ascii=False) for each in _data_of(message)]
    request.context = "\n\n".join(filter(None, [request.context, *data]))
    for part in message.parts:
        if _is_image(part):
            request.images.append(part.raw)
        elif part.HasField("url") or (part.HasField("raw") and not part.filename):
            raise ContentTypeNotSupportedError("Send a file as its bytes, with a filename.")
        elif is_file(part):
            request.workspace.files[part.filename] = part.raw or part.text.encode()
    context_id = message.context_id or str(uuid.uuid5(uuid.NAMESPACE_URL, request.request_id))
    request.labels.update({CONTEXT_LABEL: context_id, MESSAGE_LABEL: key})
    return request


def is_file(part: a2a.Part) -> bool:
    return bool(part.filename) and not (part.HasField("data") or _is_image(part))


def _is_image(part: a2a.Part) -> bool:
    return part.HasField("raw") and part.media_type in IMAGE_TYPES


def answer_request(message: a2a.Message, task: pb.Task) -> pb.AnswerToolCallRequest | None:
    """None if the message is no answer, but more for the model to read."""
    if data := _data_of(message):
        answer = from_json(pb.AnswerToolCallRequest, data[0])
    elif not task.pending_inputs:
        return None
    elif task.pending_inputs[0].kind == pb.INPUT_KIND_CLIENT_TOOL:
        answer = pb.AnswerToolCallRequest(output=text_of(message))
    elif text_of(message).strip(" \n.!").lower() in APPROVALS:
        answer = pb.AnswerToolCallRequest(approve=True)
    else:
        answer = pb.AnswerToolCallRequest(deny=text_of(message))
    if not answer.call_id and len(task.pending_inputs) != 1:
        raise InvalidParamsError(
            f"The task waits for {len(task.pending_inputs)} answers. Give callId in a data part."
        )
    answer.task_id = task.id
    if not answer.call_id:
        answer.call_id, answer.request_id = task.pending_inputs[0].call_id, digest(message)
    return answer


def digest(message: a2a.Message) -> str:
    """Of its id and its content, so only a repeat has the same."""
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()[:32]


def text_of(message: a2a.Message) -> str:
    return "\n\n".join(part.text for part in message.parts if part.text and not part.filename)


def context_of(task: pb.Task) -> str:
    return task.labels.get(CONTEXT_LABEL, task.id)


def a2a_task(task: pb.Task, base_url: str) -> a2a.Task:
    result = task.result
    parts = [part for needed in task.pending_inputs for part in _question(needed)]
    if result.HasField("error"):
        parts = [a2a.Part(text=result.error.message), _data_part(result.error)]
    described = a2a.Task(id=task.id, context_id=context_of(task), status=_status(task, parts))
    if task.HasField("result"):
        described.artifacts.extend(_artifacts(result, base_url))
        usage = to_json(result.usage, camel=True)
        described.metadata.update({"verified": result.verified, "usage": usage})
        findings: Json = {
            "unverifiedReason": result.unverified_reason,
            "changedTests": list(result.changed_tests),
            "published": to_json(result.published) if result.HasField("published") else None,
            "checks": [to_json(brief_check(check), camel=True) for check in result.checks],
            "branches": [to_json(brief_branch(each), camel=True) for each in result.branches],
        }
        if len(by_model := result.usage_by_model) > 1:
            findings["usageByModel"] = {m: to_json(by_model[m], camel=True) for m in by_model}
        described.metadata.update({name: value for name, value in findings.items() if value})
    return described


def working(task: pb.Task, event: pb.Event, line: str) -> a2a.TaskStatus:
    then = pb.Task(
        id=task.id,
        labels=task.labels,
        status=pb.TASK_STATUS_RUNNING,
        status_time=event.time,
        last_sequence=event.sequence,
    )
    return _status(then, [a2a.Part(text=line)])


def _status(task: pb.Task, parts: list[a2a.Part]) -> a2a.TaskStatus:
    """The same for everyone who watches the task, its message's id included."""
    message = a2a.Message(
        message_id=f"{task.id}-{task.last_sequence}-{len(task.pending_inputs)}",
        task_id=task.id,
        context_id=context_of(task),
        role=a2a.Role.ROLE_AGENT,
        parts=parts,
    )
    state = STATES[pb.TASK_STATUS_WAITING if task.pending_inputs else task.status]
    return a2a.TaskStatus(
        state=state, message=message if parts else None, timestamp=task.status_time
    )


def _question(needed: pb.InputNeeded) -> list[a2a.Part]:
    if needed.kind == pb.INPUT_KIND_APPROVAL:
        text = f"May I use {needed.name}? Reply `approve`, or say why not.\n\n{needed.preview}"
    else:
        text = f"Run your tool {needed.name}, and reply with its output."
    return [a2a.Part(text=of_branch(needed.branch, text)), _data_part(needed)]


def _artifacts(result: pb.Result, base_url: str) -> list[a2a.Artifact]:
    parts = {}
    if result.HasField("structured_output"):
        parts["answer"] = a2a.Part(data=result.structured_output, media_type="application/json")
    elif result.output:
        parts["answer"] = a2a.Part(text=result.output, media_type="text/plain")
    if result.patch.artifact_id:
        part = parts["patch"] = a2a.Part(filename="changes.patch", media_type=PATCH_TYPE)
        if result.patch.HasField("diff"):
            part.raw = result.patch.diff
        else:
            part.url = f"{base_url}/artifacts/{result.patch.artifact_id}"
    return [a2a.Artifact(artifact_id=name, name=name, parts=[part]) for name, part in parts.items()]


def _data_of(message: a2a.Message) -> list[Json]:
    return [to_json(part.data) for part in message.parts if part.HasField("data")]


def _data_part(message: Message) -> a2a.Part:
    data = ParseDict(to_json(message, camel=True), Value())
    return a2a.Part(data=data, media_type="application/json")
