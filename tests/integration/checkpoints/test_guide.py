"""The example that guides/checkpoints.md opens with."""

import sys

import pytest

from tests.integration.docs.support import DOCS, code_blocks
from tests.support import command
from tests.support.services import TOKEN, clean_environment

pytestmark = pytest.mark.slow


async def test_the_guides_example(with_overlays, tmp_path):
    (_, text), (_, shown) = code_blocks(DOCS / "guides/checkpoints.md")[:2]
    ended = await command.run(
        *(sys.executable, "-c", text.replace("127.0.0.1:50052", with_overlays[0].address)),
        cwd=tmp_path,
        env=clean_environment(WORKCELL_TOKEN=TOKEN),
    )
    assert (ended.code, ended.out) == (0, shown), ended
