"""Tasks whose results show whether anything was lost or done twice, and the counts of that."""

import asyncio
import itertools
import time
import uuid
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import grpc

from tests.chaos.branches import branched_request, judge_branches, leased_checkpoints
from tests.support.services import eventually
from tests.support.stack import DONE, Task, bash, call, containers_of, volumes_of, workspace
from workcell.agent import v1 as pb

STEPS = 4
# An agent that hears of lost changes after its answer is asked again.
ANSWERS = 3
RETRY_SECONDS = 0.1
TASK_SECONDS = 900
# What a call ends with when its server dies under it.
BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


@dataclass
class Tally:
    tasks: int = 0
    branched: int = 0
    sandboxes_lost: int = 0
    lost: list = field(default_factory=list)
    run_twice: list = field(default_factory=list)
    gaps: list = field(default_factory=list)
    asked_twice: list = field(default_factory=list)
    leaked: list = field(default_factory=list)

    def faults(self):
        return {
            name: found for name, found in vars(self).items() if isinstance(found, list) and found
        }

    def __str__(self):
        return (
            f"{self.tasks} tasks, {self.branched} of them with branches: "
            f"{len(self.lost)} lost, {len(self.run_twice)} with a command run "
            f"twice, {len(self.gaps)} with a gap in the stream, {len(self.asked_twice)} with a "
            f"finished model call repeated, {len(self.leaked)} containers or checkpoints leaked"
        )


