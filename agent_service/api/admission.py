"""Turns a request into a stored task, or refuses it."""

import hashlib
import json
import secrets
import time
from collections.abc import Callable, Mapping
from itertools import chain
from typing import TypeVar

from agent_service.api.continuation import brings_base, inherit, initial_state_after
from agent_service.api.validation import validate
from agent_service.dispatch.protocol import Dispatcher
from agent_service.journal.journal import stored
from agent_service.journal.metadata import EventMetadata, InitialState
from agent_service.journal.sanitizing import holds_secret, masked
from agent_service.journal.spending import budget_of
from agent_service.model.image_headers import image_type
from agent_service.model.protocol import Image, ToolSpec, UserMessage, without_reasoning
from agent_service.model.stored import decode, encode
from agent_service.proto_values import from_struct
from agent_service.request_rules import check_id, has_setup, models_of, require, secrets_of
from agent_service.runner import facts
from agent_service.runner.model_turn import model_request
from agent_service.runner.run import Services
from agent_service.store.continuations import Continuation
from agent_service.store.memories import Space
from agent_service.store.tasks import NewTask
from agent_service.text import bullets, without_instruction_tags
from workcell._common.tracing import trace_headers
from workcell._server.archives import tar_of
from workcell._server.masking import Masker
from workcell._server.offloading import offload, offload_if_large, offload_if_long
from workcell._server.workdir import workdir_of
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError

T = TypeVar("T")

_MODE_NOTES = {
    pb.PERMISSION_MODE_READ_ONLY: "You can only read: nothing may be changed in this task.",
    pb.PERMISSION_MODE_PLAN: (
        "Plan first. Until your plan is approved you can only read. Study the workspace, then "
        "submit the plan with exit_plan."
    ),
}
_BRANCHES_NOTE = (
    "Plan first. Study the workspace, then call propose_plans with {count} plans that differ in "
    "their approach or in the cause that they assume. Until then you can only read."
)
_BY_FILE = "files:"


class _RepeatedRequestError(Exception):
    pass


