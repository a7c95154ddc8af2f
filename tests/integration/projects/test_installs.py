"""`packages` and `toolchains`, from a Debian repository and a conda channel on loopback."""

import asyncio
import json
import os
import secrets
import shlex
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import trustme

from sandbox_service.drivers.docker import caches
from tests.integration.docs.support import DOCS, code_blocks
from tests.support import command
from tests.support.packages import publish_conda_packages, publish_debs
from tests.support.registry import server_context
from tests.support.sandboxes import MIB, Stub, containers_of, create, private_service, refused
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE, TOKEN, clean_environment, eventually
from tests.support.web import THROUGH_THE_GATE, serving


def prints(text):
    return "exec", f"#!/bin/sh\necho {text}\n".encode()


DEBS = {
    "hello": ({"./usr/bin/hello": prints("hello")}, "chown daemon /usr/bin/hello"),
    "rooted": ({"./usr/bin/rooted": prints("")}, "cp /usr/bin/id /opt/id; chmod 6755 /opt/id"),
    "huge": ({"./usr/bin/huge": prints("")}, "head -c 100000000 /dev/zero >/opt/huge"),
    "endless": ({"./usr/bin/endless": prints("")}, "sleep 300"),
}
TOOLCHAINS = {("python", v): {"bin/python3": prints(v)} for v in ("3.9", "3.12", "3.13")}
TOOLCHAINS |= {("pip", "1"): {"bin/pip": prints("pip")}}
CONDAS = f"{os.uname().machine}-conda-linux-gnu"
TOOLCHAINS |= {("gxx", "1"): {f"bin/{CONDAS}-c++": prints("conda")}}


@pytest.fixture(scope="module")
def mirror(tmp_path_factory, build_image):
    folder = tmp_path_factory.mktemp("mirror")
    publish_debs(folder, DEBS)
    publish_conda_packages(folder / "channel", TOOLCHAINS)
    with serving(folder) as server:
        # With the dot, since clients send nothing for `localhost` through a proxy.
        url = f"http://localhost.:{server.server_port}"
        image = build_image(f"""FROM {DEBIAN_IMAGE}
            RUN rm -rf /etc/apt/sources.list* \\
                && echo 'deb [trusted=yes] {url} ./' >/etc/apt/sources.list""")
        yield SimpleNamespace(
            folder=folder,
            image=image,
            downloads=lambda part: sum(part in each.path for each in server.requests),
            settings={
                "WORKCELL_SANDBOX_IMAGE": image,
                "WORKCELL_CONDA_CHANNEL": f"{url}/channel",
                "WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1",
            },
        )


@pytest.fixture(scope="module")
async def served(tmp_path_factory, mirror):
    async with private_service(
        tmp_path_factory.mktemp("installs"),
        WORKCELL_TENANT_LIMITS=json.dumps({"*": {"cached_images": 1, "sandboxes": 2}}),
        WORKCELL_TENANT_IMAGES="workcell-test/*",
        WORKCELL_INSTALL_DISK_BYTES=64 * MIB,
        **mirror.settings,
    ) as service_and_stub:
        yield service_and_stub


@pytest.fixture
def stub(served):
    return served[1]


async def test_packages_are_installed_once_and_give_nobody_root(stub, mirror):
    spec = {"packages": ["hello", "rooted"]}
    boxes = await asyncio.gather(create(stub, **spec), create(stub, **spec))
    boxes.append(await create(stub, packages=["rooted", "hello"]))
    for box in boxes:
        async with box:
            said = await box.output("hello; /opt/id -u; stat -c %a /opt/id; ! touch /usr/bin/hello")
            assert said == "hello\n1000\n755\n"
    assert mirror.downloads("rooted.deb") == 1


async def test_a_toolchain_comes_before_the_images_own(served, mirror):
    """It starts with the example in guides/images.md."""
    _, example = code_blocks(DOCS / "guides/images.md")[0]
    options = ["--server", served[0].address, *shlex.split(example)[2:]]
    environment = clean_environment(WORKCELL_TOKEN=TOKEN)
    ended = await command.run(command.WORKCELL, "exec", *options, env=environment)
    assert (ended.code, ended.out) == (0, "3.12\n"), ended
    async with await create(served[1], toolchains=["python>=3.10,<3.13"]) as box:
        assert await box.output("python3; pip", login_shell=True) == "3.12\npip\n"
    assert mirror.downloads("python-3.12") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"packages": ["hello", "hel.o"]}, "Unable to locate package hel.o"),
        ({"toolchains": ["python=2"]}, "No candidates were found for python 2"),
    ],
)
async def test_an_unknown_package_is_named_and_leaves_nothing(served, spec, named):
    with refused("INVALID_ARGUMENT", "PACKAGE_NOT_FOUND") as error:
        await create(served[1], **spec)
    assert named in error.message
    await eventually(lambda: not containers_of(served[0]))


@pytest.mark.slow
async def test_a_toolchain_finds_a_compiler_by_the_name_that_it_was_built_with(stub):
    own = "mkdir -p ~/.local/bin && ln -s /bin/echo ~/.local/bin/cc"
    async with await create(stub, toolchains=["gxx"]) as box:
        assert await box.output(f"{own}; {CONDAS}-cc 'a  b'; {CONDAS}-c++") == "a  b\nconda\n"


