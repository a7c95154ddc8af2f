"""Writes this version's SQLite file through the real service: `make release-database`.

Run it last before a release. Once a version is released, its two files never change.
"""

import base64
import json
import socket
import sqlite3
from contextlib import closing
from importlib.metadata import version

from agent_service.settings.telemetry import STORED_KINDS
from agent_service.store import schema
from tests.integration.tasks.test_workspaces import (
    PASSWORD,
    origin,  # noqa: F401
    repository,
)
from tests.integration.tenants.support import Operator
from tests.store import releases
from tests.support.stack import DONE, bash, call, running_stack, workspace
from workcell.agent import v1 as pb

ONLY_IN_A_CLUSTER = {"schedules", "cluster"}
SANDBOX_VARIABLES = {
    "WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1/32",
    "WORKCELL_MAX_TTL_SECONDS": 2 * releases.CENTURY_SECONDS,
}


async def run_tasks(stack, source):
    def start(name, turns, **fields):
        return stack.start(turns, labels={"name": name}, **fields)

    tries = iter([bash("echo wrong >version"), bash("echo fixed >version")])
    verified = start(
        "verified",
        [lambda _: next(tries), DONE | {"faults": [503]}],
        workspace=source,
        setup=["echo $KEY >/tmp/key"],
        setup_secrets={"KEY": releases.SECRET},
        checks=["grep fixed version"],
        attempts=2,
        max_check_rounds=1,
    )
    (await verified.finish()).assert_succeeded()
    going_on = [bash("printf '\\0\\377' >binary; echo again >>version"), DONE]
    (await start("continued", going_on, continue_task_id=verified.id).finish()).assert_succeeded()

    overflow = {"status": 400, "message": "Context size has been exceeded."}
    varied = start(
        "varied",
        [
            call("todo_write", steps=[{"id": "1", "text": "Count"}]),
            call("task", goal=stack.script([call("list_dir", path="."), DONE])),
            bash("seq 20000"),
            call("remember", text="Releases are cut on Tuesdays."),
            call("governance_note", proposal_id=releases.PROPOSAL, note="Quorum reached. 🦉"),
            DONE | {"faults": [overflow]},
        ],
        tools=["todo_write", "task", "list_dir", "bash", "governance_note"],
        memory=releases.SPACE,
        permission_rules=[pb.PermissionRule(action=pb.PERMISSION_ACTION_ASK, tool="bash")],
    )
    needed = await varied.until("input_needed")
    await stack.rpc("SendMessage", task_id=varied.id, text="Be brief.")
    await varied.answer(needed, approve=True)
    await varied.finish()
    varied.assert_succeeded()

    await start("failed", [DONE], setup=["false"]).finish()
    await start("cached", [DONE], model={"cache": True}).finish()
    await (await Operator(stack).tenant("guest")).agent.run([DONE])
    stack.model.script(releases.WAITING_GOAL, releases.WAITING_TURNS)
    waiting = pb.RunTaskRequest(
        request_id="waiting",
        goal=releases.WAITING_GOAL,
        workspace=workspace({"log": "first\n"}),
        setup=["echo $KEY >/tmp/set-up"],
        setup_secrets={"KEY": releases.SECRET},
        client_tools=[pb.ClientTool(name="ask")],
        labels={"name": "waiting"},
    )
    await stack.submit(waiting).until("input_needed")


async def test_write(tmp_path, origin):  # noqa: F811
    name = releases.FOLDER / version("workcell")
    live = tmp_path / "workcell.sqlite"
    with socket.socket() as deaf:  # a webhook that takes nothing, so that its outbox fills
        deaf.bind(("127.0.0.1", 0))
        variables = releases.VARIABLES | {
            "WORKCELL_WEBHOOK_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "WORKCELL_WEBHOOK_SECRET": base64.b64encode(bytes(32)).decode(),
        }
        async with running_stack(tmp_path, SANDBOX_VARIABLES, **variables) as stack:
            await run_tasks(stack, repository(origin, credential=PASSWORD))
            with closing(sqlite3.connect(live)) as database:
                ids = database.execute("SELECT id FROM artifacts WHERE tenant = 'operator'")
                artifact_ids = [artifact_id for (artifact_id,) in ids]
            seen = await releases.as_callers_see_it(stack, artifact_ids)

    counts = releases.row_counts(live)
    assert {table for table in schema.metadata.tables if not counts[table]} == ONLY_IN_A_CLUSTER
    with closing(sqlite3.connect(live)) as database:
        assert {kind for (kind,) in database.execute("SELECT kind FROM events")} == {*STORED_KINDS}
        database.execute("VACUUM INTO ?", [str(tmp_path / "copy")])
    name.with_name(f"{name.name}.sqlite").write_bytes((tmp_path / "copy").read_bytes())
    name.with_name(f"{name.name}.json").write_text(json.dumps(seen, ensure_ascii=False) + "\n")
