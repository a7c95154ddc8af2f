"""What a sandbox's pod has, what it leaves on its node, and what it can't be."""

import asyncio
import json
import secrets

import pytest

from sandbox_service.drivers.docker.images import default_image_name
from sandbox_service.settings import DEFAULT_BASE_IMAGE
from tests.integration.checkpoints.support import pause, resume
from tests.integration.code.support import run
from tests.integration.previews.support import PORT, preview, sandbox_with_app, visitor
from tests.kubernetes.driver.support import pod_of
from tests.support.sandboxes import create, refused
from tests.support.services import BUSYBOX_IMAGE, eventually
from workcell.sandbox import v1 as pb

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def box(stub):
    async with await create(stub) as shared:
        yield shared


async def test_a_pod_has_nothing_of_the_cluster(shared_cluster, served, box):
    spec = pod_of(shared_cluster, served[0], box)["spec"]
    assert spec["runtimeClassName"] == "isolated"
    assert {kind for volume in spec["volumes"] for kind in volume} == {
        "name",
        "emptyDir",
        "configMap",
    }
    assert "KUBERNETES" not in await box.output("env")
    assert "secrets" not in await box.output("cat /proc/mounts")
    assert await box.output("cat /etc/resolv.conf") == "nameserver 127.0.0.1\n"


async def test_no_output_or_file_reaches_the_nodes_logs(shared_cluster, served, stub):
    mark = secrets.token_hex(8)
    async with await create(stub, env={"A": mark}) as box:
        await stub.WriteFile([pb.WriteFileRequest(sandbox_id=box.id, path="f", data=mark.encode())])
        for _ in range(2):  # The second pod's files come by another way.
            targets = "/proc/1/fd/1 /proc/1/fd/2 /dev/termination-log /.workcell/toolbox/closed/log"
            ran = await box.run(f"cat f >&2; echo {mark} | tee {targets}")
            assert mark in ran.stdout.decode() and ran.stderr.count(b"tee: ") == 4
            pod = pod_of(shared_cluster, served[0], box)
            logs = shared_cluster.kubectl("logs", pod["metadata"]["name"], "--all-containers")
            assert "git version" in logs, "the toolbox's container says so"
            assert mark not in logs + json.dumps(pod)
            await pause(box)
            await resume(box)


async def test_a_server_is_reached_by_its_preview_and_not_by_another_sandbox(
    shared_cluster, served, stub, box
):
    async with await sandbox_with_app(stub) as host, visitor() as http:
        assert (await http.get(f"{await preview(host)}echo")).json()["path"] == "/echo"
        await host.run(f"python3 -m http.server {PORT + 1}", exec_id="open", background=True)
        address = pod_of(shared_cluster, served[0], host)["status"]["podIP"]
        visit = f"curl -fsS --connect-timeout 2 http://{address}:{PORT + 1}"

        async def answers_itself():
            return (await host.run(visit)).code == 0

        await eventually(answers_itself)
        assert b"Timeout" in (await box.run(visit)).stderr


async def test_cells_run_on_the_projects_own_image(stub):
    async with await create(stub, image=default_image_name(DEFAULT_BASE_IMAGE)) as box:
        await run(box, "x = 20")
        assert (await run(box, "x + 22")).value == "42"


async def test_an_image_keeps_its_user_home_and_workdir(stub, build_image):
    dockerfile = f"""FROM {BUSYBOX_IMAGE}
        RUN echo app:x:1234:1234::/home/app:/bin/sh >>/etc/passwd && mkdir -p /home/app /app \
            && echo rc >/home/app/.rc && chown -R 1234 /home/app && chmod 700 /home/app \
            && echo code >/app/main
        ENV COST='$(HOSTNAME)'
        USER app"""
    image = await asyncio.to_thread(build_image, dockerfile)
    async with await create(stub, image=image, workdir="/app") as box:
        said = await box.output("echo more >>main; id -u; pwd; echo ~ $COST; cat ~/.rc main")
        assert said.split() == ["1234", "/app", "/home/app", "$(HOSTNAME)", "rc", "code", "more"]


async def test_roots_home_is_copied_if_it_is_open_and_a_private_workdir_is_named(stub, build_image):
    dockerfile = f"""FROM {BUSYBOX_IMAGE}
        RUN echo root:x:0:0::/root:/bin/sh >/etc/passwd && mkdir -m 755 /root /app \
            && echo rc >/root/.rc && echo key >/app/key && chmod 600 /app/key
        WORKDIR /app"""
    image = await asyncio.to_thread(build_image, dockerfile)
    async with await create(stub, image=image) as box:
        assert await box.output("id -u; echo more >>~/.rc; cat ~/.rc") == "1000\nrc\nmore\n"
    with refused("INVALID_ARGUMENT", "BAD_WORKDIR") as error:
        await create(stub, image=image, workdir="/app")
    assert "/app/key" in error.message and "Let everyone read it" in error.message


@pytest.mark.parametrize(
    "spec",
    [{"packages": ["jq"]}, {"toolchains": ["go"]}, {"run_as_root": True}, {"writable_root": True}],
    ids=lambda spec: next(iter(spec)),
)
async def test_what_needs_an_image_built_is_refused_with_the_cure(stub, spec):
    with refused("INVALID_ARGUMENT", "SANDBOX_REFUSED") as error:
        await create(stub, **spec)
    assert next(iter(spec)) in error.message and "Build an image" in error.message


async def test_more_processes_than_a_pod_can_have_are_refused(stub):
    with refused("INVALID_ARGUMENT", "SANDBOX_REFUSED") as error:
        await create(stub, limits={"processes": 5000})
    assert "podPidsLimit" in error.message


async def test_an_image_that_the_nodes_lack_is_named(stub):
    with refused("INVALID_ARGUMENT", "IMAGE_NOT_FOUND") as error:
        await create(stub, image="workcell-test/missing")
    assert "workcell-test/missing" in error.message and "PULL_SECRETS" in error.message
