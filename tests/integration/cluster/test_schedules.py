"""Tasks that start by the clock."""

import asyncio
import uuid
from datetime import UTC
from zoneinfo import ZoneInfo

import pytest
from temporalio.service import RPCError

from tests.integration.cluster.support import ASK, ASKS, as_tenant
from tests.support.services import TOKEN, eventually
from tests.support.stack import DONE, bash, refusal
from workcell import Client
from workcell.agent import v1 as pb
from workcell.errors import AlreadyExistsError, InvalidArgumentError, NotFoundError

pytestmark = pytest.mark.slow
EVERY_SECOND = {"interval": {"seconds": 1}}
YEARLY = {"cron": "30 6 1 7 *", "time_zone": "Europe/Oslo"}
SECRET = "the-schedules-secret"


@pytest.fixture
async def callers(cluster):
    """A new tenant, at each replica."""
    tenant = uuid.uuid4().hex
    one, two = (as_tenant(replica, tenant) for replica in cluster.replicas)
    yield one, two
    for schedule in (await one.rpc("ListSchedules")).schedules:
        await one.rpc("DeleteSchedule", schedule_id=schedule.id)


async def create(caller, timing, request_id="", **task):
    task = {"goal": "Goal."} | task
    reply = await caller.rpc("CreateSchedule", request_id=request_id, timing=timing, task=task)
    return reply.schedule


async def tasks_of(caller, schedule, at_least=0):
    tasks = (await caller.rpc("ListTasks", labels={"schedule": schedule.id})).tasks
    return list(tasks) if len(tasks) >= at_least else []


async def test_a_schedule_starts_tasks_with_its_secrets_until_it_is_deleted(cluster, callers):
    one, two = callers
    schedule = await create(
        one,
        EVERY_SECOND,
        goal=one.script([bash("wc -c </tmp/key"), DONE]) + f" Use {SECRET}.",
        setup=["printf $KEY >/tmp/key"],
        setup_secrets={"KEY": SECRET},
    )
    *_, oldest = await eventually(lambda: tasks_of(two, schedule, at_least=2))
    handle = cluster.temporal.client.get_schedule_handle(schedule.id)
    places = [
        (await handle.describe()).raw_description.SerializeToString(),
        (await two.rpc("ListSchedules")).SerializeToString(),
        repr(cluster.sql("SELECT * FROM schedules")).encode(),
    ]
    await two.rpc("DeleteSchedule", schedule_id=schedule.id)

    assert (await one.watch(oldest.id).finish()).result.trace[0].output == str(len(SECRET))
    assert all(schedule.id.encode() in place and SECRET.encode() not in place for place in places)
    assert not (await one.rpc("ListSchedules")).schedules
    with pytest.raises(RPCError, match=r"not found|completed"):
        await handle.describe()


async def test_times_are_skipped_while_the_last_task_is_unfinished(cluster, callers):
    one, _ = callers
    schedule = await create(one, EVERY_SECOND, goal=one.script(ASKS), **ASK)
    handle = cluster.temporal.client.get_schedule_handle(schedule.id)

    async def has_fired_often():
        return (await handle.describe()).info.num_actions >= 4

    await eventually(has_fired_often)
    [only] = await tasks_of(one, schedule)
    assert (await one.rpc("ListSchedules")).schedules[0].last_task_id == only.id
    await one.rpc("CancelTask", task_id=only.id)
    await eventually(lambda: tasks_of(one, schedule, at_least=2))


async def test_a_firing_that_is_repeated_starts_one_task(cluster, callers):
    one, _ = callers
    schedule = await create(one, YEARLY, goal=one.script([DONE]))
    client = cluster.temporal.client
    action = (await client.get_schedule_handle(schedule.id).describe()).schedule.action

    for _ in range(2):
        await client.execute_workflow(
            "firing", schedule.id, id=f"{schedule.id}-once", task_queue=action.task_queue
        )
        [task] = await tasks_of(one, schedule)
        await one.watch(task.id).finish()


