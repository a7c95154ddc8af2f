"""No crash of the agent service leaves a sandbox behind."""

import signal
import sqlite3
from contextlib import closing

from tests.support.services import eventually
from tests.support.stack import DONE, another_agent, bash
from workcell.agent import v1 as pb

# Holds up the write that records a sandbox's id, for far longer than the test takes to kill it.
STALL = """
    CREATE VIEW slow AS
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1e9)
        SELECT count(*) FROM n;
    CREATE TRIGGER stall BEFORE INSERT ON sandboxes WHEN NEW.id NOT LIKE 'request/%'
        BEGIN SELECT * FROM slow; END;
"""
CANCEL = "INSERT INTO inbox (task_id, position, key, body) SELECT id, 0, 'cancel', x'' FROM tasks;"


async def test_a_sandbox_is_deleted_after_a_kill_between_making_and_recording_it(stack, tmp_path):
    def execute(script):
        with closing(sqlite3.connect(tmp_path / "workcell.sqlite")) as database:
            database.executescript(script)

    async def made():
        return [each for each in (await stack.sandboxes()).values() if task.id in each.request_id]

    async def is_gone():
        return not await made()

    async with another_agent(stack, tmp_path) as own:
        execute(STALL)
        task = own.start([bash("true"), DONE])
        await task.until("started")
        await eventually(made)
        await own.agent.stop(signal.SIGKILL)

        # Cancelled, the task never repeats the request that would have found the sandbox again.
        execute(f"DROP TRIGGER stall; {CANCEL}")
        await own.agent.start()
        task.reconnect()

        assert (await task.finish()).result.status == pb.TASK_STATUS_CANCELLED
        await eventually(is_gone)
