"""`workcell backup` and `workcell restore`, on both databases."""

import asyncio
import os
import random
import stat

import pytest

from tests.support import command
from tests.support.disks import MIB, small_disk
from tests.support.services import clean_environment
from tests.support.stack import DONE, another_agent, bash, call

pytestmark = pytest.mark.slow

SECRET = "a-secret-of-the-task"


@pytest.fixture(params=["sqlite", "postgres"])
def new_installation(request):
    """Gives the variables of an installation with an empty database."""
    if request.param == "sqlite":
        return dict
    from tests.support.cluster import cluster_variables

    postgres, temporal = map(request.getfixturevalue, ("postgres", "temporal"))
    path = {"PATH": f"{os.environ['TEST_SERVERS']}:{os.environ['PATH']}"}
    return lambda: cluster_variables(postgres.new_database(), temporal) | path


async def workcell(data_dir, *arguments, **variables):
    environment = clean_environment(WORKCELL_DATA_DIR=data_dir, **variables)
    return await command.run(command.WORKCELL, *arguments, env=environment)


async def test_a_backup_under_load_has_every_task_and_upload_and_key(
    stack, tmp_path, new_installation
):
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup"
    finished, uploads, before, after = [], {}, new_installation(), new_installation()

    async def keep_busy(chance):
        while not backing_up.done():
            finished.append((await own.run([DONE], secrets=[SECRET], context=SECRET)).id)
            data = chance.randbytes(MIB)
            uploads[await own.upload(data)] = data
            if len(finished) >= 6:
                busy.set()

    async def back_up():
        await busy.wait()
        promised = list(finished), dict(uploads)
        return await workcell(old, "backup", backup, **before), *promised

    async with another_agent(stack, old, **before) as own:
        token = (await workcell(old, "token", "create", "alice", **before)).out.strip()
        busy, backing_up = asyncio.Event(), asyncio.create_task(back_up())
        await asyncio.gather(*(keep_busy(random.Random(seed)) for seed in range(3)))
    ended, promised_tasks, promised_uploads = backing_up.result()
    assert ended.code == 0, ended.err
    assert len(finished) > len(promised_tasks) and "run_failed" not in own.agent.log()
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o77 for path in backup.iterdir())

    restored = await workcell(new, "restore", backup, **after)
    again = await workcell(new, "restore", backup, **after)

    assert restored.code == 0, restored.err
    assert again.code == 2 and "replaces nothing" in again.err
    async with another_agent(stack, new, **after) as own:
        assert (await own.rpc("GetUsage")).total.succeeded_tasks >= len(promised_tasks)
        ids = [task.id for task in (await own.rpc("ListTasks", page_size=1000)).tasks]
        assert set(promised_tasks) <= set(ids)
        for task_id in ids:
            (await own.watch(task_id).finish()).assert_succeeded()
        for artifact_id, data in promised_uploads.items():
            assert await own.artifact(artifact_id) == data
        (await own.run([DONE], continue_task_id=ids[-1])).assert_succeeded()  # needs the key
        own.metadata = (("authorization", f"Bearer {token}"),)
        assert not (await own.rpc("ListTasks")).tasks


async def test_a_restored_task_never_sees_what_its_sandbox_did_after_the_backup(stack, tmp_path):
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup"
    later = [call("ask"), bash("echo later >>log; cat log"), call("ask"), DONE]
    async with another_agent(stack, old) as own:
        # The first has its sandbox at the backup, and the second makes its own afterwards.
        scripts = [[bash("echo early >>log"), *later], later]
        tasks = [own.start(turns, client_tools=[{"name": "ask"}]) for turns in scripts]
        questions = [await task.until("input_needed") for task in tasks]
        assert (await workcell(old, "backup", backup)).code == 0
        for task, question in zip(tasks, questions, strict=True):
            await task.answer(question, output="Go on.")
            await task.until("input_needed")
            await own.exec_in(task.of("sandbox_changed")[0].sandbox_id, "echo stray >>log")

    assert (await workcell(new, "restore", backup)).code == 0

    async with another_agent(stack, new) as own:
        for task, expected in zip(tasks, [b"early\n+later\n", b"later\n"], strict=True):
            watcher = own.watch(task.id)
            for _ in range(2):
                await watcher.answer(await watcher.until("input_needed"), output="Go on.")
            patch = (await watcher.finish()).assert_succeeded().result.patch
            assert patch.diff.endswith(b"@@\n+" + expected)


@pytest.fixture
async def backup(tmp_path):
    assert (await workcell(tmp_path / "old", "token", "create", "alice")).code == 0
    for name in ("secret-key", "token"):
        (tmp_path / "old" / name).write_text(f"the {name}")
    assert (await workcell(tmp_path / "old", "backup", tmp_path / "backup")).code == 0
    return tmp_path / "backup"


async def test_bad_input_is_named_and_nothing_is_written(tmp_path, backup):
    old, new = tmp_path / "old", tmp_path / "new"

    async def assert_refused(cause, *arguments):
        before = set(tmp_path.rglob("*"))
        ended = await workcell(*arguments)
        assert ended.code == 2 and cause in ended.err, ended.err
        assert set(tmp_path.rglob("*")) == before

    await assert_refused("exists already", old, "backup", backup)
    await assert_refused("no database", new, "backup", tmp_path / "other")
    await assert_refused("has no SHA256SUMS", new, "restore", old)
    new.mkdir()
    (new / "token").write_text("another")
    await assert_refused("is not the backup's", new, "restore", backup)
    (new / "token").unlink()
    whole = (backup / "workcell.sqlite").read_bytes()
    (backup / "workcell.sqlite").write_bytes(whole[:-4096])
    await assert_refused("damaged: 'workcell.sqlite'", new, "restore", backup)

    (backup / "workcell.sqlite").write_bytes(whole)
    assert (await workcell(new, "restore", backup)).code == 0
    assert [(new / name).read_text() for name in ("secret-key", "token")] == [
        "the secret-key",
        "the token",
    ]


async def test_a_backup_never_fills_the_data_disk(tmp_path):
    with small_disk(tmp_path / "disk", 4 * MIB) as disk:
        await workcell(disk, "token", "create", "alice")

        ended = await workcell(disk, "backup", disk / "backup")

        assert ended.code == 2 and "Choose another disk" in ended.err
        assert not list(disk.glob("*backup*"))
