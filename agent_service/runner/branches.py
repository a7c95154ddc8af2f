"""Tries an agent's plans at the same time, and goes on with the first that is verified.

A branch is a run of its own, over its own part of the task's journal. So it has the ordinary loop,
tools, verification and recovery, and this module only starts, stops and chooses.
"""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import structlog

from agent_service.interruptions import Interruption, TaskFailedError, Waiting
from agent_service.journal.branches import has_ended
from agent_service.journal.metadata import EventMetadata
from agent_service.journal.state import State
from agent_service.journal.trials import Trial
from agent_service.runner import completion
from agent_service.runner.loop import run_agent
from agent_service.runner.run import Run
from agent_service.store.leases import SandboxRef
from agent_service.verification.baseline import require_untouched_run
from agent_service.workspace.forking import checkpoint_for_forks
from agent_service.workspace.provision import FULL_RETRY_SECONDS
from workcell.agent import v1 as pb
from workcell.errors import WorkcellError

_BRIEF = (
    "Each plan is now being tried in its own copy of the sandbox, and the first whose changes pass "
    "the checks wins. You may write and run commands now. Carry out the plan below and no other, "
    "adjusting it as you learn. Only the sandbox is copied: whatever else you change, all the "
    "others share.{missing}\n\nYour plan:\n{plan}"
)
_MISSING = " Processes and ignored files from earlier in the conversation may be missing."
_REMINDER = (
    "You have proposed no plans, and you can change nothing until you do. Call propose_plans with "
    "{count} different plans. Only if the goal needs no change at all, answer again."
)


async def remind_to_propose(run: Run) -> bool:
    """Once, as a model may write its plans as text. A second answer is judged as any other."""
    if run.request.branches < 2 or run.state.branch or run.state.message_counts["plans"]:
        return False
    reminder = _REMINDER.format(count=run.request.branches)
    await run.journal.add_message("", reminder, EventMetadata(topic="plans"))
    return True


def are_due(state: State) -> bool:
    """The turn that proposed them must be over, or each branch would inherit its open calls."""
    return bool(state.main.plans) and not (state.main.calls or state.main.gave_up)


async def try_plans(run: Run) -> None:
    """Returns once the task's state is that of the chosen branch."""
    await _start_branches(run)
    for number in run.state.forks:  # a crash may have come just after a branch's end
        await _release_spare_sandbox(run.branch(number))
    await _Race(run).until_decided()
    winner = _closest(run.state, may_succeed=True)
    stopped = pb.TaskError(reason="BRANCH_STOPPED", message=f"Branch {winner} was verified first.")
    await stop_branches(run, stopped, may_succeed=True)


def check_chosen_branch(state: State) -> None:
    """If even the closest branch failed, so has the attempt."""
    if state.branch and (error := state.branches[state.branch].error).reason:
        raise TaskFailedError(
            error.reason,
            f"No branch was verified, and branch {state.branch} came closest. {error.message}",
        )


async def stop_branches(run: Run, error: pb.TaskError, *, may_succeed: bool = False) -> None:
    """Ends those that are still open with this error, and chooses. None may still be running."""
    if not run.state.forks:
        return
    await _all(_end(run.branch(number), error, keep_sandbox=True) for number in _open(run.state))
    chosen = run.branch(_closest(run.state, may_succeed=may_succeed))
    await run.workspace.provisioner.release_all_but(chosen.workspace.current())
    run.workspace.excluded_paths = chosen.workspace.excluded_paths
    await run.journal.append(pb.Event(branch_chosen=pb.BranchChosen(branch=chosen.state.branch)))
    await run.close_branches()


async def _start_branches(run: Run) -> None:
    state = run.state
    if state.forks:  # a crash came after the first had started
        source = state.forks[min(state.forks)].fork_source
    else:
        await require_untouched_run(run.workspace)  # or each branch would make that run
        source = await checkpoint_for_forks(run.workspace)
        await run.workspace.stop_saving()
    for plan in state.main.plans[len(state.forks) :]:
        missing = _MISSING if run.request.continue_task_id and state.forks else ""
        await run.journal.append(
            pb.Event(branch=len(state.branches) + 1, branch_started=pb.BranchStarted(plan=plan)),
            EventMetadata(briefing=_BRIEF.format(missing=missing, plan=plan), fork_source=source),
        )


class _Wait(NamedTuple):
    expires: float
    inbox_read: int


