import asyncio
import json

import pytest

from tests.support.folders import write
from tests.support.services import eventually
from tests.support.stack import DONE, bash, call
from workcell.errors import InvalidArgumentError
from workcell_cli.commands.batch import read_jobs


def lines(*tasks):
    return "".join(json.dumps(task) + "\n" for task in tasks)


def results(user):
    text = (user.folder / "tasks.results.jsonl").read_text()
    return sorted(map(json.loads, text.splitlines()), key=lambda record: record["line"])


async def test_a_rerun_runs_only_what_has_not_finished(user, script, server, model):
    write(user.folder, {"app/answer.txt": "41\n"})
    fix = {"goal": script(bash("echo 42 > answer.txt"), DONE)}
    fix["workspace"] = "app"
    endless = {"goal": script(*[call("list_dir", path=".")] * 3), "budget": {"max_steps": 1}}
    write(user.folder, {"tasks.jsonl": lines(fix, endless, {"goal": "Go", "tools": ["bsah"]})})

    first = await user("batch", "tasks.jsonl", *server)
    assert first.code == 1 and "1 failed, 1 refused, 1 succeeded" in first.out
    assert [record["status"] for record in results(user)] == ["succeeded", "failed", "refused"]
    assert results(user)[0]["patch_file"] == str(user.saved_patches()[0])

    asked = len(model.requests)
    edited = "\ufeff" + lines({"goal": script(DONE)}, fix, endless).replace("\n", "\r\n\r\n")
    write(user.folder, {"tasks.jsonl": edited})
    second = await user("batch", "tasks.jsonl", *server)
    assert "1 failed, 2 succeeded" in second.out and len(model.requests) == asked + 1


async def test_a_killed_batch_finds_its_tasks_on_the_server(user, script, server, model):
    go_on = asyncio.Event()

    async def held(_request):
        await go_on.wait()
        return DONE

    goals = [script(held) for _ in range(3)]
    write(user.folder, {"tasks.jsonl": lines(*({"goal": goal} for goal in goals))})
    process = await user.start("batch", "tasks.jsonl", "-j", "2", *server)
    await eventually(lambda: all(map(model.requests_for, goals[:2])))
    assert "another batch" in (await user("batch", "tasks.jsonl", *server)).err
    assert not model.requests_for(goals[2])
    process.kill()
    await process.wait()
    go_on.set()

    assert (await user("batch", "tasks.jsonl", *server)).code == 0
    assert [len(model.requests_for(goal)) for goal in goals] == [1, 1, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"goal": "Go",}', "not JSON at column"),
        ('["Go"]', "a task is an object"),
        ('{"gaol": "Go"}', "gaol"),
        ('{"goal": " "}', "goal is empty"),
        ('{"goal": "Go", "attempts": 2}', "needs checks"),
        ('{"goal": "Go", "checks": "pytest"}', "checks"),
        ('{"goal": "Go", "workspace": "missing"}', "is not a folder"),
    ],
)
async def test_a_bad_line_is_named(tmp_path, line, cause):
    write(tmp_path, {"tasks.jsonl": f'{{"goal": "a\u2028b"}}\r\n\r\n{line}\r\n'})
    with pytest.raises(InvalidArgumentError, match=f"line 3: .*{cause}"):
        await read_jobs(tmp_path / "tasks.jsonl")
