"""Damaged rows, a sweep that fails, and a missing key stop only what they must."""

import pytest

from agent_service.store import Store
from agent_service.store.secret_key import check_key
from agent_service.store.sqlite.database import SqliteDatabase
from agent_service.store.vault import Vault
from tests.integration.tools.support import sql
from tests.support.services import eventually
from tests.support.stack import DONE, agent_process, another_agent, bash, call, refusal
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError

pytestmark = pytest.mark.slow

ASK = {"client_tools": [{"name": "ask"}]}
SECRET = "a-secret-of-the-task"
DAMAGE = [
    "UPDATE requests SET request = x'ff' WHERE task_id = ?",
    "UPDATE requests SET sealed = true WHERE task_id = ?",
    "UPDATE events SET detail = x'7b' WHERE task_id = ? AND sequence = 2",
]


async def waiting_task(own, **fields):
    task = own.start([call("ask"), DONE], **ASK, **fields)
    await task.until("input_needed")
    return task


async def test_a_task_that_cant_be_loaded_fails_with_the_cause_and_can_be_deleted(stack, tmp_path):
    async with another_agent(stack, tmp_path, WORKCELL_MAX_RUNNING_TASKS=1) as own:
        cancelled, *tasks = [await waiting_task(own) for _ in range(1 + len(DAMAGE))]
        sql(own, DAMAGE[0], cancelled.id)
        await own.rpc("CancelTask", task_id=cancelled.id)
        assert (await cancelled.finish()).result.status == pb.TASK_STATUS_CANCELLED
        await own.agent.stop()
        for task, statement in zip(tasks, DAMAGE, strict=True):
            sql(own, statement, task.id)
        sql(own, "DELETE FROM requests WHERE task_id = ?", cancelled.id)
        await own.agent.start()

        for task, cause in zip(tasks, ["damaged", "WORKCELL_SECRET_KEY", "damaged"], strict=True):
            task.reconnect()
            error = (await task.finish()).result.error
            assert error.reason == "TASK_UNREADABLE" and cause in error.message
        (await own.run([DONE])).assert_succeeded()
        for task in (cancelled, *tasks):
            await own.rpc("DeleteTask", task_id=task.id)
            assert (await refusal(own.rpc("GetTask", task_id=task.id))).reason == "TASK_NOT_FOUND"


async def test_a_task_that_retention_cant_delete_holds_up_nothing_else(stack, tmp_path):
    variables = {"WORKCELL_RETENTION_DAYS": 1, "WORKCELL_KEEP_SANDBOX_SECONDS": 0}
    async with another_agent(stack, tmp_path, **variables) as own:
        stuck, _ = [await own.run([DONE]) for _ in range(2)]
        await own.agent.stop()
        sql(own, "UPDATE tasks SET finished_at = 1")
        sql(
            own,
            f"CREATE TRIGGER stuck BEFORE DELETE ON events WHEN old.task_id = '{stuck.id}' "
            "BEGIN SELECT raise(FAIL, 'stuck'); END",
        )
        await own.agent.start()

        task = await own.run([bash("true"), DONE])

        async def is_deleted():
            return task.of("sandbox_changed")[0].sandbox_id not in await own.sandboxes()

        await eventually(is_deleted)
        await eventually(lambda: set(sql(own, "SELECT id FROM tasks")) == {(stuck.id,), (task.id,)})
        assert "sweep_failed" in own.agent.log()


async def test_the_service_refuses_to_start_without_the_key_of_its_data(stack, tmp_path):
    async with another_agent(stack, tmp_path) as own:
        task = await waiting_task(own, secrets=[SECRET], context=SECRET)
    (tmp_path / "secret-key").unlink()

    for variables, cause in [
        ({}, "is missing"),
        ({"WORKCELL_SECRET_KEY": "k" * 32}, "another key"),
    ]:
        agent = agent_process(stack.model, stack.sandbox, tmp_path, **variables)
        with pytest.raises(AssertionError, match=cause):
            await agent.start()
        assert await agent.process.wait() == 2
    assert not (tmp_path / "secret-key").exists()

    async with another_agent(stack, tmp_path, WORKCELL_ACCEPT_NEW_SECRET_KEY=True) as own:
        assert (await own.watch(task.id).finish()).result.error.reason == "TASK_UNREADABLE"


async def test_another_key_is_taken_only_while_nothing_is_encrypted(tmp_path):
    await (database := SqliteDatabase(tmp_path / "workcell.sqlite")).migrate()
    for key in ("first", "second"):
        await check_key(database, Vault(key), accept_new=False)
    await Store(database, Vault("second")).artifacts.put("tenant", b"an upload", sealed=True)

    with pytest.raises(ConfigurationError, match="another key"):
        await check_key(database, Vault("first"), accept_new=False)
    await check_key(database, Vault("second"), accept_new=False)
    await database.close()
