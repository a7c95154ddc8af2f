"""At the agent's ports, a caller can't get inside what its tasks work with."""

import pytest

from tests.integration.frontends.support import FILES, PausedTurn
from tests.integration.sandbox_frontends.support import id_of, refusal
from tests.support.services import TOKEN
from tests.support.stack import DONE
from workcell import SandboxClient

pytestmark = pytest.mark.slow

REFUSED = (403, "RESERVED_FOR_TASKS")


async def test_a_tasks_sandbox_is_out_of_reach(frontend, http):
    turn = PausedTurn()
    task = await frontend.start([turn.turn], workspace={"text_files": FILES}, setup=["true"])
    await turn.asked.wait()
    async with SandboxClient(frontend.stack.sandbox.address, token=TOKEN) as direct:
        found = [each for each in await direct.sandboxes() if id_of(task) in each.request_id]
    box = f"/sandboxes/{found[0].id}"

    for reply in [
        await http.post(f"{box}/exec", json={"command": "true"}),
        await http.put(f"{box}/file?path=calc.py", content="forged"),
        await http.post(f"{box}/checkpoints"),
        await http.delete(box),
        await http.post("/scoped-tokens", json={"sandbox_id": id_of(box)}),
        await http.post("/sandboxes", json={"request_id": f"{id_of(task)}-verify"}),
    ]:
        assert reply.status_code == 403 and refusal(reply) == REFUSED, reply.url
    assert id_of(box) not in (await http.get("/sandboxes")).text
    turn.released.set()
    await frontend.task_with(task, "result")


async def test_a_cache_entry_can_be_deleted_but_not_opened_or_imitated(frontend, http, box):
    setup = {"workspace": {"text_files": FILES}, "setup": ["echo private >~/.netrc"]}
    await frontend.task_with(await frontend.start([DONE], **setup), "result")
    listed = await http.get("/checkpoints?labels[workcell.setup-cache]=true")
    entry = listed.json()["checkpoints"][0]
    fork = {"checkpoint_id": entry["id"]}

    for reply in [
        await http.post("/sandboxes", json={"spec": fork}),
        await http.post("/run-command", json={"command": "cat ~/.netrc", "sandbox": fork}),
        await http.post("/detect-setup", json={"artifact_id": "any", "sandbox": fork}),
        await http.post(f"{box}/checkpoints", json={"labels": entry["labels"]}),
    ]:
        assert reply.status_code == 403 and refusal(reply) == REFUSED, reply.url
    ended = await frontend.task_with(await frontend.start([DONE], sandbox=fork), "result")
    assert ended["result"]["error"]["reason"] == REFUSED[1]
    assert (await http.delete(f"/checkpoints/{entry['id']}")).status_code == 200
