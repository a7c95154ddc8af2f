"""Inspect's own checks of a sandbox provider, unchanged."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError, _sandbox
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from tests.integration.docs.support import DOCS, code_blocks
from workcell.inspect import WorkcellConfig

pytestmark = pytest.mark.slow
GUIDE = DOCS / "guides/inspect.md"
[WITH_ROOT] = [text for _, text in code_blocks(GUIDE) if '"run_as_root"' in text]
NEED_ROOT = ("test_read_file_as_user", "test_write_file_as_user", "test_exec_as_user")


@pytest.fixture(scope="module", params=["with_root", "unconfigured"])
async def shared(request, opened):
    has_root = request.param == "with_root"
    async with opened(WorkcellConfig.model_validate_json(WITH_ROOT) if has_root else None) as box:
        # Without ps, two of the checks could not fail.
        assert (await box.exec(["ps", "aux"])).success
        yield box, has_root


@pytest.fixture
def sandbox_env(request, shared):
    box, has_root = shared
    if not has_root and request.node.originalname in NEED_ROOT:
        request.applymarker(pytest.mark.xfail(raises=SandboxUserUnsupportedError, strict=True))
    return box


def test_the_guide_counts_these_checks():
    assert f"passes all {len(_sandbox.self_check.__all__)} checks" in GUIDE.read_text()