class Admission:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store

    async def admit(self, dispatcher: Dispatcher, tenant: str, asked: pb.RunTaskRequest) -> str:
        """Gives the id of the new task, or of the first one that had this request id."""
        check_id("request_id", asked.request_id)
        digest = await _offload_unless_small(_digest, asked)
        if earlier := await self._earlier_task(tenant, asked, digest):
            return earlier
        task = await self._draft(tenant, asked, digest)
        try:
            async with dispatcher.admitting(task.id, tenant):
                if not await self._store.tasks.create(task):
                    raise _RepeatedRequestError
        except BaseException as error:
            await self._store.artifacts.discard(*task.draft_ids)
            if not isinstance(error, _RepeatedRequestError):
                raise
            return await self.admit(dispatcher, tenant, asked)
        return task.id

    async def dry_run(self, tenant: str, asked: pb.RunTaskRequest) -> None:
        """Refuses a request as `admit` would for its content, and keeps nothing."""
        task = await self._draft(tenant, asked, "")
        await self._store.artifacts.discard(*task.draft_ids)

    async def _earlier_task(self, tenant: str, asked: pb.RunTaskRequest, digest: str) -> str:
        earlier = asked.request_id and await self._store.tasks.find(tenant, asked.request_id)
        if not earlier:
            return ""
        if digest.startswith(_BY_FILE) and not earlier.request_hash.startswith(_BY_FILE):
            digest = await offload(_hash, asked)  # as the first stored format has it
        if earlier.request_hash != digest:
            raise AlreadyExistsError(
                "REQUEST_ID_REUSED",
                f"This request_id started task {earlier.id}, with other content. Use a new one.",
            )
        return str(earlier.id)

    async def _draft(self, tenant: str, asked: pb.RunTaskRequest, digest: str) -> NewTask:
        request, initial, epoch = asked, InitialState(), 0
        if parent_id := asked.continue_task_id:
            task = await self._store.tasks.get(tenant, parent_id)
            # The parent's sandbox has seen the parent's epochs, and would refuse a lower one.
            epoch = task.epoch
            parent = await self._store.tasks.request(parent_id)
            request = await offload(inherit, parent, asked)
            initial = await initial_state_after(
                self._store, task, parent, request, has_new_base=brings_base(asked)
            )
            initial.plan_approved &= asked.permission_mode != pb.PERMISSION_MODE_PLAN
        else:
            require(not asked.HasField("at_sequence"), "at_sequence needs continue_task_id.")
        initial.trace = trace_headers()
        await validate(request)
        files = request.workspace.files
        request = await _offload_unless_small(_without_files, request)
        for model in models_of(request):
            await self._check_model(request, model)
        own_secrets = secrets_of(request)
        masker = await self._services.masker.including(own_secrets)
        await self._open_conversation(tenant, request, initial, masker)

        if files:
            archive = await offload(_pack, files)
            request.workspace.artifact_id = await self._store.artifacts.put(
                tenant, archive, sealed=True, draft=True
            )
        request.ClearField("images")  # the first message has them
        if not initial.workspace_artifact_id:
            initial.workspace_artifact_id = request.workspace.artifact_id
        used = {initial.workspace_artifact_id, *initial.output_artifact_ids}
        used |= {section.artifact_id for section in initial.files.values()}
        if previous := initial.previous_base:
            used |= {previous.artifact_id, *(each.artifact_id for each in previous.files.values())}

        # Ids sort by time, which is the order of a list of tasks.
        task_id = f"task_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"
        started = pb.Started(
            goal=await offload_if_long(masker.text, request.goal),
            tools=[spec.name for spec in initial.tools],
            model=models_of(request)[0] or self._services.models.primary,
            continue_task_id=parent_id,
            git_url=await offload_if_long(masker.text, request.workspace.git.url),
            git_ref=await offload_if_long(masker.text, request.workspace.git.ref),
            permission_mode=request.permission_mode or pb.PERMISSION_MODE_AUTO,
            budget=budget_of(request),
        )
        event = pb.Event(task_id=task_id, sequence=1, started=started)
        event.time.GetCurrentTime()
        continuation = None
        if parent_id:
            whole = await offload(lambda: initial.model_dump_json(exclude_defaults=True))
            continuation = Continuation(parent_id, whole.encode(), sealed=bool(own_secrets))
        metadata = EventMetadata(origin=None if parent_id else initial)
        return NewTask(
            id=task_id,
            tenant=tenant,
            request=request,
            request_hash=digest,
            sealed=bool(own_secrets)
            or await offload_if_large(request.ByteSize(), holds_secret, request, masker),
            labels=masker.json(dict(request.labels)),
            started=await offload(stored, event, metadata),
            artifact_ids=used - {""},
            epoch=epoch,
            continuation=continuation,
            draft_ids=[request.workspace.artifact_id] if asked.workspace.files else [],
        )

    async def _check_model(self, request: pb.RunTaskRequest, model: str) -> None:
        models, probe = self._services.models, model_request(request, model=model)
        await models.check(probe)
        require(
            not request.budget.HasField("max_cost_usd") or await models.priced(probe),
            "The price of this task's models is not known, so max_cost_usd can't be enforced. Use "
            "budget.max_tokens instead.",
            "PRICE_UNKNOWN",
        )
        primary = model or models.primary
        require(
            not request.images or await models.can_see(primary),
            f"The model {primary} can't see images. Choose one that can.",
        )

    async def _open_conversation(
        self, tenant: str, request: pb.RunTaskRequest, initial: InitialState, masker: Masker
    ) -> None:
        """Fixes the prompt and the tools for the task's life, so that prompt caching works."""
        variables = {"workspace_path": workdir_of(request.sandbox), **request.variables}
        prompt = await self._services.prompts.render(request.template, variables)
        offered = await self._services.catalog.for_tenant(tenant).offer(request)
        recalled = ""
        if request.memory:
            goal = await offload_if_long(masker.text, request.goal)
            recalled = await self._services.memory.recall(Space(tenant, request.memory), goal)

        def write_opening() -> None:
            system = masker.text(prompt)
            tools = [
                ToolSpec(tool.name, masker.text(tool.description), masker.json(tool.parameters))
                for tool in offered
            ]
            inherited = [decode(message) for message in initial.messages]
            messages = [masked(message, masker) for message in inherited]
            if (system, tools, messages) != (initial.system, initial.tools, inherited):
                # Providers bind reasoning to the prompt, the tools and the messages before it.
                initial.messages = [encode(message) for message in without_reasoning(messages)]
            initial.system, initial.tools = system, tools
            for entry in initial.context.values():
                entry.text = masker.text(entry.text)
            initial.goal = masker.text(_briefing(request, initial, recalled))
            images = tuple(Image(image_type(data), data) for data in request.images)
            initial.messages.append(encode(UserMessage(initial.goal, images)))

        await offload(write_opening)


