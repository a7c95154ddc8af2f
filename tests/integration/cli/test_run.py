import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.support.command import finish, read_until, run
from tests.support.folders import contents, write
from tests.support.services import eventually
from tests.support.stack import DONE, bash, call, containers_of

FIX = call("write_file", path="answer.txt", content="42\n")
CHECK = ("--check", "grep -qx 42 answer.txt")


async def folder_of_a_run_at_work(user, process):
    await read_until(process.stdout, "$ sleep")
    [folder] = user.run_folders()
    assert await containers_of(folder)
    return folder


async def test_two_first_runs_at_once_each_get_their_patch_and_leave_nothing(user, script):
    goals = [script(bash(f"echo {n} > answer.txt"), DONE) for n in "12"]
    # A project's own modules must not stand in for the services'.
    write(user.folder, {"grpc.py": "raise SystemExit", "sandbox_service/__main__.py": ""})
    before = contents(user.folder)

    first, second = await asyncio.gather(*(user("run", goal) for goal in goals))

    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert "-41\n+1\n" in first.out and "-41\n+2\n" in second.out
    assert "Succeeded, unverified: 1 file changed, 2 steps" in first.out
    assert contents(user.folder) == before
    assert user.run_folders() == []
    await run("sh", "-c", first.err.partition("To apply it: ")[2], cwd=user.folder)
    assert (user.folder / "answer.txt").read_text() == "1\n"


async def test_ctrl_c_saves_the_patch_so_far_and_leaves_no_container(user, script):
    goal = script(FIX, bash("sleep 600"))
    process = await user.start("run", goal, "--apply")
    folder = await folder_of_a_run_at_work(user, process)

    process.send_signal(signal.SIGINT)
    ended = await finish(process)

    assert ended.code == 130 and "Cancelled" in ended.out
    assert not await containers_of(folder)
    assert (user.folder / "answer.txt").read_text() == "41\n"
    assert b"+42" in user.saved_patches()[0].read_bytes()


async def test_a_killed_run_is_cleared_up(user, script):
    goal = script(FIX, bash("sleep 600"))
    process = await user.start("run", goal)
    folder = await folder_of_a_run_at_work(user, process)
    process.kill()
    await process.wait()

    async def containers_are_gone():
        return not await containers_of(folder)

    await eventually(containers_are_gone)
    assert user.run_folders()

    async def next_run_clears_its_folder():
        assert (await user("exec", "--", "true")).code == 0
        return not user.run_folders()

    await eventually(next_run_clears_its_folder)


async def test_a_run_outlives_its_services(user, script, tmp_path):
    pids = tmp_path / "pids"
    note_pid = f"""import os, sys
if "--ephemeral" in sys.argv: print(os.getpid(), file=open("{pids}", "a"), flush=True)"""
    env = {"PYTHONPATH": str(write(tmp_path, {"sitecustomize.py": note_pid}))}

    def kill_both(_request):
        if not killed:
            killed.extend(pids.read_text().split())
            for pid in killed:
                os.kill(int(pid), signal.SIGKILL)
        return bash("echo 43 >> answer.txt")

    killed = []
    ended = await user("run", script(FIX, bash("true"), kill_both, DONE, DONE), "--apply", env=env)
    assert ended.code == 0 and len(killed) == 2, ended
    assert (user.folder / "answer.txt").read_text().startswith("42\n")


async def test_a_closed_pipe_cancels_the_task_and_keeps_its_patch(user, script, server):
    reading, writing = os.pipe()

    def close_the_pipe(_request):
        os.close(reading)
        return bash("sleep 600")

    process = await user.start("run", script(FIX, close_the_pipe), *server, stdout=writing)
    os.close(writing)
    ended = await finish(process)
    assert "Traceback" not in ended.err and b"+42" in user.saved_patches()[0].read_bytes()


async def test_a_verified_patch_is_applied(user, script, server):
    goal = script(bash("cat made-by-setup"), FIX, DONE)
    setup = ("--setup", "echo prepared > made-by-setup")
    ended = await user("run", goal, *setup, *CHECK, "--apply", *server)
    assert ended.code == 0, ended
    assert "    prepared\n" in ended.out and "Applied the verified patch" in ended.err
    assert {name: content for name, (_, content) in contents(user.folder).items()} == {
        "answer.txt": b"42\n"
    }
    assert user.saved_patches() == []


async def test_a_patch_that_fails_its_check_is_saved_and_not_applied(user, script, server):
    goal = script(call("write_file", path="answer.txt", content="43\n"), *[DONE] * 5)
    ended = await user("run", goal, *CHECK, "--apply", *server)
    assert ended.code == 1 and "CHECKS_FAILED" in ended.out and "Not applied" in ended.err
    assert (user.folder / "answer.txt").read_text() == "41\n"
    assert b"+43" in user.saved_patches()[0].read_bytes()


async def test_a_protected_file_is_never_applied(user, script, server):
    goal = script(bash("echo 42 > answer.txt"), *[DONE] * 5)
    await user("run", goal, "--protect", "answer.txt", "--apply", *server)
    assert (user.folder / "answer.txt").read_text() == "41\n"


