"""Continuing, rewinding, forking, listing and deleting tasks."""

import asyncio
import uuid

from tests.support.services import eventually
from tests.support.stack import DONE, another_agent, apply_patch, bash, refusal, workspace
from workcell.agent import v1 as pb
from workcell.errors import FailedPreconditionError, NotFoundError

FILES = {"log": "start\n"}
LOOK = bash("cat log; cat /tmp/mark 2>/dev/null; true")


def first_task(stack, **fields):
    turns = [bash("echo one >>log; echo marked >/tmp/mark"), bash("echo two >>log"), DONE]
    return stack.run(turns, workspace=workspace(FILES), **fields)


async def test_a_continued_task_has_the_messages_files_and_sandbox(stack, tmp_path):
    first = await first_task(stack, tools=["bash"], setup=["echo once >>/tmp/set-up"])
    turns = [LOOK, bash("echo three >>log; cat /tmp/set-up"), DONE]
    second = await stack.run(turns, continue_task_id=first.id)

    result = second.assert_succeeded().result
    assert [entry.output for entry in result.trace] == ["start\none\ntwo\nmarked", "once"]
    before, after = first.requests[2], second.requests[0]
    assert after["messages"][: len(before["messages"])] == before["messages"]
    assert after["tools"] == before["tools"]
    whole = {"log": b"start\none\ntwo\nthree\n"}
    assert await apply_patch(result.patch.diff, FILES, tmp_path / "a") == whole
    middle = {"log": "start\none\ntwo\n"}
    assert await apply_patch(result.turn_patch.diff, middle, tmp_path / "b") == whole


async def test_continuing_twice_forks(stack):
    first = await first_task(stack)
    forks = await asyncio.gather(
        *(
            stack.run([bash(f"echo {name} >>log"), LOOK, DONE], continue_task_id=first.id)
            for name in ("left", "right")
        )
    )

    seen = [fork.result.trace[1].output for fork in forks]
    assert [text.removesuffix("\nmarked").split()[3:] for text in seen] == [["left"], ["right"]]
    assert sorted(text.endswith("marked") for text in seen) == [False, True]
    assert sorted("sandbox was replaced" in fork.told for fork in forks) == [False, True]


async def test_a_sandbox_that_changed_after_its_task_is_not_reused(stack):
    first = await first_task(stack)
    await stack.exec_in(first.of("sandbox_changed")[0].sandbox_id, "echo stray >>log")
    second = await stack.run([LOOK, DONE], continue_task_id=first.id)

    assert second.result.trace[0].output == "start\none\ntwo"


async def test_at_sequence_rewinds_messages_and_files(stack):
    first = await first_task(stack)
    call_at, result_at = (
        next(event.sequence for event in first.events if event.HasField(kind))
        for kind in ("tool_call", "tool_result")
    )

    rewound = [
        await stack.run([LOOK, DONE], continue_task_id=first.id, at_sequence=sequence)
        for sequence in (call_at, result_at)
    ]

    assert [task.result.trace[0].output for task in rewound] == ["start", "start\none"]
    assert "not carried out" in rewound[0].told
    assert "echo two" not in str(rewound[1].requests[-1])
    beyond = stack.run([DONE], continue_task_id=first.id, at_sequence=first.sequence + 1)
    assert "at_sequence must be from 1" in (await refusal(beyond)).message


async def test_a_fork_of_a_running_task_has_the_step_that_just_ended(stack):
    slow_to_store = bash("echo one >>log; head -c 3000000 /dev/urandom >noise")
    running = stack.start([slow_to_store, DONE | {"delay_seconds": 60}], workspace=workspace(FILES))
    await running.until("tool_result")
    fork = await stack.run([LOOK, DONE], continue_task_id=running.id, at_sequence=running.sequence)
    await stack.rpc("CancelTask", task_id=running.id)

    assert fork.result.trace[0].output == "start\none"
    assert "may be missing" not in fork.told


async def test_a_new_check_may_run_what_an_earlier_turn_made(stack):
    first = await stack.run([bash("echo true >go; chmod +x go"), DONE])
    second = await stack.run([DONE], continue_task_id=first.id, checks=["./go"])

    assert second.assert_succeeded().result.verified


