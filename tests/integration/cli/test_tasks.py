import json

from tests.support.command import finish, read_until
from tests.support.stack import DONE, bash


async def test_a_task_is_listed_cancelled_resumed_and_deleted(user, script, server):
    goal = script(
        bash("echo 42 > answer.txt"), bash("sleep 0; echo $((6 * 7)). and more; sleep 600")
    )
    running = await user.start("run", goal, "--label", f"goal={goal}", *server)
    await read_until(running.stdout, "$ sleep")
    listed = await user("tasks", "list", "--label", f"goal={goal}", *server)
    task_id, status, *_ = listed.out.split()
    assert status == "running" and listed.out.endswith(f"{goal}\n")

    for _ in ("until it has been written", "when it can only be a recap"):
        late = await user.start("tasks", "watch", task_id, "--json", "--recap", *server)
        await read_until(late.stdout, '"42.')
        late.terminate()
        await finish(late)

    assert "cancelled" in (await user("tasks", "cancel", task_id, *server)).out
    assert (await finish(running)).code == 1
    patch = await user("tasks", "show", task_id, "--patch", *server)
    assert patch.out.startswith("diff --git") and patch.out.endswith("-41\n+42\n")
    diff = await user("tasks", "diff", task_id, *server)
    assert diff.out.endswith(": answer.txt\n@@ -1,1 +1,1 @@\n-41\n+42\n")
    watched = await user("tasks", "watch", task_id, "--after", "1", "--json", *server)
    assert json.loads(watched.out.splitlines()[0])["sequence"] == "2"

    message = script(bash("cat answer.txt"), DONE)
    resumed = await user("tasks", "resume", task_id, message, *server)
    assert resumed.code == 0 and "    42\n" in resumed.out

    assert (await user("tasks", "delete", task_id, *server)).code == 0
    gone = await user("tasks", "show", task_id, *server)
    assert gone.code == 2 and task_id in gone.err


async def test_an_id_that_is_not_text_gets_one_line(user, server):
    ended = await user("tasks", "show", "caf\udce9", *server)
    assert ended.code == 2 and ended.err.startswith(r"error: caf\udce9 is not UTF-8")
