"""guides/code.md, with conda-forge's pandas and matplotlib, and a kernel from PyPI."""

import sys

import pytest

from tests.integration.code.support import run
from tests.integration.docs.support import DOCS, code_blocks
from tests.support import command
from tests.support.sandboxes import create, private_service
from tests.support.services import TOKEN, clean_environment

INSTALL_SECONDS = 900

pytestmark = [pytest.mark.slow, pytest.mark.timeout(INSTALL_SECONDS)]


@pytest.fixture(scope="module")
async def online(tmp_path_factory, mirror_settings):
    folder = tmp_path_factory.mktemp("online")
    async with private_service(folder, WORKCELL_SANDBOX_IMAGE="", **mirror_settings) as running:
        yield running


async def test_the_guides_example(online, tmp_path):
    (_, text), (_, shown) = code_blocks(DOCS / "guides/code.md")[:2]
    ended = await command.run(
        *(sys.executable, "-c", text.replace("127.0.0.1:50052", online[0].address)),
        cwd=tmp_path,
        env=clean_environment(WORKCELL_TOKEN=TOKEN),
        seconds=INSTALL_SECONDS,
    )

    assert (ended.code, ended.out) == (0, shown), ended
    assert (tmp_path / "sales.png").read_bytes().startswith(b"\x89PNG")


async def test_a_cell_installs_another_languages_kernel_from_an_allowed_host(online):
    async with await create(online[1], allowed_hosts=["*"]) as box:
        await run(box, "%pip install bash_kernel")
        assert (await run(box, "import bash_kernel.install as i; i.main([]); 1")).value == "1"

        await run(box, "x=6", language="bash")
        assert (await run(box, "echo $((x * 7))", language="bash")).stdout.strip() == "42"