async def test_a_turns_patch_starts_from_the_patch_that_was_returned(stack):
    first = await stack.run(
        [bash("echo one >>log; touch free")],
        workspace=workspace(FILES),
        protected_paths=["log"],
        budget=pb.Budget(max_steps=1),
    )
    second = await stack.run([bash("touch more")], continue_task_id=first.id)

    assert first.result.patch.changed_files == ["free"]
    assert second.result.turn_patch.changed_files == ["more"]


async def test_a_continued_task_inherits_its_checks_and_mode(stack):
    first = await first_task(stack, checks=["grep two log"])
    second = await stack.run(
        [bash("echo gone >log"), DONE], continue_task_id=first.id, max_check_rounds=1
    )

    assert first.result.verified
    assert second.result.error.reason == "CHECKS_FAILED"
    assert second.result.checks[0].before == first.result.checks[0].before


async def test_deleting_a_task_takes_its_artifacts_and_spares_its_continuations(stack):
    first = await first_task(stack)
    second = await stack.run([DONE], continue_task_id=first.id)

    await stack.rpc("DeleteTask", task_id=first.id)
    third = await stack.run([LOOK, DONE], continue_task_id=second.id, at_sequence=1)

    assert isinstance(await refusal(stack.rpc("GetTask", task_id=first.id)), NotFoundError)
    assert isinstance(await refusal(stack.artifact(first.result.patch.artifact_id)), NotFoundError)
    assert third.result.trace[0].output == "start\none\ntwo"


async def test_an_upload_lasts_as_long_as_a_task_uses_it(stack):
    used, unused = await stack.upload(bytes(10240)), await stack.upload(b"x" * 1_200_000)
    task = await stack.run([DONE], workspace=pb.Workspace(artifact_id=used))

    assert await stack.artifact(unused) == b"x" * 1_200_000
    in_use = await refusal(stack.rpc("DeleteArtifact", artifact_id=used))
    await stack.rpc("DeleteArtifact", artifact_id=unused)
    await stack.rpc("DeleteTask", task_id=task.id)

    assert isinstance(in_use, FailedPreconditionError)
    for gone in (used, unused):
        assert isinstance(await refusal(stack.artifact(gone)), NotFoundError)


async def test_tasks_are_listed_by_status_and_label_in_pages(stack):
    labels = {"batch": uuid.uuid4().hex}
    done = [(await stack.run([DONE], labels=labels | {"n": str(n)})).id for n in range(3)]
    waiting = stack.start([bash("true")], labels=labels, permission_mode=pb.PERMISSION_MODE_ASK)
    await waiting.until("input_needed")

    async def ids(**fields):
        page = await stack.rpc("ListTasks", **{"labels": labels} | fields)
        return [task.id for task in page.tasks], page.next_page_token

    first_page, token = await ids(page_size=3)
    assert first_page == [waiting.id, done[2], done[1]]
    assert await ids(page_size=3, page_token=token) == ([done[0]], "")
    assert await ids(status=pb.TASK_STATUS_WAITING) == ([waiting.id], "")
    assert await ids(labels=labels | {"n": "1"}) == ([done[1]], "")
    unfinished = [
        await refusal(stack.rpc("DeleteTask", task_id=waiting.id)),
        await refusal(stack.run([DONE], continue_task_id=waiting.id)),
    ]
    assert [error.reason for error in unfinished] == ["TASK_NOT_FINISHED"] * 2


async def test_only_a_retention_deletes_by_age_and_kept_sandboxes_are_bounded(stack, tmp_path):
    async with another_agent(stack, tmp_path, WORKCELL_MAX_KEPT_SANDBOXES=1) as other:
        tasks = [await other.run([bash("true"), DONE]) for _ in range(2)]
        older, newer = (task.of("sandbox_changed")[0].sandbox_id for task in tasks)

        async def only_the_newer_is_kept():
            return {older, newer}.intersection(await stack.sandboxes()) == {newer}

        await eventually(only_the_newer_is_kept)
        assert len((await other.rpc("ListTasks")).tasks) == 2

    async with another_agent(stack, tmp_path, WORKCELL_RETENTION_DAYS=1e-9) as other:

        async def nothing_is_left():
            return not (await other.rpc("ListTasks")).tasks and newer not in await stack.sandboxes()

        await eventually(nothing_is_left)
