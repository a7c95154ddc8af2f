"""Ways in which sandboxes have failed their users: processes, shells and output.

Only gRPC is spoken, so any driver can be held to these.
"""

from datetime import timedelta

import pytest

from sandbox_service.guest import layout
from tests.support.sandboxes import MIB, collect, create, is_alone, is_running, resident_bytes
from tests.support.services import DEBIAN_IMAGE, eventually

pytestmark = pytest.mark.contract
LISTENING = "0A"
SHORT = timedelta(seconds=0.3)


async def exists(box, path):
    return (await box.run(f"test -e {path}")).code == 0


@pytest.mark.parametrize("prefix", ["", "setsid"])
async def test_a_background_child_does_not_hang_the_call_and_may_write_on(box, prefix):
    child = "until [ -e go ]; do sleep 0.02; done; head -c 500000 /dev/zero && touch wrote"
    ran = await box.run(f"{prefix} sh -c '{child}' & echo started")
    assert (ran.stdout, ran.code, ran.reason) == (b"started\n", 0, "EXITED")
    await box.run("touch go")
    await eventually(lambda: exists(box, "wrote"))


async def test_a_timeout_kills_every_descendant_and_keeps_partial_output(box):
    script = """
        trap '' TERM
        (sleep 301; touch late) &
        setsid sleep 302 &
        (env -i setsid sleep 303 &)
        echo partial; wait"""
    ran = await box.run(script, timeout=timedelta(seconds=1))
    assert (ran.stdout, ran.reason) == (b"partial\n", "TIMEOUT")
    assert not await is_running(box, "sleep 30")
    assert not await exists(box, "late")


async def test_a_timeout_ends_the_loop_and_spares_files_and_servers(box):
    await box.run("echo kept >file; sleep 300 &")
    ran = await box.run(argv=["sh", "-c", "while :; do :; done"], timeout=SHORT)
    assert ran.reason == "TIMEOUT"
    assert not await is_running(box, "sh -c while")
    await eventually(lambda: is_running(box, "sleep 300"))
    assert await box.output("cat file") == "kept\n"


async def test_nothing_waits_on_stdin(box):
    assert (await box.run("cat")).code == 0
    assert (await box.run("read x")).code == 1
    settings = await box.output("readlink /proc/self/fd/0; echo $GIT_PAGER $GIT_TERMINAL_PROMPT")
    assert settings == "/dev/null\ncat 0\n"


async def test_ripgrep_searches_the_folder_and_not_its_input(stub):
    async with await create(stub, image=DEBIAN_IMAGE) as box:
        assert await box.output("echo needle >hay; rg needle") == "hay:needle\n"


async def test_orphans_are_reaped(stub, image):
    async with await create(stub, image=image, limits={"processes": 128}) as box:
        batch = "for j in $(seq 25); do (true &); done; sleep 0.02"
        assert (await box.run(f"for i in $(seq 20); do {batch}; done")).stderr == b""
        await eventually(lambda: is_alone(box))


async def test_cleaning_up_does_not_kill_the_runtime(box):
    sockets = [line.split() for line in (await box.output("cat /proc/net/tcp")).splitlines()]
    ports = {int(fields[1][-4:], 16) for fields in sockets if fields[3] == LISTENING}
    assert ports <= {layout.RELAY_PORT}
    await box.run("for s in INT TERM HUP QUIT SEGV STOP KILL; do kill -$s 1; done; kill -9 -1")
    assert await box.output("echo ok") == "ok\n"


async def test_strict_mode_and_exit_do_not_reach_later_commands(box):
    scripts = ["set -eu; false", "sleep 300 & exit 3", "false; echo $unset_name"]
    assert [(await box.run(script)).code for script in scripts] == [1, 3, 0]


async def test_scripts_are_handed_over_unchanged(box):
    assert await box.output("cat <<'END'\n$a `b`\nEND") == "$a `b`\n"
    assert await box.output("echo hi # note") == "hi\n"
    unclosed = await box.run("echo 'open")
    assert (unclosed.code, unclosed.reason) == (2, "EXITED")


async def test_a_long_script_runs(box):
    assert await box.output(f"x={'a' * 200_000}\necho ${{#x}}; cat") == "200000\n"


async def test_the_images_path_holds_unless_a_login_shell_is_asked_for(stub, image, build_image):
    built = build_image(f"""
        FROM {image}
        RUN mkdir -p /opt/tool /etc && printf '#!/bin/sh\\necho found\\n' >/opt/tool/tool \\
            && chmod +x /opt/tool/tool && echo 'export FROM_PROFILE=yes' >>/etc/profile
        ENV PATH=/opt/tool:/usr/bin:/bin""")
    async with await create(stub, image=built) as box:
        assert await box.output("tool; echo $FROM_PROFILE") == "found\n\n"
        assert await box.output("", argv=["tool"]) == "found\n"
        assert await box.output("echo $FROM_PROFILE", login_shell=True) == "yes\n"


async def test_the_shell_is_bash_where_there_is_one_and_else_sh(box, image):
    assert await box.output("echo $0") == ("sh\n" if "busybox" in image else "bash\n")


async def test_output_is_bytes(box):
    assert (await box.run(r"printf '\377\000\376'")).stdout == b"\xff\x00\xfe"
    assert await box.output(r"printf '\342\202'; sleep 0.1; printf '\254'") == "€"
    assert (await box.run(r"printf 'a\n\n\nb\r\nc'")).stdout == b"a\n\n\nb\r\nc"


async def test_truncation_cuts_between_characters(box):
    euros = ("€" * 100_000).encode()
    assert (await box.run("cat", stdin=euros)).stdout == euros
    ran = await box.run("cat", stdin=euros, max_output_bytes=1001)
    assert set(ran.stdout.decode()) == {"€"}
    assert len(ran.stdout) + ran.exit.dropped_bytes == len(euros)


async def test_one_long_line_keeps_its_head_and_tail(box):
    script = r"printf START; head -c 250000 /dev/zero | tr '\0' x; printf MARKER"
    assert await box.output(script) == "START" + "x" * 250_000 + "MARKER"
    ran = await box.run(script, max_output_bytes=100)
    assert ran.stdout == b"START" + b"x" * 89 + b"MARKER"
    assert ran.exit.dropped_bytes == 250_011 - 100


async def test_huge_output_to_a_stalled_reader_leaves_the_service_small(box, shared_service):
    service, total = shared_service[0], 200 * MIB
    before = resident_bytes(service)
    script = "dd if=/dev/zero bs=1M count=200 2>/dev/null; touch done; exit 7"
    stalled = box.exec(script, max_output_bytes=128 * MIB)
    await eventually(lambda: exists(box, "done"))
    assert resident_bytes(service) - before < 50 * MIB
    stalled.cancel()
    ran = await collect(box.exec(script))
    assert (len(ran.stdout), ran.exit.dropped_bytes, ran.code) == (16 * MIB, total - 16 * MIB, 7)