async def _offload_unless_small(
    work: Callable[[pb.RunTaskRequest], T], request: pb.RunTaskRequest
) -> T:
    if request.workspace.files:  # even measuring them would take long
        return await offload(work, request)
    return await offload_if_large(request.ByteSize(), work, request)


def _without_files(request: pb.RunTaskRequest) -> pb.RunTaskRequest:
    """Copying or serializing all the files at once would hold the interpreter's lock for long."""
    fields = {field.name: value for field, value in request.ListFields()}
    if request.workspace.files:
        del fields["workspace"]
    return pb.RunTaskRequest(**fields)


def _hash(request: pb.RunTaskRequest) -> str:
    return hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()


def _digest(asked: pb.RunTaskRequest) -> str:
    if not (files := asked.workspace.files):
        return _hash(asked)
    digest = hashlib.sha256(_hash(_without_files(asked)).encode())
    for name in sorted(files):
        digest.update(pb.Workspace(files={name: files[name]}).SerializeToString())
    return _BY_FILE + digest.hexdigest()


def _briefing(request: pb.RunTaskRequest, initial: InitialState, recalled: str) -> str:
    parts = [request.goal]
    if request.context:
        parts.append(f"Context:\n{request.context}")
    parts.append(without_instruction_tags(recalled))
    if request.setup:
        parts.append(f"The sandbox is prepared with:\n{bullets(request.setup)}")
    parts += facts.network_and_services(request)
    if request.checks:
        then = "the set-up runs on them, and " if has_setup(request) else "and "
        parts.append(
            f"When you answer, your changes are applied to a fresh copy of the workspace, {then}"
            f"these checks must pass there, with no network:\n{bullets(request.checks)}"
        )
        parts.append(_note_on_tests(request))
    if protected := ", ".join(request.protected_paths):
        parts.append(f"Protected, so that you may not change them: {protected}.")
    if request.HasField("publish"):
        parts.append(
            "Your changes are then committed and pushed for you. The push is refused if they hold "
            "a secret, or change a submodule's files, or change .gitmodules, .lfsconfig or CI "
            "workflows"
            + (
                f" other than {', '.join(request.editable_paths)}."
                if request.editable_paths
                else "."
            )
        )
    if request.branches > 1:
        parts.append(_BRANCHES_NOTE.format(count=request.branches))
    elif not (initial.plan_approved and request.permission_mode == pb.PERMISSION_MODE_PLAN):
        parts.append(_MODE_NOTES.get(request.permission_mode, ""))
    if request.HasField("output_schema"):
        parts.append(
            "Your final answer must be only JSON that satisfies this schema:\n"
            + json.dumps(from_struct(request.output_schema), ensure_ascii=False)
        )
    return "\n\n".join(filter(None, parts))


def _note_on_tests(request: pb.RunTaskRequest) -> str:
    if request.no_default_protected_paths:
        return "You may change the tests where the goal needs it."
    editable = ", ".join(request.editable_paths)
    exception = f" That does not apply to these, which the goal may change: {editable}."
    return (
        "You may add and edit tests. The checks must then also pass with the original tests, their "
        "settings and scripts put back, and no test that runs now may go or be skipped."
        + (exception if editable else "")
    )


def _pack(files: Mapping[str, bytes]) -> bytes:
    """The member `.` keeps a lone folder from being unwrapped."""
    return tar_of(chain([(".", None)], ((n, files[n]) for n in sorted(files))), int(time.time()))