@pytest.mark.slow
async def test_packages_and_toolchains_together(stub):
    async with await create(stub, packages=["hello", "rooted"], toolchains=["python=3.9"]) as box:
        assert await box.output("hello; python3") == "hello\n3.9\n"


@pytest.mark.slow
async def test_a_tenants_least_used_image_gives_way_unless_a_sandbox_has_it(stub, engine):
    name = f"t{secrets.token_hex(4)}"
    tenant, owned = Stub(stub.channel, name), {"label": f"workcell.owner={name}"}
    async with await create(tenant, packages=["hello"]):
        [first] = engine.api.images("workcell/saved", quiet=True, filters=owned)
        with refused("RESOURCE_EXHAUSTED", "TENANT_CACHED_IMAGES"):
            await create(tenant, packages=["rooted"])
    async with await create(tenant, packages=["rooted"]):
        [second] = engine.api.images("workcell/saved", quiet=True, filters=owned)
    assert first != second and first not in engine.api.images(quiet=True, all=True)


async def test_a_wildcard_does_not_let_a_tenant_run_its_own_image_as_root(stub):
    with refused("PERMISSION_DENIED", "NOT_ALLOWED") as error:
        await create(Stub(stub.channel, "tenant"), image=DEBIAN_IMAGE, packages=["hello"])
    assert "WORKCELL_TENANT_IMAGES" in error.message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "reason", "named"),
    [
        ({"packages": ["huge"]}, "INSTALL_FAILED", "WORKCELL_INSTALL_DISK_BYTES"),
        ({"packages": ["hello"], "image": BUSYBOX_IMAGE}, "INSTALL_FAILED", "none of apt-get"),
    ],
)
async def test_an_install_that_cannot_work_says_why(stub, spec, reason, named):
    with refused("FAILED_PRECONDITION", reason) as error:
        await create(stub, **spec)
    assert named in error.message


@pytest.mark.slow
async def test_toolchains_need_glibc(stub, build_image):
    with refused("INVALID_ARGUMENT", "IMAGE_UNUSABLE") as error:
        await create(stub, image=build_image(f"FROM {BUSYBOX_IMAGE}"), toolchains=["python"])
    assert "glibc" in error.message


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [{"WORKCELL_EGRESS_HOSTS": "a.test"}, {"WORKCELL_INSTALL_TIMEOUT_SECONDS": 3}]
)
async def test_the_operators_rules_bind_an_install(tmp_path, mirror, setting):
    async with private_service(tmp_path, **mirror.settings | setting) as (service, stub):
        with refused("FAILED_PRECONDITION", "INSTALL_FAILED") as error:
            await create(stub, packages=["endless"])
        assert all(name in error.message for name in setting)
        await eventually(lambda: not containers_of(service))


@pytest.mark.slow
async def test_a_tenants_waiting_build_holds_up_no_other_tenant(tmp_path, mirror):
    spec, before = {"toolchains": ["python=3.12", "pip"]}, mirror.downloads("endless.deb")
    async with private_service(tmp_path, **mirror.settings) as (_, stub):
        busy, other = Stub(stub.channel, "busy"), Stub(stub.channel, "other")
        calls = [asyncio.create_task(create(busy, packages=["endless"]))]
        await eventually(lambda: mirror.downloads("endless.deb") > before)
        calls.append(asyncio.create_task(create(busy, **spec)))
        await (await create(other)).delete()
        try:
            async with asyncio.timeout(60), await create(other, **spec) as box:
                assert await box.output("python3") == "3.12\n"
        finally:
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.slow
async def test_a_long_unused_image_is_removed(tmp_path, mirror, engine):
    name = f"t{secrets.token_hex(4)}"
    owned = {"label": f"workcell.owner={name}"}
    async with private_service(tmp_path, **mirror.settings) as (_, stub):
        await (await create(Stub(stub.channel, name), toolchains=["python=3.13"])).delete()
    [saved] = engine.api.images("workcell/saved", filters=owned)
    os.utime(tmp_path / caches.FOLDER / quote(saved["RepoTags"][0], safe=""), (0, 0))
    async with private_service(tmp_path, **mirror.settings):
        await eventually(lambda: not engine.api.images(all=True, filters=owned))


@pytest.mark.slow
async def test_apt_get_works_where_root_is_allowed_and_trusts_the_authority(tmp_path, mirror):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(path := tmp_path / "ca.pem")
    settings = mirror.settings | {"WORKCELL_SANDBOX_CA": path}
    settings |= {"WORKCELL_ALLOW_ROOT": 1, "WORKCELL_ALLOW_WRITABLE_ROOT": 1}
    spec = {"run_as_root": True, "writable_root": True, "allowed_hosts": ["localhost"]}
    with serving(mirror.folder, server_context(authority, "localhost")) as server:
        script = f"""sed -i 's|http:[^ ]*|https://localhost:{server.server_port}|' /etc/apt/*.list
            (apt-get update && apt-get install --yes hello) >&2; stat -c %U /usr/bin/hello"""
        async with (
            private_service(tmp_path, **settings) as (_, stub),
            await create(stub, env=THROUGH_THE_GATE, **spec) as box,
        ):
            assert await box.output(script) == "daemon\n"
