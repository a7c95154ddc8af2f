"""Every release's SQLite file opens whole, and its tasks go on."""

import json
import shutil
from importlib.metadata import version

import pytest

from agent_service.store.sqlite.database import SqliteDatabase
from tests.store import releases
from tests.support.stack import DONE, another_agent, bash, call

FILES = sorted(releases.FOLDER.glob("*.sqlite"))


def assert_holds(now, then, where="seen"):
    """A later release may add fields, and nothing else."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert name in now, f"{where}.{name}"
            assert_holds(now[name], value, f"{where}.{name}")
    elif isinstance(then, list):
        for number, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{number}]")
    else:
        assert now == then, where


def assert_counts(total, tasks):
    """A result has its task's usage, and an unfinished task has only its turns'."""
    results = [each["task"]["result"] for each in tasks if "result" in each["task"]]
    unfinished = [e for each in tasks if "result" not in each["task"] for e in each["events"]]
    spenders = [*results, *(event["modelTurn"] for event in unfinished if "modelTurn" in event)]
    spent = [each.get("usage", {}) for each in spenders]
    assert total.tasks == len(results) > 0
    assert total.verified_tasks == sum(result.get("verified", False) for result in results) > 0
    assert total.prompt_tokens == sum(int(each.get("promptTokens", 0)) for each in spent) > 0
    assert total.cost_usd == pytest.approx(sum(each.get("costUsd", 0) for each in spent))


def test_this_version_has_its_file():
    assert version("workcell") in [path.stem for path in FILES], "Run `make release-database`."


@pytest.mark.parametrize("kept", FILES, ids=lambda path: path.stem)
async def test_a_releases_database_opens_whole_and_its_tasks_go_on(stack, tmp_path, kept):
    path = shutil.copy(kept, tmp_path / "workcell.sqlite")
    then, rows = json.loads(kept.with_suffix(".json").read_text()), releases.row_counts(path)
    ids = {name: seen["task"]["id"] for name, seen in then["tasks"].items()}
    await (database := SqliteDatabase(path)).migrate()
    await database.close()
    assert_holds(releases.row_counts(path), rows)
    stack.model.script(releases.WAITING_GOAL, releases.WAITING_TURNS)

    async with another_agent(stack, tmp_path, **releases.VARIABLES) as own:
        assert_holds(await releases.as_callers_see_it(own, then["artifacts"]), then)
        assert_counts((await own.rpc("GetUsage")).total, then["tasks"].values())

        waiting = own.watch(ids["waiting"])
        await waiting.answer(await waiting.until("input_needed"), output="Go on.")
        resumed = (await waiting.finish()).assert_succeeded().result
        patched = await own.run([bash("cat version"), DONE], continue_task_id=ids["continued"])
        recalling = await own.run(
            [call("recall", query="releases"), DONE],
            continue_task_id=ids["varied"],
        )

    assert resumed.trace[2].output == "first\nbefore\n[secret]"
    assert patched.assert_succeeded().result.verified
    assert patched.result.trace[0].output == "fixed\nagain"
    assert patched.result.patch.changed_files == ["binary", "version"]
    assert "Tuesdays" in recalling.assert_succeeded().result.trace[0].output
