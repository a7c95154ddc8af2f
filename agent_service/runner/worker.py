"""Claims a task and takes it as far as it will go: to its end, or to a wait for an answer."""

import asyncio
from contextlib import AbstractContextManager, suppress
from typing import Any

import structlog

from agent_service.interruptions import (
    DiskFullError,
    FencedError,
    Interruption,
    StoreUnavailableError,
    TaskFailedError,
    Waiting,
)
from agent_service.journal.hub import Subscription, inbox_topic
from agent_service.journal.inbox import Inbox
from agent_service.journal.journal import Journal
from agent_service.journal.spending import max_seconds, over_budget
from agent_service.journal.waiting import Loaded
from agent_service.request_rules import has_setup, models_of, secrets_of
from agent_service.runner import branches, completion
from agent_service.runner.attempts import start_over
from agent_service.runner.completion import abort, cause_of
from agent_service.runner.loop import run_agent
from agent_service.runner.model_turn import model_request
from agent_service.runner.project_context import ProjectContext
from agent_service.runner.run import Run, Services
from agent_service.store.claims import TaskClaim
from agent_service.store.database import Priority
from agent_service.store.events import UnreadInboxError
from agent_service.telemetry.spans import content_masker, task_span
from agent_service.verification.baseline import run_baseline
from agent_service.workspace.cloning import clone
from agent_service.workspace.rebasing import rebase
from agent_service.workspace.sandbox_connection import SandboxLostError
from workcell._common.tracing import mark_failed
from workcell._server.logs import log
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError, WorkcellError

ROOM_POLL_SECONDS = 1.0


async def work_on(services: Services, task_id: str, dispatched_at: float = 0) -> float | None:
    """Gives the time by which to call again if the task waits, and None once it has finished.

    Cancelling this, or an exception from it, leaves the task for the next call to resume.
    """
    while True:
        await _until_room(services, task_id)
        try:
            return await _claim_and_work(services, task_id, dispatched_at)
        except DiskFullError:
            # A pause uses up no retry. But one write that never fits must not be tried endlessly.
            if await services.store.database.has_room(Priority.WORK_UNDER_WAY):
                raise
            log.warning("task_paused", task_id=task_id, cause="the data disk is full")
            await asyncio.sleep(ROOM_POLL_SECONDS)


async def _claim_and_work(services: Services, task_id: str, dispatched_at: float) -> float | None:
    if not (claim := await services.store.tasks.claim(task_id, dispatched_at)):
        return None
    with (
        structlog.contextvars.bound_contextvars(task_id=task_id, tenant=claim.tenant),
        services.hub.subscribe(inbox_topic(task_id)) as arrivals,
    ):
        try:
            run = await _load(services, claim)
        except (FencedError, StoreUnavailableError):
            raise
        except Exception as error:
            log.exception("task_not_loaded")
            message = f"The task can't be loaded. {cause_of(error)}"
            await abort(services, claim, "TASK_UNREADABLE", message)
            return None
        expires = None
        with _span(run) as traced:
            try:
                await _within_limits(run, arrivals)
            except Waiting as wait:
                await services.store.tasks.mark_waiting(claim)
                expires = wait.expires
            except TaskFailedError as error:
                mark_failed(traced, error)
                await _fail(run, error)
            finally:
                await run.close()
        if expires is not None:
            await run.journal.flush()  # closing may have cancelled a save
            services.waiting.keep(claim, Loaded(run.state, run.inbox.messages))
        return expires


async def _until_room(services: Services, task_id: str) -> None:
    """On a full disk, a task would pay for turns that it can't store. Only its cancellation can."""
    store = services.store
    while not await store.database.has_room(Priority.WORK_UNDER_WAY):
        if await store.inboxes.is_cancelled(task_id):
            return
        await asyncio.sleep(ROOM_POLL_SECONDS)


async def _fail(run: Run, error: TaskFailedError) -> None:
    try:
        await branches.stop_branches(run, pb.TaskError(reason=error.reason, message=error.message))
        await completion.fail(run, error)
    except Exception as obstacle:
        may_pass = isinstance(obstacle, FencedError | StoreUnavailableError)
        if may_pass and not (isinstance(obstacle, DiskFullError) and run.inbox.cancelled):
            raise
        log.exception("result_not_made")
        await run.journal.flush()
        message = f"{error.message} Its result has no trace or patch. {cause_of(obstacle)}"
        await abort(run.services, run.journal.claim, error.reason, run.journal.masker.text(message))