class Workload:
    """`pick` gives the stack to send a call to, which lets a cluster spread them."""

    def __init__(self, pick):
        self._pick = pick
        self._numbers = itertools.count()
        self._ending = False
        self.tally = Tally()

    @asynccontextmanager
    async def running(self, callers=3):
        """Keeps tasks under way for the length of the block, then waits for the last ones."""

        async def caller():
            while not self._ending:
                await self._one_task(next(self._numbers))

        async with asyncio.TaskGroup() as group:
            for _ in range(callers):
                group.create_task(caller())
            yield
            self._ending = True

    async def count_leaks(self, *stacks):
        """For services that keep no pool, and no sandbox after its task."""

        async def none_is_left():
            self.tally.leaked = []
            for stack in stacks:
                self.tally.leaked += await containers_of(stack.sandbox.data_dir)
                volumes = await volumes_of(stack.sandbox.data_dir)
                # The setup cache's checkpoints are meant to stay.
                self.tally.leaked += [name for name in volumes if "-layer-" not in name]
                self.tally.leaked += await leased_checkpoints(stack)
            return not self.tally.leaked

        with suppress(TimeoutError):
            await eventually(none_is_left)

    async def _one_task(self, number):
        asked_at = {}
        if number % 5 == 4:
            request = branched_request(self._pick(), asked_at, variant=number // 5)
            self.tally.branched += 1
        else:
            request = self._request(number, asked_at)
        task = Task(self._pick(), None, request.goal)
        try:
            async with asyncio.timeout(TASK_SECONDS):
                await self._follow(task, request)
        except (TimeoutError, grpc.aio.AioRpcError) as error:
            self.tally.lost.append(repr(error))
        else:
            self._judge(task, request, asked_at)
        self.tally.tasks += 1

    def _request(self, number, asked_at):
        def timed(step, turn):
            def answer(_):
                asked_at[step] = time.time()
                return turn | {"delay_seconds": 0.02}

            return answer

        # Neither call can run twice unseen: each adds a line every time.
        turns = [
            turn
            for n in range(STEPS)
            for turn in (
                bash(f"echo command-{n} >>log; sleep 0.0{n * 3}; echo ran-{n}"),
                call("edit_file", path="edits", old_string="end", new_string=f"edit-{n}\nend"),
            )
        ]
        kind = number % 4
        if kind == 3:
            turns += [call("run_setup"), bash("echo '# more' >>test_edits.sh; rm -f kept")]
        request = pb.RunTaskRequest(
            request_id=uuid.uuid4().hex,
            goal=self._pick().script(
                [timed(*each) for each in enumerate([*turns, *[DONE] * ANSWERS], 1)]
            ),
            workspace=workspace(
                {"edits": "end\n", "kept": "", "test_edits.sh": "grep end edits\n"}
            ),
        )
        if kind == 1:
            # A few tasks share each, so kills meet both the storing of an entry and its use.
            request.setup.append(f"echo set-up >>/tmp/set-up # {number // 10}")
            request.checks.append("test $(wc -l </tmp/set-up) = 1 && grep -q edit edits")
        elif kind == 2:
            request.permission_mode = pb.PERMISSION_MODE_ASK
        elif kind == 3:  # each stage of a verification: a contained setup, and the original tests
            request.setup.append("cp edits /tmp/built; echo set-up >>/tmp/set-up")
            request.checks.append(
                "echo check >>/tmp/checks; cmp edits /tmp/built && sh test_edits.sh"
            )
            request.checks.append("test $(cat /tmp/set-up /tmp/checks | wc -l) = 2")
            request.protected_paths.append("kept")
        return request

    async def _follow(self, task, request):
        while not task.of("finished"):
            stack = self._pick()
            resumed = stack.watch(task.id, task.sequence) if task.events else stack.submit(request)
            try:
                await self._approve(task)
                async for reply in resumed.stream:
                    if reply.event.sequence:
                        task.events.append(reply.event)
                        await self._approve(task)
            except grpc.aio.AioRpcError as error:
                if error.code() not in BROKEN:
                    raise
                await asyncio.sleep(RETRY_SECONDS)
            finally:
                resumed.stream.cancel()

    async def _approve(self, task):
        if task.events and task.events[-1].HasField("input_needed"):
            task.stack = self._pick()
            try:
                await task.answer(task.events[-1].input_needed, approve=True)
            except grpc.aio.AioRpcError as error:  # another branch may have won meanwhile
                if not task.events[-1].branch or error.code() != grpc.StatusCode.ALREADY_EXISTS:
                    raise

    def _judge(self, task, request, asked_at):
        tally = self.tally
        if request.branches:
            judge_branches(task, asked_at, tally)
        else:
            self._judge_steps(task, request, asked_at)
        if [event.sequence for event in task.events] != list(range(1, len(task.events) + 1)):
            tally.gaps.append(task.id)
        tally.sandboxes_lost += sum(
            change.state == pb.SANDBOX_STATE_LOST for change in task.of("sandbox_changed")
        )

    def _judge_steps(self, task, request, asked_at):
        result, tally = task.result, self.tally
        added = [line[1:] for line in result.patch.diff.decode().split("\n") if line[:1] == "+"]
        # A call whose sandbox was lost is reported as such, and leaves no line.
        done = [entry for entry in result.trace if "outcome is unknown" not in entry.error]
        expected = [
            f"{'command' if entry.tool == 'bash' else 'edit'}-{(entry.step - 1) // 2}"
            for entry in done
            if entry.step <= 2 * STEPS
        ]
        told_of_loss = any("may be missing" in told.text for told in task.of("user_message"))
        missing = not told_of_loss and not set(expected) <= set(added)
        calls = 2 * STEPS + 2 * bool(request.protected_paths)
        if result.status != pb.TASK_STATUS_SUCCEEDED or len(result.trace) != calls or missing:
            tally.lost.append(f"{task.id}: {result.error.message or added}")
        elif request.protected_paths and not any(
            change.state == pb.SANDBOX_STATE_LOST for change in task.of("sandbox_changed")
        ):
            self._judge_stages(task)
        if len(added) != len(set(added)):
            tally.run_twice.append(f"{task.id}: {added}")
        for event in task.events:
            step = event.model_turn.step
            if step in asked_at and asked_at[step] > event.time.ToMicroseconds() / 1e6:
                tally.asked_twice.append(f"{task.id}: step {step}")

    def _judge_stages(self, task):
        result = task.result
        checks = [(c.round, c.with_original_tests, c.run.passed) for c in task.of("check")]
        rounds = [(0, False, True), (1, False, True), (1, True, True)]
        if not result.verified or "put back as they were: kept" not in result.trace[-1].output:
            self.tally.lost.append(f"{task.id}: {result.trace[-1]}")
        # The first run's unless it was cached, run_setup's, the patch's and the originals'.
        misses = [use.outcome for use in task.of("setup_cache")].count(pb.SETUP_CACHE_OUTCOME_MISS)
        if checks != sorted(rounds * 2) or not 3 <= len(task.of("setup")) == misses <= 4:
            self.tally.run_twice.append(f"{task.id}: {checks}, {len(task.of('setup'))} set-ups")
