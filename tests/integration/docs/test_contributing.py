"""The example in CONTRIBUTING.md."""

from tests.integration.docs.support import code_blocks
from tests.support.services import ROOT


async def test_the_example_of_a_tool():
    names = {}
    exec(dict(code_blocks(ROOT / "CONTRIBUTING.md"))["python"], names)
    tool = names["count_words"]

    assert tool.description == "Count the words in a text."
    assert await tool.run(None, **await tool.parse({"text": "one two three"})) == "3"
