"""A project gets the toolchain that it asks for, from a conda channel on loopback."""

import pytest

from tests.integration.verification.support import assert_verdict, package, write
from tests.support.packages import publish_conda_packages
from tests.support.stack import DONE, bash, call, running_stack, workspace
from tests.support.web import serving

pytestmark = pytest.mark.slow

FILES = {"package.json": package(), ".nvmrc": "20\n"}


def node(version):
    program = "exec", f"#!/bin/sh\necho {version}\n".encode()
    return {"bin/node": program, "bin/npm": program}


@pytest.fixture(scope="module")
async def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("channel")
    publish_conda_packages(folder / "channel", {("nodejs", v): node(v) for v in ("20.1", "22.1")})
    with serving(folder) as server:
        settings = {
            # With the dot, since clients send nothing for `localhost` through a proxy.
            "WORKCELL_CONDA_CHANNEL": f"http://localhost.:{server.server_port}/channel",
            "WORKCELL_EGRESS_PRIVATE_ADDRESSES": "127.0.0.1",
        }
        async with running_stack(tmp_path_factory.mktemp("stack"), settings) as running:
            yield running


async def test_the_patch_gets_the_toolchain_that_it_asks_for(stack):
    turns = [
        bash("node"),
        write({".nvmrc": "99"}),
        call("run_setup"),
        write({".nvmrc": "22"}),
        DONE,
    ]
    task = await stack.run(
        turns, workspace=workspace(FILES), detect_setup=True, checks=["node | grep -x 22.1"]
    )

    result = assert_verdict(task, "verified")
    assert result.trace[0].output == "20.1"
    assert "asks for nodejs=99, which can't be installed" in result.trace[2].error
    chosen = [(*each.toolchains, each.patched) for each in task.of("setup_detected")]
    assert chosen == [("nodejs=20", False), ("nodejs=99", True), ("nodejs=22", True)]


async def test_a_version_that_does_not_exist_ends_the_task_with_the_cure(stack):
    files = workspace(FILES | {".nvmrc": "99"})
    result = (await stack.run([DONE], workspace=files, detect_setup=True)).result

    assert (result.error.reason, result.steps) == ("PACKAGE_NOT_FOUND", 0)
    assert "nodejs=99" in result.error.message and "--toolchain" in result.error.message