async def test_a_large_patch_without_checks_is_applied_as_unverified(user, script, server):
    folder = write(user.folder / "app", {"only/top.txt": "kept\n"})
    goal = script(bash("seq 100000 > only/numbers"), DONE)
    with (folder / "run.log").open("wb") as log:  # its own log is no change to the folder
        ended = await finish(
            await user.start("run", goal, "-C", "app", "--apply", *server, stdout=log)
        )
    assert ended.code == 0 and "unverified" in ended.err
    assert (folder / "only/numbers").read_text().split() == [str(n) for n in range(1, 100001)]


async def test_the_patch_is_saved_if_the_folder_changed_meanwhile(user, script, server):
    def edit_meanwhile(_request):
        write(user.folder, {"answer.txt": "mine\n"})
        return DONE

    ended = await user("run", script(FIX, edit_meanwhile), "--apply", *server)
    assert ended.code == 1 and "changed meanwhile (answer.txt)" in ended.err
    assert (user.folder / "answer.txt").read_text() == "mine\n"
    assert str(user.saved_patches()[0]) in ended.err


async def test_a_manifests_setup_does_not_run_unasked_without_checks(user, script, server):
    """With checks it does: see the ordinary project in tests/integration/packaging."""
    write(user.folder, {"requirements.txt": "# nothing yet\n"})
    offered = await user("run", script(DONE), *server)
    assert "pip install -r requirements.txt" in offered.err and "Set-up:" not in offered.out


async def test_a_service_starts_before_the_checks(user, script, server):
    service = ("--service", "touch /tmp/up", "test -e /tmp/up", "--service-timeout", "30")
    ended = await user("run", script(DONE), *service, "--check", "test -e /tmp/up", *server)
    assert ended.code == 0 and "Service: touch /tmp/up ... passed" in ended.out


async def test_escape_sequences_stay_text(user, script, server):
    title = "\x1b]0;title\x07\x9b2J"
    goal = script(bash(f"printf '%s\\n' '{title}' | tee '{title}'"), {"text": title})
    plain, as_json = [await user("run", goal, *server, *flag) for flag in ([], ["--json"])]
    assert r"\x1b]0;title" in plain.out
    assert not re.search("[\x1b\x07\x9b]", plain.out + plain.err + as_json.out)
    events = [json.loads(line) for line in as_json.out.splitlines()]
    assert "started" in events[0] and events[-1]["finished"]["result"]["output"] == title


async def test_with_nobody_to_ask_an_approval_is_denied(user, script, server):
    ended = await user("run", script(FIX, DONE), "--mode", "ask", *server)
    assert ended.code == 0 and "Nobody is there" in ended.out and "+42" not in ended.out


async def test_a_memory_space_is_kept_on_a_server_and_refused_without_one(user, script, server):
    memory = ("--memory", user.folder.parent.name)
    goal = script(
        call("remember", text="Deploy on Tuesdays."), call("recall", query="deploy"), DONE
    )
    assert "Tuesdays" in (await user("run", goal, *memory, *server)).out.partition("] recall")[2]
    assert_one_error(await user("run", goal, *memory), "--server")


def assert_one_error(ended, *words):
    assert ended.code == 2 and len(ended.err.splitlines()) == 1, ended
    assert ended.err.startswith("error: ") and all(word in ended.err for word in words), ended


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([" "], ["goal is empty"]),
        (["Go", "-C", "missing"], ["missing is not a folder"]),
        (["Go", "--max-steps", "0"], ["--max-steps"]),
        (["Go", "--env-file", "missing.env"], ["missing.env"]),
        (["Go", "--image", "No Such"], ["No Such"]),
        (["Go", "--tool", "bsah"], ["bsah", "bash"]),
        (["Go", "--model", "no/such-model"], ["no/such-model"]),
    ],
)
async def test_bad_input_gets_one_line(user, server, arguments, words):
    assert_one_error(await user("run", *arguments, *server), *words)


async def test_a_missing_key_or_engine_gets_one_line_and_leaves_nothing(user, tmp_path):
    write(user.folder, {".env": "OPENROUTER_API_KEY=from-the-repository\n"})
    no_key, no_engine = await asyncio.gather(
        user("run", "Go", env={"WORKCELL_MODEL_BASE_URL": ""}),
        user("run", "Go", env={"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}),
    )
    assert_one_error(no_key, "OPENROUTER_API_KEY")
    assert_one_error(no_engine, "Docker")
    assert user.run_folders() == []


async def test_serve_names_a_port_in_use(user):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        quiet = {"WORKCELL_LOG_LEVEL": "error", "WORKCELL_POOL_SIZE": "0"}
        assert_one_error(await user("serve", "--listen", address, env=quiet), address, "in use")


async def test_doctor_reads_a_settings_file_saved_on_windows(user, model, tmp_path):
    settings = '\ufeffWORKCELL_PRIMARY_MODEL="scripted/small"\r\n\r\n# note\r\n'
    ended = await user("--env-file", write(tmp_path, {"env": settings}) / "env", "doctor")
    assert ended.code == 0 and f"scripted/small at {model.base_url}" in ended.out, ended
    assert [line.split()[0] for line in ended.out.splitlines()] == ["ok"] * 4


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "workcell_cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "scripted-model" in done.stdout and "argparse" in done.stderr
    assert not re.search(r"grpc|pydantic|rich|asyncio", done.stderr)
