"""What Inspect's self-check leaves out."""

import asyncio
import os

import anyio
import pytest
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from tests.integration.docs.support import DOCS, code_blocks
from tests.integration.frontends.support import typed
from tests.support import command
from tests.support.services import BUSYBOX_IMAGE, WAIT_SECONDS, eventually
from workcell.errors import ConfigurationError
from workcell.inspect import WorkcellConfig
from workcell.inspect.config import read_config
from workcell.inspect.session import Session

pytestmark = pytest.mark.slow
AS_AGENT = {"run_as_root": True, "writable_root": True, "user": "agent"}


@pytest.fixture(scope="module")
async def box(opened):
    async with opened() as environment:
        yield environment


async def is_running(box, pattern):
    return (await box.exec(["pgrep", "-f", pattern])).success


@pytest.mark.parametrize("timeout", [None, 600])
async def test_inspects_cancellation_kills_the_command(box, timeout):
    async def has_ended():
        return not await is_running(box, "^sleep 555")

    async with anyio.create_task_group() as group:
        group.start_soon(lambda: box.exec(["sh", "-c", "sleep 555; :"], timeout=timeout))
        await eventually(lambda: is_running(box, "^sleep 555"))
        group.cancel_scope.cancel()

    await eventually(has_ended)


async def test_a_timeout_has_the_output_so_far(box):
    with pytest.raises(SandboxTimeoutError) as caught:
        await box.exec(["sh", "-c", "echo begun; sleep 60"], timeout=1)

    assert (caught.value.reason, caught.value.truncated_output) == ("command", "begun\n")


@pytest.mark.parametrize("size", [1500, 100_000])
async def test_too_much_output_is_never_cut_silently(box, size):
    with override_max_exec_output_size(1024):
        assert (await box.exec(["sh", "-c", "printf %1000s; printf %1000s >&2"])).success
        with pytest.raises(OutputLimitExceededError) as caught:
            await box.exec(["sh", "-c", f"printf %{size}s the-end"])

    assert caught.value.truncated_output.endswith("the-end")


async def test_a_models_mistakes_are_results_or_errors_that_inspect_shows_it(box):
    missing = await box.exec(["no-such-program"])
    script = await box.exec(["sh", "-c", "/etc/passwd"])
    nowhere = await box.exec(["true"], cwd="nowhere")
    nul = await box.exec(["echo", "\0"])

    assert [each.returncode for each in (missing, script, nowhere, nul)] == [127, 126, 126, 126]
    assert "nowhere" in nowhere.stderr and "NUL" in nul.stderr
    assert (await box.exec(["printf", r"\377"])).stdout == "\ufffd"
    with pytest.raises(PermissionError, match="Read-only"):
        await box.write_file("/etc/new", "text")
    with pytest.raises(NotADirectoryError):
        await box.read_file("/etc/passwd/more")


async def test_text_and_odd_names_stay_as_they_are(box):
    await box.write_file("-a $(b) 'c'/d: e", "\ufeffone\r\ntwo")

    assert await box.read_file("/workspace/-a $(b) 'c'/d: e") == "\ufeffone\r\ntwo"


async def test_without_root_only_the_sandboxs_own_user_can_be_named(box):
    assert (await box.exec(["whoami"], user="sandbox")).stdout == "sandbox\n"
    assert (await box.exec(["whoami"], user="1000")).stdout == "sandbox\n"
    for user in ("root", ""):
        with pytest.raises(SandboxUserUnsupportedError):
            await box.read_file("/etc/passwd", user=user)


@pytest.mark.parametrize("image", ["", BUSYBOX_IMAGE])
async def test_the_default_user_owns_the_workspace_and_keeps_a_file_that_root_writes(opened, image):
    async with opened(WorkcellConfig(image=image, workdir="/testbed", **AS_AGENT)) as box:
        await box.write_file("file", "first")
        await box.write_file("file", "second", user="root")
        seen = await box.exec(["sh", "-c", "touch ~/own && whoami && stat -c %U /testbed/file"])

        assert seen.stdout == "agent\nagent\n" and await box.read_file("file") == "second"
        with pytest.raises(IsADirectoryError):
            await box.read_file("/etc")
        with pytest.raises(PermissionError):
            await box.write_file("/etc/passwd", "")


async def test_a_user_that_cannot_be_added_is_refused_with_the_cure(opened):
    with pytest.raises(ConfigurationError, match="writable_root"):
        async with opened(WorkcellConfig(run_as_root=True, user="agent")):
            pass


async def test_a_sandbox_that_has_gone_is_unavailable(opened):
    async with opened() as box:
        await box.sandbox.delete()
        for call in (box.exec(["true"]), box.read_file("a"), box.write_file("a", "")):
            with pytest.raises(SandboxUnavailableError):
                await call


async def test_a_sandbox_is_kept_alive_while_its_sample_waits(service, monkeypatch):
    monkeypatch.setattr("workcell.inspect.session.KEEP_ALIVE_SECONDS", 0.05)
    session = await Session.open()
    try:
        sandbox = await session.create(WorkcellConfig())

        async def expiry():
            return (await sandbox.describe(peek=True)).expire_time.ToNanoseconds()

        async def has_moved():
            return await expiry() > first + 10**9

        first = await expiry()
        await eventually(has_moved)
    finally:
        await session.close(keep=False)

    async with session.settings.client() as client:  # no sample had cleaned it up
        assert sandbox.id not in [each.id for each in await client.sandboxes()]


async def test_the_connection_is_a_shell_in_the_sandbox_as_its_user(opened):
    async with opened(WorkcellConfig(**AS_AGENT)) as box:
        await box.write_file("file", "typed by ")
        shell = (await box.connection()).command
        keyboard, terminal = os.openpty()
        try:
            running = await command.start(*typed(shell), stdin=terminal, stdout=terminal)
            async with asyncio.timeout(WAIT_SECONDS):
                await asyncio.to_thread(os.read, keyboard, 1000)  # the prompt
                os.write(keyboard, b"whoami >>file; exit\n")
                assert await running.wait() == 0, await running.stderr.read()
        finally:
            os.close(terminal)
            os.close(keyboard)

        assert await box.read_file("file") == "typed by agent\n"


async def test_a_command_runs_once_through_a_restart_of_the_service(service, box):
    script = "echo ran >>runs; until [ -e go ]; do sleep 0.05; done; cat runs"
    running = asyncio.create_task(box.exec(["sh", "-c", script]))
    await eventually(lambda: is_running(box, "^sh -c echo ran"))
    await service.kill()
    await service.start()
    await box.write_file("go", "")

    assert (await running).stdout == "ran\n"


def test_the_guides_file_is_read_however_it_is_saved(tmp_path):
    text = dict(reversed(code_blocks(DOCS / "guides/inspect.md")))["json"]
    (path := tmp_path / "workcell.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    spec = read_config(str(path)).spec()

    assert (spec.limits.memory_bytes, spec.limits.cpus) == (2**32, 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("FROM debian", "Invalid JSON.*no Dockerfile"),
        ('{"imag": "debian"}', "imag: Extra"),
        ('{"limits": {"memory": 1}}', "memory"),
        ('{"user": "agent"}', "needs run_as_root"),
        ('{"user": "--help", "run_as_root": true}', "user: String should match"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (path := tmp_path / "workcell.json").write_text(text)

    with pytest.raises(ConfigurationError, match=cause):
        read_config(str(path))
