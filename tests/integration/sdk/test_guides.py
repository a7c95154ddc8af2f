"""The programs in guides/data-analysis.md and guides/typescript.md. Only addresses are replaced."""

import asyncio
import json
import shutil
import sys

import pytest

from tests.integration.docs.support import DOCS, code_blocks, replaced
from tests.integration.previews.support import visitor
from tests.integration.sdk.support import succeed
from tests.support.services import ROOT, eventually
from tests.support.stack import DONE, call

ANALYSIS = dict(code_blocks(DOCS / "guides/data-analysis.md"))
DEMO = json.loads((ROOT / "examples/demo/script.json").read_text())
MAX_LINES = 29
INSTALL_SECONDS = 900

pytestmark = [pytest.mark.slow, pytest.mark.timeout(INSTALL_SECONDS)]


async def compiled(project, name, texts):
    """Strictly, as a reader's project would."""
    paths = [project / f"{name}-{number}.ts" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    options = ["--strict", "--skipLibCheck", "--module", "nodenext", "--target", "es2022"]
    await succeed("npx", "tsc", *options, *paths, cwd=project)
    return [path.with_suffix(".js") for path in paths]


@pytest.mark.parametrize("language", ["python", "ts"])
async def test_a_csv_is_plotted_and_previewed_after_a_pause(
    online, node_project, tmp_path, language
):
    text = ANALYSIS[language].replace("127.0.0.1:50052", online.sandbox.address)
    assert len(text.splitlines()) <= MAX_LINES
    (tmp_path / "sales.csv").write_text(ANALYSIS["csv"])
    program = [sys.executable, "-c", text]
    if language == "ts":
        program = ["node", *await compiled(node_project, "analysis", [text])]

    total, url = (await succeed(*program, cwd=tmp_path, seconds=INSTALL_SECONDS)).splitlines()

    assert total == ANALYSIS["text"].splitlines()[0]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    async with visitor() as browser:

        async def page():
            return "<h1>Sales</h1>" in (await browser.get(url)).text

        await eventually(page)
        assert (await browser.get(f"{url}plot.png")).content.startswith(b"\x89PNG")
        assert "<td>Feb</td>" in (await browser.get(f"{url}table.html")).text


async def test_the_typescript_guide(online, node_project, tmp_path):
    online.model.script("Fix the failing test", DEMO)
    online.model.script("What does a widget cost?", [call("price_of", product="widget"), DONE])
    await asyncio.to_thread(shutil.copytree, ROOT / "examples/demo", tmp_path / "examples/demo")
    ours = {"127.0.0.1:50051": online.agent.address, "127.0.0.1:50052": online.sandbox.address}
    blocks = code_blocks(DOCS / "guides/typescript.md")
    texts = [replaced(text, ours) for language, text in blocks if language == "ts"]
    shown = ["true diff --git", "[ 'bill.py' ]", "4.20 EUR", "42\n 0\nbill.py\ntest_bill.py\n"]

    for program, output in zip(await compiled(node_project, "guide", texts), shown, strict=True):
        assert output in await succeed("node", program, cwd=tmp_path)
