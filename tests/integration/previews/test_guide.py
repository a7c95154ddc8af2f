"""The example that guides/previews.md opens with."""

import sys

import pytest

from tests.integration.docs.support import DOCS, code_blocks
from tests.support import command
from tests.support.sandboxes import private_service
from tests.support.services import TOKEN, clean_environment, eventually

pytestmark = pytest.mark.slow


async def test_the_guides_example(tmp_path, http):
    _, text = code_blocks(DOCS / "guides/previews.md")[0]
    async with private_service(tmp_path) as (service, _):
        text = text.replace("127.0.0.1:50052", service.address)
        environment = clean_environment(WORKCELL_TOKEN=TOKEN)
        ended = await command.run(sys.executable, "-c", text, env=environment)
        assert ended.code == 0, ended

        async def shows_the_page():
            return "Hello from the sandbox" in (await http.get(ended.out.strip())).text

        await eventually(shows_the_page)