@dataclass
class _Race:
    """A branch that needs an answer waits here, and the task waits only when all of them do."""

    run: Run
    _working: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    _waits: dict[int, _Wait] = field(default_factory=dict)

    async def until_decided(self) -> None:
        state = self.run.state
        try:
            while _open(state) and not any(state.branches[n].verified for n in state.forks):
                for number in filter(self._can_go_on, _open(state)):
                    self._waits.pop(number, None)
                    self._working[number] = asyncio.create_task(self._work(number))
                if not self._working:
                    raise Waiting(self._first_expiry())
                await self._until_something_happens()
        finally:
            await _cancel(self._working.values())
            await self.run.journal.flush()

    def _can_go_on(self, number: int) -> bool:
        if number in self._working:
            return False
        wait = self._waits.get(number)
        has_news = wait and len(self.run.inbox.messages) > wait.inbox_read
        return not wait or bool(has_news) or time.time() >= wait.expires

    def _first_expiry(self) -> float:
        return min(wait.expires for wait in self._waits.values())

    async def _until_something_happens(self) -> None:
        inbox = self.run.inbox
        news = asyncio.create_task(inbox.until_more_than(len(inbox.messages)))
        try:
            await asyncio.wait(
                [*self._working.values(), news],
                timeout=self._first_expiry() - time.time() if self._waits else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
        finally:
            news.cancel()
        for number in [number for number, task in self._working.items() if task.done()]:
            self._working.pop(number).result()
            if has_ended(self.run.state.branches[number]):
                self._waits.clear()  # one may have been waiting for its room

    async def _work(self, number: int) -> None:
        structlog.contextvars.bind_contextvars(branch=number)
        branch, inbox_read = self.run.branch(number), len(self.run.inbox.messages)
        branch.workspace.provisioner.when_full = partial(self._share_room, branch)
        error = None
        try:
            await _until_accepted(branch)
        except Waiting as wait:
            await branch.prepare_to_wait(wait)
            self._waits[number] = _Wait(wait.expires, inbox_read)
            return
        except WorkcellError as failure:
            if isinstance(failure, Interruption) and not isinstance(failure, TaskFailedError):
                raise
            error = pb.TaskError(reason=failure.reason, message=failure.message)
        # Only the chosen branch needs its sandbox, and one that is still open may need the room.
        is_last = _open(self.run.state) == [number]
        await _end(branch, error, keep_sandbox=is_last or _is_verified(branch.state, error))

    async def _share_room(self, branch: Run) -> bool:
        """No branch holds one sandbox while it waits for another, so they can't all be stuck.

        Says whether another branch is sure to make room, which is then worth waiting for.
        """
        self.run.services.janitor.make_room()
        if await branch.workspace.give_up_sandbox():
            return True
        state = self.run.state

        def others() -> dict[int, State]:
            return {n: state.forks[n] for n in _open(state) if n != branch.state.branch}

        def is_answer_due() -> bool:
            return any(each.main.answer is not None for each in others().values())

        if is_answer_due():
            # Checking an answer may end the race, so it goes before another branch's start.
            while branch.state.main.answer is None and is_answer_due():  # noqa: ASYNC110
                await asyncio.sleep(FULL_RETRY_SECONDS)
            return True
        holders = {n for n, each in others().items() if each.sandbox}
        if holders and holders <= self._waits.keys():
            raise Waiting(self._first_expiry())  # only the caller's answer will make room
        return bool(holders)


async def _until_accepted(branch: Run) -> None:
    await branch.workspace.attach("")
    if branch.state.main.answer is None:
        await branch.workspace.ready()  # so that a branch with no room to work in spends nothing
    while True:
        answer = await run_agent(branch, branch.state.main)
        if await completion.accepts(branch, answer) and not branch.inbox.unread_messages():
            return


async def _end(branch: Run, error: pb.TaskError | None, *, keep_sandbox: bool) -> None:
    state, workspace = branch.state, branch.workspace
    await workspace.stop_saving()
    if error:
        await branch.inbox.withdraw_questions()
        await completion.wind_down(branch)
    ended = pb.BranchEnded(verified=_is_verified(state, error), error=error)
    metadata = EventMetadata(sandbox=state.sandbox if keep_sandbox else None)
    await branch.journal.append(pb.Event(branch_ended=ended), metadata)
    await _release_spare_sandbox(branch)


async def _release_spare_sandbox(branch: Run) -> None:
    """Only once the journal has the branch's end, or after a crash the sandbox would seem lost."""
    if spare := branch.state.spare_sandbox:
        provisioner = branch.workspace.provisioner
        await provisioner.release(provisioner.sandbox(SandboxRef(spare.id, spare.address)))


def _open(state: State) -> list[int]:
    return [number for number in state.forks if not has_ended(state.branches[number])]


def _is_verified(fork: State, error: pb.TaskError | None) -> bool:
    """Checks that passed already would otherwise let the laziest branch win."""
    return not error and _has_changes(fork)


def _has_changes(fork: State) -> bool:
    return bool(fork.files) and fork.files != fork.initial.files


def _closest(state: State, *, may_succeed: bool) -> int:
    """A branch that passed with no changes is of no use to a task that is ending anyway."""

    def merit(number: int) -> tuple[int, ...]:
        branch, fork = state.branches[number], state.forks[number]
        checks = (fork.trials.get(fork.trial) or Trial()).patched.checks
        return (
            branch.verified,
            -branch.last_sequence if branch.verified else 0,
            may_succeed and not branch.HasField("error"),
            _has_changes(fork),
            sum(check.run.passed for check in checks),
            sum(check.tests.passed_count for check in checks),
            bool(checks),
            -number,
        )

    return max(state.forks, key=merit)


async def _all(work: Iterable[Awaitable[None]]) -> None:
    """Unlike `gather`, it leaves nothing running when one fails."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Iterable[asyncio.Future[None]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
