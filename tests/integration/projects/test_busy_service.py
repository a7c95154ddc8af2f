"""Asking what the setup would be takes a sandbox, and a service may have none to spare."""

import pytest

from tests.support.stack import DONE, bash, running_stack
from tests.support.workspace import tar_of

pytestmark = pytest.mark.slow


async def test_a_sandbox_that_is_only_kept_gives_way(tmp_path):
    settings = {"WORKCELL_MAX_SANDBOXES": 1, "WORKCELL_POOL_SIZE": 0}
    async with running_stack(tmp_path, settings) as stack:
        (await stack.run([bash("true"), DONE])).assert_succeeded()
        archive = await stack.upload(tar_of({"go.mod": b"module a\n"}))
        setup = (await stack.rpc("DetectSetup", artifact_id=archive)).setup

    assert setup.commands == ["go mod download"]