async def _load(services: Services, claim: TaskClaim) -> Run:
    store = services.store
    request = await store.tasks.request(claim.task_id)
    secrets = secrets_of(request)
    state, messages = await services.waiting.load(store, claim)
    masker = await services.masker.including(secrets)
    journal = Journal(store, services.hub, claim, state, masker, sealed=bool(secrets))
    inbox = Inbox(store.inboxes, journal, messages, services.settings.answer_timeout_seconds)
    tools = services.catalog.for_tenant(claim.tenant).named(
        request, [spec.name for spec in state.initial.tools]
    )
    return Run.over(journal, services, request, inbox, tools)


def _span(run: Run) -> AbstractContextManager[Any]:
    """The journal names its parent, so a wait or a restart keeps the trace."""
    claim, state = run.journal.claim, run.state

    def tokens() -> tuple[int, int]:
        return state.spending.total.prompt_tokens, state.spending.total.completion_tokens

    content_masker.set(run.journal.masker if run.services.settings.trace_content else None)
    model = state.main.model(run.request) or run.services.models.primary
    return task_span(claim.task_id, claim.tenant, model, state.initial.trace, tokens)


async def _within_limits(run: Run, arrivals: Subscription) -> None:
    """Stops the work at a cancellation or at the end of its time, wherever it is."""
    seconds = max_seconds(run.request.budget)
    work = asyncio.create_task(_run_to_end(run))
    cancellation = asyncio.create_task(run.inbox.until_cancelled(arrivals))
    try:
        await asyncio.wait(
            [work, cancellation],
            timeout=seconds - run.state.elapsed,
            return_when=asyncio.FIRST_COMPLETED,
        )
    finally:
        work.cancel()
        cancellation.cancel()
        await asyncio.wait([work, cancellation])
        await run.journal.flush()
    if run.state.finished:
        return
    if run.inbox.cancelled:
        raise TaskFailedError(completion.CANCELLED, "The task was cancelled.")
    if work.cancelled():
        raise over_budget("max_duration", f"{seconds:g} s")
    try:
        work.result()
    except Interruption:
        raise
    except WorkcellError as error:
        raise TaskFailedError(error.reason, error.message) from error
    except Exception as error:
        log.exception("task_crashed")
        raise TaskFailedError("SERVICE_FAULT", "The service failed; see its log.") from error


async def _run_to_end(run: Run) -> None:
    if run.inbox.cancelled:
        return
    await _prepare(run)
    while not run.state.finished:
        try:
            if branches.are_due(run.state):
                await branches.try_plans(run)
            branches.check_chosen_branch(run.state)
            answer = await run_agent(run, run.state.main)
            if run.state.main.plans or await branches.remind_to_propose(run):
                continue
            if await completion.accepts(run, answer) and not run.inbox.unread_messages():
                if run.inbox.cancelled:
                    return
                with suppress(SandboxLostError):  # the next round's save finds that out
                    await completion.succeed(run, answer)
        except UnreadInboxError:
            await run.inbox.refresh()
        except Waiting as wait:
            await run.prepare_to_wait(wait)
            raise
        except TaskFailedError as error:
            await start_over(run, error)


async def _prepare(run: Run) -> None:
    """Whatever can be wrong with the workspace, image, setup or checks shows here, at no cost."""
    request, state = run.request, run.state
    for model in models_of(request):
        if model or request.model.fallback:
            with suppress(InvalidArgumentError):  # another replica may know a newer list of models
                await run.services.models.check(model_request(request, model=model))
    await run.workspace.attach(request.continue_task_id)
    await run.publisher.finish_push()
    if state.spending.steps:
        return
    if request.workspace.HasField("git") and not state.base_commit:
        await clone(run.journal, run.workspace.provisioner, request)
    if previous := state.initial.previous_base:
        await rebase(run.workspace, previous)
    if request.HasField("publish"):
        await run.publisher.check()
    await run_baseline(run.workspace, ProjectContext(run, state.main).update_from)
    may_fail = has_setup(request) or request.services or request.sandbox.ByteSize()
    setup_tokens = request.setup_secrets or request.credentials
    if not request.checks and (may_fail or state.workspace_artifact_id):
        await run.workspace.ready()
    elif state.initial.baseline and has_setup(request) and setup_tokens:
        await run.workspace.try_setup()  # the checks will need it, and a token may have expired