async def test_a_refused_firing_is_shown(callers):
    one, _ = callers
    parent = await one.run([DONE])
    await create(one, EVERY_SECOND, goal=one.script([DONE]), continue_task_id=parent.id)
    await one.rpc("DeleteTask", task_id=parent.id)

    async def error():
        return (await one.rpc("ListSchedules")).schedules[0].last_error.reason

    assert await eventually(error) == "TASK_NOT_FOUND"


async def test_schedules_are_idempotent_paged_and_their_tenants_own(cluster, callers):
    one, two = callers
    artifact_id = await one.upload(b"archive")
    workspace = {"artifact_id": artifact_id}
    same = await asyncio.gather(*(create(c, YEARLY, "r", workspace=workspace) for c in callers))
    newer = await create(two, {"cron": "@yearly"})
    first = await one.rpc("ListSchedules", page_size=1)
    second = await two.rpc("ListSchedules", page_size=1, page_token=first.next_page_token)
    stranger = as_tenant(cluster.replicas[0], "stranger")

    assert [*first.schedules, *second.schedules] == [newer, same[0]] == [newer, same[1]]
    assert not second.next_page_token
    next_run = same[0].next_run_time.ToDatetime(UTC).astimezone(ZoneInfo("Europe/Oslo"))
    assert f"{next_run:%m-%d %H:%M}" == "07-01 06:30"
    assert isinstance(await refusal(create(one, YEARLY, "r")), AlreadyExistsError)
    in_use = await refusal(one.rpc("DeleteArtifact", artifact_id=artifact_id))
    assert in_use.reason == "ARTIFACT_IN_USE"
    assert not (await stranger.rpc("ListSchedules")).schedules
    for prying in (
        stranger.rpc("DeleteSchedule", schedule_id=newer.id),
        stranger.rpc("DeleteSchedule", schedule_id="\0"),
        create(stranger, YEARLY, workspace=workspace),
    ):
        assert isinstance(await refusal(prying), NotFoundError)


@pytest.mark.parametrize(
    ("timing", "task", "said"),
    [
        ({}, {}, "Give timing.cron or timing.interval"),
        ({"cron": "every day"}, {}, "timing.cron"),
        ({"cron": "0 0 30 2 *"}, {}, "never"),
        ({"cron": "0 0 * * *", "time_zone": "Mars/Olympus"}, {}, "timing.time_zone"),
        ({"interval": {"nanos": 5}}, {}, "whole seconds"),
        (YEARLY, {"goal": " "}, "goal is empty"),
        (YEARLY, {"tools": ["no_such_tool"]}, "no_such_tool"),
        (YEARLY, {"request_id": "r"}, "task.request_id"),
        (YEARLY, {"workspace": pb.Workspace(files={"big": bytes(2**20)})}, "the limit is"),
    ],
)
async def test_a_bad_schedule_is_refused_at_once(callers, timing, task, said):
    one, _ = callers
    error = await refusal(one.rpc("CreateSchedule", timing=timing, task={"goal": "Goal."} | task))

    assert isinstance(error, InvalidArgumentError) and said in error.message, error
    assert not (await one.rpc("ListSchedules")).schedules


async def test_the_python_client_makes_lists_and_deletes_a_schedule(cluster):
    async with Client(cluster.replicas[0].agent.address, token=TOKEN) as client:
        task = {"goal": "Goal.", "budget": {"max_duration": 60}}
        made = await client.create_schedule(task, request_id="python", interval=86_400)
        again = await client.create_schedule(task, request_id="python", interval=86_400)
        [listed] = [each for each in await client.schedules() if each.id == made.id]
        await client.delete_schedule(made.id)

        assert (again.id, listed.timing.interval.seconds) == (made.id, 86_400)
        assert made.id not in [each.id for each in await client.schedules()]
